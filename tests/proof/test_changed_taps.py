"""One random change to a tap or to log-probabilities is never IDENTICAL, and passes only below what is claimed."""

import contextlib
import functools
import io
import json
import math
import random
import shutil

import numpy as np
import pytest
import torch
from torch import nn

from accuracy_kit.parity import taps
from program import status_of
from small_ports import Model, Port, stages, tapped, tapped_pipeline, tapped_replicas
from sweeps import cases

CHANGES = ("value", "sign", "scale", "offset", "swap", "transpose", "nan")
LOSSES = ("exchange", "missing tensor", "missing file", "missing weight", "missing rank")


def renamed():
    model = Model()
    return nn.Sequential(model.table, model.blocks, model.head)


@pytest.fixture(scope="module")
def couples(tmp_path_factory):
    """Couples of taps that pass."""
    folder = tmp_path_factory.mktemp("taps")
    makers = {
        "model": lambda out: tapped(Model(), out),
        "double": lambda out: tapped(Model().double(), out),
        "half": lambda out: tapped(Model().to(torch.bfloat16), out),
        "renamed": lambda out: tapped(renamed(), out),
        "port": lambda out: tapped(Port(), out),
        "pipeline": lambda out: tapped_pipeline(*stages(Model()), out),
        "replicas": tapped_replicas,
    }
    made = {name: make(folder / name) for name, make in makers.items()}
    twins = [
        (made[name], shutil.copytree(made[name], folder / f"{name} 2")) for name in ("model", "pipeline", "replicas")
    ]
    return twins + [(made[name], made["model"]) for name in ("double", "half", "renamed", "port", "pipeline")]


def verdict_on(*sides):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = status_of("parity", *sides, "--format", "json")
    assert '"unexpected' not in printed.getvalue()
    return status, json.loads(printed.getvalue())


def changed(values, how, rng):
    new, size = values.copy(), 10 ** rng.uniform(-7, 1)
    flat, at, other = new.reshape(-1), rng.randrange(values.size), rng.randrange(values.size)
    if how == "swap":
        flat[[at, other]] = flat[[other, at]]
    elif how == "transpose":
        new = values.swapaxes(0, -1 if values.ndim < 3 else 1).reshape(values.shape)
    elif values.dtype.kind != "f":
        flat[at] += 1
    else:
        where = at if how == "value" or rng.random() < 0.3 else slice(None)
        typical = np.abs(values).mean()
        flat[where] = {
            "value": flat[where] + size * typical,
            "sign": -flat[where],
            "scale": flat[where] * rng.choice([1 + size, 1 / (1 + size), 0]),
            "offset": flat[where] + size * typical * rng.choice([-1, 1]),
            "nan": rng.choice([np.nan, np.inf]),
        }[how]
    return new


def error_between(new, old):
    """As a share of the larger, since either side may be the reference."""
    new, old = new.astype(np.float64), old.astype(np.float64)
    if not np.isfinite(new).all():
        return math.inf
    return np.linalg.norm(new - old) / max(np.linalg.norm(new), np.linalg.norm(old))


def like(entry):
    return entry.shape, entry.kind == "grad"


def change_a_tap(folder, rng, has_like_names):
    """Returns what was changed, and by how much."""
    whole = taps.read(folder)
    part = rng.choice([whole, *whole.later_ranks.values()])
    at, how = rng.randrange(len(part.entries)), rng.choice(CHANGES if rng.random() < 0.8 else LOSSES)
    file, old, entry = taps.tensor_path(part.path, at), part.values(at), part.entries[at]
    if how == "missing file":
        rng.choice([file, part.path / taps.LIST]).unlink()
    elif how == "missing weight" and entry.weight_digest:
        taps.weight_path(part.path, at).unlink()
    elif how == "missing rank" and part is not whole:
        shutil.rmtree(part.path)
    elif how == "missing tensor":
        listed = json.loads((part.path / taps.LIST).read_text())
        del listed["entries"][at]
        (part.path / taps.LIST).write_text(json.dumps(listed))
        file.unlink()
        for later in range(at + 1, len(part.entries)):
            taps.tensor_path(part.path, later).rename(taps.tensor_path(part.path, later - 1))
    else:
        # Under other names, two outputs that have changed places are two modules called in the other order.
        how = "value" if how == "exchange" and entry.kind != "grad" and not has_like_names else how
        if how == "exchange":
            other = rng.choice([index for index, it in enumerate(part.entries) if like(it) == like(entry)])
            new = part.values(other)
        else:
            new = changed(old, how if how in CHANGES else "value", rng)
        if np.array_equal(new, old):
            return change_a_tap(folder, rng, has_like_names)
        np.save(file, new)
        if how == "exchange":
            np.save(taps.tensor_path(part.path, other), old)
        return (how, entry), error_between(new, old)
    return (how, entry), math.inf


