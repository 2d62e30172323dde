"""The process groups of a grid, as one rank sees them."""

from accuracy_kit.parallel.collectives import World
from accuracy_kit.parallel.grid import Grid


class Mesh:
    def __init__(self, world: World, grid: Grid) -> None:
        self.coordinates = grid.coordinates(world.rank)
        self.tp = world.group(grid, "tp")
        self.gtp = world.group(grid, "gtp")
        self.inner = world.group(grid, "inner")
        self.outer = world.group(grid, "outer")


class ExpertMesh(Mesh):
    def __init__(self, world: World, grid: Grid) -> None:
        super().__init__(world, grid)
        self.ep = world.group(grid, "local", "node")
        self.within_node = world.group(grid, "local")
        self.across_nodes = world.group(grid, "node")
