"""Put each merged step before the checks, and gather what they observe."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import pyarrow as pa

from accuracy_kit.records.audit.deliveries import Deliveries
from accuracy_kit.records.audit.final_weights import judge_checkpoint
from accuracy_kit.records.audit.idle_weights import UnheldWeights, UnmovedCopies, UnreachedWeights
from accuracy_kit.records.audit.roundings import Roundings
from accuracy_kit.records.audit.step import Observation, Step, floats
from accuracy_kit.records.audit.twins import Twins
from accuracy_kit.records.audit.weight_changes import WeightChanges
from accuracy_kit.records.rows import Columns, Reader
from accuracy_kit.records.schema import Metadata, Scan


class _Check(Protocol):
    def add(self, step: Step) -> None: ...

    def observations(self) -> Iterator[Observation]: ...


class Audit:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._changes, self._roundings = WeightChanges(), Roundings()
        self._checks: list[_Check] = [Deliveries(), self._changes, UnreachedWeights(), UnmovedCopies()]
        self._checks += [UnheldWeights(), self._roundings]
        self._of_ranks: dict[str, Observation] = {}
        self._is_mask: dict[str, bool] = {}
        self._spares: list[str] = []
        self._last: int | None = None

    def add(self, lines: Sequence[Mapping[str, Any]], groups: Sequence[Columns]) -> None:
        """`lines` are the ranks' for one step, and `groups` the rows that the reader has just made of them."""
        if lines[0]["step"] == self._last:
            return  # it only adds what followed that step
        self._last = lines[0]["step"]
        by_kind = {columns["kind"][0]: columns for columns in groups if columns["kind"]}
        step = Step(lines[0]["step"], by_kind, [line.get("evidence", {}) for line in lines])
        if step.number == 0 and "weight" in by_kind:
            ties = [tie for line in lines for tie in line["ties"]]
            self._checks.append(Twins(step, *self._reader.latest("weight"), ties))
        for check in self._checks:
            check.add(step)
        for _, (code, message) in step.on("observed"):
            self._of_ranks.setdefault(code or message, Observation(code, message, step.number))
        if spares := dict.fromkeys(name for _, names in step.on("spares") for name in names):
            trained = step.digests("compute_weight")
            self._spares = [name for name in spares if name in trained]
        for _, (names, extremes) in step.on("frozen"):
            for name, (least, most) in zip(names, floats(extremes).reshape(-1, 2).tolist(), strict=True):
                if not (math.isfinite(least) and math.isfinite(most)):
                    self._is_mask[name] = self._is_mask.get(name, True) and (most < math.inf or least == math.inf)

    def concluded(self, metadata: Metadata, scan: Scan, saved: pa.Table, has_copy: bool) -> Metadata:
        """The metadata with the observations. `saved` has the record's checkpoint rows."""
        found = [*self._of_ranks.values(), *(seen for check in self._checks for seen in check.observations())]
        found += judge_checkpoint(metadata, scan, saved, self._changes.changed, has_copy)
        rounding = {"rounds_stochastically": True} if self._roundings.are_stochastic else {}
        return dataclasses.replace(
            metadata,
            observations=[observation._asdict() for observation in found],
            capabilities=metadata.capabilities | rounding,
            masks=[name for name, is_mask in self._is_mask.items() if is_mask],
            spares=self._spares,
        )
