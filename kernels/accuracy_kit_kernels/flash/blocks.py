"""Attention block by block, on whichever back end the products have. Each operation here is rounded to FP32."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from accuracy_kit_kernels.flash.settings import (
    KEYS,
    LOG2_E,
    MIXERS,
    NO_SCORE,
    POLYNOMIAL,
    Saved,
    Settings,
    laid_out_as,
    spans,
    visible,
)
from accuracy_kit_kernels.tensor_core import accumulate
from accuracy_kit_kernels.tensor_core.reference import BLOCK

_LOW = 0xFFFFFFFF
_FACTORS = torch.tensor(POLYNOMIAL, dtype=torch.float32, device="cpu").tolist()


def exp2(powers: torch.Tensor) -> torch.Tensor:
    """For powers up to 0, taken to 15 binary places. That keeps each multiply-add exact in FP64, as a fused one is."""
    bits = (powers.clamp(min=-127) + 383).view(torch.int32)
    fraction = (bits & 0x7FFF).double() * 2.0**-15
    value = torch.full_like(powers, _FACTORS[0])
    for factor in _FACTORS[1:]:
        value = (value.double() * fraction + factor).float()
    return (value * (bits << 8 & 0x7F800000).view(torch.float32)).masked_fill_(powers.isnan(), math.inf)


class _Heads(NamedTuple):
    """Some that have one mask. Their tensors are by head, position and width."""

    chosen: tuple[slice, slice]
    numbers: torch.Tensor
    mask: torch.Tensor | None
    spans: torch.Tensor
    keys: int
    settings: Settings

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[self.chosen].flatten(0, 1)

    def put(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        tensor[self.chosen] = values.view(tensor[self.chosen].shape).to(tensor.dtype)

    def scores(self, query: torch.Tensor, key: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        scores = accumulate(query, key.mT) * _single(self.settings.scale * LOG2_E)
        if self.mask is None:
            return scores.masked_fill_(columns >= self.spans[rows, 1:], -math.inf)
        mask = self.mask[rows[:, None], columns]
        scores = scores if mask.dtype == torch.bool else scores + mask.float() * LOG2_E
        return scores.masked_fill_(~visible(mask), -math.inf)

    def kept(self, values: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        """With zeros for those that dropout takes."""
        if not self.settings.dropout:
            return values
        first, second = self.settings.seeds
        bits = ((self.numbers[:, None, None] * len(self.spans) + rows[:, None]) * self.keys + columns) & _LOW
        bits = (bits * MIXERS[0] + first) & _LOW
        bits = (bits ^ bits >> 16) * MIXERS[1] & _LOW
        bits = ((bits ^ bits >> 13) + second) * MIXERS[2] & _LOW
        return values.masked_fill(bits >> 8 < self.settings.threshold, 0)


def _single(number: float) -> float:
    return torch.tensor(number, dtype=torch.float32, device="cpu").item()


def _groups(query: torch.Tensor, keys: int, settings: Settings) -> Iterator[_Heads]:
    (batch, heads, queries, _), mask, device = query.shape, settings.mask, query.device
    numbers, whole = torch.arange(batch * heads, device=device).view(batch, heads), slice(None)
    if mask is None:
        ends = torch.arange(1, queries + 1, device=device) if settings.is_causal else numbers.new_full([queries], keys)
        own = torch.stack([torch.zeros_like(ends), ends.clamp(max=keys)], 1)
        yield _Heads((whole, whole), numbers.flatten(), None, own, keys, settings)
        return
    for place in itertools.product(*map(range, mask.shape[:2])):
        one, other = (slice(at, at + 1) if size > 1 else whole for at, size in zip(place, mask.shape, strict=False))
        yield _Heads(
            (one, other), numbers[one, other].flatten(), mask[place], spans(visible(mask[place])), keys, settings
        )


def _for_each_head(query: torch.Tensor, *shared: torch.Tensor) -> list[torch.Tensor]:
    return [item.repeat_interleave(query.shape[1] // item.shape[1], 1) for item in shared]


def forward(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, settings: Settings) -> Saved:
    key, value = _for_each_head(query, key, value)
    saved = Saved(laid_out_as(query, value.shape[3]), *query.new_empty(2, *query.shape[:3], dtype=torch.float32))
    for heads in _groups(query, key.shape[2], settings):
        queries, keys, values = map(heads.of, (query, key, value))
        top = queries.new_full((*queries.shape[:2], 1), NO_SCORE, dtype=torch.float32)
        mass, total = torch.zeros_like(top), top.new_zeros(*top.shape[:2], values.shape[2])
        firsts, ends = heads.spans.unbind(1)
        for origin in firsts.unique().tolist():
            for start in range(origin, int(ends[firsts == origin].max()), KEYS):
                rows, block = ((firsts == origin) & (ends > start)).nonzero()[:, 0], slice(start, start + KEYS)
                columns = torch.arange(start, min(start + KEYS, heads.keys), device=rows.device)
                scores = heads.scores(queries[:, rows], keys[:, block], rows, columns)
                new_top = top[:, rows].maximum(scores.amax(2, keepdim=True))
                fade, weights = exp2(top[:, rows] - new_top), exp2(scores - new_top).to(query.dtype)
                mass[:, rows] = accumulate(weights, torch.ones_like(values[:, block, :1]), mass[:, rows] * fade)
                total[:, rows] = accumulate(heads.kept(weights, rows, columns), values[:, block], total[:, rows] * fade)
                top[:, rows] = new_top
        share = mass.reciprocal().masked_fill_(mass == 0, 0)
        for target, source in zip(saved, (total * (share * _single(settings.gain)), top, share), strict=True):
            heads.put(target, source)
    return saved


def backward(
    gradient: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    saved: Saved,
    settings: Settings,
    of_mask: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Every sum runs over its whole length from the start, and over the heads that share a key in their order."""
    sharing, scale = query.shape[1] // key.shape[1], _single(settings.scale)
    of_query = query.new_zeros(query.shape, dtype=torch.float32)
    of_key, of_value = (item.new_zeros(item.shape, dtype=torch.float32) for item in (key, value))
    own = accumulate(gradient.flatten(0, 2)[:, None], saved.result.flatten(0, 2)[..., None]).view(*query.shape[:3], 1)
    for member in range(sharing):
        part = slice(member, None, sharing)
        mask = settings.mask if settings.mask is None or settings.mask.shape[1] == 1 else settings.mask[:, part]
        for heads in _groups(query[:, part], key.shape[2], settings._replace(mask=mask)):
            heads = heads._replace(numbers=heads.numbers * sharing + member)
            by_query = (gradient, query, saved.top[..., None], saved.share[..., None], own, of_query)
            tensors = [heads.of(item) for item in (*(item[:, part] for item in by_query), key, value, of_key, of_value)]
            _add_gradients(heads, tensors, None if of_mask is None else of_mask[:, part][heads.chosen])
            for target, source in zip((of_query[:, part], of_key, of_value), (tensors[5], *tensors[8:]), strict=True):
                heads.put(target, source.clone(memory_format=torch.contiguous_format))  # it may be a view of it
    return (of_query * scale).to(query.dtype), (of_key * scale).to(key.dtype), of_value.to(value.dtype)


