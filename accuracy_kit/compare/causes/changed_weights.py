"""Weights that something other than an optimizer changed, just where two runs part.

An optimizer's weights are recorded as the forward pass uses them. Frozen ones are recorded only after the update, so
their rows come after the losses and gradients that they spoil.
"""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.pairing import Difference, Differences, Row, rows_of
from accuracy_kit.compare.result import Finding
from accuracy_kit.records.schema import Metadata


class _Change(NamedTuple):
    place: int
    difference: Difference
    before: Row
    in_run: bool
    in_reference: bool


def changed_weights(differences: Differences, metadata: Metadata) -> tuple[list[Finding], list[str]]:
    """Causes and notes. It puts the differences first that come first in truth, whatever the order of their rows."""
    if not len(differences):
        return [], []
    step = int(differences.steps[0])
    last = last_step_with_weights(differences.run, before=step)
    if last is None or any(seen["code"] == "stale-weights" and seen["step"] == step for seen in metadata.observations):
        return [], []
    before = _weights(differences.run, last)
    has_other_inputs = bool(len(differences.effective("input", step)))
    used = list(_as_used(differences, step, before)) if last == step - 1 else []
    frozen = list(_without_gradients(differences, last, before))
    # What both sides change may follow from the step's own data, as a renormalised embedding or a codebook does.
    certain = [change for change in used if change.in_run != change.in_reference or not has_other_inputs]
    certain = certain or [change for change in frozen if change.in_run != change.in_reference]
    if certain:
        if not has_other_inputs and certain[0].difference.row["step"] == step:
            differences.lead_with([change.place for change in certain])
        return [Finding("weight-changed", _told(certain, last), step)], []
    if frozen and differences[0].row["kind"] != "weight":
        return [], [f"{_told(frozen, last)}. That may be the cause, or follow from the first difference"]
    return [], []


def last_step_with_weights(rows: pa.Table, before: int) -> int | None:
    steps = rows.select(["step", "kind"]).filter((pc.field("kind") == "weight") & (pc.field("step") < before))["step"]
    return pc.max(steps).as_py()


_ByName = dict[tuple[str, int | None], Row]


def _weights(rows: pa.Table, step: int) -> _ByName:
    kept = rows_of(rows, step, "weight").select(["name", "rank", "digest", "dtype"]).to_pylist()
    return {(row["name"], row["rank"]): row for row in kept}


def _like(row: Row, rows: _ByName) -> Row:
    """A rank's copy follows on from the one row that all ranks had while they agreed."""
    return rows.get((row["name"], row["rank"])) or rows.get((row["name"], None), {})


def _names(rows: pa.Table, step: int, kind: str) -> set[str]:
    return set(rows_of(rows, step, kind)["name"].to_pylist())


def _as_used(differences: Differences, step: int, before: _ByName) -> Iterator[_Change]:
    """A framework's rounded copy of a main weight is left to `stale-weights`."""
    copied = _names(differences.run, step - 1, "cast_weight")
    updated = [_weights(side, step) for side in differences.sides]
    for place in differences.indices("compute_weight", step):
        run, reference = found = differences[place]
        if not run or not reference or run["name"] in copied or not (old := _like(run, before)):
            continue
        in_run, in_reference = (row["digest"] != old["digest"] for row in (run, reference))
        # Where optimizers take turns, a forward pass may follow one of the step's own updates.
        pairs = zip((run, reference), updated, strict=True)
        is_updated = all(_like(row, rows).get("digest") == row["digest"] for row, rows in pairs)
        if not (in_run and in_reference and is_updated):
            yield _Change(int(place), found, old, in_run, in_reference)


def _without_gradients(differences: Differences, last: int, before: _ByName) -> Iterator[_Change]:
    """At the next step with weights, those that moved although no optimizer had a gradient for them."""
    if not (first := differences.first("weight")):
        return
    step, sides = first.row["step"], differences.sides
    trained = [_names(side, step, "clipped_grad") for side in sides]
    if last_step_with_weights(differences.run, before=step) != last or not all(trained):
        return
    if step > last + 1:  # any weight that an optimizer holds may have had a gradient in the steps between
        held = _names(differences.run, last + 1, "compute_weight")
        if not held:
            return
        trained = [names | held for names in trained]
    for place in differences.indices("weight", step):
        run, reference = found = differences[place]
        if run and reference and (old := _like(run, before)):
            in_run, in_reference = (
                row["name"] not in names and row["digest"] != old["digest"]
                for row, names in zip((run, reference), trained, strict=True)
            )
            if in_run or in_reference:
                yield _Change(int(place), found, old, in_run, in_reference)


def _told(changes: list[_Change], last: int) -> str:
    first = changes[0]
    alike = {change.difference.row["name"] for change in changes if change[3:] == first[3:]}
    row = (first.difference.run if first.in_run else first.difference.reference) or {}
    name = f"{row['name']} (and {len(alike) - 1:,} more)" if len(alike) > 1 else row["name"]
    how = "changed" if row["dtype"] == first.before["dtype"] else f"went from {first.before['dtype']} to {row['dtype']}"
    start = f"the update of step {last}" if last else "the start"
    if row["kind"] == "compute_weight":
        when = f"between {start} and the forward pass of step {row['step']}"
    else:
        when = f"with no gradient, between {start} and the end of step {row['step']}"
    return on_which_side(f"{name} {how} {when}", first.in_run, first.in_reference)


def on_which_side(change: str, in_run: bool, in_reference: bool) -> str:
    if in_run == in_reference:
        return f"{change}, to other values than in the reference"
    if in_run:
        return f"{change}, which it did not in the reference"
    return f"in the reference, {change}, which it did not in this run"
