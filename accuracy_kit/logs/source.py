"""Logs as sources, and the way between their curves and their rows."""

import math
import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa

from accuracy_kit.errors import RecordError, listed, suggest
from accuracy_kit.logs import spacing
from accuracy_kit.logs.metric_names import GRAD_NORM, LOSS, Metric, kind_of
from accuracy_kit.logs.model import SCALAR_KINDS, Chart, Curve, Logbook, Spacing, Writer
from accuracy_kit.records import digests, limits
from accuracy_kit.records.kinds import KINDS
from accuracy_kit.records.migrate import METRICS_BY_FORM
from accuracy_kit.records.schema import PRINTED, SCHEMA, Metadata, Record

_DOUBLE = struct.Struct("<d")


@dataclass(frozen=True)
class Log(Record):
    """What another tool wrote as it trained."""


class TokenLog(Log):
    """Its lines have no step numbers, so their order and a count of micro-batches give the steps."""

    knows_its_steps: ClassVar[bool] = False

    @property
    def flags(self) -> str:
        return f" --micro-batches {self.metadata.micro_batches}" * (self.metadata.micro_batches > 1)


class Curves(Log):
    """One decimal number for each step and metric, in place of bits."""

    @cached_property
    def book(self) -> Logbook:
        return Logbook.of(self.metadata.details)

    @cached_property
    def chart(self) -> Chart:
        book, found, gaps, in_order = self.book, values_in(self.rows), defaultdict(list), set(self.book.in_order)
        for kind, name, first, last in book.gaps or ():
            gaps[kind, name].append((first, last))
        usual = None if self.metadata.decimals is None else f".{self.metadata.decimals}f"
        curves = []
        for kind, name in {**found, **gaps}:
            curve = Curve(found.get((kind, name), {}), kind, name, precision=book.formats.get(name, usual))
            curves.append(replace(curve, gaps=gaps[kind, name], is_numbered=name not in in_order))
        chart = Chart(self.path, self.metadata.description, {}, book, self.metadata.steps)
        return chart.changed(spacing.with_gaps(curves) if book.gaps is None else curves)

    def showing(self, chart: Chart) -> Self:
        curves = chart.curves.values()
        book = replace(
            chart.book,
            formats={curve.name: curve.precision for curve in curves if curve.precision},
            gaps=[(*curve.metric, *gap) for curve in curves for gap in curve.gaps],
            in_order=[curve.name for curve in curves if not curve.is_numbered],
        )
        norms = chart.curves[GRAD_NORM].values if GRAD_NORM in chart.curves and chart.writer.is_freeform else {}
        # A norm that overflows and recovers is a loss scaler at work. One that stays so is a fault.
        recovers_at = max((step for step, value in norms.items() if math.isfinite(value)), default=0)
        rows = rows_of({curve.metric: curve.values for curve in curves}, recovers_at)
        return replace(self, rows=rows, metadata=replace(self.metadata, steps=chart.end, details=book))

    def renamed(self, rows: pa.Table, names: Mapping[str, str]) -> Self:
        """A column that --rename calls `loss` becomes the loss."""
        curves = []
        for curve in self.chart.curves.values():
            name = names.get(curve.name, curve.name)
            if curve.values or name not in names.values():
                curves.append(replace(curve, name=name, kind=kind_of(name) if self.book.leading else curve.kind))
        return self.showing(self.chart.changed(curves, leading=names.get(self.book.leading or "", self.book.leading)))

    @property
    def flags(self) -> str:
        return self.book.options.flags

    def require_blessable(self) -> None:
        for kind, name, first, last in self.book.gaps or ():
            raise RecordError(
                f"{self.path} lacks {name or kind} from step {first} to {last}, where it could check no run. "
                "Bless a complete file, or give --log-every N if it has a line for every Nth step."
            )


