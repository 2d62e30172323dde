"""Hear of the calls that torch has no hooks for. Every wrapper calls the original with the same arguments.

The wrappers are in place only while someone listens, and stay out of the compiler's graphs.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn, overrides
from torch.nn.utils import clip_grad

from accuracy_kit.capture import exact_norm, launcher


class Listener:
    def on_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """One was made."""

    def on_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """An outermost module is about to run, with gradients on."""

    def after_forward(self, module: nn.Module, output: Any) -> None:
        """An outermost module has run, with gradients on or off."""

    def on_cross_entropy(self, result: torch.Tensor, arguments: dict[str, Any]) -> None: ...

    def on_backward(self, losses: Any) -> None: ...

    def after_backward(self) -> None: ...

    def on_scale(self, scaler: Any) -> None:
        """A gradient scaler has multiplied a loss."""

    def on_clip(
        self,
        parameters: list[torch.Tensor],
        threshold: float,
        norm: torch.Tensor | None,
        is_reproducible: bool,
        coefficient: torch.Tensor | None = None,
    ) -> None:
        """Gradients are about to be clipped: to a norm, or else by value."""

    def around_scaled_step(self, scaler: Any, optimizer: torch.optim.Optimizer, step: Callable[[], Any]) -> Any:
        return step()


class _State:
    listeners: tuple[Listener, ...] = ()
    restore = ExitStack()
    in_backward = False  # for all threads, since a GPU's backward runs on another
    hears_compiled_clipping = False
    module_hooks: tuple[Callable[[nn.Module], None], ...] = ()
    function_mode: Any = None


class _Thread(threading.local):
    in_module = in_cross_entropy = in_clipping = False
    norm_type = 2.0


_thread = _Thread()


def listen(listener: Listener) -> None:
    # Hearing it breaks the compiler's graph, which only accuracy mode's promise is worth.
    _State.hears_compiled_clipping = launcher.demands_reproducible_norm()
    if not _State.listeners:
        _thread.norm_type = 2.0
        for owner, name, wrap in _WRAPPERS:
            original = getattr(owner, name)
            wrapper: Any = functools.wraps(original)(wrap(original))
            wrapper.__prepare_scriptable__ = functools.partial(getattr, wrapper, "__wrapped__")  # for TorchScript
            setattr(owner, name, wrapper)
            _State.restore.callback(setattr, owner, name, original)
    _State.listeners = (*_State.listeners, listener)


def stop_listening(listener: Listener) -> None:
    _State.listeners = tuple(other for other in _State.listeners if other is not listener)
    if not _State.listeners:
        _State.restore.close()


def is_heard() -> bool:
    return bool(_State.listeners)


def clipping() -> AbstractContextManager[None]:
    """Around clipping that the listeners hear of, which accuracy mode therefore need not follow."""
    return _inside(_thread, "in_clipping")


def is_clipping() -> bool:
    return _thread.in_clipping


def last_norm_type() -> float:
    """Of the norm that torch took last."""
    return _thread.norm_type


def keep_out_of_modules(mode: Any) -> None:
    """Take a function mode off while a module runs. Some modules choose other kernels under any mode."""
    _State.function_mode = mode


@contextmanager
def hearing_every_module(hook: Callable[[nn.Module], None]) -> Iterator[None]:
    _State.module_hooks += (hook,)
    try:
        yield
    finally:
        _State.module_hooks = tuple(other for other in _State.module_hooks if other != hook)


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Have `owner.name(...)` call `wrapper(original, ...)`."""
    original, is_own = getattr(owner, name), name in vars(owner)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, call)
    try:
        yield
    finally:
        setattr(owner, name, original) if is_own else delattr(owner, name)


