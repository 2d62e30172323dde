"""Read what a model is called with: which tokens, which of them pad a row, and how many came before in a cache."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from accuracy_kit.capture.tensors import tensors_in
from accuracy_kit.parity.taps import Given

_MOST_TOKENS = 1 << 17
_CACHES = {"cache", "cache_params", "past_key_values"}
Reader = Callable[[torch.Tensor], np.ndarray | None]


def given_to(module: nn.Module, args: tuple[Any, ...], read: Reader, rows: int | None) -> Given | None:
    """Call it from a forward pre-hook. `rows` are those of the call that this one may continue."""
    arguments, declared = _arguments(module, args)
    tensors = dict(tensors_in("", arguments))
    inputs = [name for name, tensor in tensors.items() if tensor.ndim and "mask" not in name]
    chief = next((name for name in inputs if name.endswith(("input_ids", "inputs_embeds"))), next(iter(inputs), None))
    values = None if chief is None else read(tensors[chief])
    if values is None or not values.size:
        return None
    is_tokens = values.dtype.kind in "iu" and values.ndim <= 2
    has_positions = is_tokens or values.ndim == 3
    if is_tokens and values.ndim == 1:
        values = values[:, None] if len(values) == rows else values[None]
    shape = values.shape[:2] if has_positions else (len(values), 1)
    if shape[0] * shape[1] > _MOST_TOKENS:
        return None
    ids = (
        values.astype(np.int64).clip(-(2**62))
        if is_tokens
        else _digests(values.reshape(shape[0] * shape[1], -1)).reshape(shape)
    )
    count, length, masks = _cache_length(arguments, declared), shape[1], []
    for name, tensor in tensors.items() if has_positions else ():
        if "mask" in name and tensor.ndim == 2:
            masks.append(_real_tokens(read(tensor), ids, name.endswith("attention_mask")))
        elif "mask" in name and tensor.ndim == 4 and tensor.numel() and (count == 0 or tensor.shape[-1] == length):
            masks.append(_seen_by_the_last(read(tensor), ids))
    mask = next((it for it in masks if it is not None), None)
    cached = None if count is None else [count] * len(ids)
    if mask is not None and mask.shape[1] > length:
        cached = mask[:, :-length].sum(1).tolist()
    return Given(ids.tolist(), has_positions, None if mask is None else mask[:, -length:].tolist(), cached)


def continues(first: Given, later: Given) -> bool:
    """Whether a later call decodes on, as opposed to beginning another batch."""
    if not (first.has_positions and later.has_positions and len(first.ids) == len(later.ids)):
        return False
    length = len(later.ids[0])
    return length == 1 or (length < len(first.ids[0]) if later.cached is None else any(later.cached))


def _arguments(module: nn.Module, args: tuple[Any, ...]) -> tuple[dict[str, Any], list[str]]:
    """By name and in the order of `forward`. A hook on all modules gets no keywords, but its caller has them."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_call_impl":
        frame = frame.f_back
    keywords = frame.f_locals.get("kwargs", {}) if frame else {}
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    declared = [it.name for it in parameters if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]
    named = {declared[at] if at < len(declared) else str(at): item for at, item in enumerate(args)}
    return named | {name: keywords[name] for name in declared if name in keywords} | keywords, declared


def _digests(vectors: np.ndarray) -> np.ndarray:
    return np.array([xxhash.xxh3_64_intdigest(vector.tobytes()) >> 12 for vector in vectors])


def _seen_by_the_last(mask: np.ndarray | None, ids: np.ndarray) -> np.ndarray | None:
    """Of a mask [rows, heads, queries, keys]. One that is only causal says nothing of padding."""
    real = None if mask is None else _real_tokens(mask[:, 0, -1, : ids.shape[1]] == 0, ids, is_settled=False)
    return None if real is None or real.all() else real


def _real_tokens(mask: np.ndarray | None, ids: np.ndarray, is_settled: bool) -> np.ndarray | None:
    """Only `attention_mask` has a settled meaning. Another counts if what it hides, either way round, is one token."""
    if mask is None or len(mask) != len(ids) or mask.shape[1] < ids.shape[1] or not np.isin(mask, (0, 1)).all():
        return None
    if is_settled:
        return mask == 1
    readings = [it for it in (mask == 1, mask == 0) if it[:, -ids.shape[1] :].any(1).all()]
    fitting = [it for it in readings if len(np.unique(ids[~it[:, -ids.shape[1] :]])) <= 1]
    return fitting[0] if len(fitting) == 1 else None


def _cache_length(arguments: dict[str, Any], declared: list[str]) -> int | None:
    """Only the caches of Transformers are asked, so that no code of the script's runs."""
    if (cache := next((arguments[name] for name in _CACHES if arguments.get(name) is not None), None)) is None:
        return 0 if _CACHES.intersection(declared) else None
    length = getattr(type(cache), "get_seq_length", None)
    try:
        return int(length(cache)) if length and length.__module__.startswith("transformers.") else None
    except (ValueError, IndexError, AttributeError):  # a recurrent model's cache may have no length
        return None
