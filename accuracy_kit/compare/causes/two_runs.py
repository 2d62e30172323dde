"""Causes that show only when two runs are held against each other, at the step where they part.

A message states what the rows prove. What merely fits them is offered as a possibility.
"""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare import distance
from accuracy_kit.compare.pairing import Difference, Differences, equal_digests, partners, rows_of
from accuracy_kit.compare.result import Finding
from accuracy_kit.records.schema import AMP_SCALE, Metadata

_ROUTER = re.compile(r"((?:.*\.)?)(?:router|gate)(?:\..*)?")


def causes_of(differences: Differences, metadata: Metadata) -> Iterator[Finding]:
    if not len(differences):
        return
    first = differences[0]
    step, kind, name = (first.row[key] for key in ("step", "kind", "name"))
    if kind == "input":
        yield Finding("input-differs", _other_input(first, differences), step)
    if kind in ("loss", "grad") and (scaled := _gradient_scaled(differences, step, metadata.ranks)):
        yield scaled
    elif kind == "grad" and first.run and first.reference and _is_router(name, differences):
        message = (
            f"the forward pass and all gradients before it agree at step {step}, but that of {name} does not. "
            "The routing scores' gradients may come back wrong through the combine, or an auxiliary loss may differ"
        )
        yield Finding("router-gradient", message, step)
    if kind in ("grad_norm", "clip_coef"):
        yield from _clipping_off(differences, step, metadata)
    run, reference = differences.first("lr", step) or (None, None)
    if run and reference:
        message = f"the learning rate at step {step} is {run['value']!r}, and {reference['value']!r} in the reference"
        if kind != "lr":
            message += f". That acts on the update, so it is not why {kind} {name} differs"
        yield Finding("lr-differs", message, step)


def _other_input(first: Difference, differences: Differences) -> str:
    (run, reference), step, name = first, first.row["step"], first.row["name"]
    if not run or not reference:
        value = f", which is {shown}" if (shown := distance.small_value(first.row)) else ""
        return f"only {'this run' if run else 'the reference'} gives the model the input {name} at step {step}{value}"
    inputs = (differences[index] for index in differences.effective("input", step))
    data = next(filter(_is_other_data, inputs), None)
    too = f". The data in {data.row['name']} differs too" if data else ""
    if values := distance.small_values(first):
        message = f"the input {name} at step {step} is {values['run']}, and {values['reference']} in the reference{too}"
    elif run["dtype"] != reference["dtype"]:
        return f"the input {name} at step {step} is {run['dtype']}, and {reference['dtype']} in the reference{too}"
    else:
        message = f"the model was given different data at step {step}, first in {name}"
    if generator := differences.first("rng", step):
        message += f". The {generator.row['name']} generator's state differs too, so the data may be drawn from it"
    return message


def _is_other_data(difference: Difference) -> bool:
    run, reference = difference
    return bool(run and reference and run["dtype"] == reference["dtype"] and not distance.small_values(difference))


def _is_router(name: str, differences: Differences) -> bool:
    """A gated MLP has a `gate` too. A router's has experts beside it."""
    found = _ROUTER.fullmatch(name)
    names = pc.unique(differences.run["name"]).to_pylist() if found else ()
    return any(re.match(rf"{re.escape(found[1])}(local_|routed_)?experts\b", other) for other in names if found)


def _clipping_off(differences: Differences, step: int, metadata: Metadata) -> Iterator[Finding]:
    run, reference = differences.first("clip_coef", step) or (None, None)
    if run and reference and run["value"] == 1 and metadata.clip_grad == 0:
        message = f"the reference scaled the gradients by {reference['value']:.6g} at step {step}; this run did not"
        yield Finding("clipping-off", message, step)
    if run or not reference:
        return
    before, after = (rows_of(differences.run, step, kind) for kind in ("grad", "clipped_grad"))
    if not equal_digests(after, before, partners(after, before, ("name", "rank"))).all():
        return  # it clips in another way, such as by value
    # Clipping that the recorder does not know would show in the gradients, but only in a step that it scales.
    doubt = "" if len(after) and reference["value"] < 1 else ", unless in a way that is not recorded"
    message = f"the reference clips its gradients at step {step}, and this run does not{doubt}"
    yield Finding("clipping-off", message, step)


def _gradient_scaled(differences: Differences, step: int, ranks: int) -> Finding | None:
    ours, theirs = (rows_of(side, step, "grad") for side in differences.sides)
    partner = partners(ours, theirs)
    if not len(ours) or (partner < 0).any() or (factor := _common_factor(ours, theirs.take(partner))) is None:
        return None
    zeros = int((ours["norm"].to_numpy() == 0).sum())
    message = f"every gradient at step {step} is {factor:.4g} times the reference's"
    message += f" ({zeros:,} of the {len(ours):,} are zero in both)" if zeros else ""
    scales = (differences[index] for index in differences.indices("optimizer", step))
    if any(found.row["name"] == AMP_SCALE and _has_ratio(found, factor) for found in scales):
        return Finding("gradient-scaled", f"{message}, and so is the loss scale", step)
    if (loss := differences.first("loss", step)) and _has_ratio(loss, factor):
        message += ", and so is the loss"
    else:
        message += ". A factor on a branch's output, in the backward pass or in the reduction can do that"
    losses = rows_of(differences.run, step, "loss")
    counts = {"the world size": ranks, "the accumulation count": len(pc.unique(losses["name"]))}
    fitting = [
        f"{name}, {count}"
        for name, count in counts.items()
        if np.isclose([factor, 1 / factor], count, rtol=0.005).any()
    ]
    if fitting:
        message += f". It may be chance that the factor fits {', and '.join(fitting)}"
        message += "; if not, a sum and a mean are exchanged"
    return Finding("gradient-scaled", message, step)


def _common_factor(ours: pa.Table, theirs: pa.Table) -> float | None:
    """Any change of a single number is a factor, so the norms and the largest elements must all agree on it."""
    norms, largest = ([side[column].to_numpy() for side in (ours, theirs)] for column in ("norm", "max_abs"))
    if len({*norms[1], *largest[1]} - {0}) < 2 or not norms[0].sum() > 0 or not norms[1].sum() > 0:
        return None
    factor = float(norms[0].sum() / norms[1].sum())
    # Gradients that are zero but for rounding, such as a key bias's, do not follow the factor.
    follows = all(
        np.allclose(after, factor * before, rtol=rtol, atol=1e-4 * after.max())
        for (after, before), rtol in ((norms, 0.01), (largest, 0.02))
    )
    return factor if follows and abs(factor - 1) >= 0.02 else None


def _has_ratio(difference: Difference, factor: float) -> bool:
    run, reference = difference
    if not run or not reference or not run["value"] or not reference["value"]:
        return False
    return bool(np.isclose(run["value"] / reference["value"], factor, rtol=0.005))
