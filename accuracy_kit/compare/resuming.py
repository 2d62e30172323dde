"""Hold a run that was stopped and resumed against a straight one, and tell lost state from a later drift."""

import dataclasses
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.compare import compare
from accuracy_kit.compare.pairing import Differences, partners
from accuracy_kit.compare.result import Comparison, Finding
from accuracy_kit.compare.scope import Scope
from accuracy_kit.records.schema import AMP_SKIPPED, Record

_SAVED = {"weight": "the weights", "buffer": "the buffers", "optimizer": "the optimizer's state"}
_IMPLIED = {
    "input": "the data position",
    "rng": "a random generator",
    "compute_weight": "the compute weights",
    "lr": "the learning rate or its scheduler",
}


def until_the_stop(stopped: Record, straight: Record) -> Comparison:
    step = stopped.metadata.steps
    # Between the steps of its cadence, only a run that ends records its state.
    is_extra = (pc.field("step") == step) & pc.field("kind").isin(list(_SAVED))
    is_due = step % straight.metadata.profile.get("record", {}).get("every", 1) == 0
    stopped = stopped if is_due else dataclasses.replace(stopped, rows=stopped.rows.filter(~is_extra))
    result = compare(stopped, straight, Scope(steps=step))
    if not len(result.differences):
        return result
    message = "the runs differ before the stop, so they are not repeatable, or stopping changes the training"
    return _with([Finding("nondeterministic", message, result.differences[0].row["step"])], result)


def after_the_stop(resumed: Record, stopped: Record, straight: Record) -> Comparison:
    """The state that was loaded is held against the state that was saved, and the steps against the straight run's."""
    step = resumed.metadata.first_step
    is_state = (pc.field("step") == step) & pc.field("kind").isin([*_SAVED, "cast_weight"])
    saved = stopped.rows.filter(is_state & ~pc.starts_with(pc.field("name"), AMP_SKIPPED))
    expected = pa.concat_tables([saved, straight.rows.filter(pc.field("step") > step)])
    # A generator has rows once its process has drawn from it, which a resumed one may not have yet.
    sides = [
        dataclasses.replace(
            side, rows=rows.filter(pc.not_equal(rows["kind"], "rng").to_numpy() | (partners(rows, other) >= 0))
        )
        for side, rows, other in ((resumed, resumed.rows, expected), (straight, expected, resumed.rows))
    ]
    result = compare(
        sides[0], dataclasses.replace(sides[1], metadata=dataclasses.replace(straight.metadata, first_step=step))
    )
    return _with(list(_causes(result.differences, step)), result) if len(result.differences) else result


def _causes(differences: Differences, stop: int) -> Iterator[Finding]:
    first = differences[0].row
    lost = {kind: what for kind, what in _SAVED.items() if len(differences.indices(kind, stop))}
    after = next((int(step) for step in differences.steps if step > stop), stop)
    # A schedule's or a sampler's loss may show only some steps later. Once the weights differ, their copies do too.
    for kind, what in _IMPLIED.items():
        is_own_fault = kind != "compute_weight" or (after == stop + 1 and "weight" not in lost)
        if is_own_fault and len(differences.indices(kind, after)):
            lost[kind] = what
    for kind, what in lost.items():
        found = differences.first(kind, stop if kind in _SAVED else after)
        assert found is not None
        row = found.row
        yield Finding(
            "not-restored",
            f"the resume did not restore {what}: {kind} {row['name']} differs at step {row['step']}",
            row["step"],
        )
    if not lost:
        message = (
            f"all recorded state was restored, but the runs drift apart at step {first['step']}, in {first['kind']} "
            f"{first['name']}. Suspect state that is not recorded, such as a gradient scaler, a generator of the "
            "script's own or DDP's buckets, or nondeterminism, which --repeat shows"
        )
        yield Finding("resume-drift", message, first["step"])


def _with(findings: list[Finding], result: Comparison) -> Comparison:
    return dataclasses.replace(result, findings=[*findings, *result.findings])
