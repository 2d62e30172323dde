"""Give two runs the same rows, although they spread their data over other ranks and micro-batches."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.pairing import Row, partners
from accuracy_kit.records import digests
from accuracy_kit.records.schema import SCHEMA, Record, codes_of

_OF_DATA = ("input", "activation", "token_loss", "loss", "lr")
_NEEDED = ("grad", "clip_coef", "clipped_grad", "weight")
"""A row of these kinds that only one side has is a difference. Other kinds depend on the framework."""
_NEVER_COMPARED = ("rng", "checkpoint")

_Sides = tuple[list[Row], list[Row]]


def regrouped(run: Record, reference: Record) -> tuple[Record, Record]:
    """What cannot be brought into a common form is left out."""
    states = [side.rows.filter(~side.is_of(*_OF_DATA, *_NEVER_COMPARED)) for side in (run, reference)]
    states = [_for_each_rank(states[0], states[1]), _for_each_rank(states[1], states[0])]
    states = [_in_common(states[0], states[1]), _in_common(states[1], states[0])]
    by_step: dict[int, dict[str, _Sides]] = defaultdict(lambda: defaultdict(lambda: ([], [])))
    for place, side in enumerate((run, reference)):
        for row in side.of_kind(*_OF_DATA).to_pylist():
            by_step[row["step"]][row["kind"]][place].append(row)
    data = [sides for kinds in by_step.values() for sides in _of_step(kinds)]
    ours, theirs = (
        dataclasses.replace(side, rows=_in_order(state, [row for sides in data for row in sides[place]]))
        for place, (side, state) in enumerate(zip((run, reference), states, strict=True))
    )
    return ours, theirs


def _in_order(state: pa.Table, data: list[Row]) -> pa.Table:
    rows = pa.concat_tables([state, pa.Table.from_pylist(data, SCHEMA)])
    return rows.take(np.lexsort([codes_of(rows["kind"]), rows["step"].to_numpy()]))


def _for_each_rank(rows: pa.Table, other: pa.Table) -> pa.Table:
    """Where the other side has a value on more ranks, as with a buffer, ours stands against each of them."""
    lone = other.filter((partners(other, rows) < 0) & other["rank"].is_valid().to_numpy())
    leading = np.flatnonzero(pc.equal(rows["rank"].fill_null(0), 0).to_numpy())
    partner = partners(lone, rows.take(leading), ("step", "kind", "name"))
    sources, ranks = leading[partner[partner >= 0]], lone["rank"].filter(partner >= 0)
    copies = rows.take(sources).set_column(SCHEMA.get_field_index("rank"), SCHEMA.field("rank"), ranks)
    is_replaced = np.isin(np.arange(len(rows)), sources) & rows["rank"].is_null().to_numpy()
    return pa.concat_tables([rows.filter(~is_replaced), copies])


def _in_common(rows: pa.Table, other: pa.Table) -> pa.Table:
    """An unused weight's gradient is None in one layout, and zeros in another."""
    is_needed = pc.is_in(rows["kind"], pa.array(_NEEDED))
    is_empty = pc.and_(pc.not_equal(rows["kind"], "weight"), pc.equal(rows["norm"], 0).fill_null(False))
    return rows.filter((partners(rows, other) >= 0) | pc.and_not(is_needed, is_empty).to_numpy())


def _of_step(kinds: dict[str, _Sides]) -> Iterator[_Sides]:
    inputs = list(_by_name(kinds["input"]))
    is_alike = all(_forms(ours, "digest") == _forms(theirs, "digest") for ours, theirs in inputs)
    yield from inputs if is_alike else (_pooled_inputs(*sides) for sides in inputs)
    for kind in ("activation", "token_loss", "loss"):
        for ours, theirs in _by_name(kinds[kind]):
            is_of_the_step = kind == "loss" and len(ours) == len(theirs) == 1
            if _forms(ours) == _forms(theirs) and (is_alike or is_of_the_step):
                yield ours, theirs
            elif kind == "token_loss":
                has_values = all(row["values"] is not None or row["value"] is not None for row in (*ours, *theirs))
                pooled = _mean_of if has_values else _root_mean_square_of
                yield [pooled(ours)], [pooled(theirs)]
    ours, theirs = kinds["lr"]
    yield (ours, theirs) if _forms(ours) == _forms(theirs) else (_distinct_rates(ours), _distinct_rates(theirs))


def _by_name(sides: _Sides) -> Iterator[_Sides]:
    """The rows of each name that both sides have, from all ranks and micro-batches."""
    found: dict[str, _Sides] = defaultdict(lambda: ([], []))
    for place, rows in enumerate(sides):
        for row in rows:
            found[_name_of(row)][place].append(row)
    return filter(all, found.values())


def _name_of(row: Row) -> str:
    return row["name"].partition("#")[0]


def _forms(rows: Sequence[Row], *columns: str) -> dict[tuple[str, int | None], list[Any]]:
    return {(row["name"], row["rank"]): [row[column] for column in ("shape", *columns)] for row in rows}


def _pooled_inputs(ours: list[Row], theirs: list[Row]) -> _Sides:
    """The same samples in the same proportions have the same mean hash, however many ranks see each."""
    counts = [sum(math.prod(row["shape"][:1]) for row in rows) for rows in (ours, theirs)]

    def pooled(rows: list[Row], factor: int) -> list[Row]:
        forms = sorted({(row["dtype"], *row["shape"][1:]) for row in rows})
        total = sum(row["pooled"] or 0 for row in rows) * factor % 2**64
        known = forms, total, [row["digest"] for row in rows if row["pooled"] is None]
        return [_whole(rows[0], repr(known), dtype=forms[0][0], shape=list(forms[0][1:]))]

    return pooled(ours, counts[1]), pooled(theirs, counts[0])


def _mean_of(rows: list[Row]) -> Row:
    """The tokens' mean can move by no more than their root mean square does."""
    values = np.concatenate([np.ravel(row["value"] if row["values"] is None else row["values"]) for row in rows])
    count = max(len(values), 1)
    return _pooled_tokens(rows, "mean", float(values.sum()) / count, count)


def _root_mean_square_of(rows: list[Row]) -> Row:
    """Hashed rows have no mean, but their norms give this."""
    count = max(sum(math.prod(row["shape"]) for row in rows), 1)
    norm = math.hypot(*(row["value"] if row["norm"] is None else row["norm"] for row in rows))
    return _pooled_tokens(rows, "root mean square", norm / math.sqrt(count), count)


def _pooled_tokens(rows: list[Row], label: str, value: float, count: int) -> Row:
    floors = [row["floor"] for row in rows]
    floor = None if None in floors else math.hypot(*floors) / math.sqrt(count)
    return _whole(rows[0], repr(value), name=f"{_name_of(rows[0])} ({label})", value=value, floor=floor)


def _distinct_rates(rows: list[Row]) -> list[Row]:
    """Layouts group the parameters otherwise."""
    rates = sorted({row["value"] for row in rows}, reverse=True)
    return [_whole(rows[0], repr(rate), name=f"rate.{place}", value=rate) for place, rate in enumerate(rates)]


def _whole(like: Row, content: str, **columns: Any) -> Row:
    usual = {"step": like["step"], "kind": like["kind"], "name": _name_of(like), "dtype": "float64", "shape": []}
    return usual | {"digest": digests.of_bytes(content.encode()), "replica": False, "non_finite": 0} | columns
