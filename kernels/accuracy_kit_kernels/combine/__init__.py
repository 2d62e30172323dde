"""One reduction of an expert combine, and its backward. An index of -1 stands for no row."""

from collections.abc import Sequence

import torch

from accuracy_kit_kernels import backends

DTYPES = (torch.float32, torch.bfloat16)


def combine(
    rows: torch.Tensor, sources: torch.Tensor, biases: Sequence[torch.Tensor] = (), *, backend: str | None = None
) -> torch.Tensor:
    """`out[t]` is +0, plus each `biases[i][t]`, plus each `rows[sources[t, k]]` in order of k.

    The sum is held in FP32 and rounded once, to the dtype of `rows`.
    """
    _check(rows, sources, len(rows))
    shape = (len(sources), rows.shape[1])
    if len(biases) > 2:
        raise ValueError(f"combine takes at most 2 biases, not {len(biases)}")
    for bias in biases:
        if (bias.shape, bias.dtype, bias.device) != (shape, rows.dtype, rows.device):
            raise ValueError(
                f"a bias is {bias.dtype} {tuple(bias.shape)} on {bias.device}, "
                f"but must match the output: {rows.dtype} {shape} on {rows.device}"
            )
    return backends.load(__name__, rows.device, backend).combine(rows.detach(), sources, biases)


def select_weights(weights: torch.Tensor, holders: torch.Tensor, *, backend: str | None = None) -> torch.Tensor:
    """`out[t, k]` is `weights[holders[t, k], k]`, bit for bit, or +0 where there is no holder."""
    _check(weights, holders, len(weights))
    if weights.dtype != torch.float32 or weights.shape[1] != holders.shape[1]:
        raise ValueError(
            f"the weights are {weights.dtype} {tuple(weights.shape)}, "
            f"but must be float32 with {holders.shape[1]} columns, one for each slot"
        )
    return backends.load(__name__, weights.device, backend).select_weights(weights.detach(), holders)


def spread(rows: torch.Tensor, sources: torch.Tensor, count: int, *, backend: str | None = None) -> torch.Tensor:
    """The backward of `combine`: `out[sources[t, k]]` is a copy of `rows[t]`.

    `sources` must name each of the `count` output rows exactly once.
    """
    _check(rows, sources, count)
    if len(rows) != len(sources):
        raise ValueError(f"there are {len(rows)} rows to spread, but sources for {len(sources)}")
    return backends.load(__name__, rows.device, backend).spread(rows.detach(), sources, count)


def _check(rows: torch.Tensor, indices: torch.Tensor, limit: int) -> None:
    if rows.ndim != 2 or rows.dtype not in DTYPES:
        raise ValueError(f"the rows are {rows.dtype} {tuple(rows.shape)}, but must be a float32 or bfloat16 matrix")
    if indices.ndim != 2 or indices.dtype != torch.int64 or indices.device != rows.device:
        raise ValueError(
            f"the indices are {indices.dtype} {tuple(indices.shape)} on {indices.device}, "
            f"but must be an int64 matrix on {rows.device}"
        )
    # On a GPU this check would make the host wait; the kernels there guard their own accesses.
    if indices.is_cpu and indices.numel() and (largest := int(indices.max())) >= limit:
        raise IndexError(f"the indices name row {largest}, but there are {limit} rows")
