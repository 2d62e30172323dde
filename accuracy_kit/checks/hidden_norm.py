"""A script's own clipping shows only in its result: the norm that the gradients end with, step after step."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc

from accuracy_kit.checks import clipping
from accuracy_kit.compare.result import Finding
from accuracy_kit.records.audit.step import is_round
from accuracy_kit.records.schema import Record

_WITNESSES = 3


@dataclass
class _Alike:
    """The steps whose norms agree in three digits."""

    first_step: int = 0
    count: int = 0
    is_steady: bool = True
    sums: list[np.ndarray] = field(default_factory=list)
    """Of the first few: the squares of the tensors' norms, added up in turn."""
    norm: float = 0.0


class HiddenNorm:
    """It takes a record in any parts that each hold whole steps."""

    def __init__(self, ranks: int) -> None:
        self._ranks, self._is_hidden = ranks, ranks > 1
        self._by_norm = defaultdict[str, _Alike](_Alike)

    def add(self, record: Record) -> None:
        self._is_hidden = self._is_hidden and "grad_norm" not in record.kinds and clipping.has_all_tensors(record)
        if not self._is_hidden or "clipped_grad" not in record.kinds:
            return
        rows = record.of_kind("clipped_grad", columns=clipping.COLUMNS)
        for step, total in clipping.totals_of(rows).items():
            if not total.is_split and 0 < total.norm < math.inf:
                alike = self._by_norm[f"{total.norm:.3g}"]
                if not alike.count:
                    alike.first_step, alike.norm = step, total.norm
                alike.count += 1
                alike.is_steady &= math.isclose(total.norm, alike.norm, rel_tol=clipping.NORM_TOLERANCE)
                if alike.is_steady and alike.count <= _WITNESSES:
                    alike.sums.append(np.cumsum(clipping.norms_of(rows.filter(pc.field("step") == step)) ** 2))

    def findings(self) -> Iterator[Finding]:
        alike = max(self._by_norm.values(), key=lambda alike: alike.count, default=_Alike())
        if not self._is_hidden or alike.count < _WITNESSES or not alike.is_steady or _is_in_parts(alike.sums):
            return
        norm, step = alike.norm, alike.first_step
        divisors = (count for count in range(2, self._ranks + 1) if not self._ranks % count)
        counts = (count for count in divisors if is_round(norm * math.sqrt(count), 1))
        if not is_round(norm, 2) and (count := next(counts, None)):
            message = (
                f"the script's own clipping leaves the gradients with the norm {norm:.6g} in {alike.count} steps from "
                f"step {step}. That is {norm * math.sqrt(count):.1g} over the square root of {count}, as when its norm "
                f"counts each gradient on {count} ranks"
            )
            yield Finding("norm-miscounted", message, step)


def _is_in_parts(sums: list[np.ndarray]) -> bool:
    """Two parts that are each clipped to 1 also end with the square root of 2."""
    if len(set(map(len, sums))) > 1:
        return True
    inner = (sums[0] > 0.01 * sums[0][-1]) & (sums[0] < 0.99 * sums[0][-1])
    return bool((np.isclose(sums[0], sums[1], rtol=1e-3) & np.isclose(sums[0], sums[2], rtol=1e-3) & inner).any())
