"""Widen what a model computes, but not how a framework gathers its weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from accuracy_kit.audit.precision import Widening, widened
from accuracy_kit.audit.tape.entries import items_in

_STRICT = ("conv", "scaled_dot_product_attention", "lstm", "gru", "rnn")


class _Early(TorchFunctionMode):
    """A few functions refuse mixed dtypes before their operators are dispatched."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").startswith(_STRICT):
            args, kwargs = tree_map(lambda item: widened(item, self._dtype), (args, kwargs))
        return func(*args, **(kwargs or {}))


class _OutsideHooks(Widening):
    """FSDP and ZeRO gather in hooks, into buffers whose dtypes must stay. They may cast the activations there too."""

    _passing: list[torch.Tensor] | None = None

    def pause(self, module: nn.Module, *values: Any) -> None:
        self._passing = list(items_in(values, torch.Tensor))

    def resume(self, *_: Any) -> None:
        self._passing = None

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if self._passing is None or (args and any(args[0] is item for item in self._passing)):
            return super().__torch_dispatch__(func, types, args, kwargs)
        return func(*args, **(kwargs or {}))


@contextmanager
def widening(model: nn.Module, dtype: torch.dtype | None) -> Iterator[None]:
    with ExitStack() as undo:
        if dtype:
            mode = _OutsideHooks(dtype)
            for part in model.modules():
                for hook in _hooks_for(part, mode):
                    undo.enter_context(hook)
            undo.enter_context(mode)
            undo.enter_context(_Early(dtype))
        yield


def _hooks_for(part: nn.Module, mode: _OutsideHooks) -> Iterator[Any]:
    if (inner := part._modules.get("_fsdp_wrapped_module")) is not None:  # FSDP1 gathers in its own `forward`
        yield part.register_forward_pre_hook(mode.pause, with_kwargs=True)
        yield inner.register_forward_pre_hook(mode.resume)
        yield inner.register_forward_hook(mode.pause, with_kwargs=True)
        yield part.register_forward_hook(mode.resume)
    elif part._forward_pre_hooks:
        yield part.register_forward_pre_hook(mode.pause, prepend=True, with_kwargs=True)
        yield part.register_forward_pre_hook(mode.resume)
        yield part.register_forward_hook(mode.pause, prepend=True, with_kwargs=True)
        yield part.register_forward_hook(mode.resume)
