"""One random change to a real training never compares as a pass, unless it leaves every whole tensor as it was."""

import contextlib
import gc
import io
import random
import shutil

import pytest
import torch
from torch import nn

import oracles
from accuracy_kit import Recorder
from program import status_of
from sweeps import cases

STEPS = 2
SITES = [
    "input",
    "loss",
    "grad",
    "clipped_grad",
    "lr",
    "weight",
    "buffer",
    "optimizer",
    "evaluation",
    "saved",
    "exit_weight",
]
MAY_BE_MISSING = ("grad", "evaluation", "saved")


def spoil(tensor, way, chance):
    flat = tensor.detach().view(-1)
    one, other = (chance.randrange(len(flat)) for _ in range(2))
    if way == "value":
        flat.view(torch.int32)[one] += 1
    elif way == "sign":
        flat[one] *= -1
    elif way == "scale":
        flat *= 1 + 10 ** chance.uniform(-7, 0)
    elif way == "offset":
        flat += 10 ** chance.uniform(-8, 0)
    elif way == "swap":
        flat[[one, other]] = flat[[other, one]]
    else:
        flat[one] = torch.nan


def train(out, change=None, chance=None):
    """Return all that it computed. `change` is a step, a site and a way."""
    computed = []

    def passing(step, site, tensors):
        """Return those that are left."""
        tensors = dict(tensors)
        if change and change[:2] == (step, site):
            name = chance.choice(sorted(tensors))
            tensors.pop(name) if change[2] == "missing" else spoil(tensors[name], change[2], chance)
        computed.append({name: oracles.bits(tensor) for name, tensor in tensors.items()})
        return tensors

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    weights = dict(model.named_parameters())
    optimizer = torch.optim.SGD(weights.values(), torch.tensor(0.1), momentum=0.5)
    with Recorder(model, optimizer, out):
        for step in range(1, STEPS + 1):
            model.train().zero_grad()
            loss = model(passing(step, "input", {"": torch.randn(5, 3)})[""]).square().sum() * 1
            passing(step, "loss", {"": loss})[""].backward()
            kept = passing(step, "grad", {name: weight.grad for name, weight in weights.items()})
            for name in weights.keys() - kept:
                weights[name].grad = None
            nn.utils.clip_grad_norm_(weights.values(), 1.0)
            passing(step, "clipped_grad", kept)
            passing(step, "lr", {"": optimizer.param_groups[0]["lr"]})
            passing(step, "buffer", {"mean": model[1].running_mean, "variance": model[1].running_var})
            optimizer.step()
            passing(step, "weight", weights)
            moments = {name: optimizer.state[weights[name]]["momentum_buffer"] for name in kept}
            passing(step, "optimizer", moments)
            with (
                torch.no_grad(),
                model.register_forward_hook(lambda *call, at=step: passing(at, "evaluation", {"y": call[2]})),
            ):
                model.eval()(torch.ones(2, 3))
            state = {name: weight.detach().clone() for name, weight in weights.items()}
            torch.save([passing(step, "saved", state), moments], io.BytesIO())
        passing(STEPS, "exit_weight", weights)
    return computed


def on_ranks(out, ranks, monkeypatch, changed_rank=None, *change):
    """Replicas that get the same data agree without a collective, so they can train in turn."""
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    computed = []
    for rank in range(ranks):
        monkeypatch.setenv("RANK", str(rank))
        computed.append(train(out, *change) if rank == changed_rank else train(out))
    return computed


@pytest.fixture
def small_heap():
    """Each recording searches the heap."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("seeds", cases([[*range(20), 646]], long=[range(20, 1270), range(1270, 2520)]))
def test_no_change_passes(seeds, tmp_path, monkeypatch, small_heap):
    monkeypatch.chdir(tmp_path)  # each recording asks git about its folder
    originals = {ranks: on_ranks(tmp_path / str(ranks), ranks, monkeypatch) for ranks in (1, 2)}
    gc.freeze()
    changed = 0
    for seed in seeds:
        chance = random.Random(seed)
        ranks, site = chance.choice([1, 1, 2]), chance.choice(SITES)
        way = chance.choice(
            ["value", "sign", "scale", "offset", "swap", "nan", *["missing"] * (site in MAY_BE_MISSING)]
        )
        change = STEPS if site == "exit_weight" else chance.randint(1, STEPS), site, way
        computed = on_ranks(run := tmp_path / "run", ranks, monkeypatch, chance.randrange(ranks), change, chance)
        with contextlib.redirect_stdout(io.StringIO()):
            status = status_of("compare", *chance.sample([run, tmp_path / str(ranks)], 2))
        assert status == int(computed != originals[ranks]), (seed, change)
        changed += status
        shutil.rmtree(run)
    assert changed > 0.8 * len(seeds)
