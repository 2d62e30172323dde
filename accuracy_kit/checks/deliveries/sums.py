"""What the samples of the deliveries tell other checks: who computes on which weights, and what is added up."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from accuracy_kit.checks.base import SAMPLES
from accuracy_kit.records.steps import Step

_LEAST_SAMPLES = 4


@dataclass
class Delivered:
    """All that autograd delivered in one rank's step, by the name of the weight."""

    sums: dict[str, np.ndarray] = field(default_factory=lambda: defaultdict(lambda: np.zeros(SAMPLES)))
    places: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    own: set[str] = field(default_factory=set)
    """The weights of which each rank has its own."""

    @property
    def is_alone(self) -> bool:
        return self.own == self.sums.keys()

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(values).all() for values in self.sums.values())

    def is_to_the_weights_of(self, other: "Delivered") -> bool:
        """A few may be missing on either side, such as experts that were sent no token."""
        common = self.places.keys() & other.places.keys()
        is_most = 2 * len(common) > max(len(self.places), len(other.places))
        return is_most and not self.own and all(self.places[name] == other.places[name] for name in common)


@np.errstate(all="ignore")
def by_rank(step: Step) -> dict[int, Delivered]:
    ranks: dict[int, Delivered] = defaultdict(Delivered)
    for rank, name, is_own, places, is_delivered, values in _parts(step):
        if is_delivered:
            ranks[rank].sums[name][places] += values
            ranks[rank].places[name].update(places)
            ranks[rank].own.update([name] * is_own)
    return dict(ranks)


@np.errstate(all="ignore")
def misfit_of_the_sum(step: Step) -> float | None:
    """How far the optimizer's gradient is from a multiple of all deliveries' plain sum, for the median weight.

    It is None where that is unknown, or where a framework adds them up and so no script can weigh them.
    """
    if any(entry["is_framework"] for _, entry in step.on("deliveries")):
        return None
    pairs: dict[object, np.ndarray] = defaultdict(lambda: np.array([np.zeros(SAMPLES), np.full(SAMPLES, np.nan)]))
    for rank, name, is_own, places, is_delivered, values in _parts(step):
        delivered, received = pairs[name, rank if is_own else None]
        if is_delivered:
            delivered[places] += values
        else:
            received[places] = values
    misfits = []
    for pair in pairs.values():
        delivered, received = pair[:, np.isfinite(pair).all(axis=0)]
        if np.count_nonzero(delivered) >= _LEAST_SAMPLES and received.any():
            fitted = delivered * (delivered @ received) / (delivered @ delivered)
            misfits.append(np.linalg.norm(received - fitted) / np.linalg.norm(received))
    return float(np.median(misfits)) if misfits else None


def _parts(step: Step) -> Iterator[tuple[int, str, bool, list[int], bool, np.ndarray]]:
    for rank, entry in step.on("deliveries"):
        values, start = step.floats(entry["values"]), 0
        for name, is_own, places, delivery in entry["parts"]:
            yield rank, name, is_own, list(places), delivery is not None, values[start : start + len(places)]
            start += len(places)
