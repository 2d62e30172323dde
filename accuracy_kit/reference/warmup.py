"""Load the compiled CPU kernels once, before the ranks are forked, and not once in each."""

import torch

from accuracy_kit_kernels import activations, grid
from accuracy_kit_kernels.combine import DTYPES, combine, select_weights, spread
from accuracy_kit_kernels.digest import Shard, summarize
from accuracy_kit_kernels.sum_squares import sum_squares


def load_cpu_kernels() -> None:
    ones, sources = torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.int64)
    sum_squares([ones])
    summarize([Shard.whole(ones)])
    select_weights(ones, sources)
    grid.accumulate(sources.clone(), ones[0].double(), ones[None].double())
    for dtype in DTYPES:
        spread(combine(ones.to(dtype), sources), sources, 1)
        matrix = torch.ones(2, 2, dtype=dtype)
        activations.softmax_backward(activations.silu(matrix), activations.softmax(matrix, log=False), log=False)
        grid.narrow(grid.snap(matrix, 0, 20)[None], dtype, matrix[:1])
        grid.narrow(grid.total(matrix, 1), dtype)
        grid.narrow(ones, dtype)
