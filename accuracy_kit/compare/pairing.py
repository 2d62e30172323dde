"""Pair the rows of two tables, and find those that differ."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.errors import IncomparableError
from accuracy_kit.records.kinds import KINDS, codes_of
from accuracy_kit.records.token_steps import are_hashed

Row = dict[str, Any]
_FEW = 1 << 14
KEY = ("step", "kind", "name", "rank")


def partners(left: pa.Table, right: pa.Table, key: Sequence[str] = KEY) -> np.ndarray:
    """For each left row, the index of the right row with the same key, or -1."""
    if not len(left) or not len(right):
        return np.full(len(left), -1)
    if len(left) == len(right) > _FEW and all(left[column].equals(right[column]) for column in key):
        return np.arange(len(left))  # the usual case, and far quicker than a search
    left_keys, right_keys = np.split(keys_of(key, left, right), [len(left)])
    order = np.argsort(right_keys, kind="stable")
    ordered = right_keys[order]
    if len(doubled := order[1:][ordered[1:] == ordered[:-1]]):
        twice = ", ".join(f"{column} {right[column][doubled[0]]}" for column in key)
        raise IncomparableError(f"a record holds the row with {twice} twice. Make the run again.")
    places = np.searchsorted(ordered, left_keys).clip(max=len(ordered) - 1)
    return np.where(ordered[places] == left_keys, order[places], -1)


def keys_of(columns: Sequence[str], *tables: pa.Table) -> np.ndarray:
    """A number for each row of the tables, which is equal where these columns are."""
    codes = []
    for column in columns:
        joined = pa.chunked_array([chunk for rows in tables for chunk in rows[column].chunks], tables[0][column].type)
        encoded = pc.dictionary_encode(joined, null_encoding="encode")
        codes.append(pa.chunked_array([chunk.indices for chunk in encoded.chunks], pa.int32()).to_numpy())
    return np.ravel_multi_index(codes, [int(own.max(initial=0)) + 1 for own in codes])


def equal_digests(left: pa.Table, right: pa.Table, partner: np.ndarray) -> np.ndarray:
    """For each left row, whether it has a partner with the same digest."""
    is_in_order = len(left) == len(right) and np.array_equal(partner, np.arange(len(left)))
    theirs = right["digest"] if is_in_order else right["digest"].take(pa.array(partner, mask=partner < 0))
    return pc.equal(left["digest"], theirs).fill_null(False).to_numpy()


def row_at(table: pa.Table, index: int) -> Row:
    return table.slice(index, 1).to_pylist()[0]


def of_kinds(rows: pa.Table, *kinds: str) -> np.ndarray:
    return pc.is_in(rows["kind"], pa.array(kinds)).to_numpy()


def rows_of(table: pa.Table, step: int, *kinds: str) -> pa.Table:
    return table.filter((table["step"].to_numpy() == step) & of_kinds(table, *kinds))


def positions_of(rows: pa.Table) -> np.ndarray:
    """Numbers that rise in the order of execution."""
    return rows["step"].to_numpy().astype(np.int64) * (len(KINDS) + 1) + codes_of(rows["kind"])


def shapes_of(rows: pa.Table) -> pa.ChunkedArray:
    return pc.binary_join(rows["shape"].cast(pa.list_(pa.string())), ",")


class Difference(NamedTuple):
    """A row that differs. It is None on a side that lacks it."""

    run: Row | None
    reference: Row | None

    @property
    def row(self) -> Row:
        return self.run or self.reference or {}


class Differences:
    """All rows that differ between two tables, in the order of execution until a cause is put first."""

    def __init__(self, run: pa.Table, reference: pa.Table) -> None:
        self.sides = self.run, self.reference = run, reference
        partner = partners(run, reference)
        same = equal_digests(run, reference, partner)
        # The hash of exact values, or a log's, covers their bytes alone, unlike a tensor's digest.
        exact = np.flatnonzero(same & (_has_values(run) | run["norm"].is_null().to_numpy() | are_hashed(run)))
        same[exact] = pc.equal(_forms(run, exact), _forms(reference, partner[exact])).to_numpy()
        # A log's printed value could disagree with its hash.
        ours, theirs = run["value"].to_numpy()[exact], reference["value"].to_numpy()[partner[exact]]
        is_input = pc.equal(run["kind"].take(exact), "input").to_numpy()  # an earlier release kept none of their values
        same[exact[(ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs)) & ~is_input]] = False
        changed = np.flatnonzero(~same)
        uses = np.bincount(partner[partner >= 0], minlength=len(reference))
        if len(uses) and (uses.max() > 1 or (partner < 0).any()):
            partners(reference, run)  # which refuses a row that the run holds twice
        missing = np.flatnonzero(uses == 0)
        self.paired = int((partner >= 0).sum())
        self.lone = [len(run) - self.paired, len(missing)]
        """How many rows only the run has, and only the reference."""

        found = [positions_of(table)[rows] for table, rows in ((run, changed), (reference, missing)) if len(rows)]
        positions = np.concatenate([np.zeros(0, np.int64), *found])
        order = np.argsort(positions, kind="stable")
        self.steps, self._kinds = np.divmod(positions[order], len(KINDS) + 1)
        self.places = np.block([[changed, np.full(len(missing), -1)], [partner[changed], missing]])[:, order]
        """Each difference's row in the run and in the reference, or -1."""
        self._is_renamed, self._is_aside = np.zeros(len(order), bool), np.zeros(len(order), bool)
        if all(self.lone):
            self._pair_copies(0, run, reference)
            self._pair_copies(1, reference, run)

    def _pair_copies(self, side: int, split: pa.Table, whole: pa.Table) -> None:
        """Ranks that disagree have a row each. Hold those against the one row of the side whose ranks agree."""
        here, there = self.places[side], self.places[1 - side]
        copies, wholes = np.flatnonzero(there < 0), np.flatnonzero(here < 0)
        copies = copies[split["replica"].to_numpy()[here[copies]]]
        wholes = wholes[whole["rank"].is_null().to_numpy()[there[wholes]]]
        if not len(copies) or not len(wholes):
            return
        ours, theirs = split.take(here[copies]), whole.take(there[wholes])
        partner = partners(ours, theirs, ("step", "kind", "name"))
        is_same = equal_digests(ours, theirs, partner)
        is_same &= np.isin(partner, partner[~is_same])  # a disagreement always leaves a difference
        copies, is_same, partner = (item[partner >= 0] for item in (copies, is_same, partner))
        there[copies] = there[wholes[partner]]
        self.drop(np.isin(np.arange(len(self)), [*copies[is_same], *wholes[partner]]))
        self.paired += len(copies)
        self.lone[side] -= len(copies)
        self.lone[1 - side] -= len(np.unique(partner))

    def drop(self, unwanted: np.ndarray) -> None:
        if unwanted.any():
            self._keep(~unwanted)

    def lead_with(self, indices: Sequence[int]) -> None:
        """Put differences of the first step before its others."""
        self._keep(np.concatenate([indices, np.delete(np.arange(len(self)), indices)]))

    def set_aside(self, unwanted: np.ndarray) -> None:
        """Put differences last that explain nothing. They still count."""
        self._is_aside = self._is_aside | unwanted
        self._keep(np.argsort(self._is_aside, kind="stable"))

    def without(self, *kinds: str) -> "Differences":
        """The others, in the order of execution."""
        kept = np.flatnonzero(~np.isin(self._kinds, [KINDS.index(kind) for kind in kinds]))
        others = copy.copy(self)
        others._is_aside = np.zeros(len(self), bool)
        others._keep(kept[np.lexsort((self._kinds[kept], self.steps[kept]))])
        return others

    def _keep(self, selection: np.ndarray) -> None:
        columns = (self.steps, self._kinds, self.places, self._is_renamed, self._is_aside)
        self.steps, self._kinds, self.places, self._is_renamed, self._is_aside = (it[..., selection] for it in columns)

    def join(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Make one difference of a row that only the run has and one that only the reference has."""
        if not pairs:
            return
        ours, theirs = np.array(pairs, int).reshape(-1, 2).T
        self.places[1, ours], self._is_renamed[ours] = self.places[1, theirs], True
        self.drop(np.isin(np.arange(len(self)), theirs))
        self.paired += len(pairs)
        self.lone = [count - len(pairs) for count in self.lone]

    @property
    def renamed(self) -> np.ndarray:
        return np.flatnonzero(self._is_renamed)

    @property
    def aside(self) -> np.ndarray:
        return np.flatnonzero(self._is_aside)

    def columns(self, names: Sequence[str], indices: np.ndarray | None = None) -> pa.Table:
        """Of each difference's row in the run, or else in the reference."""
        places = np.where(self.places[0] >= 0, self.places[0], len(self.run) + self.places[1])
        both = pa.concat_tables([side.select(names) for side in self.sides], promote_options="permissive")
        return both.take(places if indices is None else places[indices])

    def one_sided(self, kind: str) -> np.ndarray:
        return np.flatnonzero((self._kinds == KINDS.index(kind)) & (np.minimum(*self.places) < 0))

    def with_values(self) -> np.ndarray:
        """Those whose row in the run holds its values."""
        return np.flatnonzero(np.append(_has_values(self.run), False)[self.places[0]])

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int) -> Difference:
        ours, theirs = self.places[:, index]
        return Difference(
            row_at(self.run, ours) if ours >= 0 else None, row_at(self.reference, theirs) if theirs >= 0 else None
        )

    def indices(self, kind: str, step: int | None = None) -> np.ndarray:
        found = self._kinds == KINDS.index(kind)
        return np.flatnonzero(found if step is None else found & (self.steps == step))

    def effective(self, kind: str, step: int | None = None) -> np.ndarray:
        """Those that were not set aside."""
        found = self.indices(kind, step)
        return found[~self._is_aside[found]]

    def first(self, kind: str, step: int | None = None) -> Difference | None:
        found = self.indices(kind, step)
        return self[found[0]] if len(found) else None


def _has_values(table: pa.Table) -> np.ndarray:
    return table["values"].is_valid().to_numpy() | table["value"].is_valid().to_numpy()


def _forms(table: pa.Table, indices: np.ndarray) -> pa.ChunkedArray:
    rows = table.select(["dtype", "shape"]).take(indices)
    return pc.binary_join_element_wise(rows["dtype"], shapes_of(rows), " ", null_handling="replace")
