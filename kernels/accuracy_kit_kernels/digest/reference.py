"""The specification of the digest's lanes, in plain int64 operations, which wrap around."""

from collections.abc import Iterable
from functools import cache

import torch

from accuracy_kit_kernels.digest import formats
from accuracy_kit_kernels.digest.keys import BAND, COLUMNS, MAX_LANES, STATISTICS, factors, halves, keys, places
from accuracy_kit_kernels.spans import Span

_CHUNK = 1 << 16
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def summarize(
    launches: Iterable[list[Span]], count: int, width: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """A device without FP64, such as Apple's MPS, has its elements copied to the host, where the results stay."""
    device = device if _has_float64(device) else torch.device("cpu")
    lanes = torch.zeros(count, MAX_LANES, dtype=torch.int64, device=device)
    numbers = torch.zeros(count, width, dtype=torch.float64, device=device)
    for span in (span for launch in launches for span in launch):
        flat = span.data.detach().as_strided((span.data.numel(),), (1,))
        for start in range(0, len(flat), _CHUNK):
            chunk = flat[start : start + _CHUNK].to(device)
            local = torch.arange(start, start + len(chunk), device=device)
            indices = span.base + local // span.run * span.pitch + local % span.run
            added = _lanes(chunk, indices)
            lanes[span.owner, : len(added)] += added
            if width:
                _add_statistics(numbers[span.owner], chunk, indices)
    return lanes, numbers if width else None


@cache
def _has_float64(device: torch.device) -> bool:
    try:
        torch.ones(1, dtype=torch.float64, device=device).square()
    except (TypeError, RuntimeError):  # MPS refuses the tensor, and others only the arithmetic
        return False
    return True


def _lanes(elements: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    size = min(elements.dtype.itemsize, 4)
    words = elements.view(_WORDS[size]).view(len(elements), -1).long() & ((1 << 8 * size) - 1)
    words = words ^ (words >> 16)  # a sign flip then changes low bits too, which products keep
    element_keys = keys(COLUMNS + indices // COLUMNS) * keys(indices % COLUMNS)
    return (words.T[:, None, :] * element_keys).sum(-1).flatten()


def _add_statistics(into: torch.Tensor, elements: torch.Tensor, indices: torch.Tensor) -> None:
    if elements.dtype.itemsize == 1:
        values = formats.byte_values(elements.dtype).to(into.device)[elements.view(torch.uint8).long()]
    else:
        values = elements.view(elements.dtype.to_real()).double()
    finite = values.nan_to_num(0.0, 0.0, 0.0)
    into[0] += (finite * finite).sum()
    into[1] = torch.maximum(into[1], finite.abs().max())
    into[2] += (~values.isfinite()).sum()
    if len(into) > STATISTICS and not elements.is_complex():
        columns, band_keys = indices % COLUMNS, keys(COLUMNS + indices // BAND)[1]
        terms = finite * factors(indices) * halves(columns)
        into[STATISTICS:].index_add_(0, places(columns, band_keys).flatten(), terms.flatten())
