"""Causes that show only when two runs are held against each other, at the step where they part."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from accuracy_kit.compare.pairing import Differences, partners
from accuracy_kit.compare.result import Finding
from accuracy_kit.records.schema import Metadata

_ROUTER = re.compile(r"((?:.*\.)?)(?:router|gate)(?:\..*)?")


def causes_of(differences: Differences, metadata: Metadata) -> Iterator[Finding]:
    if not len(differences):
        return
    first = differences[0]
    step, kind, name = (first.row[key] for key in ("step", "kind", "name"))
    if kind == "input":
        yield Finding("input-differs", f"the runs were given different data at step {step}, first in {name}", step)
    if kind in ("loss", "grad") and (scaled := _gradient_scaled(differences, step, metadata.ranks)):
        yield scaled
    elif kind == "grad" and first.run and first.reference and _is_router(name, differences):
        message = (
            f"the forward pass and all gradients before it agree at step {step}, but that of {name} does not: "
            "the routing scores' gradients came back wrong through the combine"
        )
        yield Finding("router-gradient", message, step)
    run, reference = differences.first("clip_coef", step) or (None, None)
    if run and reference and kind == "clip_coef" and run["value"] == 1 and metadata.clip_grad == 0:
        message = f"the reference scaled the gradients by {reference['value']:.6g} at step {step}; this run did not"
        yield Finding("clipping-off", message, step)
    if reference and not run and kind in ("grad_norm", "clip_coef"):
        yield Finding("clipping-off", f"the reference clips its gradients at step {step}, and this run does not", step)
    run, reference = differences.first("lr", step) or (None, None)
    if run and reference:
        message = f"the learning rate at step {step} is {run['value']!r}, and {reference['value']!r} in the reference"
        yield Finding("lr-differs", message, step)


def _is_router(name: str, differences: Differences) -> bool:
    """A gated MLP has a `gate` too. A router's has experts beside it."""
    found = _ROUTER.fullmatch(name)
    names = pc.unique(differences.run["name"]).to_pylist() if found else ()
    return any(re.match(rf"{re.escape(found[1])}(local_|routed_)?experts\b", other) for other in names if found)


def _gradient_scaled(differences: Differences, step: int, ranks: int) -> Finding | None:
    wanted = (pc.field("step") == step) & (pc.field("kind") == "grad")
    ours, theirs = differences.run.filter(wanted), differences.reference.filter(wanted)
    partner = partners(ours, theirs)
    if not len(ours) or (partner < 0).any():
        return None
    after, before = ours["norm"].to_numpy(), theirs["norm"].to_numpy()[partner]
    if not before.sum() > 0:
        return None
    factor = after.sum() / before.sum()
    # Gradients that are zero but for rounding, such as a key bias's, do not follow the factor.
    if abs(factor - 1) < 0.02 or not np.allclose(after, factor * before, rtol=0.01, atol=1e-4 * after.max()):
        return None
    message = f"every gradient at step {step} is {factor:.4g} times the reference's"
    losses = differences.run.filter((pc.field("step") == step) & (pc.field("kind") == "loss"))
    counts = {"the world size": ranks, "the accumulation count": len(pc.unique(losses["name"]))}
    fitting = [
        f"{name}, {count}"
        for name, count in counts.items()
        if np.isclose([factor, 1 / factor], count, rtol=0.005).any()
    ]
    if fitting:
        message += f": a factor of {', or '.join(fitting)}, as when a sum and a mean are exchanged"
    return Finding("gradient-scaled", message, step)
