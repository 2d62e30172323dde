"""Estimate how far two rows' values are apart, from what the rows keep of them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.records.schema import SKETCH
from accuracy_kit.records.token_steps import are_hashed


@np.errstate(all="ignore")
def distances(ours: pa.Table, theirs: pa.Table, slack: np.ndarray | None = None) -> np.ndarray:
    """The 2-norm of each pair's difference. It is infinite where the rows differ in a way that has no size.

    An element enters one sum of a sketch. So `slack`, taken off the two sums that differ most, excuses two elements.
    """
    found = np.full(len(ours), np.inf)
    is_alike = pc.equal(_shapes(ours), _shapes(theirs)).fill_null(False).to_numpy()
    is_alike &= numbers(ours["non_finite"]) == numbers(theirs["non_finite"])

    # The norms' difference is a lower bound. It is all that is known of tokens' losses that are hashed.
    norms_apart = np.abs(sizes(ours) - sizes(theirs))
    hashed = (are_hashed(ours) | are_hashed(theirs)) & is_alike
    found[hashed] = norms_apart[hashed]

    sketched = np.flatnonzero(_both_have("sketch", ours, theirs) & is_alike)
    one, other = (_flat(side["sketch"].take(sketched)).reshape(-1, SKETCH) for side in (ours, theirs))
    gaps = np.sort(np.abs(one - other))
    excused = np.minimum(gaps[:, -2:], 0 if slack is None else slack[sketched, None])
    gaps[:, -2:] -= excused
    # No collision in the sketch can hide that bound.
    bound = norms_apart[sketched] - np.linalg.norm(excused, axis=1)
    found[sketched] = np.maximum(np.linalg.norm(gaps, axis=1), bound)

    for index in np.flatnonzero(_both_have("values", ours, theirs) & is_alike):
        one, other = (_flat(side["values"].slice(index, 1)) for side in (ours, theirs))
        found[index] = np.linalg.norm(np.where(one == other, 0, one - other))

    scalars = _both_have("value", ours, theirs)
    found[scalars] = np.abs(numbers(ours["value"]) - numbers(theirs["value"]))[scalars]
    found[np.isnan(found)] = np.inf
    found[pc.equal(ours["digest"], theirs["digest"]).to_numpy() & is_alike] = 0
    return found


def sizes(rows: pa.Table) -> np.ndarray:
    """Each row's 2-norm, or its scalar's magnitude."""
    return np.abs(numbers(pc.coalesce(rows["norm"], rows["value"])))


def element_counts(rows: pa.Table) -> np.ndarray:
    shapes, counts = rows["shape"].combine_chunks(), np.ones(len(rows))
    np.multiply.at(counts, pc.list_parent_indices(shapes).to_numpy(), pc.list_flatten(shapes).to_numpy())
    return counts


def numbers(column: pa.ChunkedArray) -> np.ndarray:
    """In FP64, with NaN for null."""
    return column.cast(pa.float64()).to_numpy()


def _flat(lists: pa.ChunkedArray) -> np.ndarray:
    return numbers(pc.list_flatten(lists))


def _shapes(rows: pa.Table) -> pa.ChunkedArray:
    return pc.binary_join(rows["shape"].cast(pa.list_(pa.string())), ",")


def _both_have(column: str, ours: pa.Table, theirs: pa.Table) -> np.ndarray:
    return ours[column].is_valid().to_numpy() & theirs[column].is_valid().to_numpy()
