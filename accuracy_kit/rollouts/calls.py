"""Find the tokens that a model is fed and the logits that it returns, whatever its signature."""

import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from accuracy_kit.capture.tensors import has_elements, tensors_in

_BESIDE_TOKENS = re.compile(r"mask|pos|label|target|len|type|keep|cache", re.IGNORECASE)
_INTEGERS = (torch.int64, torch.int32)
_SETTINGS = (type(None), bool, int, float, str)


class Text(NamedTuple):
    """A feed on the host."""

    ids: np.ndarray
    kept: np.ndarray
    """False for padding."""
    positions: np.ndarray | None
    positions_key: str | None


class Feed(NamedTuple):
    ids: torch.Tensor
    """By row and position."""
    others: dict[str, torch.Tensor]
    """The other inputs that could be masks, positions or labels."""
    has_state: bool
    """Whether something came along that may stand for earlier tokens, such as a cache."""
    state: weakref.ref[Any] | None

    @property
    def width(self) -> int:
        """With the earlier tokens that a mask covers."""
        masks = (item for name, item in self.others.items() if "mask" in name and item.ndim == 2)
        return max([self.ids.shape[1], *(mask.shape[1] for mask in masks)])

    def text(self) -> Text:
        ids = self.ids.cpu().numpy().astype(np.int64)
        kept, positions, key = np.ones(ids.shape, bool), None, None
        for name, tensor in self.others.items():
            if tensor.shape[-1] < ids.shape[1] or (tensor.ndim == 2 and len(tensor) not in (1, len(ids))):
                continue
            values = np.broadcast_to(tensor[..., -ids.shape[1] :].cpu().double().numpy(), ids.shape)
            is_unnamed = name.startswith("args.")
            if name.endswith("attention_mask"):
                kept = values != 0
            elif ("mask" in name or "pad" in name or is_unnamed) and np.isin(values, (0, 1)).all():
                kept = next((side for side in (values == 1, values == 0) if _hides_padding(side, ids)), kept)
            elif ("pos" in name and key != "position_ids") or (is_unnamed and _counts_up(values)):
                positions, key = values.astype(np.int64), name
        return Text(ids, kept, positions, key)


def _hides_padding(kept: np.ndarray, ids: np.ndarray) -> bool:
    """Some libraries mark what stays, and others what goes. Padding is one token, and fills no row."""
    return len(np.unique(ids[~kept])) == 1 and bool(kept.any(1).all())


def _counts_up(values: np.ndarray) -> bool:
    return values.shape[1] > 1 and (np.diff(values) == 1).mean() > 0.3 and (values.min(1) <= 2).all()


def is_plain(item: Any) -> bool:
    is_dense = type(item) is torch.Tensor and item.layout == torch.strided and not (item.is_nested or item.is_quantized)
    return is_dense and has_elements(item) and item.numel() > 0


def feed_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Feed | None:
    found = dict(tensors_in("", {"args": args, **kwargs}))
    flat = {name: item for name, item in found.items() if is_plain(item) and 0 < item.ndim < 3}
    names = [name for name, item in flat.items() if item.dtype in _INTEGERS and not _BESIDE_TOKENS.search(name)]
    if not names:
        return None
    name = min(names, key=lambda name: (not name.endswith("decoder_input_ids"), not name.endswith("input_ids")))
    ids = flat.pop(name)
    has_state = any(item.is_floating_point() and "mask" not in key for key, item in found.items()) or any(
        not isinstance(item, (*_SETTINGS, torch.Tensor)) for item in (*args, *kwargs.values())
    )
    cache = [
        item for item in (*args, *kwargs.values()) if "Cache" in type(item).__name__ and type(item).__weakrefoffset__
    ]
    others = {key: item for key, item in flat.items() if not item.requires_grad and not item.is_complex()}
    return Feed(ids if ids.ndim == 2 else ids[:, None], others, has_state, weakref.ref(cache[0]) if cache else None)


def field_of(output: Any, name: str) -> Any:
    """No property of the script's is run for that."""
    return output.get(name) if isinstance(output, Mapping) else getattr(output, "__dict__", {}).get(name)


def logits_in(output: Any, feed: Feed) -> torch.Tensor | None:
    """As the model returned them. They are for the last positions of each row, or for the very last."""
    rows, length = feed.ids.shape
    named = field_of(output, "logits")
    for item in [named] if named is not None else (tensor for _, tensor in tensors_in("", output)):
        has_classes = is_plain(item) and item.is_floating_point() and item.ndim in (2, 3) and item.shape[-1] > 1
        if has_classes and len(item) == rows and (item.ndim == 2 or item.shape[1] <= length):
            return item
    return None


def by_position(logits: torch.Tensor) -> torch.Tensor:
    return logits if logits.ndim == 3 else logits[:, None]


def alive(modules: Sequence[weakref.ref[nn.Module]]) -> list[nn.Module]:
    return [module for reference in modules if (module := reference()) is not None]


class Chain:
    """The outermost calls that work on one feed. A script may call a model's trunk, and then its head."""

    def __init__(self) -> None:
        self.feed: Feed | None = None
        self.called: list[weakref.ref[nn.Module]] = []
        """A script that deletes a model counts on getting its memory back."""

    @property
    def modules(self) -> list[nn.Module]:
        return alive(self.called)

    def add(self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
        """Return whether the call begins anew."""
        is_table = isinstance(module, nn.Embedding)
        embeds_positions = is_table and len(self.modules) == 1 and isinstance(self.modules[0], nn.Embedding)
        first = args[0] if args else None
        goes_on = isinstance(first, torch.Tensor) and first.is_floating_point()
        if not goes_on and not embeds_positions:
            self.feed = feed_of(args, kwargs)
            self.called = [weakref.ref(module)] if self.feed else []
            return True
        if self.feed and all(module is not other for other in self.modules):
            self.called = [*self.called, weakref.ref(module)]
        return False
