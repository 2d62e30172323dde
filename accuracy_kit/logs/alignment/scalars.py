"""Align printed scalars, such as golden values or a loss file, with others or with a run."""

import dataclasses
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.accounts import Sides
from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.compare.pairing import partners
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError, listed
from accuracy_kit.logs.alignment import logs, lone_values, printed_values
from accuracy_kit.logs.alignment.step_losses import StepLosses
from accuracy_kit.logs.scalars import Curve, digest_of, gaps_in
from accuracy_kit.logs.source import Curves
from accuracy_kit.logs.traits import FP32, Gap, StepLoss, traits_of
from accuracy_kit.records import limits
from accuracy_kit.records.schema import LOGGED_RATE, PRINTED, SCHEMA, Record

_METRIC = ("kind", "name")
_POINT = ("step", "kind", "name")
_PRINTED_RATE = "group.0"


class Common(NamedTuple):
    run: Record
    reference: Record
    notes: list[str]
    approximations: list[str]
    lone_steps: tuple[int, int]
    """How many steps only the run recorded, and how many only the reference."""


def in_common(run: Record, reference: Record, scope: Scope, coverage: Coverage) -> Common:
    try:
        return _in_common(run, reference, scope, coverage)
    except IncomparableError as error:
        if "--shift" in str(error) or not (doubt := logs.doubt_on_origins((run, reference), scope)):
            raise
        raise IncomparableError(f"{error}{doubt}") from None


def _in_common(run: Record, reference: Record, scope: Scope, coverage: Coverage) -> Common:
    within = (pc.field("step") >= (scope.from_step or 0)) & (pc.field("step") <= (scope.steps or limits.STEPS))
    has_own_metrics = any(traits_of(side).logging for side in (run, reference))
    is_from_log = has_own_metrics or any(traits_of(side).formats or _has_logged_rate(side) for side in (run, reference))
    # A mean may reach back before --from-step.
    needed = pc.field("step") <= (scope.steps or limits.STEPS) if is_from_log else within
    notes: list[str] = []
    if has_own_metrics:
        given = run, reference
        (run, reference), notes = logs.settled(given, scope)
        coverage.omit_between(Ground.asked, "--shift, --next-rate", given, (run, reference))
        notes += logs.other_readings((run, reference), scope, partial(_agree, needed, scope))
    (all_ours, our_losses), (all_theirs, their_losses) = _both_scalars((run, reference), needed, scope)
    notes += [losses.note for losses in (our_losses, their_losses) if losses]
    ours, theirs = all_ours.filter(within), all_theirs.filter(within)
    ledgers = [lone_values.Ledger((run, reference), place, scope, coverage) for place in (0, 1)]
    for ledger, side, rows in zip(ledgers, (run, reference), (ours, theirs), strict=True):
        asked = len(side.rows.select(["step"]).filter(within))
        ledger.omit(Ground.asked, "--steps, --from-step", len(side.rows) - asked)
        ledger.omit(Ground.not_held, "what a run records and the log does not show", asked - len(rows))
    _require_as_long(run, reference, scope)
    blanks = [_blank_metrics(run, ours, theirs), _blank_metrics(reference, theirs, ours)]
    for side, blank in zip((run, reference), blanks, strict=True):
        if blank:
            _require_no_gaps(side, blank, scope)
    is_lone = [~_has_partner(ours, theirs, _METRIC), ~_has_partner(theirs, ours, _METRIC)]
    if has_own_metrics or set(traits_of(run).kinds or ()) != set(traits_of(reference).kinds or ()):
        common = ours.filter(~is_lone[0])
        if not scope.only:
            _require_common_loss(run, reference, common)
        notes.append(f"the two sides have in common: {', '.join(pc.unique(common['name']).to_pylist()) or 'nothing'}")
    shared = {(row["kind"], row["name"]) for row in ours.filter(~is_lone[0]).select(_METRIC).to_pylist()}
    ours, theirs = ledgers[0].without_metrics(ours, is_lone[0]), ledgers[1].without_metrics(theirs, is_lone[1])
    if not _has_partner(ours, theirs, _POINT).any():
        raise IncomparableError(
            f"nothing to compare: {run.path} and {reference.path} have no metric at a step in common. "
            "Compare sources that recorded the same steps."
        )
    metrics = {(row["kind"], row["name"]) for rows in (ours, theirs) for row in rows.select(_METRIC).to_pylist()}
    for side, other in ((run, reference), (reference, run)):
        if isinstance(side, Curves):
            _require_no_gaps(side, metrics, scope)
        if not traits_of(side).logging:
            _require_early_start(side, other, scope)
    if has_own_metrics:
        # The rates that --next-rate moved are meant to be at other steps.
        unmoved = [metric for metric in shared if metric[0] != "lr" or not scope.next_rate]
        logs.require_same_extent((run, reference), sorted(unmoved), scope)
        logs.check_overall_loss((run, reference), scope, coverage)
    lone_values.check_the_rest((run, reference), scope, coverage)

    our_rows, our_lone_steps = _at_common_steps(ours, theirs, ledgers[0])
    their_rows, their_lone_steps = _at_common_steps(theirs, ours, ledgers[1])
    our_side = printed_values.Side(run, all_ours, scope, our_losses)
    their_side = printed_values.Side(reference, all_theirs, scope, their_losses)
    printed_values.require_precision(our_side, their_side, scope, coverage)
    approximations = [
        f"{side.path} is rounded to {side.metadata.decimals} decimals"
        for side in (run, reference)
        if side.metadata.decimals is not None
    ]
    if is_from_log:
        approximations += [
            f"{side.path} is rounded as printed" for side in (run, reference) if _is_rounded(side, metrics, scope)
        ]
        our_rows, their_rows, remarks, is_rounded = printed_values.reconciled(
            our_side, our_rows, their_side, their_rows, scope, coverage
        )
        notes += remarks
        if has_own_metrics and is_rounded and not approximations:
            approximations.append("some values are means, or match only to FP32's precision")
        if has_own_metrics:
            _require_paired(run, reference, shared, our_rows, scope)
        run, reference = _as_unrounded(run), _as_unrounded(reference)
    steps = np.unique(our_rows["step"].to_numpy())
    sides = [(run, ours), (reference, theirs)]
    approximations += _steps_left_out(steps, np.union1d(our_lone_steps, their_lone_steps), sides, scope)
    last_step = scope.steps or int(steps[-1])
    return Common(
        _with_rows(run, our_rows, last_step),
        _with_rows(reference, their_rows, last_step),
        list(dict.fromkeys(notes)),
        list(dict.fromkeys(approximations)),
        (len(our_lone_steps), len(their_lone_steps)),
    )


