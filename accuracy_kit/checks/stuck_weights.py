"""Trainable weights that never move: stuck ones have gradients, and to idle ones no gradient ever comes."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.checks.base import Check, Finding, some
from accuracy_kit.records.schema import Metadata, Record
from accuracy_kit.records.steps import Merged, Step

_WATCHED = {
    "weight": ("digest", "max_abs", "dtype"),
    "grad": ("step",),
    "clipped_grad": ("max_abs",),
    "lr": ("value",),
}
_STUCK = "{weights:some} has gradients but never moves: "


class StuckWeights(Check):
    codes = ("stuck-weights",)
    sentences = {
        "unheld": _STUCK + "no optimizer holds it. If that is intended, set requires_grad to False",
        "no rate": _STUCK + "the learning rate is 0 throughout",
        "unreached": _STUCK + "the optimizer's updates do not reach it",
        "note": "no optimizer holds {weights:some}, though it gets gradients. That is right where only a part of the "
        "model is trained, as in a probe",
    }

    def __init__(self) -> None:
        self._unheld: dict[str, None] = {}
        self._held: set[str] = set()
        self._extremes: dict[str, list[pa.Table]] = {kind: [] for kind in _WATCHED}
        """Each name's least and greatest values over the steps so far."""
        self._has_cast_weights = False
        self._sizes: dict[str, int] = {}
        """Of the initial weights, in the model's order."""

    def add(self, step: Step) -> None:
        self._held.update(step.digests("clipped_grad"))
        self._unheld = dict.fromkeys(name for name in (*self._unheld, *step.digests("grad")) if name not in self._held)

    def findings(self, run: Merged, earlier: Mapping[str, Check]) -> Iterator[Finding]:
        if self._unheld and self._held:
            yield Finding(None, 0, weights=some(list(self._unheld)))

    def read(self, window: Record) -> None:
        self._has_cast_weights |= bool(window.is_of("cast_weight").any())
        if not self._sizes:
            weights = window.of_kind("weight", columns=("step", "name", "shape"))
            first = weights.filter(pc.field("step") == window.metadata.first_step).to_pylist()
            self._sizes = {row["name"]: math.prod(row["shape"]) for row in first}
        skipped = window.skipped_steps
        for kind, columns in _WATCHED.items():
            rows = window.of_kind(kind, columns={"name", "step", "max_abs", *columns})
            if kind != "weight" and len(skipped):
                rows = rows.filter(pc.invert(pc.is_in(rows["step"], skipped)))
            rows = rows.filter(pc.greater(rows["max_abs"], 0)) if kind == "grad" else rows
            self._extremes[kind] = [_extremes([*self._extremes[kind], rows.select(["name", *columns])])]

    def _trains_one_part(self, held: Collection[str], reached: Collection[str]) -> bool:
        """A probe or an adapter leaves out most of a model, or all but its head. A slip leaves out a little.

        An optimizer with tensors that the model no longer has is a slip too, however much that is.
        """
        sizes = {name: size for name, size in self._sizes.items() if name in reached}
        trained = sizes.keys() & held
        if not trained or any(re.fullmatch(r"parameter\.\d+", name) for name in self._sizes.keys() - sizes.keys()):
            return False
        is_head = {name.rpartition(".")[0] for name in trained} == {list(sizes)[-1].rpartition(".")[0]}
        return is_head or 2 * sum(sizes[name] for name in trained) < sum(sizes.values())

    def findings_in_rows(self, metadata: Metadata) -> Iterator[Finding]:
        """Frozen and unused parameters have no gradient, and `updates-lost` is for those in half precision."""
        weights, gradients, received, rates = (_by_name(self._extremes[kind]) for kind in _WATCHED)
        lowest, highest = (pick((most["value"] for _, most in rates.values()), default=0.0) for pick in (min, max))
        stuck, is_one_part_trained = [], self._trains_one_part(received.keys(), gradients.keys())
        is_explained = any(seen["code"] == "update-wrong" for seen in metadata.observations)
        for name, (first, last) in gradients.items():
            least, weight = weights.get(name, (None, None))
            if not least or not weight or least["digest"] != weight["digest"] or first["step"] == last["step"]:
                continue
            if name not in received:
                if not is_one_part_trained:
                    stuck.append((name, "unheld"))
            elif self._has_cast_weights:
                continue  # stale-weights follows these
            elif highest == 0 and rates:
                stuck.append((name, "no rate"))
            elif (
                not is_explained
                and weight["dtype"] in ("float32", "float64")
                and lowest * min(received[name][1]["max_abs"], 1) > 1e-6 * weight["max_abs"]
            ):
                stuck.append((name, "unreached"))
        if stuck:
            names, signs = zip(*stuck, strict=True)
            yield Finding("stuck-weights", metadata.first_step + 1, signs[0], weights=some(names))


def _extremes(tables: list[pa.Table]) -> pa.Table:
    """A row of minima for each name, and then one of maxima."""
    columns = tables[0].column_names[1:]
    ways = [(column, "min_max") for column in columns]
    found = pa.concat_tables(tables).group_by("name", use_threads=False).aggregate(ways)
    halves = (
        [found["name"], *(pc.struct_field(found[f"{column}_min_max"], end) for column in columns)]
        for end in ("min", "max")
    )
    return pa.concat_tables([pa.table(half, schema=tables[0].schema) for half in halves])


def _by_name(extremes: list[pa.Table]) -> dict[str, tuple[Any, Any]]:
    rows = [row for table in extremes for row in table.to_pylist()]
    return {least["name"]: (least, most) for least, most in zip(rows, rows[len(rows) // 2 :], strict=False)}


class IdleWeights(Check):
    sentences = {
        "note": "{weights:some} is trainable, but got no gradient in any of {steps:,} steps. That is right for a part "
        "that the loss does not use. Otherwise the graph is cut before it"
    }

    def __init__(self) -> None:
        self._idle: dict[str, str] | None = None
        self._frozen: set[str] = set()
        self._steps = 0

    def add(self, step: Step) -> None:
        self._frozen.update(name for _, (names, _) in step.on("frozen") for name in names)
        if self._idle is None and (used := step.digests("compute_weight")):
            self._idle = {name: bits for name, bits in used.items() if name not in self._frozen}
        if self._idle and (reached := step.digests("grad")):
            self._steps += 1
            now = step.digests("compute_weight")
            self._idle = {
                name: bits for name, bits in self._idle.items() if name not in reached and now.get(name, bits) == bits
            }

    def findings(self, run: Merged, earlier: Mapping[str, Check]) -> Iterator[Finding]:
        if self._idle and self._steps > 1:
            yield Finding(None, 0, weights=some(list(self._idle)), steps=self._steps)
