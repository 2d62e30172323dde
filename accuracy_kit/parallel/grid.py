"""Rank arithmetic, with no processes."""

import math
from collections import defaultdict

from accuracy_kit.profile.settings import Parallel


class Grid:
    """Named axes over ranks 0 to n - 1, fastest first."""

    def __init__(self, **sizes: int) -> None:
        self.sizes = sizes

    def coordinates(self, rank: int) -> dict[str, int]:
        coordinates = {}
        for axis, size in self.sizes.items():
            rank, coordinates[axis] = divmod(rank, size)
        return coordinates

    def groups(self, *axes: str) -> list[tuple[int, ...]]:
        """The sets of ranks that differ on these axes alone."""
        groups = defaultdict(list)
        for rank in range(math.prod(self.sizes.values())):
            groups[tuple(place for axis, place in self.coordinates(rank).items() if axis not in axes)].append(rank)
        return [tuple(ranks) for ranks in groups.values()]


def dense_grid(layout: Parallel) -> Grid:
    """MFSDP's `inner` and `outer` axes together are dp."""
    return Grid(tp=layout.tp, gtp=layout.gtp, inner=layout.dp // layout.replicas, outer=layout.replicas)


def expert_grid(layout: Parallel) -> Grid:
    """`local` and `node` together are ep. Here `tp` and `gtp` are the experts' own, etp and egtp."""
    outer = math.gcd(layout.replicas, layout.edp)
    return Grid(
        tp=layout.etp,
        local=layout.ep // layout.nodes,
        node=layout.nodes,
        gtp=layout.egtp,
        inner=layout.edp // outer,
        outer=outer,
    )


def share(count: int, parts: int, index: int) -> range:
    """One of `parts` runs that divide `count` things as evenly as possible. It may be empty."""
    return range(-(-count * index // parts), -(-count * (index + 1) // parts))
