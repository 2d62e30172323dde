"""Refuse two sides that have no loss in common, or of which one starts late, ends early or has a gap."""

import re
import shlex
from collections.abc import Collection, Iterable, Sequence

from accuracy_kit.compare.naming import is_ignored
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError, listed
from accuracy_kit.logs.alignment.values import is_asked, steps_asked
from accuracy_kit.logs.metric_names import LOSS, Metric
from accuracy_kit.logs.model import Chart, Charts, Values
from accuracy_kit.records import limits


def require_comparable(charts: Charts, asked: Sequence[Values], compared: Sequence[Metric], scope: Scope) -> None:
    ours, theirs = asked
    _require_as_long(charts, scope)
    for chart, other, own, others in zip(charts, charts[::-1], asked, asked[::-1], strict=True):
        # W&B's bounds differ from a value only if that is the mean of several.
        has_bounds = any(name.endswith(("__min", "__max")) for _, name in chart.curves)
        if has_bounds and chart.description != other.description:
            raise IncomparableError(
                f"the rows of {chart.path} sum up several steps or runs, so only a like export can be held against it. "
                "Export one run's full history, without grouping or smoothing."
            )
        if chart.writer.is_freeform:  # whose column may be blank throughout
            _require_no_gaps(chart, [metric for metric in others if metric not in own], scope)
    if not scope.only:
        _require_common_loss(charts, ours, theirs)
    wanted = [metric for metric in ours if metric in theirs and is_asked(metric[0], scope)]
    apart = [metric for metric in wanted if ours[metric].keys().isdisjoint(theirs[metric])]
    paths = f"{charts[0].path} and {charts[1].path}"
    if all(ours[metric].keys().isdisjoint(theirs.get(metric, ())) for metric in ours):
        raise IncomparableError(
            f"nothing to compare: {paths} have no metric at a step in common. "
            "Compare sources that recorded the same steps."
        )
    for chart, other in (charts, charts[::-1]):
        _require_no_gaps(chart, compared, scope)
        _require_early_start(chart, other, scope)
    # The other metrics cannot stand in for the loss.
    if LOSS in apart or (apart and apart == wanted):
        raise IncomparableError(
            f"nothing to compare: {paths} have no step in common for {listed([name for _, name in apart])}. "
            "Log both at the same steps."
        )


def _require_as_long(charts: Charts, scope: Scope) -> None:
    """A run that died early must not pass on the steps that it reached."""
    run, reference = charts
    wanted = scope.steps or max(run.end, reference.end)
    # Golden values are meant to end where they do, whereas a log ends wherever its training died.
    is_fixed = not scope.steps and not any(chart.writer.is_freeform for chart in charts)
    for chart in (run,) if is_fixed and any(chart.book.declares_end for chart in charts) else charts:
        if chart.reach < wanted:
            raise IncomparableError(
                f"{chart.path} is shorter: it has {chart.end} steps, and {wanted} are needed. Run all the "
                f"steps, or compare the common ones by giving `compare` the flag --steps {chart.end}."
            )


def _require_early_start(chart: Chart, other: Chart, scope: Scope) -> None:
    """In a fixed layout a late start is only a doubt, as long as it leaves half of the steps to compare."""
    leading = chart.leading and other.curves.get(chart.leading.metric)
    own, theirs = steps_asked(chart.steps, scope), steps_asked(leading.values if leading else other.steps, scope)
    if not own or not theirs or (chart.leading and not leading):
        return
    resumed_after = own[0] - chart.interval
    if resumed_after - theirs[0] + 1 > (0 if chart.writer.is_freeform else chart.end - resumed_after):
        raise IncomparableError(
            f"{chart.path} has no {chart.book.leading or 'value'} before step {own[0]}, and {other.path} starts at "
            f"step {theirs[0]}. If it was resumed there, say so with --from-step {own[0]}."
            + (f" If it has a line for every {own[0]} steps, give --log-every {own[0]}." if len(own) == 1 else "")
        )


def _require_no_gaps(chart: Chart, metrics: Iterable[Metric], scope: Scope) -> None:
    for curve in (chart.curves[metric] for metric in metrics if metric in chart.curves):
        is_wanted = is_asked(curve.kind, scope) and not is_ignored(curve.name, scope.ignore)
        for first, last in curve.gaps if is_wanted else ():
            if first <= (scope.steps or limits.STEPS) and last >= (scope.from_step or 1):
                steps = f"step {first}" if first == last else f"steps {first} to {last}"
                may_be_sampled = chart.interval == 1 and curve is chart.leading
                raise IncomparableError(
                    f"{chart.path} has no {curve.name} for {steps}, and neither its sampling nor a resume explains "
                    "the gap. Record those steps, or leave them out with --steps, --from-step or --ignore."
                    + " An empty cell or a null may stand for a NaN." * chart.writer.is_freeform
                    + " If it has a line for every Nth step, give --log-every N." * may_be_sampled
                )


def _require_common_loss(charts: Charts, ours: Collection[Metric], theirs: Collection[Metric]) -> None:
    """Without a plain loss, the other metrics must be the same or be able to show that they are not."""
    shared, is_alike = set(ours).intersection(theirs), charts[0].description == charts[1].description
    lossless = [(chart, own) for chart, own in zip(charts, (ours, theirs), strict=True) if LOSS not in own]
    nameless = [(chart, own) for chart, own in lossless if chart.writer.is_freeform]
    if nameless:
        is_enough = len(lossless) == len(charts) and shared and (is_alike or set(ours) == set(theirs))
    else:
        is_enough = is_alike or LOSS in shared or any(kind == "loss" for kind, _ in shared)
    if is_enough:
        return
    remedy = "Record the loss"
    if nameless and (names := sorted((name for _, name in nameless[0][1]), key=lambda name: "loss" not in name)):
        rule = shlex.quote(f"^{re.escape(names[0])}$=loss")
        remedy = f"{nameless[0][0].path} has {listed(names)}. Say which is the loss, as with --rename {rule}"
    raise IncomparableError(
        f"nothing to compare: {charts[0].path} and {charts[1].path} have no loss in common. {remedy}, "
        "or name other kinds with --only."
    )