def _agree(needed: pc.Expression, scope: Scope, sides: Sides, metric: tuple[str, str]) -> bool | None:
    ours, theirs = (
        printed_values.Side(side, rows.filter(pc.field("name") == metric[1]), scope, losses)
        for side, (rows, losses) in zip(sides, _both_scalars(sides, needed, scope), strict=True)
    )
    return printed_values.agree(ours, theirs, metric, scope)


def _blank_metrics(record: Record, rows: pa.Table, other: pa.Table) -> set[tuple[str, str]]:
    """Return the metrics whose column in a log is empty throughout, while the other side has values."""
    gaps = traits_of(record).gaps if traits_of(record).logging else None
    missing = set(other["name"].unique().to_pylist()) - set(rows["name"].unique().to_pylist())
    return {(kind, name) for kind, name, *_ in gaps or () if name in missing}


def _is_rounded(record: Record, metrics: Collection[tuple[str, str]], scope: Scope) -> bool:
    """Tell whether any metric that is compared was cut to decimal places."""
    traits, names = traits_of(record), {name for _, name in metrics}
    is_any = not traits.logging or bool(scope.rename)  # a format has the name from before any --rename
    return any(form != FP32 and (is_any or name in names) for name, form in traits.formats.items())


def _require_common_loss(run: Record, reference: Record, common: pa.Table) -> None:
    """Only two logs that have the same metrics are compared unasked if none is the loss."""
    sides = (run, reference)
    with_logs = [side for side in sides if traits_of(side).logging]
    lossless = [side for side in with_logs if "loss" not in _names(side)]
    has_loss = "loss" in common["name" if with_logs else "kind"].to_pylist()
    if has_loss or (len(lossless) == len(sides) and _names(run) == _names(reference)):
        return
    remedy = "Record the loss"
    if lossless and (names := sorted(_names(lossless[0]))):
        rule = shlex.quote(f"^{re.escape(names[0])}$=loss")
        remedy = f"{lossless[0].path} has {listed(names)}. Say which is the loss, as with --rename {rule}"
    raise IncomparableError(
        f"nothing to compare: {run.path} and {reference.path} have no loss in common. {remedy}, "
        "or name other kinds with --only."
    )


def _require_paired(
    run: Record, reference: Record, metrics: Collection[tuple[str, str]], paired: pa.Table, scope: Scope
) -> None:
    """Both sides may have a metric, but never at one step. The others cannot stand in for the loss."""
    found = set(pc.unique(paired["name"]).to_pylist())
    wanted = {name for kind, name in metrics if kind in (scope.only or [kind])}
    names = sorted(wanted - found)
    if "loss" in names or not found or (names and not wanted & found):
        raise IncomparableError(
            f"nothing to compare: {run.path} and {reference.path} have no step in common for "
            f"{listed(names) or 'any metric'}. Log both at the same steps."
        )