def check_a_tap(couples, folder, rng):
    sides = rng.sample(rng.choice(couples), 2)
    place = rng.randrange(2)
    _, before = verdict_on_unchanged(*sides)
    has_like_names = all(pair["name"] == pair["reference_name"] for pair in before["pairs"])
    sides[place] = shutil.copytree(original := sides[place], folder / "changed")
    (how, entry), error = change_a_tap(sides[place], rng, has_like_names)
    status, document = verdict_on(*sides)
    told = how, entry.kind, entry.name, original.name, sides[1 - place].name, error
    assert document["verdict"] != "identical", told
    if status == 0 and not is_inner_value(how, entry, before["unmatched_names"][("run", "reference")[place]]):
        # A change may first undo the rounding that lay between the two sides.
        assert error <= document["smallest_error_seen"] + max(pair["error"] for pair in before["pairs"]), told
    shutil.rmtree(sides[place])


def is_inner_value(how, entry, unmatched):
    """The report lists what the other model does not give out, and claims nothing for it."""
    label = {
        "input": f"{entry.name} (what it gives to {entry.read_by})",
        "grad": f"the gradient of {entry.name} on rank 1" if entry.name == "input.0" else None,
    }.get(entry.kind, entry.name)
    return how != "nan" and not entry.is_result and label in unmatched


@functools.cache
def verdict_on_unchanged(*sides):
    status, document = verdict_on(*sides)
    assert status == 0, document
    return status, document


def check_log_probs(folder, rng):
    old = -np.random.default_rng(rng.getrandbits(32)).exponential(2, (4, 24)).astype(np.float32)
    how = rng.choice([*CHANGES, "hole", "short row", "missing row", "masked", "missing file"])
    new = changed(old, how, rng) if how in CHANGES else old
    rows, row, at = new.tolist(), rng.randrange(4), rng.randrange(24)
    content = {"logprobs": rows}
    if how == "hole":
        rows[row][at] = None
    elif how == "short row":
        del rows[row][at:]
    elif how == "missing row":
        del rows[row]
    elif how == "masked":
        content["mask"] = (np.arange(96).reshape(4, 24) != 24 * row + at).tolist()
    sides = folder / "old.npy", folder / "new.json"
    np.save(sides[0], old)
    sides[1].write_text(json.dumps(content))
    if how == "missing file":
        sides[1].unlink()
    status, document = verdict_on(*rng.sample(sides, 2))
    gaps = np.abs(new.astype(np.float64) - old) if how in CHANGES else np.array(math.inf)
    assert document["verdict"] != "identical" or not gaps.any(), how
    if status == 0:
        assert gaps.max() <= document["smallest_error_seen"], how
        assert gaps.mean() <= document["smallest_mean_error_seen"], how


@pytest.mark.parametrize(
    "seeds", cases([range(40)], long=[range(at, at + 250) for at in range(40, 2540, 250)]), ids=str
)
def test_no_change_passes_that_the_report_claims_to_see(couples, tmp_path, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        try:
            check_a_tap(couples, tmp_path, rng) if seed % 5 else check_log_probs(tmp_path, rng)
        except AssertionError as error:
            error.add_note(f"with the seed {seed}")
            raise
