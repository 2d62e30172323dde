"""Every way to write a mean of means is named with its true ratio, and weights that are meant are at most a note."""

import gc

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from accuracy_kit import Recorder
from accuracy_kit.checks import findings_of
from accuracy_kit.readers.runs import open_record
from ranks import on_ranks
from tiny_parts import BATCH, LENGTH, VOCABULARY, LanguageModel, adamw, token_batches, update, windows

IGNORED = -100
LABELLED = (LENGTH, 2)
"""Of each sequence, in a step's first and second micro-batch."""
TOTAL = BATCH * sum(LABELLED)


@pytest.fixture(scope="module", autouse=True)
def quick_searches():
    """A recorder searches all objects, and most are of the imports."""
    gc.freeze()
    yield
    gc.unfreeze()


class FusedCrossEntropy(torch.autograd.Function):
    """Like Liger's, it takes the gradient in the forward pass and returns one number."""

    @staticmethod
    def forward(ctx, logits, labels, reduction):
        with torch.enable_grad():
            loss = F.nll_loss((own := logits.detach().requires_grad_()).log_softmax(-1), labels, reduction=reduction)
            ctx.save_for_backward(*torch.autograd.grad(loss, own))
        return loss.detach()

    @staticmethod
    def backward(ctx, weight):
        return ctx.saved_tensors[0] * weight, None, None


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def by_token(logits, labels):
    return entropy(logits, labels, reduction="none").view_as(labels)


def picked(values, labels):
    return values.gather(-1, labels.clamp(min=0)[..., None])[..., 0]


def masked_sum(values, labels):
    return (values * (labels != IGNORED)).sum()


def fused(reduction):
    return lambda logits, labels: FusedCrossEntropy.apply(logits.flatten(0, 1), labels.flatten(), reduction)


def count(labels):
    return (labels != IGNORED).sum()


SUMS = {
    "cross_entropy": lambda z, y: entropy(z, y, reduction="sum"),
    "mean times count": lambda z, y: entropy(z, y) * count(y),
    "classes second": lambda z, y: F.cross_entropy(z.transpose(1, 2), y, reduction="sum"),
    "smoothed": lambda z, y: entropy(z, y, reduction="sum", label_smoothing=0.1),
    "unreduced": lambda z, y: by_token(z, y).sum(1).sum(),
    "bf16": lambda z, y: entropy(z.bfloat16(), y, reduction="sum"),
    "nll_loss": lambda z, y: F.nll_loss(z.log_softmax(-1).flatten(0, 1), y.flatten(), reduction="sum"),
    "gather": lambda z, y: -masked_sum(picked(z.log_softmax(-1), y), y),
    "logsumexp": lambda z, y: masked_sum(z.logsumexp(-1) - picked(z, y), y),
    "with a z-loss": lambda z, y: entropy(z, y, reduction="sum") + 1e-3 * z.logsumexp(-1).square().sum(),
    "checkpointed": lambda z, y: checkpoint(entropy, z, y, use_reentrant=False, reduction="sum"),
}
MEANT = {
    "class weights": lambda z, y: entropy(z, y, weight=torch.linspace(1, 2, VOCABULARY)),
    "advantages": lambda z, y: (by_token(z, y) * torch.randn(BATCH, 1)).sum() / count(y),
    "a mean for each sequence": lambda z, y: (by_token(z, y).sum(1) / (y != IGNORED).sum(1)).mean(),
    "weights of tasks": lambda z, y: entropy(z, y) * (0.1 if count(y) < TOTAL / 2 else 1.0),
}


def padded_windows(labelled=LABELLED, device="cpu", seed=1):
    for window in windows(token_batches(3 * len(labelled), seed), len(labelled)):
        yield [
            (tokens.to(device), labels.masked_fill(torch.arange(LENGTH) >= kept, IGNORED).to(device))
            for (tokens, labels), kept in zip(window, labelled, strict=True)
        ]


def each_with(loss_of):
    def passes(model, window):
        for tokens, labels in window:
            loss_of(model(tokens), labels).backward()

    return passes


def train(out, passes, wrap=lambda model: model, device="cpu", **data):
    torch.manual_seed(0)
    model = wrap(LanguageModel().to(device))
    with Recorder(model, optimizer := adamw(model), out):
        for window in padded_windows(device=device, **data):
            passes(model, window)
            update(optimizer)
    return out


def seen_in(out):
    """The sign of what the check says, with the ratio if it is a finding."""
    record = open_record(out)
    own = [seen for seen in record.metadata.observations if seen.get("check") == "token-weights"]
    assert [finding.code for finding in findings_of(record)] == [seen["code"] for seen in own if seen["code"]]
    return [(seen["step"], seen["facts"]["ratio"]) if seen["code"] else seen["sign"] for seen in own]


THRICE = [(1, pytest.approx(3, rel=0.01))]


