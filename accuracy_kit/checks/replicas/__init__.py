"""Ranks that hold different bits for what should be one value."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.checks.base import Check, Finding
from accuracy_kit.compare.pairing import partners, row_at
from accuracy_kit.records.schema import Metadata, Record
from accuracy_kit.records.steps import Step


class Replicas(Check):
    codes = ("replicas-differ",)
    watcher = f"{__name__}.watcher:Spares"
    sentences = {"replicas-differ": "copies of {kind} {name} differ at step {step}: {camps}"}

    def __init__(self) -> None:
        self._spares: list[str] = []

    def add(self, step: Step) -> None:
        if spares := dict.fromkeys(name for _, names in step.on("spares") for name in names):
            trained = step.digests("compute_weight")
            self._spares = [name for name in spares if name in trained]

    def amended(self, metadata: Metadata) -> Metadata:
        return dataclasses.replace(metadata, spares=self._spares)

    def read(self, window: Record) -> Iterator[Finding]:
        rows = window.rows.filter(window.rows["replica"])
        # The copies that are in use still have their compute weights and gradients held against each other.
        spares = pa.array(window.metadata.spares, pa.string())
        rows = rows.filter((pc.field("kind") != "weight") | ~pc.field("name").isin(spares))
        if len(rows):
            first = row_at(rows, 0)
            twins = rows.filter(partners(rows, rows.slice(0, 1), ("step", "kind", "name")) == 0)
            ranks = defaultdict(list)
            for row in twins.to_pylist():
                ranks[row["digest"]].append(row["rank"])
            camps = " against ".join(f"ranks {camp[:8]}" for camp in list(ranks.values())[:4])
            yield Finding("replicas-differ", first["step"], kind=first["kind"], name=first["name"], camps=camps)
