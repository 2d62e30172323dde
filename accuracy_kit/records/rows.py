"""Turn the lines that the ranks wrote for a step into rows.

The training loop pays for every Python operation, so a rank writes raw results, and describes its tensors only when
they change. Which pieces make which row seldom changes between steps. So that is worked out once, and each step's
numbers go through it as arrays.
"""

import itertools
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from accuracy_kit.errors import RecordError
from accuracy_kit.records import digests, small_inputs
from accuracy_kit.records.kinds import AFTER_A_STEP, KINDS, Is, kinds_that

LANES = 8
COUNT_BITS = 28
"""The lowest bits of a pooled hash count its samples."""
Columns = dict[str, list[Any]]


class Box(NamedTuple):
    """A part of the tensor `name`. Its digest takes the first `lanes` lanes."""

    name: str
    dtype: str
    lanes: int
    shape: list[int]
    offset: list[int]
    size: list[int]


class Piece(NamedTuple):
    """What one rank saw of one row."""

    box: Box
    rank: int = 0
    per_rank: bool = False
    """Whether the value is this rank's own, rather than a shard or replica of a logical one."""
    order: int = 0
    """The row's place among those of its kind."""
    counted: int | None = None


class Numbers(NamedTuple):
    """Of the pieces, in their order."""

    lanes: np.ndarray
    statistics: np.ndarray
    values: Mapping[int, bytes] = {}
    """Little-endian, of those pieces that are kept exactly. Their lanes only tell replicas apart."""
    sketches: np.ndarray | None = None
    """NaN for a piece that has none."""
    pooled: Mapping[int, int] = {}
    """Of inputs: a hash that adds up over their samples."""


class Join:
    def __init__(self, kind: str, pieces: Sequence[Piece]) -> None:
        self._kind, self.pieces = kind, pieces
        self._by_name: dict[str, list[int]] = defaultdict(list)
        for index, piece in enumerate(pieces):
            self._by_name[piece.box.name].append(index)
        self._twins = np.arange(len(pieces))
        """For each piece, the first that holds the same box."""
        self._unlike: set[str] = set()
        for name, held in self._by_name.items():
            first, seen = pieces[held[0]], dict[tuple[int, ...], int]()
            for index in () if first.per_rank else held:
                box = pieces[index].box
                self._twins[index] = seen.setdefault((*box.offset, *box.size), index)
                if (box.dtype, box.shape) != (first.box.dtype, first.box.shape):
                    self._unlike.add(name)
        self._is_used = np.arange(LANES) < np.array([piece.box.lanes for piece in pieces]).reshape(-1, 1)
        self._latest: tuple[set[str], _Rows] | None = None

    def columns(self, step: int, numbers: Numbers) -> Columns:
        """In the order of execution."""
        odd = ((numbers.lanes != numbers.lanes[self._twins]) & self._is_used).any(axis=1)
        disputed = self._unlike | {self.pieces[index].box.name for index in np.flatnonzero(odd).tolist()}
        if self._latest is None or self._latest[0] != disputed:
            self._latest = disputed, _Rows(self._kind, self.pieces, list(self._rows(step, disputed)))
        return self._latest[1].columns(step, numbers)

    def _rows(self, step: int, disputed: set[str]) -> Iterator["_Row"]:
        for held in sorted(self._by_name.values(), key=lambda held: _place(self.pieces[held[0]])):
            first, distinct = self.pieces[held[0]], [index for index in held if self._twins[index] == index]
            is_split = first.per_rank or first.box.name in disputed
            boxes = [self.pieces[index].box for index in distinct]
            if not is_split and covers_once(first.box.shape, [(box.offset, box.size) for box in boxes]):
                savers = len({self.pieces[index].rank for index in held}) if self._kind == "saved" else None
                yield _Row(distinct, None, False, savers)
                continue
            # Outside the steps each rank may rightly go its own way, and save or change what the others do not.
            must_agree = not first.per_rank and self._kind not in AFTER_A_STEP
            if must_agree and not is_split:
                found = ", ".join(f"{box.size} at {box.offset}" for box in boxes[:8])
                raise RecordError(
                    f"the shards of {self._kind} {first.box.name} at step {step} do not cover its shape "
                    f"{boxes[0].shape} exactly once: they are {found}. Record it on every rank that holds a part of it."
                )
            for rank, own in itertools.groupby(held, lambda index: self.pieces[index].rank):
                yield _Row(list(own), rank, must_agree)


