"""A linear layer as one product. Without gradients it is spared four trips through the mode, which decoding feels."""

import math

import torch
from torch import nn
from torch.autograd import forward_ad

from accuracy_kit.portable import exact
from accuracy_kit.portable.rules.registry import NARROW_FLOATS, Optional, aten

_PLAIN = (torch.Tensor, nn.Parameter)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: Optional = None) -> torch.Tensor:
    """Always one product over all rows, with the bias added before the rounding."""
    if weight.ndim != 2 or not x.ndim or (bias is not None and bias.ndim > 1):
        return x @ weight.t() if bias is None else x @ weight.t() + bias
    is_needed = x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    if not (is_needed and torch.is_grad_enabled()) and _is_unwatched() and _are_usual(x, weight, bias):
        return _directly(x, weight, bias)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    result = torch.mm(rows, weight.t()) if bias is None else torch.addmm(bias, rows, weight.t())
    return aten._unsafe_view(result, (*x.shape[:-1], len(weight)))


def _is_unwatched() -> bool:
    """Whether the rules alone would see the product. Another mode may count it, and a user's rule replace it."""
    is_alone = torch._C._len_torch_dispatch_stack() == 1
    is_ours = is_alone and getattr(torch._C._get_dispatch_stack_at(0), "has_own_products", False)
    return is_ours and forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active()


def _are_usual(x: torch.Tensor, weight: torch.Tensor, bias: Optional) -> bool:
    dtype, device = x.dtype, x.device
    for item in (x, weight) if bias is None else (x, weight, bias):
        is_dense = type(item) in _PLAIN and item.layout == torch.strided and not item.is_nested
        if not (is_dense and item.dtype == dtype and item.device == device and item.numel()):
            return False
    fits = x.shape[-1] == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1])
    return fits and dtype in NARROW_FLOATS and not x.is_meta


def _directly(x: torch.Tensor, weight: torch.Tensor, bias: Optional) -> torch.Tensor:
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowAutograd(), torch._C._DisableAutocast():
        result = exact.rounded_product(x.reshape(-1, x.shape[-1]), weight.t(), x.dtype, bias=bias)
        return aten._unsafe_view.default._op(result, (*x.shape[:-1], weight.shape[0]))
