"""Matrix products."""

from itertools import pairwise

import torch

from accuracy_kit.portable import exact
from accuracy_kit.portable.rules.registry import (
    NARROW_FLOATS,
    Optional,
    aten,
    is_integral,
    result_dtype,
    rule,
    unsupported,
)


def _dtype(left: torch.Tensor, right: torch.Tensor) -> torch.dtype:
    if left.dtype != right.dtype:
        raise RuntimeError(f"a matrix product needs one dtype, but got {left.dtype} and {right.dtype}")
    if left.shape[:-2] != right.shape[:-2] or left.shape[-1:] != right.shape[-2:-1]:
        raise RuntimeError(f"the shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied")
    return result_dtype("matmul", left.dtype)


@rule(aten.mm.default, aten.bmm.default)
def matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if is_integral([left]):
        return left @ right
    return exact.rounded_product(left, right, _dtype(left, right))


@rule(aten.addmm.default, aten.baddbmm.default)
def add_matmul(
    bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor, *, beta: float = 1, alpha: float = 1
) -> torch.Tensor:
    if is_integral([left]):
        return bias * beta + (left @ right) * alpha
    dtype, shape = _dtype(left, right), left.shape[:-1] + right.shape[-1:]
    if bias.dtype != dtype or torch._C._infer_size(bias.shape, shape) != shape:
        raise RuntimeError(f"a bias {bias.dtype} {list(bias.shape)} does not fit a product {dtype} {list(shape)}")
    return exact.rounded_product(left, right, dtype, alpha, bias if beta else None, beta)


@rule(aten.mv.default)
def matrix_times_vector(matrix: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
    return matmul(matrix, vector[:, None])[:, 0]


@rule(aten.dot.default)
def dot(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return matmul(left[None], right[:, None])[0, 0]


@rule(aten._scaled_mm.default)
def scaled_matmul(
    left: torch.Tensor,
    right: torch.Tensor,
    left_scale: torch.Tensor,
    right_scale: torch.Tensor,
    bias: Optional = None,
    scale_result: Optional = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> torch.Tensor:
    """BF16 holds every FP8 number, and its tensor cores add with more bits than FP8's do."""
    scales = [(left_scale, (len(left), 1)), (right_scale, (1, right.shape[1]))]
    is_by_line = all(
        scale.dtype == torch.float32 and (scale.numel() == 1 or scale.shape == line) for scale, line in scales
    )
    if not is_by_line or not left.is_floating_point() or left.dtype.itemsize != 1 or out_dtype not in NARROW_FLOATS:
        raise unsupported("a scaled product with scales by block, or with a result in FP8")
    total = exact.rounded_product(left.bfloat16(), right.bfloat16(), torch.float32).mul_(left_scale).mul_(right_scale)
    return (total if bias is None else total.add_(bias)).to(out_dtype)


@rule(aten._grouped_mm.default)
def grouped_matmul(
    left: torch.Tensor,
    right: torch.Tensor,
    offsets: Optional = None,
    bias: Optional = None,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Multiply for each expert. The offsets cut whichever operands are matrices; what lies beyond them is 0."""
    if bias is not None or dtype not in (None, left.dtype):
        raise unsupported("a grouped product with a bias or another dtype")
    if offsets is None:
        return matmul(left, right)
    groups = [slice(start, end) for start, end in pairwise([0, *offsets.tolist()])]
    if left.ndim == right.ndim:
        return torch.stack([matmul(left[:, group], right[group]) for group in groups])
    result = left.new_zeros(left.shape[-2], right.shape[-1])
    for expert, group in enumerate(groups):
        if left.ndim == 2:
            result[group] = matmul(left[group], right[expert])
        else:
            result[:, group] = matmul(left[expert], right[:, group])
    return result
