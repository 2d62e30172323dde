"""Settle what two logs leave open: which steps their lines and rates are of, and whether their losses are means.

Each is settled by a format, a flag or a fixed rule, never by trying what matches. Where only another reading would
match, there is no verdict, and the message names the flag for that reading.
"""

from dataclasses import replace

from accuracy_kit.compare import naming
from accuracy_kit.compare.accounts import Sides
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError, listed
from accuracy_kit.logs.alignment import runs
from accuracy_kit.logs.alignment.values import agree, is_asked
from accuracy_kit.logs.metric_names import LOSS, RATE, UNNAMED, is_occasional
from accuracy_kit.logs.model import Chart, Charts
from accuracy_kit.logs.options import SIDES, numbered
from accuracy_kit.logs.source import Curves
from accuracy_kit.records.schema import Record


def settled(sides: Sides, scope: Scope, notes: list[str]) -> Charts:
    """Return the sides with the steps and means on which they are compared. `notes` gets how."""
    run, reference = (_chart(side, other, scope, notes) for side, other in (sides, sides[::-1]))
    notes += [f"{chart.path} is read with{flags}" for chart in (run, reference) if (flags := chart.book.options.flags)]
    for settle in (_paired_in_order, _with_own_rates, _with_means):
        run, reference = settle(run, reference, scope, notes), settle(reference, run, scope, notes)
    return run, reference


def _chart(side: Record, other: Record, scope: Scope, notes: list[str]) -> Chart:
    if not isinstance(side, Curves):
        assert isinstance(other, Curves)
        return runs.chart_of(side, other.chart, scope, notes)
    # An export of one metric tells which only by its file's name, if at all.
    if isinstance(other, Curves) and other.book.writer.is_dashboard and side.book.leading == UNNAMED:
        names = [name for _, name in other.chart.curves]
        if len(names) == len(side.chart.curves) == 1 and names != [UNNAMED]:
            notes.append(f"the one metric of {side.path} is taken for {names[0]}")
            return side.renamed(side.rows, {UNNAMED: names[0]}).chart
    return side.chart


def _paired_in_order(chart: Chart, other: Chart, scope: Scope, notes: list[str]) -> Chart:
    """Values without steps take those of the other side, if it has just as many."""
    own = [curve for curve in chart.curves.values() if curve is chart.leading or is_occasional(curve.name)]
    shared = [curve for curve in own if not curve.is_numbered and curve.values and curve.metric in other.curves]
    steps = {}
    # Steps say more than epochs, and epochs more than an order.
    has_epochs_to_give = other.book.by_epoch and not chart.book.by_epoch
    for curve in (curve for curve in shared if other.curves[curve.metric].is_numbered or has_epochs_to_give):
        theirs = sorted(other.curves[curve.metric].values)
        resumed = [step for step in theirs if step >= (scope.from_step or 0)]
        steps[curve.metric] = resumed if len(resumed) == len(curve.values) else theirs
        if len(steps[curve.metric]) != len(curve.values):
            remedy = "say how many steps lie between its lines with --log-every N, which is "
            remedy += "the length of an epoch" if chart.book.by_epoch else "Trainer's logging_steps"
            remedy = "log each epoch once" if other.book.by_epoch else remedy
            raise IncomparableError(
                f"{chart.path} has no steps and {len(curve.values):,} values of {curve.name}, and {other.path} has "
                f"{len(theirs):,}, so they cannot be paired in order. If no line is missing or repeated, "
                f"{remedy if curve is chart.leading else f'leave it out with {naming.ignore_flag(curve.name)}'}."
            )
    if steps:
        names = listed([name for _, name in steps])
        notes.append(f"{chart.path} has no steps for {names}, so its lines take those of {other.path} in order")
        return numbered(chart, steps, other.interval)
    if shared and not chart.book.by_epoch:
        names = listed([curve.name for curve in shared])
        notes.append(f"neither log has steps for {names}, so their lines are paired and numbered in order")
    is_adrift = chart.leading and not chart.leading.is_numbered and chart.leading.metric not in other.curves
    if is_adrift and any(own.is_numbered for metric, own in other.curves.items() if metric in chart.curves):
        raise IncomparableError(
            f"{chart.path} has no steps, and {other.path} has no {chart.book.leading} to pair its lines with. "
            "Say how many steps lie between its lines with --log-every N, or which is the loss with --rename."
        )
    return chart


def logs_rates_ahead(chart: Chart, other: Chart) -> bool:
    """A format's convention decides only against a known one, since the other log may be an export of the same."""
    if chart.book.options.next_rate:
        return not other.book.options.next_rate and not other.writer.next_rate
    return bool(chart.writer.next_rate) and other.writer.next_rate is False and not chart.is_run


