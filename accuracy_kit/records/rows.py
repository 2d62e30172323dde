"""Join the ranks' pieces of one step into rows."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from accuracy_kit.errors import RecordError
from accuracy_kit.records import digests
from accuracy_kit.records.parts import Piece
from accuracy_kit.records.schema import KINDS

Row = dict[str, Any]


def join(step: int, pieces: Iterable[tuple[int, Piece]]) -> list[Row]:
    """Rows in the order of execution, from (rank, piece) pairs."""
    by_row = defaultdict(list)
    for rank, piece in pieces:
        by_row[piece.kind, piece.name].append((rank, piece))
    ordered = sorted(by_row.values(), key=lambda held: _place(held[0][1]))
    return [row for held in ordered for row in _rows(step, held)]


def _place(piece: Piece) -> tuple[int, int, str]:
    return KINDS.index(piece.kind), piece.order, _numbers_padded(piece.name)


@lru_cache(maxsize=1 << 16)
def _numbers_padded(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)


def _rows(step: int, held: list[tuple[int, Piece]]) -> list[Row]:
    first = held[0][1]
    if first.per_rank:
        return _rank_rows(step, held, replica=False)
    boxes: dict[tuple[int, ...], Piece] = {}
    for _, piece in held:
        twin = boxes.setdefault((*piece.offset, *piece.size), piece)
        if (piece.dtype, piece.shape, piece.content) != (first.dtype, first.shape, twin.content):
            return _rank_rows(step, held, replica=True)
    if not covers_once(first.shape, [(box.offset, box.size) for box in boxes.values()]):
        found = ", ".join(f"{piece.size} at {piece.offset}" for piece in itertools.islice(boxes.values(), 8))
        raise RecordError(
            f"the shards of {first.kind} {first.name} at step {step} do not cover its shape {first.shape} "
            f"exactly once: they are {found}. Record it on every rank that holds a part of it."
        )
    return [_row(step, None, list(boxes.values()), replica=False)]


def _rank_rows(step: int, held: list[tuple[int, Piece]], replica: bool) -> list[Row]:
    by_rank = defaultdict(list)
    for rank, piece in held:
        by_rank[rank].append(piece)
    return [_row(step, rank, pieces, replica) for rank, pieces in by_rank.items()]


def covers_once(shape: Sequence[int], boxes: Sequence[tuple[Sequence[int], Sequence[int]]]) -> bool:
    """Zeros add nothing to the lanes, so a missing or doubled shard would not show in the digest.

    A box is an offset and a size. Boxes tile the whole exactly when their corners, with alternating
    signs, cancel its corners.
    """
    cut = [dim for dim, full in enumerate(shape) if any(size[dim] != full or offset[dim] for offset, size in boxes)]
    if not cut:
        return len(boxes) == 1
    corners: Counter[tuple[int, ...]] = Counter()
    for sign, offset, size in [(-1, [0] * len(shape), shape), *((1, *box) for box in boxes)]:
        for sides in itertools.product((0, 1), repeat=len(cut)):
            corner = tuple(offset[dim] + side * size[dim] for dim, side in zip(cut, sides, strict=True))
            corners[corner] += sign * (-1) ** sum(sides)
    return not any(corners.values())


def _row(step: int, rank: int | None, pieces: list[Piece], replica: bool) -> Row:
    first = pieces[0]
    row: Row = {"step": step, "kind": first.kind, "name": first.name, "rank": rank, "replica": replica}
    row |= {"dtype": first.dtype, "shape": first.shape, "counted": first.counted}
    if isinstance(first.content, str):
        return row | _exact_columns(first.dtype, first.shape, bytes.fromhex(first.content))
    lanes: list[Any] = [piece.content for piece in pieces]
    row["digest"] = digests.of_lanes(first.dtype, first.shape, [sum(lane) for lane in zip(*lanes, strict=True)])
    if first.statistics is not None:
        squares, largest, others = zip(*(piece.statistics or () for piece in pieces), strict=True)
        row |= _statistics(sum(squares), max(largest), int(sum(others)))
    return row


def _exact_columns(dtype: str, shape: Sequence[int], data: bytes) -> Row:
    values = np.frombuffer(data, np.dtype(dtype).newbyteorder("<"))
    finite = values[np.isfinite(values)].astype(np.float64)
    columns: Row = {"digest": digests.of_bytes(data)}
    if not shape:
        return columns | {"value": float(values[0]), "non_finite": 1 - len(finite)}
    statistics = _statistics(math.fsum(finite * finite), float(abs(finite).max(initial=0)), len(values) - len(finite))
    return columns | {"values": values} | statistics


def _statistics(squares: float, largest: float, others: int) -> Row:
    # The sum's last bits depend on the layout. Rounding them away also halves a baseline's size.
    fraction, exponent = math.frexp(math.sqrt(squares))
    norm = math.ldexp(round(fraction * 2**24), exponent - 24) if math.isfinite(squares) else math.inf
    return {"norm": norm, "max_abs": largest, "non_finite": others}
