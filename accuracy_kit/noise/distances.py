"""Estimate how far two rows' values are apart, from what the rows keep of them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.pairing import shapes_of
from accuracy_kit.records.schema import SCHEMA, SKETCH

LIMIT = 3.0
"""A distance of more floors than this is beyond noise."""
_BLOCKS = 4
_LARGEST_FACTOR = 1.25 / 2
"""A sketch has this many blocks, and an element enters one sum of each, times at most this."""


@np.errstate(all="ignore")
def distances(ours: pa.Table, theirs: pa.Table, slack: np.ndarray | None = None) -> np.ndarray:
    """The 2-norm of each pair's difference. It is infinite where the rows differ in a way that has no size.

    Of rows without values or sketches it is a lower bound. Two elements may each be off by `slack` for nothing.
    """
    slack = np.zeros(len(ours)) if slack is None else slack
    # No collision in a sketch can hide these bounds.
    largest_apart = np.abs(numbers(ours["max_abs"]) - numbers(theirs["max_abs"])) - slack
    found = np.maximum(np.fmax(np.abs(sizes(ours) - sizes(theirs)) - 2**0.5 * slack, largest_apart), 0)

    sketched = np.flatnonzero(both_have("sketch", ours, theirs))
    gaps = np.abs(sketches(ours["sketch"].take(sketched)) - sketches(theirs["sketch"].take(sketched)))
    gaps, excuse = np.sort(gaps.reshape(-1, _BLOCKS, SKETCH // _BLOCKS)), 2 * _LARGEST_FACTOR * slack[sketched, None]
    for place in (-1, -2):
        excused = np.minimum(gaps[..., place], excuse)
        gaps[..., place], excuse = gaps[..., place] - excused, excuse - excused
    found[sketched] = np.fmax(np.linalg.norm(gaps, axis=(1, 2)), found[sketched])

    is_alike = pc.equal(shapes_of(ours), shapes_of(theirs)).fill_null(False).to_numpy()
    non_finite = [side["non_finite"].fill_null(0).to_numpy() for side in (ours, theirs)]
    is_alike &= non_finite[0] == non_finite[1]
    for index in np.flatnonzero(both_have("values", ours, theirs) & is_alike):
        one, other = (_flat(side["values"].slice(index, 1)) for side in (ours, theirs))
        found[index] = np.linalg.norm(np.where(one == other, 0, one - other))
    scalars = both_have("value", ours, theirs)
    found[scalars] = np.abs(numbers(ours["value"]) - numbers(theirs["value"]))[scalars]

    # Integers, and what is not finite, are never near if only their digests tell them apart.
    is_rough = ~are_floats(theirs) | (non_finite[1] > 0)
    is_rough &= pc.equal(ours["dtype"], theirs["dtype"]).fill_null(False).to_numpy()
    found[np.isnan(found) | ~is_alike | (is_rough & (found == 0) & (slack == 0))] = np.inf
    found[pc.equal(ours["digest"], theirs["digest"]).to_numpy() & is_alike] = 0
    return found


def are_floats(rows: pa.Table) -> np.ndarray:
    return pc.match_substring_regex(rows["dtype"], "float|complex").fill_null(False).to_numpy()


def sizes(rows: pa.Table) -> np.ndarray:
    """Each row's 2-norm, or its scalar's magnitude."""
    return np.abs(numbers(pc.coalesce(rows["norm"], rows["value"])))


def sketches(column: pa.ChunkedArray) -> np.ndarray:
    """Without the pooled sketch that may follow."""
    return _flat(pc.list_slice(column, 0, SKETCH)).reshape(-1, SKETCH)


def element_counts(rows: pa.Table) -> np.ndarray:
    shapes, counts = rows["shape"].combine_chunks(), np.ones(len(rows))
    np.multiply.at(counts, pc.list_parent_indices(shapes).to_numpy(), pc.list_flatten(shapes).to_numpy())
    return counts


def numbers(column: pa.ChunkedArray) -> np.ndarray:
    """In FP64, with NaN for null."""
    return column.cast(pa.float64()).to_numpy()


def with_columns(rows: pa.Table, **columns: pa.Array | pa.ChunkedArray) -> pa.Table:
    for name, column in columns.items():
        field = SCHEMA.field(name)
        rows = rows.set_column(SCHEMA.get_field_index(name), field, column.cast(field.type))
    return rows


@np.errstate(over="ignore")
def with_floors(rows: pa.Table, floors: np.ndarray) -> pa.Table:
    return with_columns(rows, floor=pa.array(floors.astype(np.float32), mask=np.isnan(floors)))


def _flat(lists: pa.ChunkedArray) -> np.ndarray:
    return numbers(pc.list_flatten(lists))


def both_have(column: str, ours: pa.Table, theirs: pa.Table) -> np.ndarray:
    return ours[column].is_valid().to_numpy() & theirs[column].is_valid().to_numpy()
