"""One random change to a run never passes --noise if it exceeds what the report says that it is sure to see.

The oracle is the whole tensors, in FP64. The recorder's journal makes the rows from them, for two ranks.
"""

import contextlib
import copy
import dataclasses
import random
from collections import Counter

import pyarrow as pa
import pytest
import torch
from torch import nn
from torch.nn import functional

from accuracy_kit.capture.journal import Journal
from accuracy_kit.checks import Panel
from accuracy_kit.compare.scope import Scope
from accuracy_kit.noise.calibrate import with_floor
from accuracy_kit.noise.watcher import rounding_noise
from accuracy_kit.records import merge
from accuracy_kit.records.schema import SCHEMA
from accuracy_kit.reports.comparison import as_json
from accuracy_kit.verdicts import weigh
from accuracy_kit_kernels.digest import Shard

STEPS, RANKS = 3, 2
EXACT = ("token_loss", "loss", "grad_norm", "lr")
CHANGES = ("value", "sign", "scale", "offset", "swap", "nan", "missing")
HEADER = {"ranks": RANKS, "first_step": 0, "adapter": "torch", "environment": {}, "provenance": {}, "profile": {}}


def trained(dtype, is_reordered=False):
    """Every tensor by its step, kind, name and rank. Summing the ranks' losses first is another rounding."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(48, 64, bias=False), nn.Tanh(), nn.Linear(64, 10)).to(dtype)
    optimizer, found = torch.optim.AdamW(model.parameters(), 1e-2), {}
    average = copy.deepcopy(model[2].weight.detach())

    def keep(step, kind, named, rank=None):
        found.update({(step, kind, name, rank): tensor.detach().clone() for name, tensor in named})

    keep(0, "weight", model.named_parameters())
    for step in range(1, STEPS + 1):
        keep(step, "compute_weight", [("0.weight", model[0].weight.bfloat16())])
        for rank in range(RANKS):
            x, target = torch.randn(16, 48).to(dtype), torch.randint(10, (16,))
            x = x / 3 * 3 if is_reordered and dtype == torch.float32 else x
            hidden = model[:2](x)
            logits = torch.cat([model[2](part) for part in hidden.chunk(4 if is_reordered else 1)])
            tokens = functional.cross_entropy(logits.float(), target, reduction="none")
            tokens.mean().backward()
            keep(step, "input", [("x", x), ("target", target)], rank)
            for kind, tensor in {"activation": hidden, "token_loss": tokens, "loss": tokens.mean()}.items():
                keep(step, kind, [(kind, tensor)], rank)
        keep(step, "grad", [(name, weight.grad) for name, weight in model.named_parameters()])
        keep(step, "grad_norm", [("grad_norm", nn.utils.clip_grad_norm_(model.parameters(), 1.0).float())])
        keep(step, "lr", [("group.0", torch.tensor(1e-2, dtype=torch.float64))])
        optimizer.step()
        optimizer.zero_grad()
        keep(step, "weight", model.named_parameters())
        keep(step, "buffer", [("average", average.lerp_(model[2].weight.detach(), 0.1)), ("count", torch.tensor(step))])
        keep(step, "optimizer", [(f"0.weight.{key}", it) for key, it in optimizer.state[model[0].weight].items()])
        for rank in range(RANKS):
            keep(step, "evaluation", [("output", model(torch.randn(8, 48).to(dtype)))], rank)
    for kind in ("saved", "exit_weight", "checkpoint"):
        keep(STEPS, kind, [*model.named_parameters(), ("average", average)])
    return found


def recorded(tensors, folder):
    steps = sorted({key[0] for key in tensors})
    for rank in range(RANKS):
        journal = Journal(folder, rank, HEADER, sketches=True)
        for step in steps:
            for (_, kind, name, owner), tensor in (item for item in tensors.items() if item[0][0] == step):
                if owner in (None, rank) and kind in EXACT:
                    journal.add_values(kind, name, tensor, per_rank=owner is not None)
                elif owner in (None, rank):
                    journal.add_shards([kind], [(name, Shard.whole(tensor))], per_rank=owner is not None)
                journal.settle()
                # What follows a step counts as the step of the line before.
                if kind == "optimizer" and name.endswith("_sq"):
                    journal.write(step, {"capabilities": {}, "ties": []})
            journal.write(step, {"capabilities": {}, "ties": []})
        journal.finish({})
        journal.close()
    return merge.merge(folder, judge=Panel)


def changed(tensor, change, size, chance):
    """`size` is the norm of the error to aim at, where the change has one to choose."""
    flat = tensor.double().flatten().clone()
    one, other = chance.randrange(len(flat)), chance.randrange(len(flat))
    if change == "value":
        flat[one] += size
    elif change == "sign":
        flat[one if chance.random() < 0.7 else slice(None)] *= -1
    elif change == "scale":
        flat *= 1 + size / (flat.norm() or 1)
    elif change == "offset":
        flat += size / len(flat) ** 0.5
    elif change == "swap":
        other = (one + 1024) % len(flat) if chance.random() < 0.2 else other  # in the sketch's own column
        flat[[one, other]] = flat[[other, one]]
    elif tensor.is_floating_point():
        flat[one] = torch.nan
    return flat.view(tensor.shape).to(tensor.dtype)


def key_of(row):
    return row["step"], row["kind"], row["name"], row["rank"]


def sweep(dtype, count, folder):
    def rerun(number):
        with contextlib.nullcontext() if number is None else rounding_noise(number):
            return recorded(trained(dtype), folder / f"rerun {number}")

    reference = with_floor(rerun(None), [rerun(number) for number in range(4)])
    tensors = trained(dtype, is_reordered=True)
    run = recorded(tensors, folder / "run")
    healthy = weigh(run, reference, Scope(noise=True))
    assert (healthy.verdict, healthy.passed) == ("within_noise", True)
    claims, places = (
        as_json(healthy)["noise"]["sure_to_see"],
        {key_of(row): at for at, row in enumerate(run.rows.to_pylist())},
    )
    assert places.keys() == tensors.keys()
    assert claims["grad"]["share"] < (1e-4 if dtype == torch.float32 else 1)

    chance, seen = random.Random(0), Counter()
    while seen.total() < count:
        key, change = chance.choice(list(tensors)), chance.choice(CHANGES)
        tensor, claim, rows = tensors[key], claims[key[1]], []
        least = max(claim["share"] * float(tensor.double().norm()), claim["norm"])
        if change != "missing":
            size = (
                (least if tensor.is_floating_point() else 1) * chance.choice([-1, 1]) * 1.05 * 8 ** chance.random() ** 3
            )
            other = changed(tensor, change, size, chance)
            if (other.double() - tensor.double()).norm() <= least:
                continue
            rows = recorded({key: other}, folder / str(seen.total())).rows.to_pylist()
        parts = run.rows[: places[key]], pa.Table.from_pylist(rows, SCHEMA), run.rows[places[key] + 1 :]
        result = weigh(dataclasses.replace(run, rows=pa.concat_tables(parts)), reference, Scope(noise=True))
        assert len(result.differences) or result.coverage.unjudged, (key, change, seen.total())
        seen[change] += 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("count", [20, pytest.param(1250, marks=[pytest.mark.sweep, pytest.mark.long])])
def test_a_change_above_the_stated_error_never_passes(dtype, count, tmp_path):
    sweep(dtype, count, tmp_path)
