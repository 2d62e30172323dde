"""NaNs and infinities, where they are not a mask's or a skipped step's."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.checks.base import Check, Finding
from accuracy_kit.compare.pairing import row_at
from accuracy_kit.records.kinds import Is, kinds_that
from accuracy_kit.records.schema import Metadata, Record
from accuracy_kit.records.steps import Step

_MAY_BE_NON_FINITE = kinds_that(Is.unbounded)
_MAY_OVERFLOW = ("loss", *kinds_that(Is.scaled))


class NonFinite(Check):
    codes = ("non-finite",)
    watcher = f"{__name__}.watcher:FrozenWeights"
    sentences = {
        "in a step": "{row} has {count:,} NaN or infinite values at step {step}",
        "in a file": "{row} has {count:,} NaN or infinite values",
    }

    def __init__(self) -> None:
        self._is_mask: dict[str, bool] = {}

    def add(self, step: Step) -> None:
        for _, (names, extremes) in step.on("frozen"):
            for name, (least, most) in zip(names, step.floats(extremes).reshape(-1, 2).tolist(), strict=True):
                if not (math.isfinite(least) and math.isfinite(most)):
                    self._is_mask[name] = self._is_mask.get(name, True) and (most < math.inf or least == math.inf)

    def amended(self, metadata: Metadata) -> Metadata:
        return dataclasses.replace(metadata, masks=[name for name, is_mask in self._is_mask.items() if is_mask])

    def read(self, window: Record) -> Iterator[Finding]:
        suspect = window.rows["non_finite"].fill_null(0).to_numpy() > 0
        if suspect.any():
            in_skipped_step = np.isin(window.rows["step"].to_numpy(), window.skipped_steps.to_numpy())
            is_excused = window.is_of(*_MAY_BE_NON_FINITE) | (in_skipped_step & window.is_of(*_MAY_OVERFLOW))
            is_mask = pc.is_in(window.rows["name"], pa.array(window.metadata.masks, pa.string())).to_numpy()
            is_excused |= is_mask & window.is_of("weight", "compute_weight", "cast_weight")
            suspect &= ~is_excused | _is_broken_if_saved(window)
        if suspect.any():
            row = row_at(window.rows, int(suspect.argmax()))
            what = " ".join(dict.fromkeys([row["kind"], row["name"]]))
            sign = "in a step" if window.has_steps else "in a file"
            yield Finding("non-finite", row["step"], sign, row=what, count=row["non_finite"])


def _is_broken_if_saved(record: Record) -> np.ndarray:
    """A checkpoint does not say which tensors are trained, but no mask holds a NaN or is called a weight."""
    names = record.rows["name"]
    has_nan = pc.is_in(names, pa.array(record.metadata.with_nan, pa.string()))
    is_weight = pc.ends_with(names, "weight")
    for mask in record.metadata.masks:
        is_weight = pc.and_not(is_weight, pc.ends_with(names, mask))
    is_left = record.is_of("checkpoint", "saved", "exit_weight")
    return (record.is_of("checkpoint") & has_nan.to_numpy()) | (is_left & is_weight.to_numpy())
