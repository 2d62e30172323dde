"""Cut the tensors of two calls to the same tokens, along whichever axes hold their rows and positions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

import numpy as np

from accuracy_kit.parity.taps import Entry, Tap


class Layout(Enum):
    """How many leading axes it takes up comes second. Where several fit, the first is taken."""

    ROWS_POSITIONS = "[rows, positions, ...]", 2
    POSITIONS_ROWS = "[positions, rows, ...]", 2
    HEADS_BETWEEN = "[rows, heads, positions, ...]", 3
    FLAT = "[rows * positions, ...]", 1
    POSITIONS = "[positions, ...]", 1
    LAST_POSITIONS = "[rows, the last positions, ...]", 2
    ROWS = "[rows, ...]", 1
    LAST_POSITION = "[rows, ...], of the last position", 1

    def rest(self, shape: Sequence[int]) -> tuple[int, ...]:
        heads = shape[1:2] if self is Layout.HEADS_BETWEEN else ()
        return *heads, *shape[self.value[1] :]


_OF_THE_LAST = (Layout.LAST_POSITIONS, Layout.LAST_POSITION)


class Cells(NamedTuple):
    """Some of the tokens of a call that has the shape [height, length]."""

    rows: np.ndarray
    columns: np.ndarray
    height: int
    length: int

    def where(self, is_kept: np.ndarray) -> "Cells":
        return self._replace(rows=self.rows[is_kept], columns=self.columns[is_kept])

    def of(self, values: np.ndarray, layout: Layout) -> np.ndarray:
        rows, columns = self.rows, self.columns
        if layout is Layout.FLAT:
            return values[rows * self.length + columns]
        if layout is Layout.POSITIONS:
            return values[columns]
        if layout in (Layout.ROWS, Layout.LAST_POSITION):
            return values[rows]
        if layout is Layout.POSITIONS_ROWS:
            values = values.swapaxes(0, 1)
        elif layout is Layout.HEADS_BETWEEN:
            values = values.swapaxes(1, 2)
        # All rows may share one, and the positions may be only the last.
        return values[rows % len(values), columns - self.length]


@dataclass(frozen=True)
class Cut(Tap):
    """A call's tensors, each with one line for each of the chosen tokens."""

    sources: list[tuple[Tap, int, Cells, Layout]] = field(default_factory=list)

    def values(self, index: int) -> np.ndarray:
        call, at, cells, layout = self.sources[index]
        return np.ascontiguousarray(cells.of(call.values(at), layout))


def chief_result(call: Tap) -> Entry | None:
    """The logits, as opposed to the loss or a cache."""
    results = [it for it in call.entries if it.is_result and it.shape]
    return next((it for it in results if "logits" in it.returned_as), None) or min(
        results, key=lambda it: ("float" not in it.dtype, len(it.shape) > 3, it.returned_as), default=None
    )


def _by_token(entry: Entry, cells: Cells) -> Iterator[Layout]:
    shape, height, length = entry.shape, cells.height, cells.length
    # An expert may be given as many tokens as a row has.
    is_shared = not entry.enters_weights and (not entry.leaves_weights or "Embedding" in (entry.module or ""))
    heights = (height, 1) if is_shared or len(shape) > 2 else (height,)
    fits = {
        Layout.ROWS_POSITIONS: shape[1:2] == [length] and shape[0] in heights,
        Layout.POSITIONS_ROWS: len(shape) > 2 and shape[0] == length and shape[1] in heights,
        Layout.HEADS_BETWEEN: shape[2:3] == [length] and shape[0] in heights,
        Layout.FLAT: shape[:1] == [height * length],
        Layout.POSITIONS: shape[:1] == [length] and is_shared,
    }
    return (layout for layout, fit in fits.items() if fit)