def _with_own_rates(chart: Chart, other: Chart, _: Scope, notes: list[str]) -> Chart:
    if not logs_rates_ahead(chart, other) or RATE not in chart.curves:
        return chart
    notes.append(f"each rate of {chart.path} is the next step's, and is held against that")
    return _rates_moved(chart)


def _rates_moved(chart: Chart) -> Chart:
    """To the steps that used them. The first step's and the last line's are left unpaired."""
    return chart.changed(own.moved(lambda at: at + 1) if own.kind == "lr" else own for own in chart.curves.values())


def _with_means(chart: Chart, other: Chart, _: Scope, notes: list[str]) -> Chart:
    if not chart.may_average or chart.book.options.averaged:
        return chart
    means = [mean for readings in other.means.values() for mean in readings]
    ends = {last for first, last, _ in means if first < last}
    if ends and ends <= set(chart.steps):
        notes.append(f"{chart.path} has losses at the steps where {other.path} has means, so they are held as means")
        return chart.changed(means=means, writer=replace(chart.writer, averages=True))
    if not other.writer.is_freeform or other.interval != chart.interval:
        notes.append(f"each loss of {chart.path} is taken for its step's own. If it is a mean, give --averaged")
    return chart


def other_readings(charts: Charts, scope: Scope) -> list[str]:
    """Refuse a verdict if a reading that the logs leave open would match. Return notes on what else would."""
    if not (free := [place for place, chart in enumerate(charts) if chart.writer.is_freeform]):
        return []
    return _other_rates(charts, scope) if agree(charts, LOSS, scope) else _other_losses(charts, free, scope)


def _replaced(charts: Charts, place: int, chart: Chart) -> Charts:
    return (charts[0], chart) if place else (chart, charts[1])


def _other_losses(charts: Charts, free: list[int], scope: Scope) -> list[str]:
    paths = f"{charts[0].path} and {charts[1].path}"
    movable = [place for place in free if charts[place].writer.counts_from is None]
    place = (movable or free)[0]
    chart = charts[place]
    # Without a plain loss, the metric that leads a log shows a shift.
    metric = LOSS if LOSS in chart.curves or not chart.leading else chart.leading.metric
    if metric != LOSS and agree(charts, metric, scope) is not False:
        return []
    alone = chart.changed(own for own in chart.curves.values() if own.metric == metric)
    for by in (by for by in (1, -1) if agree(_replaced(charts, place, alone.shifted(by)), metric, scope)):
        found = f"the losses of {paths} match if {by} is added to the steps of {chart.path}"
        if not movable:
            return [f"{found}, although both say how they count"]
        raise IncomparableError(
            f"{found}, which does not say whether it counts from 0 or 1. If that is how it counts, give `compare` "
            f"the flag --shift {(chart.book.options.shift or 0) + by}. If not, one of the trainings is a step ahead."
        )
    ours, theirs = (own.changed(options=replace(own.book.options, averaged=True)) for own in charts)
    if (ours.means, theirs.means) != (charts[0].means, charts[1].means) and agree((ours, theirs), LOSS, scope):
        raise IncomparableError(
            f"the losses of {paths} match only if each logged loss is the mean since the previous one, which the "
            "log does not say. If it is, give `compare` the flag --averaged."
        )
    return []


def _other_rates(charts: Charts, scope: Scope) -> list[str]:
    is_settled = logs_rates_ahead(*charts) or logs_rates_ahead(*charts[::-1])
    if is_settled or not is_asked("lr", scope) or (agreement := agree(charts, RATE, scope)):
        return []
    for place, chart in enumerate(charts):
        if not chart.is_run and agree(_replaced(charts, place, _rates_moved(chart)), RATE, scope):
            raise IncomparableError(
                f"the losses of {charts[0].path} and {charts[1].path} match, but their rates only if {chart.path} "
                "shows the next step's, as older releases of Trainer do. If so, give `compare` the flag "
                f"--next-rate {SIDES[place]}. If not, one schedule is a step ahead."
            )
    for chart in charts if agreement is False else ():
        rates = chart.curves[RATE]
        are_short = not rates.precision and all(float(f"{rate:.1e}") == rate for rate in rates.values.values())
        if are_short and chart.writer.counts_from is None:
            return [f"the short rates of {chart.path} count as exact. If they are rounded, give --ignore {RATE[1]}"]
    return []


def doubt_on_origins(charts: Charts) -> str:
    """Return a sentence for an error about steps, if two logs were guessed to count differently."""
    if any(chart.writer.counts_from is not None or chart.book.options.shift is not None for chart in charts):
        return ""
    by = charts[1].book.counts_from_zero - charts[0].book.counts_from_zero
    moved, other = charts if by < 0 else charts[::-1]
    doubt = f" {moved.path} was taken to count from 0, and {other.path} from 1. If both count alike, give --shift {by}."
    return doubt if by else ""
