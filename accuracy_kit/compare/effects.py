"""Find the first difference that has an effect.

A row that one side lacks, or that holds its values in another dtype, differs in form. That is as red as any other
difference, but it explains nothing if the next result agrees.
"""

import operator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.pairing import Differences, Row, keys_of, of_kinds, positions_of
from accuracy_kit.records.kinds import OUTCOMES, Is, kinds_that

_RESULTS = ("loss", "grad", "weight")
"""If these agree, all that went into them has had no effect."""
_OF_WEIGHTS = kinds_that(Is.weight | Is.gradient | Is.updated)
_NORMS_ROUNDING = 2.0**-22
_ROUNDING = {"float16": 2.0**-10, "bfloat16": 2.0**-7}


class Lead(NamedTuple):
    has_effect: bool = True
    doubtful: Row | None = None
    """A buffer that differs in form, and that no result has agreed after."""


class Renaming(NamedTuple):
    """The weights whose names only one side has, where each side has some."""

    ours: list[str]
    theirs: list[str]
    pairs: list[tuple[str, str]]
    """Those that start with the same bits."""


def in_values(differences: Differences) -> np.ndarray:
    """For each difference, whether it is more than one of form."""
    sides = list(zip(differences.sides, differences.places, strict=True))
    found = np.minimum(*differences.places) >= 0
    paired, lone = np.flatnonzero(found), np.flatnonzero(~found)
    dtypes = (table["dtype"].take(places[paired]) for table, places in sides)
    recast = paired[pc.not_equal(*dtypes).fill_null(False).to_numpy()]
    columns = ["kind", "dtype", "shape", "value", "norm", "max_abs"]
    found[recast] = _have_other_values(*(table.select(columns).take(places[recast]) for table, places in sides))
    # Ranks that disagree have a row each, where the other side has one for all.
    rows, is_ours = differences.columns(["step", "kind", "name", "replica"], lone), differences.places[0][lone] >= 0
    keys = keys_of(["step", "kind", "name"], rows)
    found[lone] = rows["replica"].to_numpy() | (np.isin(keys, keys[is_ours]) & np.isin(keys, keys[~is_ours]))
    return found


@np.errstate(invalid="ignore")
def _have_other_values(ours: pa.Table, theirs: pa.Table) -> np.ndarray:
    """Of rows with other dtypes. An input may be rounded, since a model often casts it before any use."""
    found = np.fromiter(map(operator.ne, ours["shape"].to_pylist(), theirs["shape"].to_pylist()), bool)
    rtol = np.full(len(ours), _NORMS_ROUNDING)
    for dtype, rounding in _ROUNDING.items():
        is_coarse = pc.or_(pc.equal(ours["dtype"], dtype), pc.equal(theirs["dtype"], dtype))
        rtol[pc.and_(is_coarse, pc.equal(ours["kind"], "input")).to_numpy()] = rounding
    for column in ("value", "norm", "max_abs"):
        after, before = ours[column].to_numpy(), theirs[column].to_numpy()
        found |= np.abs(after - before) > rtol * np.abs(before)
    return found


def lead_with_effect(differences: Differences) -> Lead:
    """Set aside the differences of form that come before it."""
    real = in_values(differences)
    if real[0]:
        return Lead()
    rows = differences.columns(["step", "kind", "name", "digest", "value"])
    keys, suspects, doubtful = keys_of(["kind", "name"], rows), np.zeros(len(real), bool), None
    if real.any():
        first = int(real.argmax())
        suspects[:first], doubtful = _suspects(differences, rows.slice(0, first + 1), keys[:first])
    else:
        # A new buffer, or a weight's new name, shows again in what is saved.
        digests, is_outcome = keys_of(["digest"], rows), of_kinds(rows, *OUTCOMES)
        suspects = is_outcome & ~np.isin(digests, digests[~is_outcome])
        if not suspects.any():
            return Lead(has_effect=False)
        first = int(suspects.argmax())
    differences.set_aside(~real & ~suspects & np.isin(keys, keys[:first][~suspects[:first]]))
    return Lead(doubtful=doubtful)


def _suspects(differences: Differences, rows: pa.Table, keys: np.ndarray) -> tuple[np.ndarray, Row | None]:
    """`rows` end with the first whose values differ. Which of the others may be why, and the lead's `doubtful`."""
    kind, (*_, end), rows = rows["kind"][-1].as_py(), positions_of(rows), rows.slice(0, len(rows) - 1)
    if kind in (*kinds_that(Is.given), *OUTCOMES):
        return np.zeros(len(rows), bool), None
    positions, is_state = positions_of(rows), of_kinds(rows, "optimizer")
    # Only an update reads an optimizer's state.
    agreed = np.where(is_state, _last_agreed(differences, end, "weight"), _last_agreed(differences, end, *_RESULTS))
    is_open = (positions >= agreed) & ~(is_state & (kind not in kinds_that(Is.updated)))
    # What has once been harmless is not blamed later, unless it is a clipping that now begins to scale.
    is_scaling = of_kinds(rows, "clip_coef") & (rows["value"].to_numpy() < 1)
    is_open &= (~np.isin(keys, keys[~is_open]) | is_scaling) & ~_is_only_renamed(differences, rows)
    buffers = np.flatnonzero(is_open & of_kinds(rows, "buffer"))
    is_open &= ~of_kinds(rows, *kinds_that(Is.unread))
    return is_open, differences[int(buffers[0])].row if len(buffers) else None


def _last_agreed(differences: Differences, end: int, *kinds: str) -> int:
    """The last position before `end` at which both sides have an equal row of these kinds."""
    positions, differing = positions_of(differences.run), differences.places[0]
    agrees = of_kinds(differences.run, *kinds) & (positions < end)
    agrees[differing[differing >= 0]] = False
    return int(positions[agrees].max(initial=-1))


def _is_only_renamed(differences: Differences, rows: pa.Table) -> np.ndarray:
    found = renaming(differences)
    names = pa.array([name for pair in found.pairs for name in pair] if found else [], pa.string())
    of_state = pc.replace_substring_regex(rows["name"], r"\.[^.]*$", "")
    return pc.or_(pc.is_in(rows["name"], names), pc.is_in(of_state, names)).to_numpy() & of_kinds(rows, *_OF_WEIGHTS)


def renaming(differences: Differences) -> Renaming | None:
    if not len(lone := differences.one_sided("weight")):
        return None
    lone = lone[differences.steps[lone] == differences.steps[lone].min()]
    rows = differences.columns(["name", "digest"], lone).to_pylist()
    ours, theirs = dict[str, str](), dict[str, str]()
    for row, place in zip(rows, differences.places[0][lone], strict=True):
        (ours if place >= 0 else theirs)[row["name"]] = row["digest"]
    ours, theirs = ({n: d for n, d in one.items() if n not in other} for one, other in ((ours, theirs), (theirs, ours)))
    if not ours or not theirs:
        return None
    by_digest: dict[str, list[str]] = {}
    for name, digest in reversed(theirs.items()):
        by_digest.setdefault(digest, []).append(name)
    pairs = [(name, by_digest[digest].pop()) for name, digest in ours.items() if by_digest.get(digest)]
    return Renaming(list(ours), list(theirs), pairs)
