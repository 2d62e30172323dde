"""Cut a run into stretches of steps, of which a page keeps only the points that stand out."""

import numpy as np

COLUMNS = 800
"""At most about one stretch for each pixel."""


def width_of(first: int, last: int, columns: int = COLUMNS) -> int:
    """A step's stretch is `step // width`. By powers of two, so stretches nest, and stay in place as a run grows."""
    width = 1
    while last // width - first // width >= columns:
        width *= 2
    return width


def greatest_of_each(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The place of each group's greatest value, by ascending group. A NaN is the greatest, and of equals the first."""
    order = np.lexsort((np.where(np.isnan(values), -np.inf, -values), groups))
    return order[np.flatnonzero(np.diff(groups[order], prepend=groups[order[:1]] - 1))]