def _layouts(call: Tap, cells: Cells, is_whole: bool) -> dict[Entry, list[Layout]]:
    """Integers on the way are tokens, which agree, or positions and masks, which padding changes."""
    entries = [it for it in call.entries if it.kind != "grad" and ("float" in it.dtype or it.is_result)]
    found = {it: list(_by_token(it, cells)) for it in entries}
    is_at_end = True
    for entry in reversed(entries):
        shape, layouts = entry.shape, found[entry]
        # A head may have as many outputs as a row has tokens.
        is_at_end &= not layouts or (len(shape) == 2 and layouts == [Layout.ROWS_POSITIONS])
        if shape[:1] == [cells.height]:
            has_last = is_at_end and len(shape) == 3 and shape[1] < cells.length
            layouts += [Layout.LAST_POSITIONS] * (has_last and shape[1] == 1)
            layouts += [Layout.ROWS] * (is_whole and (is_at_end or len(shape) > 2))
            layouts += [Layout.LAST_POSITIONS] * (has_last and shape[1] > 1)
            layouts += [Layout.LAST_POSITION] * (is_at_end and len(shape) < 3)
    return found


def _role(entry: Entry) -> tuple[object, ...]:
    return entry.kind, entry.name, entry.read_by, len(entry.shape)


def _chosen(calls: Sequence[Tap], cells: Sequence[Cells], is_whole: bool) -> dict[Entry, Layout]:
    """One shape may fit by chance. A module's tensors in two calls of other sizes show which axis is which."""
    sides = [_layouts(call, own, is_whole) for call, own in zip(calls, cells, strict=True)]
    fitting, chiefs = sides[0] | sides[1], [chief_result(call) for call in calls]
    is_pooled = not any(chief and any(_by_token(chief, own)) for chief, own in zip(chiefs, cells, strict=True))
    roles = defaultdict[tuple[object, ...], tuple[list[Entry], list[Entry]]](lambda: ([], []))
    for place, side in enumerate(sides):
        for entry in side:
            roles[_role(entry)][place].append(entry)
    chosen: dict[Entry, Layout] = {}
    for both in roles.values():
        entries = [*both[0], *both[1]]
        common = [
            layout
            for layout in fitting[entries[0]]
            if all(layout in fitting[it] for it in entries)
            and {layout.rest(it.shape) for it in both[0]} == {layout.rest(it.shape) for it in both[1]}
        ]
        if common:
            chosen |= dict.fromkeys(entries, common[0])
            continue
        own = {it: [layout for layout in fitting[it] if is_pooled or layout is not Layout.ROWS] for it in entries}
        for entry in entries if all(own.values()) else ():
            if entry.leaves_weights or entry in chiefs or not (all(both) or own[entry][0] in _OF_THE_LAST):
                chosen[entry] = own[entry][0]
    return chosen


def cut(calls: Sequence[Tap], cells: Sequence[Cells], is_whole: bool) -> list[Cut]:
    """`is_whole` says that the cells are whole samples, so that a tensor with no positions can be cut to their rows."""
    chosen, count = _chosen(calls, cells, is_whole), len(cells[0].rows)
    # A model may compute its logits for the last positions alone. The other's are cut to those too.
    is_last, of_the_last = np.ones(count, bool), set()
    for call, own in zip(calls, cells, strict=True):
        for entry in (it for it in call.entries if chosen.get(it) in _OF_THE_LAST):
            is_last &= own.columns >= own.length - (entry.shape[1] if chosen[entry] is Layout.LAST_POSITIONS else 1)
            of_the_last |= {_role(entry), "result" if entry.is_result else None}
    opens_a_row = np.r_[True, (np.diff(cells[0].rows) != 0) | (np.diff(cells[1].rows) != 0)]
    cuts = []
    for call, own in zip(calls, cells, strict=True):
        entries, sources, chief = [], [], chief_result(call)
        for at, entry in enumerate(call.entries):
            if not (layout := chosen.get(entry)):
                continue
            is_of_the_last = _role(entry) in of_the_last or (entry is chief and "result" in of_the_last)
            kept = own.where(opens_a_row) if layout is Layout.ROWS else own.where(is_last) if is_of_the_last else own
            if len(kept.rows):
                entries.append(replace(entry, shape=[len(kept.rows), *layout.rest(entry.shape)]))
                sources.append((call, at, kept, layout))
        cuts.append(Cut(call.path, replace(call.contents, entries=entries), sources=sources))
    return cuts
