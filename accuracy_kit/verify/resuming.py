"""Hold a run that was stopped and resumed against a straight one, and tell lost state from its symptoms."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.pairing import Difference, Differences, equal_digests, partners, rows_of
from accuracy_kit.compare.result import Comparison, Finding
from accuracy_kit.compare.scope import Scope
from accuracy_kit.records.schema import AMP_SCALE, AMP_SKIPPED, Record
from accuracy_kit.verdicts import weigh

_SAVED = {"weight": "the weights", "buffer": "the buffers", "optimizer": "the optimizer's state"}
# These are `optimizer` rows that describe a step, so a process has none before its first.
_OF_THE_SCALER = pc.starts_with(pc.field("name"), AMP_SKIPPED) | pc.starts_with(pc.field("name"), AMP_SCALE)
_SYMPTOMS = ("input-differs", "lr-differs", "gradient-scaled", "router-gradient", "weight-changed")


def until_the_stop(stopped: Record, straight: Record) -> Comparison:
    step = stopped.metadata.steps
    # Between the steps of its cadence, only a run that ends records its state.
    is_due = step % straight.metadata.profile.get("record", {}).get("every", 1) == 0
    stopped = stopped if is_due else replace(stopped, rows=stopped.rows.filter(~_is_state_at(step)))
    message = "the runs differ before the stop, so they are not repeatable, or stopping changes the training"
    return as_repeat(weigh(*_as_done_by_both(stopped, straight), Scope(steps=step)), message)


def as_repeat(result: Comparison, message: str) -> Comparison:
    """Any difference is nondeterminism. `message` may name the first row's columns in braces."""
    if not len(result.differences):
        return result
    row = result.differences[0].row
    return replace(result, findings=[Finding("nondeterministic", message.format(**row), row["step"]), *result.findings])


def after_the_stop(resumed: Record, stopped: Record, straight: Record) -> Comparison:
    """The state that was loaded is held against the state that was saved, and the steps against the straight run's."""
    step = resumed.metadata.first_step
    later = straight.rows.filter(pc.field("step") > step)
    expected = pa.concat_tables([stopped.rows.filter(_is_state_at(step)), later])
    moved = _moved_before_saving(resumed.rows, expected, step)
    sides = []
    for side, rows, other in ((resumed, resumed.rows, expected), (straight, expected, resumed.rows)):
        # A generator has rows once its process has drawn from it, which a resumed one may not have yet.
        is_kept = pc.not_equal(rows["kind"], "rng").to_numpy() | (partners(rows, other) >= 0)
        kept = rows.filter(is_kept & (partners(rows, moved) < 0))
        sides.append(replace(side, rows=kept, metadata=replace(side.metadata, first_step=step)))
    result = weigh(*_as_done_by_both(*sides))
    if len(moved):
        more = f" (and {len(moved) - 1:,} more)" if len(moved) > 1 else ""
        note = (
            f"{moved['name'][0]}{more} came back otherwise than the update of step {step} left it, and is right when "
            "it is next recorded, as when a script clamps or averages before it saves"
        )
        result = replace(result, notes=[*result.notes, note])
    if not len(result.differences):
        return result
    causes = list(_lost_state(result.differences, step, straight))
    others = [finding for finding in result.findings if not causes or finding.code not in _SYMPTOMS]
    return replace(result, findings=[*(causes or [_drift(result.differences, moved)]), *others])


def _as_done_by_both(run: Record, reference: Record) -> tuple[Record, Record]:
    """The commands that stop and resume are meant to save, and may evaluate, where the straight one does not."""

    def shared(side: Record, other: Record) -> Record:
        is_kept = ~side.is_of("saved", "evaluation") | (partners(side.rows, other.rows) >= 0)
        return replace(side, rows=side.rows.filter(is_kept))

    return shared(run, reference), shared(reference, run)


def _is_state_at(step: int) -> pc.Expression:
    return (pc.field("step") == step) & pc.field("kind").isin([*_SAVED, "cast_weight"]) & ~_OF_THE_SCALER


def _moved_before_saving(resumed: pa.Table, expected: pa.Table, stop: int) -> pa.Table:
    """The stopped run recorded its state in the update, and may have changed it before it saved.

    Such a weight or buffer is known by having the straight run's bits the next time that it is recorded.
    """
    is_held = pc.field("kind").isin(["weight", "buffer"])
    ours, theirs = resumed.filter(is_held), expected.filter(is_held)
    partner = partners(ours, theirs)
    is_same, steps = equal_digests(ours, theirs, partner), ours["step"].to_numpy()
    loaded = ours.filter((steps == stop) & (partner >= 0) & ~is_same)
    used = rows_of(expected, stop + 1, "compute_weight")
    is_right = equal_digests(loaded, used, partners(loaded, used, ("name", "rank")))
    if (steps > stop).any():
        right_next = ours.filter((steps == np.min(steps[steps > stop])) & is_same)
        is_right |= partners(loaded, right_next, ("kind", "name", "rank")) >= 0
    return loaded.filter(is_right)


