"""Read off a log's steps where it counts from, how far apart its lines are, and where one is missing."""

import itertools
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace

from accuracy_kit.logs.model import Curve, Stretch

_MOST_LOSSES_OF_LINES = 2


def origin_of(steps: Sequence[int]) -> int:
    """A log counts from 0 if it has that step, or if its steps are 49, 99, 149 and so on, as Lightning's are."""
    stride = steps[0] + 1
    is_one_short = stride > 2 and len(steps) > 1 and steps[1] - steps[0] == stride
    return 0 if steps[0] == 0 or is_one_short else 1


def interval_of(steps: Sequence[int]) -> int:
    """Return the usual stride. Loggers also write the first and the last step, and one stride may be a gap."""
    strides = [later - earlier for earlier, later in itertools.pairwise([0, *steps])]
    counts = Counter(strides)
    usual = max(counts, key=lambda stride: (counts[stride], stride > 1, -stride), default=1)
    # Steps 1, 2, 4 and 5 are likelier to lack a line than to be sampled.
    is_even = counts[usual] >= (3 if usual == 2 else 2) and min(strides[2:-1], default=usual) >= usual
    return usual if is_even else 1


def is_uneven(steps: Sequence[int], interval: int) -> bool:
    """Tell steps that keep to no interval, as where each epoch starts it anew, from even ones that lost some lines."""
    strides = [last - first + 2 for first, last in holes(steps, interval)]
    return len(strides) > _MOST_LOSSES_OF_LINES or any(stride % interval for stride in strides)


def reach(last: int, declared_end: int | None, interval: int | None) -> int:
    """Return the declared end if only the sampling keeps the last step short of it, and else that step."""
    return declared_end if declared_end and 0 < declared_end - last < (interval or 0) else last


def holes(steps: Sequence[int], interval: int) -> list[Stretch]:
    return [(earlier + 1, later - 1) for earlier, later in itertools.pairwise(steps) if later - earlier > interval]


def missing(due: Sequence[int], present: Container[int]) -> list[Stretch]:
    stretches = (list(steps) for is_present, steps in itertools.groupby(due, present.__contains__) if not is_present)
    return [(steps[0], steps[-1]) for steps in stretches]


def with_gaps(curves: Sequence[Curve]) -> list[Curve]:
    """For curves that each have their own steps. Those before all of them begin are left to a resume to explain."""
    begin = min((min(curve.values) for curve in curves if curve.values), default=1)
    end = max((max(curve.values) for curve in curves if curve.values), default=0)

    def gaps(curve: Curve) -> list[Stretch]:
        steps = sorted(curve.values)
        bounded = [max(begin, curve.first_step or 0) - 1, *steps, (curve.last_step or end) + 1]
        return holes(bounded, (curve.interval or interval_of(steps)) if steps else 1)

    return [replace(curve, gaps=gaps(curve)) for curve in curves]