def _names(record: Record) -> set[str]:
    return set(pc.unique(record.rows["name"]).to_pylist())


def _steps_left_out(
    steps: np.ndarray, lone: np.ndarray, sides: Sequence[tuple[Record, pa.Table]], scope: Scope
) -> list[str]:
    """Say why some steps are not among the compared `steps`. The `lone` ones have values on one side only."""
    origin, strides = scope.from_step or 1, np.diff(steps)
    reasons = []
    for side, rows in sides:
        first, last = (end.as_py() for end in pc.min_max(rows["step"]).values())
        if first - origin >= min(strides, default=1):
            reasons.append(f"{side.path} starts at step {first}, so earlier steps may differ")
        if last < lone.max(initial=0) and side.metadata.steps < lone.max():
            reasons.append(f"{side.path} ends at step {last}, so later steps may differ")
    has_holes = (strides > 1).any() or ((lone >= steps[0]) & (lone <= steps[-1])).any()
    if has_holes or (not reasons and (len(lone) or steps[0] > origin)):
        reasons.append("the steps are sampled, so those between may differ")
    return reasons


def _at_common_steps(rows: pa.Table, other: pa.Table, ledger: lone_values.Ledger) -> tuple[pa.Table, np.ndarray]:
    """Also give the steps that are dropped. A metric that the other side lacks altogether stays, as a divergence."""
    is_lone = ~_has_partner(rows, other, _POINT) & _has_partner(rows, other, _METRIC)
    return ledger.without_steps(rows, is_lone), np.unique(rows["step"].filter(is_lone).to_numpy())


def _as_unrounded(record: Record) -> Record:
    """Its rounding has been allowed for, and must not be admitted a second time."""
    return dataclasses.replace(record, metadata=dataclasses.replace(record.metadata, decimals=None))


def _with_rows(record: Record, rows: pa.Table, last_step: int) -> Record:
    metadata = dataclasses.replace(record.metadata, first_step=0, steps=last_step)
    return dataclasses.replace(record, rows=rows, metadata=metadata)


def _require_as_long(run: Record, reference: Record, scope: Scope) -> None:
    """A run that died early must not pass on the steps that it reached."""
    traits = [traits_of(side) for side in (run, reference)]
    either_may_be_cut = all(isinstance(side, Curves) and not traits_of(side).declares_end for side in (run, reference))
    wanted = scope.steps or max(run.metadata.steps, reference.metadata.steps)
    # A log ends wherever its training died.
    is_against_log = bool(traits_of(reference).formats) or any(own.logging for own in traits)
    for side in (run, reference) if scope.steps or either_may_be_cut or is_against_log else (run,):
        if logs.reach(side) < wanted:
            raise IncomparableError(
                f"{side.path} is shorter: it has {side.metadata.steps} steps, and {wanted} are needed. Run all the "
                f"steps, or compare the common ones by giving `compare` the flag --steps {side.metadata.steps}."
            )


def _require_no_gaps(record: Record, metrics: Collection[tuple[str, str]], scope: Scope) -> None:
    gaps = traits_of(record).gaps
    for kind, name, first, last in _evident_gaps(record) if gaps is None else gaps:
        # A gap has the name from before any --rename.
        is_compared = (kind, name) in metrics or bool(scope.rename)
        is_ignored = any(fnmatchcase(name, glob) for glob in scope.ignore)
        is_in_steps = first <= (scope.steps or limits.STEPS) and last >= (scope.from_step or 1)
        if is_compared and is_in_steps and not is_ignored and kind in (scope.only or [kind]):
            log = traits_of(record).logging
            may_be_sampled = log and log.interval == 1 and name == log.leading
            steps = f"step {first}" if first == last else f"steps {first} to {last}"
            raise IncomparableError(
                f"{record.path} has no {name} for {steps}, and neither its sampling nor a resume explains the gap. "
                "Record those steps, or leave them out with --steps, --from-step or --ignore."
                + (" An empty cell or a null may stand for a NaN." if log else "")
                + (" If it has a line for every Nth step, give --log-every N." if may_be_sampled else "")
            )


def _evident_gaps(record: Record) -> list[Gap]:
    """A record that does not state its gaps is taken to be sampled wherever its steps are even."""
    by_metric: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    for row in record.rows.select([*_POINT, "value"]).to_pylist():
        by_metric[row["kind"], row["name"]][row["step"]] = row["value"]
    return list(gaps_in([Curve(values, *metric) for metric, values in by_metric.items()]))


