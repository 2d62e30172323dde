"""`EmbeddingBag`, spelled out in operators that have rules. What torch keeps for its backward differs by device."""

import torch
from torch.nn import functional

from accuracy_kit.portable.rules.planes import require

_SUM, _MEAN, _MAX = range(3)


def embedding_bag(
    table: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    scales_by_frequency: bool = False,
    mode: int = _SUM,
    is_sparse: bool = False,
    weights: torch.Tensor | None = None,
    has_last_offset: bool = False,
    padding_index: int | None = None,
) -> tuple[torch.Tensor, ...]:
    """Return the bags, the bag of each index, and the bags' sizes, twice: torch's callers read only the first."""
    require(table.ndim == 2 and offsets.ndim == 1, "embedding bags need a matrix and a vector of offsets")
    require(weights is None or (mode == _SUM and weights.dtype == table.dtype), "weights need sums, and their dtype")
    count, offsets, indices = len(offsets) - has_last_offset, offsets.long().contiguous(), indices.flatten()
    is_ordered = (offsets[:1] == 0).all() & (offsets[:-1] <= offsets[1:]).all() & (offsets <= len(indices)).all()
    require(count >= 0 and is_ordered, f"the offsets of embedding bags must rise from 0 to at most {len(indices)}")
    bags = torch.searchsorted(offsets, torch.arange(len(indices), device=indices.device), right=True) - 1
    is_used = (bags >= 0) & (bags < count)
    if padding_index is not None:
        require(-len(table) <= padding_index < len(table), f"a table of {len(table)} has no row {padding_index}")
        is_used &= indices != padding_index % len(table)
    used = is_used.nonzero()[:, 0]
    bags = bags[used]
    sizes = bags.new_zeros(count).index_add(0, bags, torch.ones_like(bags))
    rows = functional.embedding(indices[used], table, scale_grad_by_freq=scales_by_frequency, sparse=is_sparse)
    rows = rows.to(torch.promote_types(table.dtype, torch.float32))
    if weights is not None:
        rows = rows * weights.flatten()[used, None].to(rows.dtype)
    if mode == _MAX:
        result = _largest(rows, bags, count)
    else:
        result = rows.new_zeros(count, rows.shape[1]).index_add(0, bags, rows)
    if mode == _MEAN:
        result = result / sizes.clamp(min=1)[:, None].to(rows.dtype)
    return result.to(table.dtype), bags, sizes, sizes.clone()


def _largest(rows: torch.Tensor, bags: torch.Tensor, count: int) -> torch.Tensor:
    """The first of equal values, or the first NaN, gets the whole gradient. An empty bag takes a row of zeros."""
    values, places, shape = rows.detach(), bags[:, None].expand_as(rows), (count, rows.shape[1])
    peaks = values.new_zeros(shape).scatter_reduce(0, places, values, "amax", include_self=False)
    is_peak = (values == peaks[bags]) | values.isnan()
    candidates = torch.arange(len(rows), device=rows.device)[:, None].expand_as(rows).masked_fill(~is_peak, len(rows))
    first = bags.new_full(shape, len(rows)).scatter_reduce(0, places, candidates, "amin")
    return functional.pad(rows, [0, 0, 0, 1]).gather(0, first)