def _place(piece: Piece) -> tuple[int, str]:
    return piece.order, _numbers_padded(piece.box.name)


@lru_cache(maxsize=1 << 16)
def _numbers_padded(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)


class _Row(NamedTuple):
    pieces: list[int]
    rank: int | None
    replica: bool
    savers: int | None = None


class _Rows:
    def __init__(self, kind: str, pieces: Sequence[Piece], rows: Sequence[_Row]) -> None:
        firsts = [pieces[row.pieces[0]] for row in rows]
        self._fixed: Columns = {
            "kind": [kind] * len(rows),
            "name": [first.box.name for first in firsts],
            "rank": [row.rank for row in rows],
            "dtype": [first.box.dtype for first in firsts],
            "shape": [first.box.shape for first in firsts],
            "counted": [row.savers or first.counted for row, first in zip(rows, firsts, strict=True)],
            "replica": [row.replica for row in rows],
        }
        self._members = np.array([index for row in rows for index in row.pieces], np.int64)
        self._starts = np.cumsum([0, *(len(row.pieces) for row in rows)])[:-1]
        self._is_real = np.array([not first.box.dtype.startswith("complex") for first in firsts], bool)
        self._rows = rows
        self._led_by = {row.pieces[0]: place for place, row in enumerate(rows)}
        self._hashed = [
            (digests.header(box.dtype, box.shape), slice(8 * LANES * place, 8 * (LANES * place + box.lanes)))
            for place, (box, *_) in enumerate(firsts)
        ]

    def columns(self, step: int, numbers: Numbers) -> Columns:
        lanes = np.add.reduceat(numbers.lanes[self._members], self._starts).astype("<i8").tobytes()
        statistics = numbers.statistics[self._members]
        with np.errstate(all="ignore"):
            squares, _, others = np.add.reduceat(statistics, self._starts).T
        nothing = [None] * len(squares)
        columns: Columns = {
            "step": [step] * len(squares),
            "digest": [digests.of_bytes(header + lanes[span]) for header, span in self._hashed],
            "value": [None] * len(squares),
            "values": [None] * len(squares),
            "norm": _norms(squares).tolist(),
            "max_abs": np.maximum.reduceat(statistics[:, 1], self._starts).tolist(),
            "non_finite": list(map(int, others.tolist())),
            "sketch": self._sketches(numbers.sketches),
            "pooled": [_sum_of(row.pieces, numbers.pooled) for row in self._rows] if numbers.pooled else nothing,
            "floor": nothing,
        }
        for index, data in numbers.values.items():
            if (place := self._led_by.get(index)) is not None:
                exact = _exact_columns(self._fixed["dtype"][place], self._fixed["shape"][place], data)
                for name, value in exact.items():
                    columns[name][place] = value
        return self._fixed | columns

    @np.errstate(all="ignore")
    def _sketches(self, of_pieces: np.ndarray | None) -> list[Any]:
        if of_pieces is None:
            return [None] * len(self._starts)
        sums = np.add.reduceat(of_pieces[self._members], self._starts).astype(np.float32)
        are_whole = (np.isfinite(sums).all(axis=1) & self._is_real).tolist()
        return [sketch if is_whole else None for sketch, is_whole in zip(sums, are_whole, strict=True)]


def _sum_of(pieces: Sequence[int], pooled: Mapping[int, int]) -> int | None:
    if not all(piece in pooled for piece in pieces):
        return None
    return (sum(pooled[piece] for piece in pieces) + 2**63) % 2**64 - 2**63


