"""Attention on a GPU's own tensor cores. It has no atomics, and its tiles change no bit."""

import struct
from typing import Any

import torch

from accuracy_kit_kernels.flash import kernels
from accuracy_kit_kernels.flash.settings import LOG2_E, Saved, Settings, laid_out_as, spans, visible
from accuracy_kit_kernels.triton_tools import launch


def _bits(number: float) -> int:
    return struct.unpack("i", struct.pack("f", number))[0]


def _with_strides(*tensors: torch.Tensor) -> list[Any]:
    dense = (item if item.stride(3) == 1 else item.contiguous() for item in tensors)
    return [argument for item in dense for argument in (item, *item.stride()[:3])]


def _masking(settings: Settings, by_key: bool = False) -> list[Any]:
    """The mask with its strides, and with those of the spans that it leaves to each query or key."""
    if (mask := settings.mask) is None:
        return [None, 0, 0, 0, 0, None, 0, 0]
    own = spans(visible(mask).mT if by_key else visible(mask))
    strides = [
        [stride * (size > 1) for stride, size in zip(item.stride(), item.shape, strict=True)] for item in (mask, own)
    ]
    return [mask.view(torch.int8) if mask.dtype == torch.bool else mask, *strides[0], own, *strides[1][:2]]


def _launch(
    kernel: Any, programs: int, query: torch.Tensor, key: torch.Tensor, settings: Settings, *arguments: Any, **tile: int
) -> None:
    _, heads, queries, width = query.shape
    mask = settings.mask
    floor = torch.finfo(mask.dtype).min / 2 if mask is not None and mask.is_floating_point() else 0.0
    factors = map(_bits, (settings.scale * LOG2_E, settings.scale, settings.gain, floor))
    numbers = heads, heads // key.shape[1], queries, key.shape[2], *factors, *settings.seeds, settings.threshold * 16
    shape = {"WIDTH": width, "PADDED": max(16, 1 << (width - 1).bit_length())}
    switches = {"CAUSAL": settings.is_causal, "DROPS": settings.dropout > 0}
    launch(kernel, programs, query.device, *arguments, *numbers, **shape, **switches, **tile)


def forward(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, settings: Settings) -> Saved:
    batch, heads, queries, width = query.shape
    saved = Saved(laid_out_as(query, width), *query.new_empty(2, batch, heads, queries, dtype=torch.float32))
    rows = 16 if queries <= 16 else 64
    arguments = *_with_strides(query, key, value, saved.result), saved.top, saved.share, *_masking(settings)
    tile = {"ROWS": rows, "num_warps": 4, "num_stages": 2}
    _launch(kernels.forward, batch * heads * -(-queries // rows), query, key, settings, *arguments, **tile)
    return saved


def backward(
    gradient: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    saved: Saved,
    settings: Settings,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    (batch, heads, queries, width), keys = query.shape, key.shape[2]
    of_query, of_key, of_value = (laid_out_as(item, width) for item in (query, key, value))
    given = *_with_strides(query, key, value, gradient), saved.top, saved.share, torch.empty_like(saved.top)
    tile = {"ROWS": 64, "COLUMNS": 64, "num_warps": 4, "num_stages": 2}
    arguments = *given, *_with_strides(saved.result, of_query), *_masking(settings)
    _launch(kernels.of_queries, batch * heads * -(-queries // 64), query, key, settings, *arguments, **tile)
    tile["ROWS"] = 64 if width <= 64 else 32
    arguments = *given, *_with_strides(of_key, of_value), *_masking(settings, by_key=True)
    _launch(kernels.of_keys, batch * key.shape[1] * -(-keys // 64), query, key, settings, *arguments, **tile)
    return of_query, of_key, of_value
