"""Hold a log against another, or against a run."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from accuracy_kit.compare import earlier_formats
from accuracy_kit.compare.accounts import UNJUDGED, Sides
from accuracy_kit.compare.alignment import Aligned, named
from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.compare.naming import ignore_flag, is_ignored
from accuracy_kit.compare.pairing import Differences
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError, listed
from accuracy_kit.logs.alignment import lone_values, readings, values
from accuracy_kit.logs.formats import alignment_log
from accuracy_kit.logs.metric_names import Metric, is_occasional, own_name, plain
from accuracy_kit.logs.model import Chart, Charts, Values
from accuracy_kit.logs.precision import FP32
from accuracy_kit.logs.source import Curves, rows_of
from accuracy_kit.records import limits
from accuracy_kit.records.migrate import Unread
from accuracy_kit.records.schema import Record
from accuracy_kit.records.timings import has_a_word_of_timing


class _AlignedCurves(Aligned):
    def tolerated(self, differences: Differences, scope: Scope) -> np.ndarray:
        """Their rounding has been allowed for, so only what was asked for is left."""
        is_near = np.minimum(*differences.places) >= 0
        if not scope.tolerance:
            return is_near & False
        tables = zip((differences.run, differences.reference), differences.places, strict=True)
        is_near[is_near] = scope.tolerance.admits(*(rows["value"].to_numpy()[at[is_near]] for rows, at in tables))
        return is_near


def align(run: Record, reference: Record, scope: Scope, coverage: Coverage) -> Aligned:
    if isinstance(run, Curves) or isinstance(reference, Curves):
        return _align_curves((run, reference), _respelled(scope, run, reference), coverage)
    # A log's names come from its lines' positions, so they are settled first.
    logs = [alignment_log.of_run(side) if side.metadata.is_run else side for side in (run, reference)]
    micro_batches = max(log.metadata.micro_batches for log in logs)
    ours, theirs = (alignment_log.regrouped(log, micro_batches) for log in logs)
    coverage.omit_between(Ground.not_held, "a run's rows other than losses", (run, reference), (ours, theirs))
    chosen, has_run = named(ours, theirs, scope, coverage), run.metadata.is_run or reference.metadata.is_run
    notes = ["a log holds per-token and final losses, and nothing else of a run"] * has_run
    return replace(chosen, notes=[*notes, *chosen.notes])


def _respelled(scope: Scope, *sides: Record) -> Scope:
    """--ignore also takes a label as its file spells it, unless that is another metric's name."""
    names = [name for side in sides if isinstance(side, Curves) for _, name in side.chart.curves]
    idle = [glob for glob in scope.ignore if "[" not in glob and not any(is_ignored(name, [glob]) for name in names)]
    # Without its prefix, train/* would match every name.
    respelled = [plain(glob) if "*" in glob or "?" in glob else own_name(glob) for glob in idle]
    return replace(scope, ignore=[*scope.ignore, *respelled])


def _as_read_by_both(sides: Sides, coverage: Coverage, notes: list[str]) -> Sides:
    """Against an earlier release's baseline, leave out the metrics that it did not read."""
    for place in (0, 1):
        new, old = sides[place], sides[1 - place]
        unread = earlier_formats.unread_by(old, new)
        if not (unread and isinstance(new, Curves) and isinstance(old, Curves)):
            continue
        if labels := sorted(new.book.texts):
            notes.append(f"not compared, since {old.path} was made without text: {listed(labels)}")
        names = []
        for kind, name in (key for key, own in new.chart.curves.items() if own.values and key not in old.chart.curves):
            is_field = kind == "buffer" or name.startswith(("eval_", "test_"))
            if (Unread.metrics in unread and has_a_word_of_timing(name)) or (Unread.fields in unread and is_field):
                names.append(name)
        sides = earlier_formats.without_unread(sides, place, names, names, coverage, notes)
    return sides