@np.errstate(all="ignore")
def _exact_columns(dtype: str, shape: Sequence[int], data: bytes) -> dict[str, Any]:
    values = np.frombuffer(data, np.dtype(dtype).newbyteorder("<"))
    finite = values[np.isfinite(values)].astype(np.float64)
    columns = {"digest": digests.of_bytes(data), "non_finite": len(values) - len(finite)}
    if not shape:
        return columns | {"value": float(values[0]), "norm": None, "max_abs": None}
    norm = float(_norms(np.sum(finite * finite)))
    return columns | {"values": values.astype(np.float32), "norm": norm, "max_abs": float(abs(finite).max(initial=0))}


@np.errstate(all="ignore")
def _norms(squares: np.ndarray) -> np.ndarray:
    # The sum's last bits depend on the layout. Rounding them away also halves a baseline's size.
    fraction, exponent = np.frexp(np.sqrt(squares))
    return np.where(np.isfinite(squares), np.ldexp(np.rint(fraction * 2**24), exponent - 24), np.inf)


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


_BACKWARD = kinds_that(Is.gradient)
_AS_THEY_COME = kinds_that(Is.in_any_order)
_AS_USED = ("compute_weight", *_BACKWARD)


class Reading(NamedTuple):
    """Tensors that were read together."""

    layout: int
    """The key of their boxes, which this line or an earlier one gives."""
    kinds: Sequence[str]
    per_rank: bool
    is_fallback: bool
    """Whether to drop it if its step has other readings of the kind."""
    counted: int | None
    results: list[Any]
    """Arrays, or their bytes in hex: the exact values of one box, or the int64 lanes and FP64 statistics of all.

    Each box's sketch and pooled sketch may follow its statistics. Inputs may have pooled hashes as a third result.
    """


class _Source(NamedTuple):
    """A reading without its results. While nothing changes, its members are the same objects, and compare at once."""

    rank: int
    boxes: list[Box]
    order: dict[str, int]
    per_rank: bool
    counted: int | None


class Reader:
    """For the lines of all parts, step by step."""

    def __init__(self) -> None:
        self._layouts: dict[tuple[int, int], list[Box]] = {}
        self._orders: dict[tuple[int, str], dict[str, int]] = defaultdict(dict)
        self._joins: dict[str, tuple[tuple[_Source, ...], Join]] = {}
        self._numbers: dict[str, Numbers] = {}
        self._step_before: int | None = None

    def latest(self, kind: str) -> tuple[Sequence[Piece], Numbers]:
        """What the last rows of a kind were made of."""
        return self._joins[kind][1].pieces, self._numbers[kind]

    def columns(self, lines: Sequence[Mapping[str, Any]]) -> list[Columns]:
        """Of one step, by kind. `lines` has one for each rank."""
        by_kind = defaultdict(list)
        for rank, line in enumerate(lines):
            for kind, source, results in self._readings(rank, line):
                by_kind[kind].append((source, results))
        found, step = [], lines[0]["step"]
        before, self._step_before = step if self._step_before is None else self._step_before, step
        steps = {kind: before if kind in AFTER_A_STEP else step for kind in by_kind}
        for kind in sorted(by_kind, key=lambda kind: (steps[kind], KINDS.index(kind))):
            sources, results = zip(*by_kind[kind], strict=True)
            if kind not in self._joins or self._joins[kind][0] != sources:
                self._joins[kind] = sources, Join(kind, list(_pieces(kind, sources)))
            self._numbers[kind] = _numbers(sources, results)
            found.append(self._joins[kind][1].columns(steps[kind], self._numbers[kind]))
            if kind == "input":
                found[-1] = small_inputs.with_values(found[-1], lines)
        copies = {copy: weight for line in lines for copy, weight in line.get("copies", {}).items()}
        return [_without_equal_copies(columns, copies) for columns in found] if copies else found

    def _readings(self, rank: int, line: Mapping[str, Any]) -> Iterator[tuple[str, _Source, Any]]:
        self._layouts |= {(rank, int(key)): [Box(*box) for box in boxes] for key, boxes in line["layouts"].items()}
        for key in line.keys() & {"order", "use_order"}:
            order = line[key]
            self._orders[rank, key] = order if isinstance(order, dict) else {name: at for at, name in enumerate(order)}
        as_made = self._orders[rank, "order"]
        as_used = self._orders[rank, "use_order"] or as_made
        readings = [Reading(*reading) for reading in line["readings"]]
        explicit = {kind for reading in readings if not reading.is_fallback for kind in reading.kinds}
        for layout, kinds, per_rank, is_fallback, counted, results in readings:
            for kind in kinds:
                if not (is_fallback and kind in explicit):
                    order = as_used if kind in _AS_USED else as_made
                    yield kind, _Source(rank, self._layouts[rank, layout], order, per_rank, counted), results


