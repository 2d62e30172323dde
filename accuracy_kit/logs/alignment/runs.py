"""Turn a run into the curves that a log would show of it."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError
from accuracy_kit.logs.metric_names import LOSS, RATE
from accuracy_kit.logs.model import Chart, Curve, Logbook, StepLoss, Writer
from accuracy_kit.logs.source import values_in
from accuracy_kit.records.schema import LOGGED_RATE, Record

FP32_ROUNDING = 2.0**-24


def chart_of(run: Record, log: Chart, scope: Scope, notes: list[str]) -> Chart:
    """It has the run's losses, and its other values where the log has a metric of their name."""
    rows = run.rows.select(["step", "kind", "name", "rank", "value"]).filter(pc.field("value").is_valid())
    rows = rows.filter(pc.field("step") <= run.metadata.steps) if scope.steps else rows  # it may be unfinished
    names = pc.field("name").isin([LOGGED_RATE, *(name for _, name in log.curves)])
    losses, others = rows.filter(pc.field("kind") == "loss"), rows.filter((pc.field("kind") != "loss") & names)
    found, formed = values_in(others), None
    spread = others.group_by(["kind", "name", "step"]).aggregate([("value", "count_distinct")])
    for row in spread.filter(pc.field("value_count_distinct") > 1).slice(0, 1).to_pylist():
        raise IncomparableError(
            f"the ranks of {run.path} disagree on {row['name']} at step {row['step']}, and {log.path} has one value. "
            "Compare it with another run to see how, or leave that out with --ignore."
        )
    if logged := found.pop(("lr", LOGGED_RATE), None):  # what the run's framework passed to its log
        found[RATE] = logged
    own_names = pc.unique(losses["name"]).to_pylist()
    is_repeated = any(re.search(r"#\d+$", name) for name in own_names)  # as a step numbers its second use of a name
    if len(pc.unique(losses["step"])) == len(losses):
        found[LOSS] = dict(zip(losses["step"].to_pylist(), losses["value"].to_pylist(), strict=True))
    elif "loss" in own_names and not is_repeated and losses["rank"].null_count == len(losses):
        found |= values_in(losses)  # the step's own loss and others beside it, not those of ranks or micro-batches
    elif "loss" in (scope.only or ["loss"]):
        formed = _step_losses(run, log, losses)
        found[LOSS] = {step: formed.mean([step])[0] for step in pc.unique(losses["step"]).to_pylist()}
        notes.append(formed.note)
    book = Logbook(Writer(1, next_rate=bool(logged), is_freeform=False))
    curves = {metric: Curve(values, *metric) for metric, values in found.items()}
    mean_loss = formed.mean if formed else None
    return Chart(run.path, run.metadata.description, curves, book, run.metadata.steps, True, mean_loss)


def _step_losses(run: Record, log: Chart, losses: pa.Table) -> "StepLosses":
    rule = log.book.options.step_loss or log.writer.step_loss
    if rule and (formed := StepLosses(losses, StepLoss(rule))).can_be_formed:
        return formed
    remedy = "Record the step's loss once, as in recorder.record_values('loss', 'loss', loss)"
    if log.writer.is_freeform and StepLosses(losses, StepLoss.sum).can_be_formed:
        remedy = "If the log's is their sum, averaged over any ranks, give `compare` the flag --step-loss sum"
        remedy += ", and if it is added over them, as in torchtitan, --step-loss total"
        if StepLosses(losses, StepLoss.last).can_be_formed:
            remedy += ". If it is the last micro-batch's, as in Lightning, give --step-loss last"
    raise IncomparableError(
        f"{run.path} has a loss for each rank or micro-batch, and {log.path} has one for each step. {remedy}."
    )


class StepLosses:
    """The losses that `backward` was called on, which accumulation has already divided by their number."""

    def __init__(self, losses: pa.Table, rule: StepLoss) -> None:
        self.rule = rule
        self._terms: dict[int, dict[int | None, list[float]]] = defaultdict(lambda: defaultdict(list))
        rows = losses.select(["step", "rank", "name", "value"]).to_pylist()
        for row in sorted(rows, key=lambda row: (len(row["name"]), row["name"])):
            self._terms[row["step"]][row["rank"]].append(row["value"])
        ranks = {rank for by_rank in self._terms.values() for rank in by_rank}
        # Tensor-parallel ranks have the same losses throughout, and a total counts them once.
        curves = {repr([by_rank.get(rank) for by_rank in self._terms.values()]): rank for rank in ranks}
        self._counted = list(curves.values() if rule == "total" else ranks)
        has_all_ranks = all(len(by_rank) == len(ranks) for by_rank in self._terms.values())
        are_plain = all(re.fullmatch(r"loss(#\d+)?", row["name"]) for row in rows)
        # A log does not say whether its last micro-batch is one rank's or the mean of all.
        self.can_be_formed = are_plain and has_all_ranks and (rule != "last" or len(ranks) == 1)
        self.note = "a run's loss is here the sum over the step's micro-batches"
        if rule == "last":
            self.note = "a run's loss is here that of the step's last micro-batch, times the number of micro-batches"
        elif rule == "total" and len(self._counted) > 1:
            self.note += " and ranks. If the log averages over the ranks, give --step-loss sum"
        elif len(ranks) > 1:
            self.note += ", averaged over the ranks"

    def mean(self, steps: Sequence[int]) -> tuple[float, float]:
        """Return the mean loss of these steps, and how far rounding may have moved the log's from it."""
        by_rank = [[self._terms[step][rank] for step in steps] for rank in self._counted]
        if self.rule == "last":
            mean = sum(terms[-1] * len(terms) for terms in by_rank[0]) / len(steps)
            return mean, len(steps) * FP32_ROUNDING * abs(mean)
        with np.errstate(all="ignore"):  # each rank adds in FP32, in this order
            sums = [float(np.cumsum(np.concatenate(terms), dtype=np.float32)[-1]) for terms in by_rank]
        error = FP32_ROUNDING * sum(map(abs, sums)) if len(sums) > 1 else 0.0
        if self.rule == "total":
            return sum(sums) / len(steps), error * len(sums) / len(steps)
        return sum(sums) / len(sums) / len(steps), error / len(steps)