def _require_early_start(record: Record, other: Record, scope: Scope) -> None:
    """A late start passes for a resume unasked only while it leaves half of the steps to compare."""
    steps = np.unique(record.rows["step"].to_numpy())
    interval = min(np.diff(steps), default=1)
    resumed_after = steps[0] - interval
    origin = max(pc.min(other.rows["step"]).as_py(), scope.from_step or 1)
    if resumed_after - origin + 1 > record.metadata.steps - resumed_after:
        raise IncomparableError(
            f"{record.path} has no value before step {steps[0]}, so most steps of {other.path} would go unchecked. "
            f"If it was resumed there, say so with --from-step {steps[0]}."
        )


def _has_partner(table: pa.Table, other: pa.Table, key: Sequence[str]) -> np.ndarray:
    return partners(table, other.select(key).group_by(key).aggregate([]), key) >= 0


def _both_scalars(sides: Sides, within: pc.Expression, scope: Scope) -> list[tuple[pa.Table, StepLosses | None]]:
    return [_scalars(side, other, within, scope) for side, other in (sides, sides[::-1])]


def _scalars(record: Record, other: Record, within: pc.Expression, scope: Scope) -> tuple[pa.Table, StepLosses | None]:
    """Return the rows as a printed source holds them, with one FP64 value for each step and name.

    It also returns the losses that each step's was formed from, if there were several.
    """
    if isinstance(record, Curves):
        return record.rows.filter(within), None
    rows = record.of_kind(*pc.unique(other.rows["kind"]).to_pylist()).filter(within & pc.field("value").is_valid())
    losses = rows.filter(pc.field("kind") == "loss")
    has_one_loss = len(pc.unique(losses["step"])) == len(losses)
    formed = None
    if not has_one_loss and not _are_named_losses(losses):
        if traits_of(other).logging and "loss" not in (scope.only or ["loss"]):
            rows = rows.filter(pc.field("kind") != "loss")
        else:
            formed = _step_losses(record, other, losses, scope)
            _, firsts = np.unique(losses["step"].to_numpy(), return_index=True)
            rows = pa.concat_tables([losses.take(firsts), rows.filter(pc.field("kind") != "loss")])
    if _has_logged_rate(record):
        rows = rows.filter((pc.field("kind") != "lr") | (pc.field("name") != _PRINTED_RATE))
    scalars = rows.to_pylist()
    for row in scalars:
        if formed and row["kind"] == "loss":
            row.update(name="loss", value=formed.mean([row["step"]])[0])
        row.update(rank=None, dtype=PRINTED, digest=digest_of(row["value"]))
        if row["kind"] == "loss" and has_one_loss:
            row["name"] = "loss"
        elif (row["kind"], row["name"]) == ("lr", LOGGED_RATE):
            row["name"] = _PRINTED_RATE
    return pa.Table.from_pylist(scalars, SCHEMA), formed


def _step_losses(record: Record, other: Record, losses: pa.Table, scope: Scope) -> StepLosses:
    log = traits_of(other).logging
    rule = log and (scope.step_loss or log.step_loss)
    if rule and (formed := StepLosses(losses, StepLoss(rule))).can_be_formed:
        return formed
    remedy = "Record the step's loss once, as in recorder.record_values('loss', 'loss', loss)"
    if log and StepLosses(losses, StepLoss.sum).can_be_formed:
        remedy = "If the log's is their sum, averaged over any ranks, give `compare` the flag --step-loss sum"
        remedy += ", and if it is added over them, as in torchtitan, --step-loss total"
        if StepLosses(losses, StepLoss.last).can_be_formed:
            remedy += ". If it is the last micro-batch's, as in Lightning, give --step-loss last"
    raise IncomparableError(
        f"{record.path} has a loss for each rank or micro-batch, and {other.path} has one for each step. {remedy}."
    )


def _has_logged_rate(record: Record) -> bool:
    """Tell whether it is a run that recorded the values which its framework passed to the log."""
    rates = record.of_kind("lr", columns=["name"])
    return record.metadata.is_run and LOGGED_RATE in pc.unique(rates["name"]).to_pylist()


def _are_named_losses(losses: pa.Table) -> bool:
    """Tell whether they are the step's own loss and others beside it, and not those of ranks or micro-batches."""
    names = set(losses["name"].to_pylist())
    is_repeated = any(re.search(r"#\d+$", name) for name in names)  # as a step numbers its second use of a name
    return "loss" in names and not is_repeated and losses["rank"].null_count == len(losses)
