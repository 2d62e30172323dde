"""Hear of the calls that torch has no hooks for. Every wrapper calls the original once, with the same arguments.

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

from accuracy_kit import patching
from accuracy_kit.capture import exact_norm, graphs, launcher
from accuracy_kit.capture.bus import Bus
from accuracy_kit_kernels.dispatch import is_faking

Original = Callable[..., Any]


class State:
    bus = Bus(object)
    restore = ExitStack()
    in_backward = False
    """Within `torch.autograd.backward`, and so not `autograd.grad`. For all threads, since a GPU's runs on another."""
    is_rehearsing = False
    hears_compiled_clipping = False
    module_hooks: tuple[Callable[[nn.Module], None], ...] = ()
    sampled_within: frozenset[int] = frozenset()
    """The models that another module's `forward` samples from. Their calls without gradients are told too."""
    escort: Original | None = None
    """A wrapper for every call of a module, in a rehearsal too."""
    function_mode: Any = None
    """It is taken off while a module runs, since some modules choose other kernels under any mode."""


class _Thread(threading.local):
    in_module = in_cross_entropy = in_clipping = False
    is_decoding = False
    """Whether the outermost call that has just ended is one more token of a rollout."""
    norm_type = 2.0
    output_hooks: tuple[Callable[[nn.Module, Any], None], ...] = ()


thread = _Thread()


def listen(listener: object) -> None:
    """It hears those events of the wrappers below that it has a method for, from the whole process."""
    # Hearing it breaks the compiler's graph, which only accuracy mode's promise is worth.
    State.hears_compiled_clipping = launcher.demands_reproducible_norm()
    if not State.bus.listeners:
        thread.norm_type = 2.0
        for owner, name, wrapper in _WRAPPERS:
            patching.unseen_by_compiler(wrapper)
            State.restore.enter_context(patching.wrapped(owner, name, wrapper))
        State.restore.enter_context(patching.once_imported("torch._dynamo.output_graph", _follow_compiler))
    State.bus.add(listener)


def stop_listening(listener: object) -> None:
    State.bus.remove(listener)
    if not State.bus.listeners:
        State.restore.close()


def is_heard() -> bool:
    return bool(State.bus.listeners)


def clipping() -> AbstractContextManager[None]:
    """Around clipping that the listeners hear of, which accuracy mode therefore need not follow."""
    return Inside(thread, "in_clipping")


def last_norm_type() -> float:
    """Of the norm that torch took last."""
    return thread.norm_type


@contextmanager
def hearing_every_module(hook: Callable[[nn.Module], None]) -> Iterator[None]:
    State.module_hooks += (hook,)
    try:
        yield
    finally:
        State.module_hooks = tuple(other for other in State.module_hooks if other != hook)


@contextmanager
def hearing_outputs(hook: Callable[[nn.Module, Any], None]) -> Iterator[None]:
    """Of every module in this thread, once it has run."""
    thread.output_hooks += (hook,)
    try:
        yield
    finally:
        thread.output_hooks = tuple(other for other in thread.output_hooks if other != hook)


def is_recomputing() -> bool:
    """Activation checkpointing runs the forward again within the backward, however autograd's engine was called."""
    return State.in_backward or torch._C._current_graph_task_id() != -1