def _align_curves(sides: Sides, scope: Scope, coverage: Coverage) -> Aligned:
    chosen, notes = named(*sides, scope, coverage), list[str]()
    sides = _as_read_by_both(chosen.sides, coverage, notes)
    charts = readings.settled(sides, scope, notes)
    notes += readings.other_readings(charts, scope)
    ledgers = [lone_values.Ledger(charts, place, scope, coverage) for place in (0, 1)]
    asked = [_asked(*own, scope) for own in zip(sides, charts, ledgers, strict=True)]
    shared = [metric for metric in asked[0] if metric in asked[1]]
    kept = [
        {metric: own for metric, own in side.items() if metric in other or not ledger.omits_metric(metric, len(own))}
        for side, other, ledger in zip(asked, asked[::-1], ledgers, strict=True)
    ]
    try:
        lone_values.require_comparable(charts, asked, [*kept[0], *kept[1]], scope)
    except IncomparableError as error:
        raise IncomparableError(f"{error}{readings.doubt_on_origins(charts)}") from None
    if asked[0].keys() != asked[1].keys() or any(chart.is_run or chart.writer.is_freeform for chart in charts):
        notes.append(f"the two sides have in common: {listed([name for _, name in shared])}")
    lone_values.check_the_rest(sides, charts, scope, coverage)

    lone_steps: tuple[set[int], set[int]] = set(), set()
    for place, metric in itertools.product((0, 1), shared):
        lone = asked[place][metric].keys() - asked[1 - place][metric].keys()
        is_thinned = sides[1 - place].metadata.profile.get("record", {}).get("every", 1) > 1
        lone_steps[place].update(ledgers[place].omit_steps(metric, sorted(lone), is_thinned))
    pairs = {metric: values.paired(charts, metric, scope, coverage) for metric in shared}
    notes += _account_for_means(charts, pairs, scope, coverage)
    for metric, own in pairs.items():
        for curves, found in zip(kept, (own.ours, own.theirs), strict=True):
            curves[metric] = dict(zip(own.steps, found.tolist(), strict=True))
    steps = sorted({step for own in kept[0].values() for step in own})
    approximations = []
    for side, chart in zip(sides, charts, strict=True):
        if side.metadata.decimals is not None:
            approximations.append(f"{side.path} is rounded to {side.metadata.decimals} decimals")
        elif any(chart.curves[metric].precision not in (None, FP32) for metric in shared):
            approximations.append(f"{side.path} is rounded as printed")
    if not approximations and any(own.is_adjusted for own in pairs.values()):
        approximations.append("some values are means, or match only to FP32's precision")
    approximations += _steps_left_out(steps, lone_steps[0] | lone_steps[1], charts, scope)
    run, reference = (
        replace(side, rows=rows_of(own), metadata=replace(side.metadata, first_step=0, steps=scope.steps or steps[-1]))
        for side, own in zip(sides, kept, strict=True)
    )
    notes, approximations = list(dict.fromkeys([*notes, *chosen.notes])), list(dict.fromkeys(approximations))
    counts = len(lone_steps[0]), len(lone_steps[1])
    return _AlignedCurves(run, reference, notes, approximations, counts, chosen.ignored)


def _asked(side: Record, chart: Chart, ledger: lone_values.Ledger, scope: Scope) -> Values:
    """Return the values at the steps that were asked for, and book the side's other rows."""
    found: Values = {metric: curve.values for metric, curve in chart.curves.items()}
    if scope.steps or scope.from_step:
        found = {metric: {step: own[step] for step in values.steps_asked(own, scope)} for metric, own in found.items()}
    inside = shown = sum(map(len, found.values()))
    if chart.is_run:
        is_inside = (pc.field("step") >= (scope.from_step or 0)) & (pc.field("step") <= (scope.steps or limits.STEPS))
        inside = len(side.rows.select(["step"]).filter(is_inside))
    ledger.omit(Ground.asked, "--steps, --from-step", len(side.rows) - inside)
    ledger.omit(*lone_values.OF_A_RUN, inside - shown)
    return {metric: own for metric, own in found.items() if own}


def _account_for_means(
    charts: Charts, pairs: Mapping[Metric, values.Pairs], scope: Scope, coverage: Coverage
) -> list[str]:
    """Book the means that the other side cannot form, and return a note if there are any means."""
    paths = f"{charts[0].path} and {charts[1].path}"
    losses = [own for (kind, name), own in pairs.items() if kind == "loss" and not is_occasional(name)]
    last_loss = max((own.steps[-1] for own in losses if own.steps), default=0)
    last_unformed = max((own.unformed[-1] for own in pairs.values() if own.unformed), default=0)
    is_all_unformed = not any(own.steps for own in pairs.values())
    if last_unformed > last_loss and (values.is_asked("loss", scope) or is_all_unformed):
        raise IncomparableError(
            f"the losses of {paths} at step {last_unformed} cover different steps, because "
            "Megatron and Trainer log the mean since their previous line, and Megatron leaves out skipped steps. "
            "Log every step, or compare the rest, as with --only grad_norm."
        )
    for (kind, name), own in pairs.items():
        is_asked = values.is_asked(kind, scope)
        if own.unformed and is_asked:
            what = f"the means of {name} in {paths} cover different steps at step {own.unformed[0]}"
            coverage.doubt(what, f"Log both at the same steps, or leave it out with {ignore_flag(name)}")
        coverage.omit(*(UNJUDGED if is_asked else (Ground.asked, "--only")), len(own.unformed), len(own.unformed))
    ends = {step for chart in charts for step, means in chart.means.items() if means[0][0] < step}
    has_means = any(not ends.isdisjoint(own.steps) for own in losses)
    return ["a log's loss is the mean since its previous line, and is held against that mean"] * has_means


def _steps_left_out(steps: Sequence[int], lone: Collection[int], charts: Charts, scope: Scope) -> list[str]:
    """Say why some steps are not among the compared `steps`. The `lone` ones have values on one side only."""
    origin, strides, reasons = scope.from_step or 1, np.diff(steps), []
    for chart in charts:
        own = values.steps_asked(chart.steps, scope) or steps
        if own[0] - origin >= max(min(strides, default=1), chart.interval):
            reasons.append(f"{chart.path} starts at step {own[0]}, so earlier steps may differ")
        if max(own[-1], chart.end) < max(lone, default=0):
            reasons.append(f"{chart.path} ends at step {own[-1]}, so later steps may differ")
    has_holes = (strides > 1).any() or any(steps[0] <= step <= steps[-1] for step in lone)
    if has_holes or (not reasons and (lone or steps[0] > origin)):
        reasons.append("the steps are sampled, so those between may differ")
    return reasons
