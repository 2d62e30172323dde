"""Form the one loss that a log shows for a step from a run's losses of micro-batches and ranks."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from accuracy_kit.logs.traits import StepLoss

FP32_ROUNDING = 2.0**-24


class StepLosses:
    """The losses that `backward` was called on, which accumulation has already divided by their number."""

    def __init__(self, losses: pa.Table, rule: StepLoss) -> None:
        self.rule = rule
        self._terms: dict[int, dict[int | None, list[float]]] = defaultdict(lambda: defaultdict(list))
        rows = losses.select(["step", "rank", "name", "value"]).to_pylist()
        self._are_plain = all(re.fullmatch(r"loss(#\d+)?", row["name"]) for row in rows)
        for row in sorted(rows, key=lambda row: (len(row["name"]), row["name"])):
            self._terms[row["step"]][row["rank"]].append(row["value"])
        self._ranks = {rank for by_rank in self._terms.values() for rank in by_rank}
        # Tensor-parallel ranks have the same losses throughout, and a total counts them once.
        curves = {repr([by_rank.get(rank) for by_rank in self._terms.values()]): rank for rank in self._ranks}
        self._counted = list(curves.values() if rule == "total" else self._ranks)

    @property
    def can_be_formed(self) -> bool:
        """A log does not say whether its last micro-batch is one rank's or the mean of all."""
        has_all_ranks = all(len(by_rank) == len(self._ranks) for by_rank in self._terms.values())
        return self._are_plain and has_all_ranks and (self.rule != "last" or len(self._ranks) == 1)

    @property
    def note(self) -> str:
        if self.rule == "last":
            return "a run's loss is here that of the step's last micro-batch, times the number of micro-batches"
        ranks = ", averaged over the ranks" if len(self._ranks) > 1 else ""
        if self.rule == "total" and len(self._counted) > 1:
            ranks = " and ranks. If the log averages over the ranks, give --step-loss sum"
        return f"a run's loss is here the sum over the step's micro-batches{ranks}"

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
