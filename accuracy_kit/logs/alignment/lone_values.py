"""Book or refuse what only one side of a comparison with a log has: metrics, steps, text and counters."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from accuracy_kit.compare.accounts import UNJUDGED, Sides
from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.compare.naming import ignore_flag, is_ignored
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError, listed
from accuracy_kit.logs.alignment.readings import logs_rates_ahead
from accuracy_kit.logs.alignment.values import is_asked, steps_asked
from accuracy_kit.logs.metric_names import GRAD_NORM, LOSS, RATE, SKIPPED, Metric, is_occasional
from accuracy_kit.logs.model import Chart, Charts, Spacing, Values
from accuracy_kit.logs.precision import places
from accuracy_kit.records import limits

OF_A_RUN = Ground.not_held, "what a run records and the log does not show"
_HALF_A_FOURTH_DIGIT = 5e-4  # Trainer prints four digits, and drops trailing zeros
_SUMS_ROUNDING = 1e-6  # it adds in FP32 between lines, so its total depends on logging_steps

_Booking = tuple[Ground, str]


class Ledger:
    """For the values of one side that have no partner on the other."""

    def __init__(self, charts: Charts, place: int, scope: Scope, coverage: Coverage) -> None:
        self._side, self._other = charts[place], charts[1 - place]
        self._place, self._scope, self._coverage = place, scope, coverage
        self._is_alike = self._side.description == self._other.description
        self._are_rates_moved = logs_rates_ahead(*charts) or logs_rates_ahead(*charts[::-1])
        self._has_step = set(self._other.steps)
        self._doubted: set[str] = set()

    def omit(self, ground: Ground, what: str, count: int) -> None:
        self._coverage.omit(ground, what, *((0, count) if self._place else (count, 0)))

    def omits_metric(self, metric: Metric, count: int) -> bool:
        """Between files of one format, it stays as a difference."""
        (kind, name), other = metric, self._other
        if other.is_run:
            has_a_place = metric in (GRAD_NORM, RATE)
        else:
            has_a_place = kind in other.writer.kinds and is_ignored(name, other.writer.metrics or ["*"])
        if not is_asked(kind, self._scope):
            booking = Ground.asked, "--only"
        elif self._side.is_run:
            booking = OF_A_RUN
        elif self._is_alike:
            return False
        elif not has_a_place or metric == SKIPPED:
            booking = Ground.not_held, f"metrics that {other.description} has no place for"
        else:
            booking = self._doubt(name, name, "Log it on both sides, or leave it out with {}", name)
        self.omit(*booking, count)
        return True

    def omit_steps(self, metric: Metric, steps: Sequence[int], is_thinned: bool) -> Sequence[int]:
        """Return those that the report counts. `is_thinned` says that the other side records only some steps."""
        if metric[0] == "lr" and self._are_rates_moved:
            self.omit(Ground.not_held, "rates of steps for which the other side shows none", len(steps))
            return []
        for booking, count in Counter(self._of_step(*metric, step, is_thinned) for step in steps).items():
            self.omit(*booking, count)
        return steps

    def _of_step(self, kind: str, name: str, step: int, is_thinned: bool) -> _Booking:
        other, of_run, missing = self._other, self._side.is_run, f"{name} for step {step}"
        if not is_asked(kind, self._scope):
            return Ground.asked, "--only"
        if is_thinned:
            return Ground.asked, "record.every"
        if other.is_run:
            return self._doubt(name, missing, "Leave it out with --steps, --from-step or {}", name)
        is_due = step in self._has_step and not of_run and (self._is_alike or other.writer.is_freeform)
        if is_due or not other.steps or (is_occasional(name) and not of_run):
            return self._doubt(name, missing, "Give whole logs, or leave it out with {}", name)
        first = other.steps[0]
        if step < first and first - (self._scope.from_step or 1) >= other.interval:
            return self._doubt("start", missing, f"If it was resumed, say so with --from-step {first}")
        if step > other.reach:
            return self._doubt("end", missing, f"Compare the common steps with --steps {other.end}")
        # The checks for gaps have held it to its sampling. Even strides alone may be lost lines.
        book = other.book
        if book.spacing != Spacing.uneven and (of_run or book.spacing == "stated" or book.declares_end or other.means):
            return Ground.not_held, "steps between those that the other side logs"
        if (book.options.log_every or 0) >= other.interval:
            return Ground.asked, "--log-every"
        remedy = f"If it is sampled, say so with --log-every {other.interval}"
        if other.writer.is_dashboard:
            remedy += ". If it has W&B's own Step, which counts calls, export with the trainer's step as the x-axis"
        return self._doubt("sampling", missing, remedy)

    def _doubt(self, subject: str, what: str, remedy: str, name: str = "") -> _Booking:
        if subject not in self._doubted:
            self._doubted.add(subject)
            what = f"{self._other.path} has no {what}, which {self._side.path} has"
            self._coverage.doubt(what, remedy.format(ignore_flag(name)))
        return UNJUDGED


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


def check_the_rest(sides: Sides, charts: Charts, scope: Scope, coverage: Coverage) -> None:
    """A log's text and counters have no rows. They may hold places and times, so a difference is only a doubt."""
    (ours, theirs), paths = (chart.book for chart in charts), f"{charts[0].path} and {charts[1].path}"
    is_alike = charts[0].description == charts[1].description
    if ours.abandoned != theirs.abandoned and not is_ignored("abandoned", scope.ignore):
        what = f"{paths} differ in the values that a restart abandoned, and then wrote otherwise"
        coverage.doubt(what, "To judge only the last value of each step, give --ignore abandoned")
    if is_asked("loss", scope) and not (scope.steps or scope.from_step or is_ignored("train_loss", scope.ignore)):
        _check_overall_loss(charts, paths, is_alike, scope, coverage)
    if scope.only or any(side.metadata.is_run or side.metadata.unread for side in sides):
        return
    compared = [(ours.texts, theirs.texts)] * (is_alike or ours.writer.metrics is theirs.writer.metrics is None)
    # Releases of one tool that round their losses otherwise round their epochs otherwise too.
    counts_alike = ours.formats.get("loss") == theirs.formats.get("loss") and charts[0].steps == charts[1].steps
    is_whole = not (scope.steps or scope.from_step) and (ours.options.shift or 0) == (theirs.options.shift or 0)
    compared += [(ours.counters, theirs.counters)] * (is_alike and is_whole and counts_alike)
    for label in sorted({label for one, other in compared for label, _ in one.items() ^ other.items()}):
        if not is_ignored(label, scope.ignore):
            remedy = f"If that is no result, leave it out with {ignore_flag(label)}"
            coverage.doubt(f"{paths} differ in their {label}", remedy)


def _check_overall_loss(charts: Charts, paths: str, is_alike: bool, scope: Scope, coverage: Coverage) -> None:
    """Trainer's closing train_loss is all that shows the steps after its last line. A resume changes it too."""
    texts = [chart.book.overall_loss for chart in charts if chart.book.overall_loss]
    if len(texts) == 1 and is_alike:
        coverage.doubt(f"only one of {paths} has the closing train_loss", "Give whole logs, or --ignore train_loss")
    if len(texts) < 2:
        return
    ours, theirs = map(float, texts)
    rtol, atol = scope.tolerance or (0.0, 0.0)
    rounding = sum(min(10.0 ** -places(text) / 2, _HALF_A_FOURTH_DIGIT * abs(theirs)) for text in texts)
    is_rounded_alike = places(texts[0]) == places(texts[1])
    if not abs(ours - theirs) <= atol + (rtol + _SUMS_ROUNDING) * abs(theirs) + (0 if is_rounded_alike else rounding):
        coverage.doubt(
            f"the train_loss of {paths}, the mean of all steps, is {texts[0]} and {texts[1]}",
            "Either the steps after the last line differ, or one training was resumed. Log the last step too, or "
            "after a resume give --ignore train_loss",
        )
