"""Attention under tensor-core numerics."""

import math
from typing import Any

import torch

from accuracy_kit.portable import generators
from accuracy_kit.portable.rules.registry import Optional, require, unsupported
from accuracy_kit_kernels import flash
from accuracy_kit_kernels.dispatch import unintercepted


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Optional,
    dropout: float,
    is_causal: bool,
    scale: float,
    shares_keys: bool,
) -> torch.Tensor:
    fits = query.shape[-1] == key.shape[-1] and key.shape[-2] == value.shape[-2]
    require(fits, f"the shapes {[list(item.shape) for item in (query, key, value)]} do not fit an attention")
    dims = max(query.ndim, key.ndim, value.ndim)
    query, key, value = (_with_dims(item, 4) for item in (query, key, value))
    counts = [item.shape[-3] for item in (query, key, value)]
    heads, groups = counts[0] if shares_keys else max(counts), math.lcm(*counts[1:])
    divide = all(count in (1, heads) or (shares_keys and not heads % count) for count in counts)
    require(divide, f"the queries, keys and values have {counts} heads, which do not fit")
    key, value = (
        item if item.shape[-3] in (1, groups) else item.repeat_interleave(groups // item.shape[-3], -3)
        for item in (key, value)
    )
    batch = torch._C._infer_size(query.shape[:-3], torch._C._infer_size(key.shape[:-3], value.shape[:-3]))

    def by_batch(item: torch.Tensor, count: int) -> torch.Tensor:
        shape = (*batch, count, *item.shape[-2:])
        item = item if item.shape == shape else item.expand(shape)
        return item if item.ndim == 4 else item.flatten(0, -4)

    shape = torch.Size((*batch, heads, query.shape[-2], key.shape[-2]))
    trained = by_batch(mask.expand(shape), heads) if mask is not None and mask.requires_grad else None
    mask = None if mask is None else _mask_for(mask.detach(), shape, is_causal)
    settings = flash.Settings(scale, mask, is_causal and mask is None, dropout, generators.next_key() if dropout else 0)
    result = _Flash.apply(by_batch(query, heads), by_batch(key, groups), by_batch(value, groups), trained, settings)
    return result if dims == 4 else result.reshape((*batch, *result.shape[1:])[-dims:])


def _with_dims(tensor: torch.Tensor, dims: int) -> torch.Tensor:
    return tensor if tensor.ndim >= dims else tensor[(None,) * (dims - tensor.ndim)]


@unintercepted
def _mask_for(mask: torch.Tensor, shape: torch.Size, is_causal: bool) -> torch.Tensor:
    mask = mask.expand(shape)
    # What is the same for all batches or heads is read once.
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride()[:-2])]
    if mask.ndim > 4:
        mask = (mask.expand(*shape[:-3], -1, -1, -1) if mask.shape[:-3].numel() > 1 else mask).flatten(0, -4)
    if is_causal:
        is_later = torch.ones(shape[-2:], dtype=torch.bool, device=mask.device).triu_(1)
        mask = mask.masked_fill(is_later, False if mask.dtype == torch.bool else -math.inf)
    return mask


class _Flash(torch.autograd.Function):
    @staticmethod
    @unintercepted
    def forward(context: Any, *inputs: Any) -> torch.Tensor:
        query, key, value, _, settings = inputs
        saved = flash.forward(query, key, value, settings)
        context.settings = settings._replace(mask=None)
        context.save_for_backward(query, key, value, settings.mask, *saved)
        return saved.result

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Optional, ...]:
        if torch.is_grad_enabled():
            raise unsupported("a second derivative through attention", "Spell the attention out")
        # Reading the saved tensors may recompute them, which must happen under the rules.
        query, key, value, mask, *saved = context.saved_tensors
        settings = context.settings._replace(mask=mask)
        shape = (*query.shape[:3], key.shape[2])
        of_mask = query.new_zeros(shape, dtype=torch.float32) if context.needs_input_grad[3] else None
        gradients = unintercepted(flash.backward)(gradient, query, key, value, flash.Saved(*saved), settings, of_mask)
        return *gradients, of_mask, None
