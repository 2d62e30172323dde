"""Train without dropout, for the profile's `dropout = false`: each layout and each kernel would draw other masks."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from accuracy_kit import patching

_RATE = re.compile(r"(\w+_)?(dropout(_p|_prob|_rate)?|drop_prob|drop_path(_prob|_rate)?|layerdrop)")
_IN_TORCH = ("dropout", "alpha_dropout", "feature_alpha_dropout")
_IN_FUNCTIONAL = (*_IN_TORCH, "dropout1d", "dropout2d", "dropout3d")


def switched_off() -> ExitStack:
    """torch's functions get a rate of 0. So do modules, which may hand theirs to a fused kernel."""
    undo = ExitStack()
    for owner, names in ((torch, _IN_TORCH), (nn.functional, _IN_FUNCTIONAL)):
        for name in names:
            undo.enter_context(patching.wrapped(owner, name, partial(_at_rate_0, 1, "p")))
    undo.enter_context(patching.wrapped(nn.functional, "scaled_dot_product_attention", _attention))
    undo.enter_context(patching.wrapped(nn.Module, "__setattr__", _set))
    return undo


def _at_rate_0(place: int, key: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if len(args) > place:
        return original(*args[:place], 0.0, *args[place + 1 :], **kwargs)
    return original(*args, **{**kwargs, key: 0.0})


def _attention(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """torch's `CausalBias` knows the function by its identity, which is now ours."""
    mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
    return _at_rate_0(4, "dropout_p", getattr(type(mask), "_dispatch", original), *args, **kwargs)


def _set(original: Callable[..., Any], module: nn.Module, name: str, value: Any) -> None:
    is_float = type(value) is float
    is_rate = is_float and (
        _RATE.fullmatch(name) or (name == "p" and isinstance(module, nn.modules.dropout._DropoutNd))
    )
    original(module, name, 0.0 if is_rate else value)
