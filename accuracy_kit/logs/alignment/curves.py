"""Align a log's curves with another's, or with a run's."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from accuracy_kit.compare.accounts import UNJUDGED, Sides
from accuracy_kit.compare.alignment import Aligned
from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.compare.naming import ignore_flag
from accuracy_kit.compare.pairing import Differences
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError, listed
from accuracy_kit.logs.alignment import extents, lone_values, readings, values
from accuracy_kit.logs.metric_names import Metric, is_occasional
from accuracy_kit.logs.model import Chart, Charts, Values
from accuracy_kit.logs.precision import FP32
from accuracy_kit.logs.source import rows_of
from accuracy_kit.records import limits
from accuracy_kit.records.schema import Record


class _AlignedCurves(Aligned):
    def tolerated(self, differences: Differences, scope: Scope) -> np.ndarray:
        """Their rounding has been allowed for, so only what was asked for is left."""
        is_near = np.minimum(*differences.places) >= 0
        if not scope.tolerance:
            return is_near & False
        tables = zip((differences.run, differences.reference), differences.places, strict=True)
        is_near[is_near] = scope.tolerance.admits(*(rows["value"].to_numpy()[at[is_near]] for rows, at in tables))
        return is_near


def align(sides: Sides, scope: Scope, coverage: Coverage) -> Aligned:
    notes: list[str] = []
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
        extents.require_comparable(charts, asked, [*kept[0], *kept[1]], scope)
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
        for side, found in zip(kept, (own.ours, own.theirs), strict=True):
            side[metric] = dict(zip(own.steps, found.tolist(), strict=True))
    steps = sorted({step for own in kept[0].values() for step in own})
    approximations = [line for own in zip(sides, charts, strict=True) for line in _rounding(*own, shared)]
    if not approximations and any(own.is_adjusted for own in pairs.values()):
        approximations.append("some values are means, or match only to FP32's precision")
    approximations += _steps_left_out(steps, lone_steps[0] | lone_steps[1], charts, scope)
    run, reference = (
        replace(side, rows=rows_of(own), metadata=replace(side.metadata, first_step=0, steps=scope.steps or steps[-1]))
        for side, own in zip(sides, kept, strict=True)
    )
    notes, approximations = list(dict.fromkeys(notes)), list(dict.fromkeys(approximations))
    return _AlignedCurves(run, reference, notes, approximations, (len(lone_steps[0]), len(lone_steps[1])))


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


def _rounding(side: Record, chart: Chart, metrics: Collection[Metric]) -> list[str]:
    if side.metadata.decimals is not None:
        return [f"{side.path} is rounded to {side.metadata.decimals} decimals"]
    is_rounded = any(chart.curves[metric].precision not in (None, FP32) for metric in metrics)
    return [f"{side.path} is rounded as printed"] * is_rounded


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
