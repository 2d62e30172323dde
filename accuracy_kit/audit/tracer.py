"""Follow one step: its operators, module calls, custom functions and backward passes."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction
from torch.utils._python_dispatch import TorchDispatchMode, _push_mode

from accuracy_kit import patching
from accuracy_kit.audit.sites import ModuleCall, Site, fields_of, named_arguments
from accuracy_kit.audit.tape.copies import copy_if_readable, is_readable
from accuracy_kit.audit.tape.entries import Mark, items_in, mapped
from accuracy_kit.audit.tape.tape import Context, Tape
from accuracy_kit.capture import graphs, modules
from accuracy_kit.capture.places import current_line
from accuracy_kit.capture.tensors import tensors_in
from accuracy_kit_kernels.dispatch import is_faking, is_wrapper

Done = Callable[[Any], None] | None
"""To be called with the result."""
_MOST_MARKS = 4


class Observer:
    """It is told of what the tracer sees, and must change nothing."""

    def before_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Done:
        return None

    def before_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Done:
        """The result is None if the function raised."""
        return None

    def before_function_backward(self, node: Any, upstream: tuple[Any, ...]) -> Done:
        return None

    def before_backward(self, request: dict[str, Any]) -> Done:
        """An outermost pass, with the engine's arguments by name."""
        return None

    def on_module(self, call: ModuleCall, tensor: torch.Tensor, is_exit: bool, mark: Mark | None) -> None:
        """A tensor enters or leaves. Within a backward pass it has no mark."""

    def on_leaf(self, leaf: torch.Tensor) -> None: ...


@dataclass
class _Function:
    is_cut: bool
    blocks: int
    """How many `no_grad` blocks were open as it began."""
    blocks_at_module: int | None = None
    """And as the module began that it is now calling."""


