"""Make one micro-batch's calls again, and run a backward pass that delivers nothing to any weight."""

import functools
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.autograd.function import _SingleLevelFunction
from torch.autograd.graph import GradientEdge

from accuracy_kit import patching
from accuracy_kit.capture import modules, patches
from accuracy_kit.capture.adapters.base import parameters_of
from accuracy_kit.capture.again import autocasting
from accuracy_kit.capture.engine import Engine
from accuracy_kit.capture.places import current_line
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.tensors import local_floats
from accuracy_kit.errors import UnableError
from accuracy_kit.watch.replay.flow import Flow, Operation, Site, Taint, is_custom
from accuracy_kit.watch.replay.probes import LOSS, Key, Probes, is_end, nodes_of
from accuracy_kit.watch.replay.python_state import PythonState
from accuracy_kit.watch.replay.samples import Axes, Shares
from accuracy_kit.watch.replay.tape import Call, Generators, Kept, Pass, Slot, found_in, rebuilt
from accuracy_kit.watch.replay.tensor_state import TensorState
from accuracy_kit_kernels.dispatch import unintercepted

_DEFERRED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)


class Replay:
    """If it `is_traced`, compiled code runs as it is written, and each operator is followed."""

    def __init__(
        self, taped: Pass, recording: Recording, names: Mapping[int, str], witness: Any, is_traced: bool
    ) -> None:
        self._taped, self._recording, self._names, self._witness = taped, recording, names, witness
        self.failure: str | None = None
        self.is_stateful = False
        self.loss: float | None = None
        self.witness: torch.Tensor | None = None
        self.last_weight: torch.Tensor | None = None
        """The one that gets its gradient last."""
        self.sums: list[dict[Key, np.ndarray]] = []
        """Of each call of a module, and then of the graph."""
        self.sizes: dict[str, float] = {}
        """The norms of the layers' outputs, and of what each node gives a weight, in the order of computing."""
        self.taints: list[Taint] = []
        self.writers: dict[tuple[int, Key], tuple[int, Operation | None]] = {}
        self.layer_of: dict[str, str | None] = {}
        axes = Axes(taped, recording.adapter.is_sequence_first)
        self.flow = Flow(self._where, axes) if is_traced else None
        self.shares = Shares(axes, self._guarded) if is_traced else None
        self._probes: list[Probes] = []
        self._sizes: dict[str, torch.Tensor] = {}
        self._leaves: dict[Any, torch.Tensor] = {}
        self._running: list[str] = []
        self._function: str | None = None
        self._line, self._depth, self._thread = "", 0, threading.get_ident()
        # Within a block of the script's, our casts would stay in the cache, and outlive the update.
        self._may_cache = torch.autocast_increment_nesting() == 1
        torch.autocast_decrement_nesting()

    def run(
        self, before_collective: Callable[[str, Any], None], has_backward: bool, is_second: bool = False
    ) -> "Replay":
        """A failure is this replay's alone. An observer's does not cut it short, since other ranks may take part.

        One that `is_second` starts from the state that a first one leaves.
        """
        tensors, python = TensorState(before_collective), PythonState()
        tensors.around = self._on_operator if self.flow else None
        with _signals_deferred():
            try:
                with self._apart(tensors, python):
                    for _ in range(1 + is_second):
                        self._probes.clear()
                        self._compute(has_backward)
            except Exception as error:
                self._fail(error)
        self._leaves.clear()
        for probes in self._probes:
            probes.stop_following()
        self.sums = [probes.on_host() for probes in self._probes]
        self.sizes = dict(zip(self._sizes, _as_floats(list(self._sizes.values())), strict=True))
        return self

    @contextmanager
    def _apart(self, tensors: TensorState, python: PythonState) -> Iterator[None]:
        adapter, attributes = self._recording.adapter, PythonState()

        def put_back() -> None:
            self.is_stateful = tensors.put_back() or python.has_changed or attributes.has_changed
            self.is_stateful |= not self._may_cache  # the real step may have used a stale cast

        with ExitStack() as stack:
            stack.enter_context(patches.Inside(patches.State, "is_rehearsing"))
            stack.enter_context(patches.Inside(self._recording, "is_muted"))
            stack.callback(Generators().put_back)
            stack.callback(adapter.situation())
            stack.callback(put_back)
            stack.callback(attributes.put_back)
            for _, module in modules.modules_of(adapter.models):
                attributes.note_module(module)
                tensors.note_module(module, not adapter.gathers_weights())
            stack.enter_context(torch._C._EnableTorchFunction())
            stack.enter_context(adapter.rehearsing())
            stack.enter_context(patching.replaced(patches.State, "escort", self._module_call))
            stack.enter_context(patching.replaced(torch.autograd.Variable, "_execution_engine", Engine(self._backward)))
            stack.enter_context(patching.replaced(torch.autograd, "_is_checkpoint_valid", lambda: True))
            if self.flow:
                apply: Any = classmethod(functools.partial(self._apply))
                stack.enter_context(patching.replaced(_SingleLevelFunction, "apply", apply))
            stack.enter_context(torch.compiler.set_stance("force_eager" if self.flow else "eager_on_recompile"))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            # One block around all calls, so that a weight that is used twice is cast once.
            stack.enter_context(torch.autocast("cpu", enabled=False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(tensors)
            stack.enter_context(python.following())
            yield

    def _guarded(self, work: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*arguments: Any) -> Any:
            try:
                with torch._C.DisableTorchFunction():
                    return None if self.failure else work(*arguments)
            except Exception as error:
                self._fail(error)
                return None

        return guarded

    def _fail(self, error: Exception) -> None:
        """The reason is stored, so it has nothing of the script's own message."""
        unforeseen = f"computing it again failed with {type(error).__name__}"
        self.failure = self.failure or (str(error) if isinstance(error, UnableError) else unforeseen)
        if os.environ.get("ACCURACY_KIT_TRACEBACK"):
            os.write(2, "".join(traceback.format_exception(error)).encode())

    def _new_probes(self) -> Probes:
        self._probes.append(Probes(self._guarded, functools.partial(self._on_probe, len(self._probes))))
        return self._probes[-1]

    def _compute(self, has_backward: bool) -> None:
        taped, values = self._taped, dict[Slot, torch.Tensor]()
        last_uses = {slot: call for call in taped.calls for slot in found_in(call.arguments, Slot)}
        for call in taped.calls:
            results = self._call(call, values)
            if len(results) != len(call.results):
                raise UnableError("the model returns other things when it is called again")
            values.update((slot, item) for slot, item in zip(call.results, results, strict=True) if slot)
            del results
            for slot in (*found_in(call.arguments, Slot), *call.results) if taped.roots else ():
                if slot and slot not in taped.roots and last_uses.get(slot, call) is call:
                    values.pop(slot, None)
        self._line = ""
        if taped.roots:
            roots = [values[slot] for slot in taped.roots]
            upstream = [kept.as_it_was(self._leaves) if kept else None for kept in taped.upstream]
            self.loss = loss_among(roots)
        else:  # only so that a framework sees the pass end
            roots = [item for item in values.values() if item.requires_grad]
            upstream = [torch.zeros_like(root) for root in roots]
        values.clear()
        self._note_taints(roots, Site(LOSS, None, ""))
        self._guarded(self._new_probes().follow)(roots if taped.roots else [], has_backward)
        if has_backward:
            with autocasting(taped.autocast, is_cached=self._may_cache):
                torch.autograd.backward(roots, upstream)

    def _call(self, call: Call, values: Mapping[Slot, torch.Tensor]) -> list[torch.Tensor]:
        args, kwargs = rebuilt(
            lambda item: values[item] if isinstance(item, Slot) else item.as_it_was(self._leaves),
            call.arguments,
            Slot | Kept,
        )
        if call.generators and call.situation:
            call.generators.put_back()
            call.situation()
            self._new_probes()
        for buffer, before in call.buffers:  # the write is undone like any other
            if buffer.shape == before.shape and buffer.is_contiguous():
                buffer.data.copy_(before)
        if call.forward and isinstance(call.function, nn.Module):
            vars(modules.unwrapped(call.function))["forward"] = call.forward
        self._line = call.line
        with autocasting(call.autocast, is_cached=self._may_cache):
            result = call.function(*args, **kwargs)
        return list(found_in(args[0] if result is None else result))

    def _where(self) -> tuple[str | None, str, str | None]:
        line = current_line((Replay._call.__code__, Replay._backward.__code__, Replay.run.__code__))
        return self._running[-1] if self._running else None, line or self._line, self._function

    def _module_call(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return original(module, *args, **kwargs)
        self._running.append(name := name_of(module, self._names))
        function, self._function = self._function, None
        try:
            output = original(module, *args, **kwargs)
        finally:
            self._running.pop()
            self._function = function
        self._guarded(self._after_module)(name, module, args, output)
        return output

    def _after_module(self, name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if vars(module).get("batch_first") is False and args:
            self._learn_axis(args[0])
        if self.shares:
            self.shares.after_module(name, module, args, output)
        if not self._depth and self._probes:
            self._probes[-1].after_module(name, output)
            if modules.has_weights(module):
                self._note_size(name, next(found_in(output), None))

    def _learn_axis(self, sequence: Any) -> None:
        """A layer takes time first. So does the batch, if it has the same two sizes."""
        batch = self._taped.batch
        if batch is not None and getattr(sequence, "ndim", 0) == 3 and sequence.shape[:2] == batch.shape[:2]:
            self._taped.sample_axis = 1 if batch.shape[0] != batch.shape[1] else None

    def _apply(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with patching.replaced(self, "_function", function.__name__):
            return super(_SingleLevelFunction, function).apply(*args, **kwargs)  # type: ignore[misc]

    def _on_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self.flow
        assert self.shares
        if not self._depth:
            self._guarded(self.shares.on_operator)(func, args, kwargs)
        done = self._guarded(self.flow.before)(func, args, kwargs)
        result = func(*args, **kwargs)
        if done:
            self._guarded(done)(result)
        return result

    def _on_probe(self, place: int, key: Key, tensor: torch.Tensor) -> None:
        if self.flow:
            writer = self.flow.writer_of(tensor)
            self.writers[place, key] = writer.time if writer else self.flow.time, writer

    def _note_taints(self, tensors: Sequence[Any], reader: Site) -> None:
        if self.flow:
            self.taints += filter(None, (self._guarded(self.flow.taint_of)(tensor, reader) for tensor in tensors))

    @unintercepted
    def _note_size(self, name: str, tensor: Any) -> None:
        if (norm := norm_of(tensor)) is not None:
            self._sizes[name] = norm

    def _backward(self, request: dict[str, Any], run: Callable[..., Any]) -> Any:
        """A reentrant checkpoint starts passes of its own, and reads its inputs' gradients off them."""
        if not request.get("accumulate_grad") or threading.get_ident() != self._thread:
            return run()
        if self._depth:
            self._guarded(self._probes[-1].follow_within)(request["tensors"])
        nodes = nodes_of([root.grad_fn for root in request["tensors"]])
        ends = list(filter(is_end, nodes))
        own = [end for end in ends if self._depth and not self._is_trained(end.variable)]
        kept = {*own, *(end for end in ends if end.variable is self._witness)}
        with ExitStack() as undo:
            for number, node in enumerate(nodes):
                places = {at: end for at, (end, _) in enumerate(node.next_functions) if is_end(end)}
                if places:
                    label = f"{node.name()} {number} {self._depth}"
                    self.layer_of[label] = self.flow.origin_of(node)[0] if self.flow else None
                    undo.enter_context(node.register_hook(functools.partial(self._take_gradients, label, places, kept)))
            for hooks in filter(None, (end.variable._backward_hooks for end in ends if end not in own)):
                undo.callback(hooks.update, dict(hooks))
                hooks.clear()
            self._depth += 1
            undo.callback(setattr, self, "_depth", self._depth - 1)
            undo.enter_context(patching.replaced(self, "_running", []))
            inputs = tuple(GradientEdge(end, 0) for end in ends)
            gradients = run(inputs=inputs, accumulate_grad=False) if ends else ()
        for end, gradient in zip(ends, gradients, strict=True):
            if end.variable is self._witness:
                self.witness = norm_of(gradient)
            elif end in own:
                end.variable.grad = gradient
        return None

    def _is_trained(self, leaf: torch.Tensor) -> bool:
        if isinstance(leaf, nn.Parameter) or leaf.grad is not None:
            return True
        return any(leaf is item for item in parameters_of(*self._recording.optimizers))

    def _take_gradients(self, label: str, places: Mapping[int, Any], kept: set[Any], leaving: Any, _: Any) -> Any:
        """Each is dropped as it comes, since a whole model's may not fit where the weights are sharded."""
        for place, end in places.items():
            weight = end.variable
            # A fused kernel adds to `main_grad` itself.
            may_be_unfilled = hasattr(weight, "main_grad") and is_custom(label.split()[0])
            if leaving[place] is not None and not may_be_unfilled:
                self._guarded(self._note_size)(label, leaving[place])
                self._note_taints([leaving[place]], Site(label.split()[0], self.layer_of[label], "", True))
                self.last_weight = weight if isinstance(weight, nn.Parameter) else self.last_weight
        return tuple(None if at in places and places[at] not in kept else item for at, item in enumerate(leaving))


def name_of(module: Any, names: Mapping[int, str]) -> str:
    own = modules.unwrapped(module)
    return names.get(id(own)) or type(own).__name__


@unintercepted
def norm_of(tensor: Any) -> torch.Tensor | None:
    if (local := local_floats(tensor)) is None or local.element_size() < 2:
        return None
    return torch.linalg.vector_norm(local.detach(), dtype=torch.promote_types(local.dtype, torch.float32))


@unintercepted
def loss_among(roots: Sequence[Any]) -> float | None:
    """A pipeline's earlier stages start from activations, and have none."""
    values = [local for root in roots if (local := local_floats(root)) is not None and local.numel() == 1]
    return sum(value.item() for value in values) if values else None


@unintercepted
def _as_floats(tensors: list[torch.Tensor]) -> list[float]:
    return torch.stack([item.to(tensors[0].device, torch.float32) for item in tensors]).tolist() if tensors else []


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """What a handler sets or saves is real, and must be neither undone nor of a replay's state."""
    is_main, arrived = threading.current_thread() is threading.main_thread(), []
    handlers = {number: signal.getsignal(number) for number in _DEFERRED if is_main}
    own = {
        number: item for number, item in handlers.items() if callable(item) and item is not signal.default_int_handler
    }
    for number in own:
        signal.signal(number, lambda *received: arrived.append(received))
    try:
        yield
    finally:
        for number, handler in own.items():
            signal.signal(number, handler)
        for number, frame in arrived:
            own[number](number, frame)