def record_of(chart: Chart, form: str, notes: Iterable[str] = (), decimals: int | None = None) -> Curves:
    chart = chart.changed(writer=replace(chart.writer, metrics=METRICS_BY_FORM.get(form)))
    metadata = Metadata("", form=form, decimals=decimals, notes=list(notes)).as_foreign("curves", chart.description, {})
    return Curves(SCHEMA.empty_table(), metadata, chart.path).showing(chart)


def scalar_record(
    path: Path,
    curves: Sequence[Curve],
    *,
    form: str,
    description: str,
    decimals: int | None = None,
    kinds: Sequence[str] = SCALAR_KINDS,
    notes: Sequence[str] = (),
) -> Record:
    """Make the record of a file that holds `curves`.

    `form` names the format's baselines, and `description` is what messages call such a file. `decimals` is what the
    values were rounded to, if they were. `kinds` are those that the format can hold.
    """
    for curve in curves:
        if curve.kind not in kinds:
            raise RecordError(f"{path}: {description} cannot hold the kind {curve.kind}. {suggest(curve.kind, kinds)}")
        if wrong := [step for step in curve.values if not 0 <= step <= limits.STEPS]:
            raise RecordError(f"{path}: {curve.name} has the step {wrong[0]}. Number steps from 1 to {limits.STEPS:,}.")
    by_metric = {curve.metric: curve for curve in spacing.with_gaps(curves)}
    if len(by_metric) < len(curves):
        raise RecordError(f"{path}: two curves have one kind and name. Give each a name of its own.")
    if empty := [curve.name for curve in curves if not curve.values]:
        notes = [*notes, f"not compared, since no step has a value: {listed(empty)}"]
    book = Logbook(
        Writer(1, is_freeform=False, kinds=list(kinds)),
        spacing=Spacing.stated if any(curve.interval for curve in curves) else Spacing.even,
        declares_end=any(curve.last_step is not None for curve in curves),
    )
    # A loss that stops ends the run, though its learning rate goes on.
    ending = [by_metric[LOSS]] if LOSS in by_metric else curves
    end = max((spacing.reach(max(own.values, default=0), own.last_step, own.interval) for own in ending), default=0)
    return record_of(Chart(path, description, by_metric, book, end), form, notes, decimals)


def rows_of(curves: Mapping[Metric, Mapping[int, float]], norm_recovers_at: int = 0) -> pa.Table:
    if not any(curves.values()):
        return SCHEMA.empty_table()
    owners = np.repeat(np.arange(len(curves)), np.array(list(map(len, curves.values())), int))
    steps = np.array([step for own in curves.values() for step in own], np.int32)
    values = np.array([value for own in curves.values() for value in own.values()], float)
    order = np.lexsort((np.array([KINDS.index(kind) for kind, _ in curves], int)[owners], steps))
    owners, steps, values = owners[order], steps[order], values[order]
    is_excused = np.array([metric == GRAD_NORM for metric in curves], bool)[owners] & (steps < norm_recovers_at)
    columns = {
        "step": steps,
        "kind": pa.array([kind for kind, _ in curves], pa.string()).take(owners),
        "name": pa.array([name for _, name in curves], pa.string()).take(owners),
        "digest": list(map(digests.of_bytes, map(_DOUBLE.pack, values.tolist()))),
        "value": values,
        "non_finite": (~np.isfinite(values) & ~is_excused).astype(np.int64),
    }
    constants = {"dtype": PRINTED, "shape": [], "replica": False}
    for column in SCHEMA:
        columns.setdefault(column.name, pa.repeat(pa.scalar(constants.get(column.name), column.type), len(steps)))
    return pa.table(columns, SCHEMA)


def values_in(rows: pa.Table) -> dict[Metric, dict[int, float]]:
    grouped = rows.group_by(["kind", "name"], use_threads=False).aggregate([("step", "list"), ("value", "list")])
    return {
        (kind.as_py(), name.as_py()): dict(zip(*(own.values.to_numpy().tolist() for own in lists), strict=True))
        for kind, name, *lists in zip(*grouped.select(["kind", "name", "step_list", "value_list"]), strict=True)
    }