def is_recomputing() -> bool:
    """Activation checkpointing runs the forward again within the backward."""
    return _State.in_backward


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the compiler from tracing a function, without importing the compiler for that."""
    return torch._disable_dynamo(functools.partial(function))  # it sets attributes, which a method has no room for


@uncompiled
def tell(event: str, *arguments: Any) -> None:
    for listener in _State.listeners:
        getattr(listener, event)(*arguments)


@contextmanager
def _inside(state: Any, flag: str) -> Iterator[None]:
    setattr(state, flag, True)
    try:
        yield
    finally:
        setattr(state, flag, False)


def _module_call(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _State.in_backward:
            return original(self, *args, **kwargs)
        if not _thread.in_module and torch.is_grad_enabled():
            tell("on_forward", self, args, kwargs)
        for hook in _State.module_hooks:
            hook(self)
        if _thread.in_module:
            return original(self, *args, **kwargs)
        with _inside(_thread, "in_module"), _without_function_mode():
            result = original(self, *args, **kwargs)
        tell("after_forward", self, result)
        return result

    return call


def _without_function_mode() -> AbstractContextManager[Any]:
    is_on_top = _State.function_mode is not None and overrides._get_current_function_mode() is _State.function_mode
    return overrides._pop_mode_temporarily() if is_on_top else nullcontext()


def _cross_entropy(original: Callable[..., Any]) -> Callable[..., Any]:
    names = ("input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction", "label_smoothing")

    def cross_entropy(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _thread.in_cross_entropy or _State.in_backward:
            return original(*args, **kwargs)
        with _inside(_thread, "in_cross_entropy"):
            result = original(*args, **kwargs)
            if isinstance(result, torch.Tensor) and result.requires_grad:
                tell("on_cross_entropy", result, dict(zip(names, args, strict=False)) | kwargs)
        return result

    return cross_entropy


def _backward(original: Callable[..., Any]) -> Callable[..., Any]:
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if _State.in_backward:
            return original(tensors, *args, **kwargs)
        tell("on_backward", tensors)
        with _inside(_State, "in_backward"):
            result = original(tensors, *args, **kwargs)
        tell("after_backward")
        return result

    # The compiler cannot trace a backward anyway, so even a compiled step is heard here.
    return torch._disable_dynamo(backward, recursive=False)


def _total_norm(original: Callable[..., Any]) -> Callable[..., Any]:
    def total_norm(tensors: Any, norm_type: float = 2.0, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            _thread.norm_type = float(norm_type)
        return original(tensors, norm_type, *args, **kwargs)

    return total_norm


def _clip_to_norm(original: Callable[..., Any]) -> Callable[..., Any]:
    def clip(parameters: Any, max_norm: float, total_norm: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if torch.compiler.is_compiling() and not _State.hears_compiled_clipping:
            return original(parameters, max_norm, total_norm, *args, **kwargs)
        tell("on_clip", parameters, float(max_norm), total_norm, exact_norm.substitute.gave(total_norm))
        with clipping():
            return original(parameters, max_norm, total_norm, *args, **kwargs)

    return clip


def _clip_by_value(original: Callable[..., Any]) -> Callable[..., Any]:
    def clip(parameters: Any, clip_value: float, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if _State.hears_compiled_clipping or not torch.compiler.is_compiling():
            tell("on_clip", parameters, float(clip_value), None, True)
        return original(parameters, clip_value, *args, **kwargs)

    return clip


def _scale(original: Callable[..., Any]) -> Callable[..., Any]:
    def scale(self: Any, outputs: Any) -> Any:
        result = original(self, outputs)
        if self._enabled and self._scale is not None:
            tell("on_scale", self)
        return result

    return scale


def _scaled_step(original: Callable[..., Any]) -> Callable[..., Any]:
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        action: Callable[[], Any] = functools.partial(original, self, optimizer, *args, **kwargs)
        for listener in _State.listeners if self.is_enabled() else ():
            action = functools.partial(listener.around_scaled_step, self, optimizer, action)
        return action()

    return step


def _optimizer_init(original: Callable[..., Any]) -> Callable[..., Any]:
    def initialize(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        tell("on_optimizer", self)

    return initialize


_WRAPPERS = [
    (nn.Module, "__call__", _module_call),
    (nn.functional, "cross_entropy", _cross_entropy),
    (torch.autograd, "backward", _backward),
    # clip_grad_norm_ looks this up at each call, so even a reference that was imported earlier is heard.
    (clip_grad, "_clip_grads_with_norm_", _clip_to_norm),
    (nn.utils, "clip_grads_with_norm_", _clip_to_norm),
    (nn.utils, "clip_grad_value_", _clip_by_value),
    (clip_grad, "_get_total_norm", _total_norm),
    (nn.utils, "get_total_norm", _total_norm),
    (torch.amp.GradScaler, "scale", _scale),
    (torch.amp.GradScaler, "step", _scaled_step),
    (torch.optim.Optimizer, "__init__", _optimizer_init),
]
