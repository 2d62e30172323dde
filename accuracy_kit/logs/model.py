"""The one model of all logs: curves of values by step, and a logbook that says how they were kept."""

import itertools
import math
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from accuracy_kit.logs.metric_names import Metric, is_occasional, kind_of
from accuracy_kit.records.schema import typed

SCALAR_KINDS = ["loss", "grad", "grad_norm", "lr", "buffer", "param_norm"]

Stretch = tuple[int, int]
"""A first and a last step."""
Mean = tuple[int, int, int]
"""The first and last step that a printed loss is the mean of, and how many of those steps were not skipped."""


class StepLoss(StrEnum):
    """How a logged loss comes from those of a step's micro-batches."""

    sum = "sum"
    """Their sum, averaged over the ranks."""
    total = "total"
    """Their sum over the ranks too, since each was divided by the tokens of all."""
    last = "last"
    """The last, before it was divided by their number."""


class Spacing(StrEnum):
    """What explains the steps between a log's lines."""

    stated = "stated"
    even = "even"
    """Even strides alone, which lost lines could leave too."""
    uneven = "uneven"
    """Nothing, so the interval is only the widest stride."""


@dataclass(frozen=True)
class Curve:
    """One metric's values by step, counted from 1, and what the file declares about its steps."""

    values: Mapping[int, float]
    kind: str = "loss"
    name: str = "loss"
    interval: int | None = None
    first_step: int | None = None
    last_step: int | None = None
    precision: str | None = None
    """What the values were rounded to, such as .6E, .3f or fp32. Roundings in turn are separated by spaces."""
    gaps: Sequence[Stretch] = ()
    """Where a value was due and is missing."""
    is_numbered: bool = True
    """False if the log has no steps for it, so that its epochs or the order of its values stand in for them."""

    @property
    def metric(self) -> Metric:
        return self.kind, self.name

    def moved(self, to: Callable[[int], int]) -> Self:
        values = {new: value for step, value in self.values.items() if (new := to(step)) > 0 or new == step}
        return replace(self, values=values, gaps=[(to(first), to(last)) for first, last in self.gaps])


@dataclass(frozen=True)
class Writer:
    """The conventions of the program that wrote a log. None means that the log does not tell."""

    counts_from: int | None = None
    averages: bool | None = None
    """Whether a loss is the mean since the previous one."""
    step_loss: StepLoss | None = None
    next_rate: bool | None = None
    """Whether it logs the learning rate after the scheduler has moved it."""
    roundings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The precisions that its releases give a name, or `*`. The first that fits the values holds."""
    summaries: Sequence[str] = ()
    """Labels that sum up a whole session, and so change when the same training is resumed."""
    is_freeform: bool = True
    """Whether a training's author chooses its labels and steps, as opposed to a file with a fixed layout."""
    is_dashboard: bool = False
    """Whether it may thin out steps or count its own, and takes a step that is written again for a restart."""
    kinds: Sequence[str] = (*SCALAR_KINDS, "optimizer")
    metrics: Sequence[str] | None = None
    """Globs for the names that it has a place for, or None for any name."""


@dataclass(frozen=True)
class Options:
    """What the user says of a log, by the flags of these names. A baseline keeps it."""

    pattern: str | None = None
    shift: int | None = None
    log_every: int | None = None
    averaged: bool | None = None
    next_rate: str | None = None
    """The side that logs the next step's rate. A log keeps it as "reference", which its baseline will be."""
    step_loss: str | None = None
    micro_batches: int | None = None

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None and value is not False}

    @property
    def flags(self) -> str:
        values = {name: "" if value is True else f" {shlex.quote(str(value))}" for name, value in self.given.items()}
        return "".join(f" --{name.replace('_', '-')}{value}" for name, value in values.items())


