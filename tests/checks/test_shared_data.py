"""Ranks and workers that share samples are named, and those that rightly do, or do by chance, are not."""

import gc
import random
from itertools import chain, islice

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

from accuracy_kit import Recorder
from accuracy_kit.checks.shared_data.repeats import is_no_coincidence, overlap_among, same_batches
from accuracy_kit.readers.runs import open_record
from ranks import on_ranks
from tiny_parts import LENGTH, VOCABULARY, LanguageModel, adamw, update, windows

TEXT = torch.randint(1, VOCABULARY, (96, LENGTH), generator=torch.Generator().manual_seed(0))


class Model(LanguageModel):
    def __init__(self, dropout=0.0, part=slice(None), advantages=1.0):
        super().__init__(nn.Dropout(dropout))
        self.part, self.advantages = part, advantages

    def forward(self, tokens, attention_mask):
        logits = super().forward(tokens[:, self.part])
        losses = F.cross_entropy(logits.transpose(1, 2), tokens[:, self.part], reduction="none") * self.advantages
        return losses[attention_mask[:, self.part]].mean()


def train(out, batches, wrap=lambda model: model, after_backward=lambda model: None, padding=0, device="cpu", **kind):
    torch.manual_seed(0)
    model = wrap(Model(**kind).to(device))
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    with Recorder(model, optimizer := adamw(model), out):
        for batch in batches:
            tokens = F.pad(batch if torch.is_tensor(batch) else TEXT[list(batch)], (0, padding), value=7).to(device)
            mask = (torch.arange(tokens.shape[1], device=device) < LENGTH).expand_as(tokens)
            model(tokens, attention_mask=mask).backward()
            after_backward(model)
            update(optimizer)


def signs_in(out):
    return [seen["sign"] for seen in open_record(out).metadata.observations if seen["code"] == "ranks-share-data"]


def all_reduce(model):
    for weight in model.parameters():
        dist.all_reduce(weight.grad)


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))


def with_frozen_shards(model):
    """As under LoRA, only a weight that both tensor-parallel ranks hold in full is trained."""
    from torch.distributed.tensor import Replicate, parallel

    cut = parallel.ColwiseParallel(output_layouts=Replicate())
    parallel.parallelize_module(model.head, dist.init_device_mesh("cpu", (2,)), cut).requires_grad_(False)
    return model


def epochs(size, batch, count):
    sampler = DistributedSampler(range(size))
    for epoch in range(count):
        sampler.set_epoch(epoch)
        yield from windows(sampler, batch)


def cases_of(rank):
    """Each with the sign that it should get, the samples of each step, and how it differs from plain DDP."""
    same, draw = windows(range(12), 4), random.Random(rank)
    halves = [range(12 * step + 4 * rank, 12 * step + 4 * rank + 8) for step in range(3)]
    completions = TEXT[rank::2, 3:].split(4)
    prompts = [torch.cat([TEXT[step, :3].expand(4, -1), completions[step]], 1) for step in range(3)]
    return {
        "one sample a step": ("ranks", [[0], [1], [2]], {}),
        "in another order and padding": ("ranks", [batch[:: 1 - 2 * rank] for batch in same], {"padding": rank}),
        "with dropout": ("ranks", same, {"dropout": 0.2}),
        "under FSDP2": ("ranks", same, {"wrap": sharded}),
        "reduced by hand": ("ranks", same, {"wrap": lambda model: model, "after_backward": all_reduce}),
        "half of each batch": ("ranks in part", halves, {}),
        "overlapping shards": ("ranks in part", windows(range(16 * rank, 16 * rank + 48), 8), {}),
        "no exchange": (None, same, {"wrap": lambda model: model}),
        "sequence-parallel": (None, same, {"part": slice(3 * rank, 3 * rank + 3)}),
        "tensor-parallel": (None, same, {"wrap": with_frozen_shards}),
        "one prompt, own completions": (None, prompts, {}),
        "equal completions in groups": (None, [[n, n, n + 8, n + 16 + 8 * rank] for n in range(8)], {}),
        "equal completions with advantages": (None, halves, {"advantages": torch.linspace(-1, 1, 8)[:, None]}),
        "padded epochs": (None, list(epochs(11, 2, 3)), {}),
        "few samples": (None, [draw.choices(range(3), k=2) for _ in range(6)], {}),
        "overfitting": (None, [range(4)] * 4, {}),
    }


