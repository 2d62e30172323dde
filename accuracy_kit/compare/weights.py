"""Faults in how a user's weights move, which one run shows."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.finding import Finding
from accuracy_kit.compare.pairing import equal_digests, partners
from accuracy_kit.records.schema import AMP_SKIPPED, Record

_WATCHED = {
    "weight": ("digest", "max_abs", "dtype"),
    "grad": ("step",),
    "clipped_grad": ("max_abs",),
    "lr": ("value",),
}


def skipped_steps(record: Record) -> pa.ChunkedArray:
    """Those that AMP's scaler skipped because the gradients overflowed, which is its normal work."""
    marks = record.rows.select(["step", "kind", "name"]).filter(pc.greater(record.rows["value"], 0))
    return marks.filter(pc.and_(pc.equal(marks["kind"], "optimizer"), pc.starts_with(marks["name"], AMP_SKIPPED)))[
        "step"
    ]


class Movement:
    """Each name's least and greatest values over the steps so far."""

    def __init__(self) -> None:
        self._extremes: dict[str, list[pa.Table]] = {kind: [] for kind in _WATCHED}
        self._has_cast_weights = False

    def add(self, record: Record) -> None:
        # The reference training's weights are followed by stale-weights.
        self._has_cast_weights |= bool(record.is_of("cast_weight").any())
        skipped = skipped_steps(record)
        for kind, columns in _WATCHED.items() if not self._has_cast_weights else ():
            rows = record.of_kind(kind, columns={"name", "step", "max_abs", *columns})
            if kind != "weight" and len(skipped):
                rows = rows.filter(pc.invert(pc.is_in(rows["step"], skipped)))
            rows = rows.filter(pc.greater(rows["max_abs"], 0)) if kind == "grad" else rows
            self._extremes[kind] = [_extremes([*self._extremes[kind], rows.select(["name", *columns])])]

    def stuck_weights(self, step: int) -> Iterator[Finding]:
        """Frozen and unused parameters have no gradient, and a half-precision one may rightly lose every update."""
        if self._has_cast_weights:
            return
        weights, gradients, received, rates = (_by_name(self._extremes[kind]) for kind in _WATCHED)
        lowest, highest = (pick((most["value"] for _, most in rates.values()), default=0.0) for pick in (min, max))
        stuck = []
        for name, (first, last) in gradients.items():
            least, weight = weights.get(name, (None, None))
            if not least or not weight or least["digest"] != weight["digest"] or first["step"] == last["step"]:
                continue
            if name not in received:
                stuck.append((name, "no optimizer holds it"))
            elif highest == 0 and rates:
                stuck.append((name, "the learning rate is 0 throughout"))
            elif (
                weight["dtype"] in ("float32", "float64")
                and lowest * min(received[name][1]["max_abs"], 1) > 1e-6 * weight["max_abs"]
            ):
                stuck.append((name, "the optimizer's updates do not reach it"))
        if stuck:
            (name, cause), more = stuck[0], f" (and {len(stuck) - 1} more)" if len(stuck) > 1 else ""
            advice = "" if name in received else ". If that is intended, set requires_grad to False"
            yield Finding("stuck-weights", f"{name}{more} has gradients but never moves: {cause}{advice}", step)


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


def untied_weights(record: Record) -> Iterator[Finding]:
    """A tied weight has a row under its first name only. Its other names get rows once they come apart."""
    if not record.metadata.ties:
        return
    weights = record.of_kind("weight", columns=("step", "name", "rank", "digest"))
    for first, *others in record.metadata.ties:
        original, copies = weights.filter(pc.field("name") == first), weights.filter(pc.field("name").isin(others))
        partner = partners(copies, original, ("step", "rank"))
        for row in copies.filter((partner >= 0) & ~equal_digests(copies, original, partner)).slice(0, 1).to_pylist():
            message = f"{row['name']} should be tied to {first}, but they differ at step {row['step']}"
            yield Finding("tied-weights-differ", message, row["step"])
