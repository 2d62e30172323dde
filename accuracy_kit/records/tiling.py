"""Whether shards make up their tensor."""

import itertools
from collections import Counter
from collections.abc import Sequence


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