def _add_gradients(heads: _Heads, tensors: list[torch.Tensor], of_mask: torch.Tensor | None) -> None:
    gradient, query, top, share, own, of_query, key, value, of_key, of_value = tensors
    gain, (firsts, ends) = _single(heads.settings.gain), heads.spans.unbind(1)
    for start in range(0, heads.keys, KEYS):
        seeing = ((firsts < start + KEYS) & (ends > start) & (ends > firsts)).nonzero()[:, 0]
        if not len(seeing):
            continue
        strip, block = slice(int(seeing[0]) // BLOCK * BLOCK, int(seeing[-1]) + 1), slice(start, start + KEYS)
        rows = torch.arange(strip.start, strip.stop, device=key.device)
        columns = torch.arange(start, min(start + KEYS, heads.keys), device=key.device)
        chances = exp2(heads.scores(query[:, strip], key[:, block], rows, columns) - top[:, strip]) * share[:, strip]
        of_chances = heads.kept(accumulate(gradient[:, strip], value[:, block].mT) * gain, rows, columns)
        weights = heads.kept(chances * gain, rows, columns).to(key.dtype)
        of_scores = chances * (of_chances - own[:, strip])
        if of_mask is not None:
            of_mask[..., strip, block] = of_scores.unflatten(0, of_mask.shape[:2])
        of_scores = of_scores.to(key.dtype)
        of_value[:, block] = accumulate(weights.mT, gradient[:, strip], of_value[:, block])
        of_key[:, block] = accumulate(of_scores.mT, query[:, strip], of_key[:, block])
        of_query[:, strip] = accumulate(of_scores, key[:, block], of_query[:, strip])