class Tracer(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, names: Callable[[], dict[int, str]] = dict) -> None:
        """`names` gives those of the modules, by their identities."""
        super().__init__()
        self.tape = Tape(self._on_leaf)
        self.observers: list[Observer] = []
        self.outermost: list[ModuleCall] = []
        self.call: ModuleCall | None = None
        self.backward_depth = 0
        self.failure: Exception | None = None
        self.has_ended = self._is_waiting = False
        self.is_paused = False
        """An observer is computing, which is no part of the step."""
        self._find_names, self._names = names, dict[int, str]()
        self._functions: list[_Function] = []
        self._blocks = 0
        self._origins: dict[int, tuple[str | None, str]] = {}
        self._owner = os.getpid(), threading.get_ident()
        self._undo = ExitStack()

    def begin(self) -> None:
        """A mode of the script's that is open now would take this mode off the stack in place of its own."""
        self.patch()
        self._is_waiting = bool(torch._C._len_torch_dispatch_stack())
        if not self._is_waiting:
            _push_mode(self)

    def _join(self) -> None:
        if self._is_waiting:
            self._is_waiting = False
            _push_mode(self)

    def patch(self) -> None:
        # Scripts keep `Function.apply` from before, and that looks this one up at each call.
        self._undo.enter_context(
            patching.replaced(_SingleLevelFunction, "apply", classmethod(functools.partial(self._apply)))
        )
        for owner, name, wrapper in (
            (nn.Module, "_call_impl", self._module_call),
            (BackwardCFunction, "apply", self._function_backward),
            (torch.no_grad, "__enter__", functools.partial(self._count_block, 1)),
            (torch.no_grad, "__exit__", functools.partial(self._count_block, -1)),
        ):
            self._undo.enter_context(patching.wrapped(owner, name, wrapper))

    def end(self) -> None:
        """The recorder takes it off the stack of modes for its work, and then does not put it back."""
        self.has_ended = True
        self._undo.close()

    @property
    def is_on(self) -> bool:
        process, thread = self._owner
        if self.is_paused:
            return False
        is_ours = os.getpid() == process and (self.backward_depth > 0 or threading.get_ident() == thread)
        return is_ours and not self.has_ended and not self.failure and not is_faking() and not graphs.is_capturing()

    def safely(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """The step goes on after a failure, so that the checks of one run still have it."""
        try:
            return None if self.failure else work(*arguments)
        except Exception as error:
            self.failure = error
            return None

    def _on_leaf(self, leaf: torch.Tensor) -> None:
        for observer in self.observers:
            observer.on_leaf(leaf)

    def _around(self, event: str, arguments: Sequence[Any], work: Callable[[], Any], is_taped: bool = False) -> Any:
        if is_taped := is_taped and not self.backward_depth:
            self.tape.context = self.context()
        told = [*self.observers, *[self.tape] * is_taped]
        endings = [self.safely(getattr(observer, event), *arguments) for observer in told]
        result = None
        try:
            result = work()
        except BaseException:
            endings = endings if event == "before_function" else []
            raise
        finally:
            for ending in filter(None, reversed(endings)):
                self.safely(ending, result)
        return result

    def context(self) -> Context:
        """Within a custom function torch has gradients off anyway, so the script's own `no_grad` blocks are counted.

        One of them is the function's own, as in every checkpoint.
        """
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        is_recomputed = bool(hooks) and "checkpoint" in str(getattr(hooks[0], "__module__", ""))
        if not self._functions:
            return Context(self.call, not torch.is_grad_enabled(), True, is_recomputed)
        function = self._functions[-1]
        blocks, at_module = self._blocks - function.blocks, function.blocks_at_module
        cuts_all = function.is_cut or blocks > 1 or (at_module is not None and self._blocks > at_module)
        is_recomputed |= any(outer.blocks_at_module is not None for outer in self._functions)
        return Context(self.call, cuts_all, blocks > 0 or at_module is not None, is_recomputed)

    def site(self) -> Site:
        node = torch._C._current_autograd_node() if self.backward_depth else None
        if node is None or self.call:
            return Site(self.call.name if self.call else None, current_line(), node is not None)
        return Site(*self._origins.get(node._sequence_nr(), (None, "")), True)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_on:
            return func(*args, **kwargs)
        if any(map(is_wrapper, types)):
            for tensor in items_in((args, kwargs), torch.Tensor):
                self.safely(self.tape.values.unwrap, tensor)
            return NotImplemented
        if torch.is_grad_enabled():
            self._note_origin(torch._C._autograd._get_sequence_nr() - 1)
        return self._around("before_operator", (func, args, kwargs), lambda: func(*args, **kwargs), is_taped=True)

    def _note_origin(self, node_number: int) -> None:
        if node_number not in self._origins:
            self._origins[node_number] = self.call.name if self.call else None, current_line()

    def _count_block(self, change: int, original: Callable[..., Any], *args: Any) -> Any:
        self._blocks += change * (threading.get_ident() == self._owner[1])
        return original(*args)

    def _apply(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        apply = super(_SingleLevelFunction, function).apply  # type: ignore[misc]
        if not self.is_on:
            return apply(*args, **kwargs)
        self._join()
        frame = _Function(self.context().cuts_all, self._blocks)
        if torch.is_grad_enabled():
            self._note_origin(torch._C._autograd._get_sequence_nr())

        def work() -> Any:
            self._functions.append(frame)
            try:
                return apply(*args, **kwargs)
            finally:
                self._functions.pop()

        return self._around("before_function", (function, args, kwargs), work, is_taped=True)

    def _function_backward(self, original: Callable[..., Any], node: Any, *upstream: Any) -> Any:
        if not self.is_on:
            return original(node, *upstream)
        return self._around("before_function_backward", (node, upstream), lambda: original(node, *upstream))

    def backward(self, request: dict[str, Any], run: Callable[[], Any]) -> Any:
        def work() -> Any:
            calling, self.call = self.call, None
            self.backward_depth += 1
            try:
                return run()
            finally:
                self.backward_depth, self.call = self.backward_depth - 1, calling

        if not self.is_on:
            return run()
        if self.backward_depth:
            return work()
        self.tape.context = Context(self.call)
        return self._around("before_backward", (request,), work)

    def _module_call(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_on:
            return original(module, *args, **kwargs)
        self._join()
        outer, function = self.call, self._functions[-1] if self._functions else None
        is_first_within = function is not None and function.blocks_at_module is None
        if function and is_first_within:
            function.blocks_at_module = self._blocks
        self.call = call = ModuleCall(module, self.safely(self._name_of, module) or "", outer)
        try:
            self.safely(self._enter, call, args, kwargs)
            result = original(module, *args, **kwargs)
            self.safely(self._pass, call, result, True)
            return result
        finally:
            self.call = outer
            if function and is_first_within:
                function.blocks_at_module = None

    def _name_of(self, module: nn.Module) -> str:
        own = modules.unwrapped(module)
        if id(own) not in self._names and self.call is None:
            self._names = self._find_names()
        return self._names.get(id(own)) or type(own).__name__

    def _enter(self, call: ModuleCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.backward_depth:
            return
        is_training = not self.context().cuts_all
        # The names are those of the model's `forward`, and not of a wrapper's.
        named = named_arguments(modules.unwrapped(call.module), args, kwargs) if is_training else {}
        fields, is_outermost = fields_of(named), call.outer is None
        kept = fields if is_outermost else {name: item for name, item in fields.items() if _describes_tokens(item)}
        copies = {id(item): copy_if_readable(item) for item in kept.values()}
        call.fields = {name: copies[id(item)] for name, item in kept.items()}
        if is_outermost and is_training:
            self.outermost.append(call)
            call.arguments = mapped(lambda item: copies.get(id(item), item), named, torch.Tensor)
            for tensor in fields.values():
                if is_readable(tensor) and tensor.is_floating_point():
                    self.tape.values.add_source(tensor)
        else:
            call.arguments = {name: item for name, item in call.fields.items() if name in named}
        self._pass(call, fields, False)

    def _pass(self, call: ModuleCall, values: Any, is_exit: bool) -> None:
        self.tape.context = self.context()
        found = [tensor for _, tensor in tensors_in("", values) if tensor.is_floating_point()]
        for tensor in found[:_MOST_MARKS] if call.outer else found:
            mark = None if self.backward_depth else self.tape.mark(tensor, is_exit)
            for observer in self.observers:
                observer.on_module(call, tensor, is_exit, mark)


def _describes_tokens(item: Any) -> bool:
    return isinstance(item, bool) or (is_readable(item) and not item.is_floating_point() and item.ndim <= 2)
