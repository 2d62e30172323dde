"""What a log's reader knows of it, beyond its values."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from accuracy_kit.records.schema import Record, typed

SCALAR_KINDS = ["loss", "grad", "grad_norm", "lr", "buffer", "param_norm"]

Gap = tuple[str, str, int, int]
"""A kind, a name, and the first and last of a stretch of steps in which it has no value."""

Mean = tuple[int, int, int]
"""The first and last step that a printed loss is the mean of, and how many of those steps were not skipped."""

FP32 = "fp32"
"""The format of numbers that were rounded to FP32, and not to decimal places."""


class StepLoss(StrEnum):
    """How a logged loss comes from those of a step's micro-batches."""

    sum = "sum"
    """Their sum, averaged over the ranks."""
    total = "total"
    """Their sum over the ranks too, since each was divided by the tokens of all."""
    last = "last"
    """The last, before it was divided by their number."""


def means_at(steps: Sequence[int], interval: int) -> list[Mean]:
    """Return what each loss covers if it is the mean since the previous one, leaving out those of a single step."""
    spans = itertools.pairwise([max(steps[0] - interval, 0), *steps] if steps else [])
    return [(earlier + 1, later, later - earlier) for earlier, later in spans if later - earlier > 1]


@dataclass(frozen=True)
class Logging:
    """How a log of freely chosen metrics was kept, as far as it tells."""

    leading: str = "loss"
    """The metric whose steps are the log's own."""
    interval: int = 1
    has_known_origin: bool = False
    """Whether its format settles if it counts from 0 or 1. If not, that was read off its steps."""
    averages: bool | None = None
    """Whether a loss is the mean since the previous one, or None if it does not say."""
    step_loss: StepLoss | None = None
    in_order: Sequence[str] = ()
    """The names that have no steps, so that their rows are numbered by position."""
    pattern: str | None = None
    """The user's pattern that it was read by."""
    counts_from_zero: bool = False
    """Whether 1 was added to its steps."""
    overall_loss: str | None = None
    """The mean loss of the whole training as it was written, which alone covers the steps after the last line."""


@dataclass(frozen=True)
class Traits:
    kinds: Sequence[str] | None = None
    """The kinds of row that it can hold, or None for all of them."""
    declares_end: bool = False
    """Whether printed values say where they are meant to end. If not, a short file may be a cut one."""
    gaps: Sequence[Gap] | None = None
    """Where printed values are missing although they are due, or None if the reader did not say."""
    formats: Mapping[str, str] = field(default_factory=dict)
    """How each name was printed, such as .6E, .3f or FP32. Roundings in turn are separated by spaces."""
    means: Sequence[Mean] = ()
    """The losses that are not one step's own. A last step is listed twice if the source can be read in two ways."""
    logging: Logging | None = None
    """Set for a log whose author chose its metrics."""
    metrics: Sequence[str] | None = None
    """Globs for the names that a printed format has a place for, or None for any name."""
    texts: Mapping[str, str] = field(default_factory=dict)
    """For each label of a log whose values are no numbers, a digest of them all."""
    counters: Mapping[str, str] = field(default_factory=dict)
    """The same for what says how far the training was, such as its epoch. Each format counts in its own way."""


def traits_of(record: Record) -> Traits:
    traits = typed(Traits, record.metadata.details)
    return replace(traits, logging=typed(Logging, traits.logging)) if isinstance(traits.logging, dict) else traits