@dataclass(frozen=True)
class Logbook:
    """All that is known of a log beyond its values. It is stored with a baseline."""

    writer: Writer = field(default_factory=lambda: Writer(1, is_freeform=False))
    options: Options = field(default_factory=Options)
    leading: str | None = None
    """The metric whose steps are the log's own. In a fixed layout, those of all metrics are."""
    interval: int | None = None
    spacing: Spacing = Spacing.even
    declares_end: bool = False
    """Whether it says where it is meant to end. If not, a short file may be a cut one."""
    by_epoch: bool = False
    counts_from_zero: bool = False
    """Whether 1 was added to its steps."""
    means: Sequence[Mean] = ()
    """Those that do not follow from its steps. A last step is listed twice if the log can be read in two ways."""
    texts: Mapping[str, str] = field(default_factory=dict)
    """For each label whose values are no numbers, a digest of them all."""
    counters: Mapping[str, str] = field(default_factory=dict)
    """The same for what says how far the training was, such as its epoch. Each format counts in its own way."""
    abandoned: str | None = None
    """A digest of the values that a restart replaced by others."""
    overall_loss: str | None = None
    """The mean loss of the whole training as it was written, which alone covers the steps after the last line."""
    # What rows have no column for, of each Curve. Without gaps, they are read off the steps.
    formats: Mapping[str, str] = field(default_factory=dict)
    gaps: Sequence[tuple[str, str, int, int]] | None = None
    in_order: Sequence[str] = ()

    @classmethod
    def of(cls, details: Any) -> "Logbook":
        book = typed(cls, details)
        return replace(book, writer=typed(Writer, book.writer), options=typed(Options, book.options))


@dataclass(frozen=True)
class Chart:
    """A log, or what a log would show of a run."""

    path: Path
    description: str
    curves: Mapping[Metric, Curve]
    book: Logbook
    end: int
    is_run: bool = False
    mean_loss: Callable[[Sequence[int]], tuple[float, float]] | None = None
    """Where a step's loss was formed from several: the mean of some steps, and its possible error."""

    @property
    def writer(self) -> Writer:
        return self.book.writer

    @property
    def leading(self) -> Curve | None:
        return self.curves.get((kind_of(self.book.leading), self.book.leading)) if self.book.leading else None

    @cached_property
    def steps(self) -> list[int]:
        """Those at which it logs the training."""
        if self.book.leading:
            return sorted(self.leading.values) if self.leading else []
        return sorted(
            {step for curve in self.curves.values() if not is_occasional(curve.name) for step in curve.values}
        )

    @cached_property
    def interval(self) -> int:
        return self.book.interval or max((b - a for a, b in itertools.pairwise(self.steps)), default=1)

    @property
    def reach(self) -> int:
        """The last step that the training may have taken without its log showing more."""
        return self.end + (self.interval - 1 if self.writer.is_freeform and not self.book.declares_end else 0)

    @property
    def may_average(self) -> bool:
        return self.writer.is_freeform and self.writer.averages is None and self.interval > 1

    @cached_property
    def means(self) -> Mapping[int, Sequence[Mean]]:
        """The readings of each loss that is not one step's own, by its step."""
        means, found = self.book.means, dict[int, list[Mean]]()
        if not means and self.steps and (self.writer.averages or (self.book.options.averaged and self.may_average)):
            spans = itertools.pairwise([max(self.steps[0] - self.interval, 0), *self.steps])
            means = [(earlier + 1, later, later - earlier) for earlier, later in spans if later - earlier > 1]
            if self.book.spacing == Spacing.uneven:  # lines may be lost, and each mean cover just one interval
                least = math.gcd(*(step for step in self.steps[:-1] if step > 1))
                means += [(last - least + 1, last, least) for _, last, count in means if 0 < least < count]
        for first, last, count in means:
            found.setdefault(last, []).append((first, last, count))
        return found

    def changed(self, curves: Iterable[Curve] | None = None, end: int | None = None, **book: Any) -> Self:
        own = self.curves if curves is None else {curve.metric: curve for curve in curves}
        return replace(self, curves=own, end=self.end if end is None else end, book=replace(self.book, **book))

    def shifted(self, by: int) -> Self:
        curves = [curve.moved(lambda step: step + by) for curve in self.curves.values()]
        means = [(first + by, last + by, count) for first, last, count in self.book.means]
        return self.changed(curves, self.end + by, means=means)


Charts = tuple[Chart, Chart]
Values = dict[Metric, Mapping[int, float]]
