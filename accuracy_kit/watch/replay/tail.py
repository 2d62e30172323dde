"""Hear the functions that lead from a model's output to the loss. They run as they would, on the same kernels."""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import TorchFunctionMode, handle_torch_function

from accuracy_kit import patching

Hear = Callable[[Any, tuple[Any, ...], dict[str, Any]], Callable[[Any], None] | None]
"""It gets a call, and returns what is to get its result."""
_FUNCTIONAL = vars(torch.nn.functional)


class Tail(TorchFunctionMode):
    """It is on only between a module's return and the next call of a module, a compiled function or `backward`."""

    def __init__(self, hear: Hear) -> None:
        super().__init__()
        self._hear = hear
        self._thread: int | None = None
        """The one on whose stack it is."""
        self._undo = ExitStack()
        # Scripts keep `Function.apply` from before, and that looks this one up at each call.
        apply: Any = classmethod(functools.partial(self._apply))
        self._undo.enter_context(patching.replaced(_SingleLevelFunction, "apply", apply))
        self._undo.enter_context(patching.wrapped(torch.Tensor, "backward", self._before_backward))
        self._undo.enter_context(patching.once_imported("torch._dynamo.eval_frame", self._follow_compiler))
        for function in (Tail._apply, Tail._before_backward, Tail._before_compiled, Tail.switch_off):
            patching.unseen_by_compiler(function)

    def close(self) -> None:
        self.switch_off()
        self._undo.close()

    def switch_on(self) -> None:
        """It goes below the script's own modes, since each of those takes off whatever lies on top when it ends."""
        if self._thread is None:
            self._thread, modes = threading.get_ident(), _taken_off()
            # Only the default device's mode insists on the bottom.
            place = int(bool(modes) and modes[0] is getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None))
            _put_on([*modes[:place], self, *modes[place:]])

    def switch_off(self) -> None:
        if self._thread == threading.get_ident():
            modes = _taken_off()
            _put_on([mode for mode in modes if mode is not self])
            # Within its own `__torch_function__` torch has it off the stack, and will put it back.
            self._thread = None if self in modes else self._thread

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if type(func) is FunctionType:
            func, args, kwargs = _as_it_was_called(func, args, kwargs)
        done = self._hear(func, args, kwargs) if torch.is_grad_enabled() else None
        result = func(*args, **kwargs)
        if done:
            done(result)
        return result

    def _apply(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        apply = super(_SingleLevelFunction, function).apply  # type: ignore[misc]
        if self._thread is None or not torch._C._is_torch_function_mode_enabled() or not torch.is_grad_enabled():
            return apply(*args, **kwargs)
        done = self._hear(function.apply, args, kwargs)
        self.switch_off()
        try:
            result = apply(*args, **kwargs)
        finally:
            self.switch_on()
        if done:
            done(result)
        return result

    def _before_backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.switch_off()
        return original(*args, **kwargs)

    def _follow_compiler(self, module: ModuleType) -> None:
        self._undo.enter_context(patching.wrapped(module, "_callback_from_stance", self._before_compiled))

    def _before_compiled(self, original: Callable[[Any], Any], callback: Any) -> Any:
        """The compiler would trace the mode with the function, and so make other graphs."""
        if callback is not None:
            self.switch_off()
        return original(callback)


def _taken_off() -> list[Any]:
    return [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]


def _put_on(modes: list[Any]) -> None:
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def _as_it_was_called(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
    """`torch.nn.functional` hands a mode whatever now has the function's name, and forgets some arguments.

    So a script's wrapper around it would run twice, and `l1_loss` would lose its weights.
    """
    handler = sys._getframe(2)
    frame = handler.f_back if handler.f_code is handle_torch_function.__code__ else None
    if frame is None or frame.f_globals is not _FUNCTIONAL or frame.f_code.co_freevars:
        return func, args, kwargs
    code, given = frame.f_code, frame.f_locals
    names, count = code.co_varnames, code.co_argcount
    own = func if func.__code__ is code else FunctionType(code, _FUNCTIONAL)
    named = {name: given[name] for name in names[count : count + code.co_kwonlyargcount]}
    return own, tuple(given[name] for name in names[:count]), named
