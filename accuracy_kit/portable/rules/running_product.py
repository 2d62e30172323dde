"""The cumulative product, from which diffusion models make their noise schedules."""

import torch

from accuracy_kit.portable.rules.registry import aten, is_integral, result_dtype, rule
from accuracy_kit_kernels.grid import narrow


def running_product(x: torch.Tensor, dim: int) -> torch.Tensor:
    """Multiply in FP64. Each round doubles how many factors a product covers, so the length alone decides the order."""
    products, covered = torch.atleast_1d(x).to(torch.promote_types(x.dtype, torch.float64)).movedim(dim, 0), 1
    while covered < len(products):
        products = torch.cat([products[:covered], products[covered:] * products[:-covered]])
        covered *= 2
    return products.movedim(0, dim).contiguous().view(x.shape)


@rule(aten.cumprod.default)
def cumulative_product(x: torch.Tensor, dim: int, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    x = x.to(dtype or x.dtype)
    if is_integral([x]):
        return x.cumprod(dim, dtype=dtype)
    dtype = result_dtype("cumprod", x.dtype)
    return narrow(running_product(x, dim), dtype)