def _train_on_ranks(folder):
    gc.freeze()
    cases = cases_of(dist.get_rank())
    for name, (_, batches, options) in cases.items():
        train(folder / name, batches, **{"wrap": DistributedDataParallel} | options)
    return {name: [sign] if sign else [] for name, (sign, *_) in cases.items()}


@pytest.mark.sweep
def test_ranks(tmp_path):
    expected, _ = on_ranks(2, _train_on_ranks, tmp_path)
    assert {name: signs_in(tmp_path / name) for name in expected} == expected


class Stream(IterableDataset):
    def __init__(self, samples_of):
        self.samples_of = samples_of

    def __iter__(self):
        return (TEXT[index] for index in self.samples_of(get_worker_info().id))


class Drawn(Dataset):
    """Each worker is forked with the same state of the generator."""

    def __init__(self):
        self.generator = random.Random(0)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.tensor(self.generator.choices(range(VOCABULARY), k=LENGTH))


LOADERS = {
    "replayed": (["workers"], Stream(lambda _: range(24)), {}),
    "overlapping": (["workers in part"], Stream(lambda worker: range(8 * worker, 8 * worker + 32)), {}),
    "drawn alike": (["workers"], Drawn(), {}),
    "divided": ([], Stream(lambda worker: range(worker, 24, 2)), {}),
    "one batch": ([], Stream(lambda _: [0, 1, 2, 3] * 3), {}),
    "repeated by the sampler": (
        [],
        TEXT,
        {"sampler": [index for n in range(3) for index in [*range(4 * n, 4 * n + 4)] * 2]},
    ),
    "persistent": ([], TEXT[:12], {"persistent_workers": True}),
}


def _train_from_loaders(folder):
    gc.freeze()
    for name, (_, dataset, options) in LOADERS.items():
        loader = DataLoader(dataset, 4, num_workers=2, multiprocessing_context="fork", **options)
        train(folder / name, islice((batch for _ in range(2) for batch in loader), 16 if "over" in name else 6))


def test_workers(tmp_path):
    on_ranks(1, _train_from_loaders, tmp_path)
    assert {name: signs_in(tmp_path / name) for name in LOADERS} == {name: case[0] for name, case in LOADERS.items()}


def _train_after_the_first_batch(folder):
    gc.freeze()
    for name in ("replayed", "divided", "one batch"):
        batches = iter(DataLoader(LOADERS[name][1], 4, num_workers=2, multiprocessing_context="fork"))
        train(folder / name, chain([next(batches)], islice(batches, 2)))


def test_three_steps_are_enough_though_the_first_batch_came_before_the_recording(tmp_path):
    on_ranks(1, _train_after_the_first_batch, tmp_path)
    assert [signs_in(tmp_path / name) for name in ("replayed", "divided", "one batch")] == [["workers"], [], []]


def _drawn(draw, readers, size, batch):
    return [[draw.choices(range(size), k=batch) for _ in range(16)] for _ in range(readers)]


def _in_epochs(draw, readers, size, batch):
    """The last batch of each epoch is filled up from its first samples."""
    stream, each = [], readers * batch
    while len(stream) < 16 * each:
        order = draw.sample(range(size), size)
        stream += (order * each)[: -(-size // each) * each]
    return [windows(stream, batch)[reader::readers][:16] for reader in range(readers)]


@pytest.mark.parametrize("sampling", [_drawn, _in_epochs])
def test_chance_is_not_taken_for_sharing(sampling):
    draw = random.Random(0)
    for _ in range(300):
        shape = draw.choice([2, 2, 4]), draw.choice([2, 5, 17, 50, 200]), draw.choice([1, 2, 8])
        steps = draw.choice([3, 6, 16])
        readers = {reader: dict(enumerate(own[:steps])) for reader, own in enumerate(sampling(draw, *shape))}
        assert overlap_among(readers) is None
        assert not is_no_coincidence(same_batches(readers[0], readers[1]), is_rich=False, least=3)


def _train_on_a_gpu(folder):
    train(folder, windows(range(12), 4), DistributedDataParallel, device="cuda", dropout=0.1)


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    on_ranks(2, _train_on_a_gpu, tmp_path)
    assert signs_in(tmp_path) == ["ranks"]
