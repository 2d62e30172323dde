"""Hear of the calls that torch has no hooks for. Every wrapper calls the original once, with the same arguments.

The wrappers are in place only while someone listens, and stay out of the compiler's graphs.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import nn, overrides
from torch.nn.utils import clip_grad
from torch.utils.weak import WeakIdKeyDictionary

from accuracy_kit import patching
from accuracy_kit.capture import exact_norm, graphs, launcher
from accuracy_kit.capture.bus import Bus
from accuracy_kit_kernels.dispatch import is_faking

Original = Callable[..., Any]


class Calls:
    """Those of torch, in the whole process. The hooks make a recording's events of them."""

    hears_captures = True

    def on_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """One was made."""

    def on_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """An outermost module is about to run, with gradients on."""

    def after_forward(self, module: nn.Module, output: Any) -> None:
        """An outermost module has run, with gradients on or off."""

    def on_cross_entropy(self, result: torch.Tensor, arguments: dict[str, Any]) -> None:
        """torch's own has run. The arguments are those of its operator."""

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

    def before_scaled_step(self, scaler: Any, optimizer: torch.optim.Optimizer) -> None: ...

    def after_scaled_step(self, optimizer: torch.optim.Optimizer | None) -> None:
        """The optimizer is None if the step raised."""

    def before_capture(self, graph: Any) -> None: ...

    def before_replay(self, graph: Any) -> None: ...

    def after_replay(self, graph: Any) -> None: ...


class _State:
    bus = Bus(Calls)
    restore = ExitStack()
    in_backward = False  # for all threads, since a GPU's backward runs on another
    is_rehearsing = False
    hears_compiled_clipping = False
    module_hooks: tuple[Callable[[nn.Module], None], ...] = ()
    function_mode: Any = None
    evaluated_in_graphs = WeakIdKeyDictionary()


class _Thread(threading.local):
    in_module = in_cross_entropy = in_clipping = False
    norm_type = 2.0


_thread = _Thread()


def listen(listener: Calls) -> None:
    # Hearing it breaks the compiler's graph, which only accuracy mode's promise is worth.
    _State.hears_compiled_clipping = launcher.demands_reproducible_norm()
    if not _State.bus.listeners:
        _thread.norm_type = 2.0
        for owner, name, wrapper in _WRAPPERS:
            patching.unseen_by_compiler(wrapper)
            _State.restore.enter_context(patching.wrapped(owner, name, wrapper))
        _State.restore.enter_context(patching.once_imported("torch._dynamo.output_graph", _follow_compiler))
    _State.bus.add(listener)


def stop_listening(listener: Calls) -> None:
    _State.bus.remove(listener)
    if not _State.bus.listeners:
        _State.restore.close()


def is_heard() -> bool:
    return bool(_State.bus.listeners)


def clipping() -> AbstractContextManager[None]:
    """Around clipping that the listeners hear of, which accuracy mode therefore need not follow."""
    return _Inside(_thread, "in_clipping")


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


def is_in_backward() -> bool:
    """Within `torch.autograd.backward`, and so not `autograd.grad`."""
    return _State.in_backward


def is_recomputing() -> bool:
    """Activation checkpointing runs the forward again within the backward, however autograd's engine was called."""
    return _State.in_backward or torch._C._current_graph_task_id() != -1


def is_evaluated_in_a_graph(parameter: torch.Tensor) -> bool:
    """Whether a compiled function runs its module without gradients, where no call of a module is heard."""
    return parameter in _State.evaluated_in_graphs


def is_in_module() -> bool:
    return _thread.in_module


