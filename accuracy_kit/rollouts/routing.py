"""Note which experts each token is sent to: what `topk` chooses within a model that has experts."""

import re
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from accuracy_kit import patching
from accuracy_kit.capture import graphs, patches
from accuracy_kit.rollouts.calls import is_plain

_OF_EXPERTS = re.compile(r"expert|moe|router", re.IGNORECASE)
_MODULUS = 16_777_213  # a prime that FP32 holds
_MOST_CHOICES = 1024


class _Choices(threading.local):
    def __init__(self) -> None:
        self.open: list[torch.Tensor] = []
        self.last: list[torch.Tensor] = []


_choices = _Choices()


def has_experts(modules: Iterable[nn.Module]) -> bool:
    parts = (named for module in modules for named in module.named_modules())
    return any(_OF_EXPERTS.search(f"{name} {type(part).__name__}") for name, part in parts)


def follow(undo: ExitStack) -> None:
    patching.unseen_by_compiler(_topk)
    for owner in (torch, torch.Tensor):
        undo.enter_context(patching.wrapped(owner, "topk", _topk))


def _topk(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    is_heard = not torch.compiler.is_compiling() and patches.thread.in_module and not graphs.is_capturing()
    if is_heard and len(_choices.open) < _MOST_CHOICES:
        _choices.open.append(result[1])
    return result


def end_call() -> None:
    _choices.last, _choices.open = _choices.open, []


def routes(rows: int, length: int) -> tuple[torch.Tensor | None, int]:
    """Of the outermost call that has just ended: one number for all of each token's choices, and how many it made."""
    chosen = [
        ids for ids in _choices.last if is_plain(ids) and ids.ndim > 1 and ids.shape[:-1].numel() == rows * length
    ]
    if not chosen:
        return None, 0
    flat = [ids.reshape(rows, length, -1).to(chosen[0].device) + 4099 * layer for layer, ids in enumerate(chosen, 1)]
    mixed = torch.cat(flat, 2) * 48_271 % _MODULUS
    return ((mixed * mixed % _MODULUS * mixed % _MODULUS).sum(2) % _MODULUS).float(), len(chosen)
