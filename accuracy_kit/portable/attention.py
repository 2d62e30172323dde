"""Scaled dot-product attention. It keeps no matrix of scores for the backward, but works it out again."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from accuracy_kit.portable import flash, generators
from accuracy_kit.portable.exact import product, rounded_product
from accuracy_kit.portable.numerics import uses_tensor_cores
from accuracy_kit.portable.rules.registry import Optional, aten, result_dtype, unsupported
from accuracy_kit_kernels import activations, pointwise
from accuracy_kit_kernels.dispatch import is_wrapper, unintercepted
from accuracy_kit_kernels.pointwise import Value
from accuracy_kit_kernels.pointwise.tracing import where

# How many scores are worked on at a time, in whole heads. It changes no bit.
_SCORES = {"cpu": 1 << 20, "cuda": 1 << 27}


class _Settings(NamedTuple):
    scale: float
    dropout: float
    key: int
    mask_of_head: Optional
    """Which of the masks each head has, unless all have the one."""
    is_causal: bool


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: Optional = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    if query.is_meta or is_wrapper(type(query)):
        arguments = (query, key, value, attn_mask, dropout_p, is_causal)
        return aten.scaled_dot_product_attention.default.decompose(*arguments, scale=scale, enable_gqa=enable_gqa)
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(f"attention needs one dtype, but got {query.dtype}, {key.dtype} and {value.dtype}")
    result_dtype("attention", query.dtype)
    if attn_mask is not None and attn_mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise RuntimeError(f"an attention mask must be bool, float32 or {query.dtype}, but is {attn_mask.dtype}")
    if not 0 <= dropout_p <= 1:
        raise RuntimeError(f"a dropout probability must be between 0 and 1, but got {dropout_p}")
    scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale
    if uses_tensor_cores(query) and query.numel() and value.numel():
        return flash.attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if enable_gqa:
        key, value = (item.repeat_interleave(query.shape[-3] // item.shape[-3], -3) for item in (key, value))
    batch = torch._C._infer_size(query.shape[:-2], torch._C._infer_size(key.shape[:-2], value.shape[:-2]))

    def by_head(item: torch.Tensor) -> torch.Tensor:
        return item.expand(*batch, *item.shape[-2:]).reshape(batch.numel(), *item.shape[-2:])

    mask, mask_of_head = attn_mask, None
    if mask is not None:
        mask = mask.expand(*mask.shape[:-2], query.shape[-2], key.shape[-2])
        mask = mask.expand(*batch, -1, -1) if mask.requires_grad else mask
        if (masks := mask.shape[:-2].numel()) > 1:
            mask_of_head = torch.arange(masks, device=mask.device).view(mask.shape[:-2]).expand(batch).flatten()
        mask = mask.reshape(masks, *mask.shape[-2:])
    settings = _Settings(
        scale,
        dropout_p,
        generators.next_key() if dropout_p else 0,
        mask_of_head,
        is_causal,
    )
    result = _Attention.apply(by_head(query), by_head(key), by_head(value), mask, settings)
    result = result.view(*batch, *result.shape[1:])
    if result.ndim == 4 and query.ndim == 4 and query.stride(1) < query.stride(2):
        # torch's kernels lay the result out as the query is, and models count on that to take a view.
        return result.transpose(1, 2).contiguous().transpose(1, 2)
    return result


class _Attention(torch.autograd.Function):
    @staticmethod
    @unintercepted
    def forward(context: Any, *inputs: Any) -> torch.Tensor:
        query, key, value, mask, context.settings = inputs
        context.save_for_backward(query, key, value, mask)
        result = query.new_empty(*query.shape[:2], value.shape[2])
        for block in _blocks(query, key, mask, context.settings):
            result[block.heads] = rounded_product(block.weights(), value[block.heads], result.dtype)
        return result

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Optional, ...]:
        if torch.is_grad_enabled():
            raise unsupported("a second derivative through attention", "Spell the attention out")
        # Reading the saved tensors may recompute them, which must happen under the rules.
        return *_backward(gradient, context.needs_input_grad[3], context.settings, context.saved_tensors), None


@unintercepted
def _backward(gradient: torch.Tensor, is_mask_trained: bool, settings: _Settings, saved: Any) -> tuple[Optional, ...]:
    query, key, value, mask = saved
    of_query, of_key, of_value = map(torch.empty_like, (query, key, value))
    of_mask = mask.new_empty(mask.shape, dtype=torch.float32) if is_mask_trained else None
    for block in _blocks(query, key, mask, settings):
        heads = block.heads
        of_value[heads] = rounded_product(block.weights().mT, gradient[heads], value.dtype)
        of_probabilities = block.dropped_product(gradient[heads], value[heads].mT)
        of_scores = activations.softmax_backward(of_probabilities, block.probabilities, False)
        of_query[heads] = rounded_product(of_scores, key[heads], query.dtype, settings.scale)
        of_key[heads] = rounded_product(of_scores.mT, query[heads], key.dtype, settings.scale)
        if of_mask is not None:
            of_mask[heads] = of_scores
    return of_query, of_key, of_value, of_mask


class _Block(NamedTuple):
    heads: slice
    probabilities: torch.Tensor
    attends: torch.Tensor | float
    """0 for a query that may see no key. Its result is 0, as in torch."""
    settings: _Settings

    @property
    def keeps_all(self) -> bool:
        return not self.settings.dropout and isinstance(self.attends, float)

    def weights(self) -> torch.Tensor:
        return self.probabilities if self.keeps_all else self.dropped(self.probabilities)

    def dropped_product(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return rounded_product(left, right, torch.float32) if self.keeps_all else self.dropped(product(left, right))

    def dropped(self, values: torch.Tensor) -> torch.Tensor:
        keep = 1.0 - self.settings.dropout
        if keep == 1:
            return pointwise.compute(_attended, [values, self.attends], torch.float32)
        noise = generators.noise(self.settings.key, self.heads.start * values.shape[1:].numel())
        return pointwise.compute(_dropped, [values, self.attends, noise, keep, keep and 1 / keep], torch.float32)


def _blocks(query: torch.Tensor, key: torch.Tensor, mask: Optional, settings: _Settings) -> Iterator[_Block]:
    heads, queries, keys = len(query), query.shape[1], key.shape[1]
    biases: torch.Tensor | float = 0.0
    attends: torch.Tensor | float = 1.0
    if mask is not None:
        biases = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
    if settings.is_causal:
        biases = torch.full((1, queries, keys), -math.inf, dtype=torch.float32, device=query.device).triu_(1) + biases
    if mask is not None:
        assert isinstance(biases, torch.Tensor)
        is_blind = (biases == -math.inf).all(-1, keepdim=True)
        biases, attends = biases.masked_fill(is_blind, 0.0), (~is_blind).float()
    size = max(1, _SCORES.get(query.device.type, _SCORES["cpu"]) // max(queries * keys, 1))
    for start in range(0, heads, size):
        chosen = slice(start, start + size)
        bias, sees = (
            item if isinstance(item, float) or settings.mask_of_head is None else item[settings.mask_of_head[chosen]]
            for item in (biases, attends)
        )
        added = None if isinstance(bias, float) else bias
        scores = rounded_product(query[chosen], key[chosen].mT, torch.float32, settings.scale, added)
        yield _Block(chosen, activations.softmax(scores, False), sees, settings)


def _attended(values: Value, attends: Value) -> Value:
    return values * attends + 0.0  # the sign of a zero product is up to the BLAS


def _dropped(values: Value, attends: Value, noise: Value, keep: Value, gain: Value) -> Value:
    return where(generators.uniform(noise) < keep, values * (attends * gain) + 0.0, 0.0)
