"""Silent bugs in how one rank makes and weighs its batches. Each training is correct, unless `options.bug` is set."""

from itertools import islice

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tiny_parts import (
    LENGTH,
    STEPS,
    LanguageModel,
    adamw,
    batches,
    classifier,
    fit,
    loss_of,
    token_batches,
    update,
    windows,
)


def mean_of_means(options):
    """Accumulation averages the mean losses of a long and a short micro-batch, so the short one's tokens weigh more."""
    model = LanguageModel()
    optimizer = adamw(model)
    lengths = (LENGTH, LENGTH // 2)
    for window in windows(token_batches(2 * STEPS), 2):
        for (tokens, targets), length in zip(window, lengths, strict=True):
            share = 1 / len(window) if options.bug else length / sum(lengths)
            (loss_of(model, (tokens[:, :length], targets[:, :length])) * share).backward()
        update(optimizer)
    return model


class _Stream(IterableDataset):
    def __init__(self, is_divided):
        self.is_divided = is_divided

    def __iter__(self):
        worker = get_worker_info()
        return islice(batches(), worker.id, None, worker.num_workers) if self.is_divided else batches()


def workers_replay_the_stream(options):
    """Each of a loader's workers goes through the whole iterable dataset, so every batch comes twice."""
    model = classifier()
    loader = DataLoader(_Stream(not options.bug), batch_size=None, num_workers=2, multiprocessing_context="fork")
    return fit(model, adamw(model), islice(loader, STEPS))