def is_rehearsing() -> bool:
    """Whether torch is trying a module out on sample inputs, which is no part of the training."""
    return State.is_rehearsing or torch._C._is_tracing()


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the compiler from tracing a function, without importing the compiler for that."""
    return torch._disable_dynamo(functools.partial(function))  # it sets attributes, which a method has no room for


@uncompiled
def tell(event: str, *arguments: Any) -> None:
    if not is_rehearsing() and not is_faking():
        State.bus.tell(event, *arguments)


@uncompiled
def _tell_module_hooks(module: nn.Module) -> None:
    for hook in () if is_rehearsing() or graphs.is_capturing() else State.module_hooks:
        hook(module)


@uncompiled
def _tell_output_hooks(module: nn.Module, output: Any) -> None:
    for hook in () if is_rehearsing() or graphs.is_capturing() else thread.output_hooks:
        hook(module, output)


class Inside:
    """Raises a flag for the length of a block."""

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
    # Decoding makes hundreds of inner calls for each token, so those come first.
    if torch.compiler.is_compiling():
        return original(module, *args, **kwargs)
    if State.escort and not _is_between_graphs():
        original = functools.partial(State.escort, original)
    if thread.in_module and not (State.module_hooks or thread.output_hooks or id(module) in State.sampled_within):
        return original(module, *args, **kwargs)
    if is_recomputing() or _is_between_graphs():
        return original(module, *args, **kwargs)
    if not thread.in_module and torch.is_grad_enabled():
        tell("on_forward", module, args, kwargs)
    if State.module_hooks:
        _tell_module_hooks(module)
    if thread.in_module:
        result = original(module, *args, **kwargs)
        if thread.output_hooks:
            _tell_output_hooks(module, result)
        if id(module) in State.sampled_within and not torch.is_grad_enabled():
            tell("after_call", module, args, kwargs, result)
        return result
    with Inside(thread, "in_module"), _without_function_mode():
        result = original(module, *args, **kwargs)
    if thread.output_hooks:
        _tell_output_hooks(module, result)
    tell("after_call", module, args, kwargs, result)
    tell("after_forward", module, result)
    return result


def _without_function_mode() -> AbstractContextManager[Any]:
    is_on_top = State.function_mode is not None and overrides._get_current_function_mode() is State.function_mode
    return overrides._pop_mode_temporarily() if is_on_top else nullcontext()


def _cross_entropy(original: Original, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or thread.in_cross_entropy or is_recomputing() or _is_between_graphs():
        return original(*args, **kwargs)
    with Inside(thread, "in_cross_entropy"):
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
    with Inside(State, "in_backward"):
        result = original(tensors, *args, **kwargs)
    tell("after_backward")
    return result


def _total_norm(original: Original, tensors: Any, norm_type: float = 2.0, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        thread.norm_type = float(norm_type)
    return original(tensors, norm_type, *args, **kwargs)


def _clip_to_norm(
    original: Original, parameters: Any, max_norm: float, total_norm: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_compiling() and not State.hears_compiled_clipping:
        return original(parameters, max_norm, total_norm, *args, **kwargs)
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    tell("on_clip", parameters, float(max_norm), total_norm, exact_norm.substitute.gave(total_norm))
    with clipping():
        return original(parameters, max_norm, total_norm, *args, **kwargs)


def _clip_by_value(original: Original, parameters: Any, clip_value: float, *args: Any, **kwargs: Any) -> Any:
    if State.hears_compiled_clipping or not torch.compiler.is_compiling():
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        tell("on_clip", parameters, float(clip_value), None, True)
    return original(parameters, clip_value, *args, **kwargs)


def scale(original: Original, scaler: Any, outputs: Any) -> Any:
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
    State.bus.tell("before_capture", graph)  # in a rehearsal too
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
    State.restore.enter_context(patching.wrapped(module.OutputGraph, "call_user_compiler", _compile))


def _compile(original: Original, tracer: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
    """No call of a module is heard within a compiled function, so each of its graphs that has some stands for them."""
    compiled = original(tracer, graph, *args, **kwargs)
    if thread.in_module or not any(node.meta.get("nn_module_stack") for node in graph.graph.nodes):
        return compiled

    @functools.wraps(compiled)
    def run(*inputs: Any) -> Any:
        outputs = compiled(*inputs)
        if not thread.in_module and not is_recomputing() and any(isinstance(item, nn.Parameter) for item in inputs):
            tell("after_graph", id(compiled), outputs)
        return outputs

    return run


def _rehearse(original: Original, *args: Any, **kwargs: Any) -> Any:
    with Inside(State, "is_rehearsing"):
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
    (torch.amp.GradScaler, "scale", scale),
    (torch.amp.GradScaler, "step", _scaled_step),
    (torch.optim.Optimizer, "__init__", _optimizer_init),
    (torch.cuda.CUDAGraph, "capture_begin", _capture_begin),
    (torch.cuda.CUDAGraph, "capture_end", _capture_end),
    (torch.cuda.CUDAGraph, "replay", _replay),
    (torch.cuda, "make_graphed_callables", _rehearse),
]