def _lost_state(differences: Differences, stop: int, straight: Record) -> Iterator[Finding]:
    saved = {kind: found for kind in _SAVED if (found := differences.first(kind, stop))}
    for kind, found in saved.items():
        yield _not_restored(_SAVED[kind], found)
    # A schedule's, a scaler's or a sampler's loss may show only some steps later.
    step = next((int(step) for step in differences.steps if step > stop), stop + 1)
    if step == stop + 1 and "weight" not in saved and (used := differences.first("compute_weight", step)):
        yield _not_restored("the compute weights", used)
    yield from _generator_or_data(differences, step, straight, has_other_weights="weight" in saved)
    states = (differences[index] for index in differences.indices("optimizer", step))
    if scale := next((found for found in states if found.row["name"].startswith(AMP_SCALE)), None):
        yield _not_restored("the loss scale or its scaler", scale)
    if rate := differences.first("lr", step):
        yield _not_restored("the learning rate or its scheduler", rate)


def _generator_or_data(
    differences: Differences, step: int, straight: Record, has_other_weights: bool
) -> Iterator[Finding]:
    """Either can pass for the other: data may be drawn from a generator, and other data may take other draws."""
    inputs = [differences[index] for index in differences.indices("input", step)]
    generator = differences.first("rng", step) or (_generator_seen_later(differences, step) if inputs else None)
    is_reshaped = any(not run or not reference or run["shape"] != reference["shape"] for run, reference in inputs)
    repeated = _step_with_these(inputs, straight)
    if repeated is not None and not (generator and _is_rewound(generator, repeated - step, straight)):
        remark = f", and is the straight run's of step {repeated}"
        remark += f". The {generator.row['name']} generator differs too, which may follow from it" if generator else ""
        yield _not_restored("the data position", inputs[0], remark)
    elif generator and is_reshaped:
        remark = f", as does the {generator.row['name']} generator, and either may follow from the other"
        yield _not_restored("the data position or a random generator", inputs[0], remark)
    elif generator and inputs:
        remark = f". The input {inputs[0].row['name']} may differ because it is drawn from it, or for a second reason"
        yield _not_restored("a random generator", generator, remark)
    elif generator:
        yield _not_restored("a random generator", generator)
    elif inputs and not has_other_weights:  # or the inputs may be the model's own samples
        yield _not_restored("the data position, or other state that the data comes from", inputs[0])


def _generator_seen_later(differences: Differences, step: int) -> Difference | None:
    """One that only the data is drawn from has its first row a step late, since recording begins after the fetch."""
    seen = set(rows_of(differences.run, step, "rng")["name"].to_pylist())
    later = (differences[index] for index in differences.indices("rng", step + 1))
    return next((found for found in later if found.row["name"] not in seen), None)


def _step_with_these(inputs: list[Difference], straight: Record) -> int | None:
    """The step at which the straight run had all the inputs that differ."""
    wanted = {(run["name"], run["rank"], run["digest"]) for run, _ in inputs if run}
    rows = straight.of_kind("input", columns=("step", "name", "rank", "digest"))
    digests = pa.array([digest for *_, digest in wanted], pa.string())
    held = defaultdict(set)
    for row in rows.filter(pc.is_in(rows["digest"], digests)).to_pylist():
        held[row["step"]].add((row["name"], row["rank"], row["digest"]))
    return next((step for step, found in held.items() if found >= wanted), None)


def _is_rewound(generator: Difference, steps: int, straight: Record) -> bool:
    """Whether it is in the state that it had so many steps away. It would then draw the same data again."""
    row = generator.row
    return row["digest"] in rows_of(straight.rows, row["step"] + steps, "rng")["digest"].to_pylist()


def _not_restored(what: str, found: Difference, remark: str = "") -> Finding:
    (run, reference), row = found, found.row
    how = "differs" if run else "is missing"
    if run and reference and run["value"] is not None:
        how = f"is {run['value']!r} in place of {reference['value']!r}"
    message = f"the resume did not restore {what}: {row['kind']} {row['name']} {how} at step {row['step']}{remark}"
    return Finding("not-restored", message, row["step"])


def _drift(differences: Differences, moved: pa.Table) -> Finding:
    first = differences[0].row
    doubt = f", unless {moved['name'][0]} was wrong for one step" if len(moved) else ""
    message = (
        f"all recorded state was restored{doubt}, but the runs drift apart at step {first['step']}, in "
        f"{first['kind']} {first['name']}. Suspect state that is not recorded, such as a generator of the script's "
        "own or DDP's buckets, or nondeterminism, which --repeat shows"
    )
    return Finding("resume-drift", message, first["step"])