def _without_equal_copies(columns: Columns, copies: Mapping[str, str]) -> Columns:
    """A later stage's copy of a tied weight, or of its state, has a row only where it differs from the weight's."""
    found = dict(zip(columns["name"], columns["digest"], strict=True))
    equal = {
        name
        for copy, weight in copies.items()
        for name, digest in found.items()
        if name.startswith(copy) and found.get(weight + name.removeprefix(copy)) == digest
    }
    kept = [name not in equal or rank is not None for name, rank in zip(columns["name"], columns["rank"], strict=True)]
    return {key: list(itertools.compress(values, kept)) for key, values in columns.items()}


def _pieces(kind: str, sources: Sequence[_Source]) -> Iterator[Piece]:
    uses: Counter[tuple[Any, ...]] = Counter()
    arrivals: Counter[int] = Counter()
    for rank, boxes, order, per_rank, counted in sources:
        for box in boxes:
            # As with micro-batches, a name may come up again within a step, even with other dimensions.
            uses[key := (rank, box.name, *(box.offset if any(box.offset) else ()))] += 1
            numbered = box if uses[key] == 1 else box._replace(name=f"{box.name}#{uses[key]}")
            arrivals[rank] += 1
            place = arrivals[rank] if kind in _AS_THEY_COME else _order_of(kind, box.name, order)
            yield Piece(numbered, rank, per_rank, place, counted)


def _order_of(kind: str, name: str, order: Mapping[str, int]) -> int:
    # An optimizer's state is named after its parameter, as in weight.exp_avg.
    place = order.get(name.rpartition(".")[0] if kind == "optimizer" else name)
    if place is None:
        return sys.maxsize
    return -place if kind in _BACKWARD else place


def _numbers(sources: Sequence[_Source], results: Sequence[list[str]]) -> Numbers:
    lanes, statistics, values, count = bytearray(), [], {}, 0
    pooled: dict[int, int] = {}
    for source, texts in zip(sources, results, strict=True):
        if len(texts) == 1:
            values[count] = bytes.fromhex(texts[0])
            texts = [digests.of_bytes(values[count]).ljust(16 * LANES, "0"), "0" * 48]
        lanes += bytes.fromhex(texts[0])
        statistics.append(np.frombuffer(bytes.fromhex(texts[1]), "<f8").reshape(len(source.boxes), -1))
        for text in texts[2:]:
            hashes = np.frombuffer(bytes.fromhex(text), "<i8").reshape(len(source.boxes), -1)
            pooled |= enumerate(hashes[:, 0].tolist(), count)
        count += len(source.boxes)
    sketches = None
    if (width := max(part.shape[1] for part in statistics)) > 3:
        sketches = np.concatenate(
            [part[:, 3:] if part.shape[1] == width else np.full((len(part), width - 3), np.nan) for part in statistics]
        )
    common = np.concatenate([part[:, :3] for part in statistics])
    return Numbers(np.frombuffer(lanes, "<i8").reshape(count, LANES), common, values, sketches, pooled)