@pytest.mark.parametrize("form", SUMS)
def test_each_form_is_named_when_it_takes_its_own_mean_and_only_then(form, tmp_path):
    summed = SUMS[form]
    assert seen_in(train(tmp_path / "own", each_with(lambda z, y: summed(z, y) / count(y) / 2))) == THRICE
    assert seen_in(train(tmp_path / "all", each_with(lambda z, y: summed(z, y) / TOTAL))) == []


@pytest.mark.parametrize(
    ("loss_of", "expected"),
    [
        (lambda z, y: fused("mean")(z, y) / 2, THRICE),
        (lambda z, y: fused("mean")(z, y) * count(y) / TOTAL, []),
        (lambda z, y: fused("sum")(z, y) / TOTAL, []),
        (lambda z, y: fused("sum")(z, y) / 2, []),
    ],
)
def test_a_fused_function_that_returns_one_number(loss_of, expected, tmp_path):
    assert seen_in(train(tmp_path, each_with(loss_of))) == expected


@pytest.mark.parametrize("how", MEANT)
def test_weights_that_are_meant_are_a_note(how, tmp_path):
    assert seen_in(train(tmp_path, each_with(MEANT[how]))) in (["by token"], ["by batch"])


def one_backward(model, window):
    (sum(entropy(model(tokens), labels) for tokens, labels in window) / 2).backward()


def one_label_each(model, window):
    for (tokens, labels), samples in zip(window, (3, 1), strict=True):
        (F.cross_entropy(model(tokens[:samples, 0]), labels[:samples, 0]) / 2).backward()


def two_objectives(model, window):
    (prompts, answers), (text, following) = window
    entropy(model(prompts), answers).backward()
    entropy(model(text), following).backward()


def further_tokens(model, window):
    for tokens, labels in window:
        logits = model(tokens)
        heads = (entropy(logits[:, : LENGTH - ahead], labels[:, ahead:], reduction="sum") for ahead in (0, 1))
        (sum(head / total for head, total in zip(heads, (TOTAL, TOTAL - 2 * BATCH), strict=True))).backward()


def weighted_afterwards(model, window):
    sums = {weight: torch.zeros_like(weight) for weight in model.parameters()}
    for tokens, labels in window:
        entropy(model(tokens), labels).backward()
        for weight, total in sums.items():
            total += weight.grad * count(labels) / TOTAL
        model.zero_grad()
    for weight, total in sums.items():
        weight.grad = total


@pytest.mark.parametrize(
    ("passes", "expected"),
    [
        (one_backward, THRICE),
        (one_label_each, THRICE),
        (two_objectives, []),
        (further_tokens, []),
        (weighted_afterwards, ["changed later"]),
    ],
)
def test_only_one_term_is_held_against_itself(passes, expected, tmp_path):
    assert seen_in(train(tmp_path, passes)) == expected


@pytest.mark.parametrize(("missing", "expected"), [(1, []), (2, [(1, 1.091)])])
def test_the_smallest_ratio_that_counts(missing, expected, tmp_path):
    def passes(model, window):
        window[1][1][0, :missing] = IGNORED
        each_with(entropy)(model, window)

    assert seen_in(train(tmp_path, passes, labelled=(LENGTH, LENGTH))) == expected


def _train_on_ranks(folder):
    gc.freeze()
    rank = dist.get_rank()
    data = {"labelled": [(6, 3), (2, 1)][rank], "seed": rank}
    divisors = {"of the rank": BATCH * (9, 3)[rank], "of all": BATCH * 12 / 2}
    for name, divisor in divisors.items():
        passes = each_with(lambda z, y, divisor=divisor: entropy(z, y, reduction="sum") / divisor)
        train(folder / name, passes, DistributedDataParallel, **data)

    def weighted_by_hand(model, window):
        each_with(lambda z, y: entropy(z, y, reduction="sum") / divisors["of the rank"])(model, window)
        for weight in model.parameters():
            dist.all_reduce(weight.grad.mul_((9, 3)[rank] / 12))

    train(folder / "by hand", weighted_by_hand, **data)


@pytest.mark.sweep
def test_across_ranks_with_accumulation(tmp_path):
    on_ranks(2, _train_on_ranks, tmp_path)
    assert [seen_in(tmp_path / name) for name in ("of the rank", "of all", "by hand")] == [
        THRICE,
        [],
        ["changed later"],
    ]


@pytest.mark.sweep
def test_a_compiled_model_with_its_loss_outside(tmp_path):
    assert (
        seen_in(train(tmp_path, each_with(entropy), lambda model: torch.compile(model, backend="aot_eager"))) == THRICE
    )


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    assert seen_in(train(tmp_path / "torch", each_with(entropy), device="cuda")) == THRICE
    assert seen_in(train(tmp_path / "fused", each_with(fused("mean")), device="cuda")) == THRICE
