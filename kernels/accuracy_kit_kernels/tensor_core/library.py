"""Leave a large product to cuBLAS, once it has given our bits for that very layout.

cuBLAS picks its kernel by shapes, strides, alignment and settings, and gives other bits if that splits the depth.
"""

from typing import Any

import torch

from accuracy_kit_kernels.product import Affine
from accuracy_kit_kernels.tensor_core import native

_LEAST_WORK, _MOST_LAYOUTS = 1 << 30, 4096
_SIGHTINGS = 2
"""A layout is tried when it comes back, so that shapes which change at each step cost no trial."""
_layouts: dict[tuple[Any, ...], int | bool] = {}


def product(left: torch.Tensor, right: torch.Tensor, dtype: torch.dtype, bias: torch.Tensor | None) -> Any:
    """None if cuBLAS cannot be trusted with it."""
    if left.numel() * right.shape[1] < _LEAST_WORK:
        return None
    is_usual = dtype == left.dtype and (bias is None or (bias.stride() == (1,) and bias.shape == right.shape[1:]))
    if not is_usual or not _is_packed(left) or not _is_packed(right):
        return None
    if (left.data_ptr() | right.data_ptr() | (0 if bias is None else bias.data_ptr())) % 256:
        return None
    layout = (left.shape, left.stride(), right.shape, right.stride(), dtype, left.device, bias is None, *_settings())
    known = _layouts.get(layout, 0)
    if not isinstance(known, bool) and not torch.cuda.is_current_stream_capturing():
        if len(_layouts) >= _MOST_LAYOUTS:
            _layouts.clear()
        known = _layouts[layout] = _agrees(left, right, bias) if known + 1 >= _SIGHTINGS else known + 1
    return _by_cublas(left, right, bias) if known is True else None


def _is_packed(matrix: torch.Tensor) -> bool:
    return matrix.is_contiguous() or matrix.T.is_contiguous()


def _settings() -> tuple[Any, ...]:
    switches = (
        torch._C._get_cublas_allow_bf16_reduced_precision_reduction,
        torch._C._get_cublas_allow_fp16_reduced_precision_reduction,
    )
    others = (
        torch._C._get_cublas_allow_fp16_accumulation,
        torch._C._get_blas_preferred_backend,
        torch._C._get_sm_carveout_experimental,
    )
    return tuple(read() for read in (*switches, *others))


def _by_cublas(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    with torch._C._DisableAutocast():
        return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)


def _agrees(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """The second half of the depth takes the first away, so another order changes nearly every result."""
    generator, half = torch.Generator(left.device).manual_seed(0), left.shape[1] // 2
    try:
        left, right = (torch.empty_like(item).normal_(generator=generator) for item in (left, right))
        left[:, 2 * half :], right[half : 2 * half] = 0, right[:half]
        torch.neg(left[:, :half], out=left[:, half : 2 * half])
        bias = None if bias is None else torch.empty_like(bias).normal_(0, 1e-4, generator=generator)
        ours = native.product(left, right, left.dtype, Affine(bias=bias))
        return torch.equal(ours.view(torch.int16), _by_cublas(left, right, bias).view(torch.int16))
    except torch.OutOfMemoryError:
        return False