def is_rehearsing() -> bool:
    """Whether torch is trying a module out on sample inputs, which is no part of the training."""
    return _State.is_rehearsing or torch._C._is_tracing()


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the compiler from tracing a function, without importing the compiler for that."""
    return torch._disable_dynamo(functools.partial(function))  # it sets attributes, which a method has no room for


@uncompiled
def tell(event: str, *arguments: Any) -> None:
    if not is_rehearsing() and not is_faking():
        _State.bus.tell(event, *arguments)


@uncompiled
def _tell_module_hooks(module: nn.Module) -> None:
    for hook in () if is_rehearsing() or graphs.is_capturing() else _State.module_hooks:
        hook(module)


class _Inside:
    def __init__(self, state: Any, flag: str) -> None:
        self._state, self._flag = state, flag

    def __enter__(self) -> None:
        self._before = getattr(self._state, self._flag)
        setattr(self._state, self._flag, True)

    def __exit__(self, *_: object) -> None:
        setattr(self._state, self._flag, self._before)


_is_between_graphs = torch._C._dynamo.eval_frame.get_eval_frame_callback
"""Within a compiled function. Which of its calls run outside the graphs depends on the compiler, so none is heard."""


def _module_call(original: Original, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or is_recomputing() or _is_between_graphs():
        return original(module, *args, **kwargs)
    if not _thread.in_module and torch.is_grad_enabled():
        tell("on_forward", module, args, kwargs)
    if _State.module_hooks:
        _tell_module_hooks(module)
    if _thread.in_module:
        return original(module, *args, **kwargs)
    with _Inside(_thread, "in_module"), _without_function_mode():
        result = original(module, *args, **kwargs)
    tell("after_forward", module, result)
    return result


def _without_function_mode() -> AbstractContextManager[Any]:
    is_on_top = _State.function_mode is not None and overrides._get_current_function_mode() is _State.function_mode
    return overrides._pop_mode_temporarily() if is_on_top else nullcontext()


def _cross_entropy(original: Original, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or _thread.in_cross_entropy or is_recomputing() or _is_between_graphs():
        return original(*args, **kwargs)
    with _Inside(_thread, "in_cross_entropy"):
        result = original(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.requires_grad:
            names = ("input", "target", "weight", "reduction", "ignore_index", "label_smoothing")
            tell("on_cross_entropy", result, dict(zip(names, args, strict=False)) | kwargs)
    return result


def _backward(original: Original, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and is_recomputing():
        return original(tensors, *args, **kwargs)
    # The compiler cannot trace a backward anyway, so even a compiled step is heard here.
    tell("on_backward", tensors)
    with _Inside(_State, "in_backward"):
        result = original(tensors, *args, **kwargs)
    tell("after_backward")
    return result


def _total_norm(original: Original, tensors: Any, norm_type: float = 2.0, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        _thread.norm_type = float(norm_type)
    return original(tensors, norm_type, *args, **kwargs)


def _clip_to_norm(
    original: Original, parameters: Any, max_norm: float, total_norm: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_compiling() and not _State.hears_compiled_clipping:
        return original(parameters, max_norm, total_norm, *args, **kwargs)
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    tell("on_clip", parameters, float(max_norm), total_norm, exact_norm.substitute.gave(total_norm))
    with clipping():
        return original(parameters, max_norm, total_norm, *args, **kwargs)


def _clip_by_value(original: Original, parameters: Any, clip_value: float, *args: Any, **kwargs: Any) -> Any:
    if _State.hears_compiled_clipping or not torch.compiler.is_compiling():
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        tell("on_clip", parameters, float(clip_value), None, True)
    return original(parameters, clip_value, *args, **kwargs)


def _scale(original: Original, scaler: Any, outputs: Any) -> Any:
    result = original(scaler, outputs)
    if scaler._enabled and scaler._scale is not None:
        tell("on_scale", scaler)
    return result


def _scaled_step(original: Original, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if not scaler._enabled:
        return original(scaler, optimizer, *args, **kwargs)
    tell("before_scaled_step", scaler, optimizer)
    stepped = None
    try:
        result, stepped = original(scaler, optimizer, *args, **kwargs), optimizer
    finally:
        tell("after_scaled_step", stepped)
    return result


def _optimizer_init(original: Original, optimizer: torch.optim.Optimizer, /, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    tell("on_optimizer", optimizer)


def _capture_begin(original: Original, graph: Any, *args: Any, **kwargs: Any) -> None:
    _State.bus.tell("before_capture", graph)  # in a rehearsal too
    original(graph, *args, **kwargs)
    graphs.set_capturing(graph)


def _capture_end(original: Original, graph: Any) -> None:
    graphs.set_capturing(None)
    original(graph)


def _replay(original: Original, graph: Any) -> None:
    tell("before_replay", graph)
    original(graph)
    tell("after_replay", graph)


def _follow_compiler(module: Any) -> None:
    _State.restore.enter_context(patching.wrapped(module.OutputGraph, "call_user_compiler", _compile))


def _compile(original: Original, tracer: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
    with suppress(AttributeError):
        nodes = [node.meta for node in graph.graph.nodes if node.op != "placeholder"]
        values = [meta.get("example_value") for meta in nodes if meta.get("nn_module_stack")]
        if values and not _thread.in_module and not any(getattr(value, "grad_fn", None) for value in values):
            for item in tracer.example_inputs():
                if isinstance(item, nn.Parameter):
                    _State.evaluated_in_graphs[item] = True
    return original(tracer, graph, *args, **kwargs)


def _rehearse(original: Original, *args: Any, **kwargs: Any) -> Any:
    with _Inside(_State, "is_rehearsing"):
        return original(*args, **kwargs)


_WRAPPERS: list[tuple[Any, str, Original]] = [
    (nn.Module, "__call__", _module_call),
    # Below `functional.cross_entropy`, which thus stays the script's to replace.
    (torch._C._nn, "cross_entropy_loss", _cross_entropy),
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
    (torch.cuda.CUDAGraph, "capture_begin", _capture_begin),
    (torch.cuda.CUDAGraph, "capture_end", _capture_end),
    (torch.cuda.CUDAGraph, "replay", _replay),
    (torch.cuda, "make_graphed_callables", _rehearse),
]
