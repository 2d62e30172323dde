"""Keep the tape of the real step, and at a recheck the checksums of what it computes."""

import math
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import unserializable_hook

from accuracy_kit import patching
from accuracy_kit.capture import graphs, losses, modules, patches
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.engine import Engine
from accuracy_kit.capture.places import current_line
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.tensors import local_floats
from accuracy_kit.checks import LOSS, Trend
from accuracy_kit.watch.replay.passes import loss_among, name_of, norm_of
from accuracy_kit.watch.replay.probes import Probes
from accuracy_kit.watch.replay.tail import Tail
from accuracy_kit.watch.replay.tape import Call, Generators, Pass, Slot, Tape, found_in
from accuracy_kit_kernels.dispatch import unintercepted

_LEAST_BYTES, _SHARE_OF_MEMORY, _MOST_BUFFERED = 1 << 28, 100, 1 << 26
_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__")
_VIEWS = ("T", "mT", "H", "mH", "real", "imag")
_NO_STEP = ("backward", "register_hook", "retain_grad", "requires_grad_", "detach", "item", "__set__")


class _Unused(NamedTuple):
    """A call of the model that no backward pass has reached yet."""

    passes: int
    losses: int
    """How many of each came before it."""
    scalars: list[tuple[Slot, torch.Tensor]]
    """What was computed since, and may be its loss."""


class Taping(Listener):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self.is_probing = self.wants_oddities = False
        """Whether to take checksums of every pass, and of one whose loss is odd."""
        self.has_backward = True
        """Whether the open step's recheck includes its backward passes."""
        self.names: dict[int, str] = {}
        self.passes: list[Pass] = []
        self.losses: list[float] = []
        """Since the last update, without a loss scale."""
        self.scale: torch.Tensor | None = None
        self.has_graphs = self.has_overflowed = False
        self.memory_needed = self._buffered = 0
        self.witness: torch.Tensor | None = None
        self._device = recording.device
        total = torch.cuda.get_device_properties(self._device).total_memory if self._device.type == "cuda" else 0
        self._tape, self._trend = Tape(max(_LEAST_BYTES, total // _SHARE_OF_MEMORY)), Trend(LOSS)
        self._owner, self._memory_at_start = (os.getpid(), threading.get_ident()), 0
        self._call: Call | None = None
        self._pass: Pass | None = None
        self._unused: dict[Call, _Unused] = {}
        self._undo = ExitStack()
        self._tail = Tail(partial(recording.shield.run, self._hear))
        self._undo.callback(self._tail.close)
        self._undo.enter_context(
            patching.replaced(patches.State, "function_mode", patches.State.function_mode or self._tail)
        )
        self._undo.enter_context(
            patching.replaced(torch.autograd.Variable, "_execution_engine", Engine(self._backward))
        )
        self._undo.callback(self._end_call)
        self._before_pass = self.guarded(self._begin_pass)
        for function in (Taping._backward, Engine.run_backward):
            patching.unseen_by_compiler(function)
        patches.listen(graphs_heard := _Graphs(self))
        self._undo.callback(patches.stop_listening, graphs_heard)

    def close(self) -> None:
        self._undo.close()

    def name_modules(self) -> None:
        self.names = {id(module): prefix[:-1] for prefix, module in modules.modules_of(self.recording.adapter.models)}

    def follow(self, witness: torch.Tensor) -> None:
        """What the first layer gets has come through the whole backward pass, so one number vouches for most of it."""
        if self.witness is None and witness.requires_grad and losses.can_be_hooked():
            self.witness = witness
            self._undo.enter_context(witness.register_hook(unserializable_hook(self.guarded(self._on_witness))))

    def _on_witness(self, gradient: torch.Tensor) -> None:
        if self._pass:
            self._pass.witness = norm_of(gradient)

    def take(self) -> tuple[list[Pass], list[float], bool]:
        """The passes since the last update, their losses, and whether the tape had no room for some."""
        self._tail.switch_off()
        taken = self.passes, self.losses, self.has_overflowed
        self.passes, self.losses, self.has_overflowed = [], [], False
        self._unused = {}
        return taken

    @unintercepted
    def abandoned_losses(self) -> list[tuple[_Unused, Slot, float]]:
        """A script may have seen that a loss is not finite, and left out its backward pass."""
        found = []
        for unused in self._unused.values():
            scalars = ((unused, slot, tensor.item()) for slot, tensor in reversed(unused.scalars))
            found += [item for item in scalars if not math.isfinite(item[2])][:1]
        return found

    def add_abandoned_loss(self) -> bool:
        """The first stands for all. Return whether there was one."""
        found, self._unused = self.abandoned_losses()[:1], {}
        for unused, slot, loss in found:
            self.losses.insert(unused.losses, loss)
            self.passes.insert(unused.passes, Pass(self._tape.calls_for([slot]), [slot], [None], loss))
        return bool(found)

    def begin_step(self, is_probing: bool) -> None:
        self.take()
        self._tape.clear()
        self.is_probing, self.scale, self._memory_at_start = is_probing, None, 0
        self._buffered = 0
        if is_probing:
            self.name_modules()

    def on_loss_scale(self, scale: torch.Tensor) -> None:
        self.scale = scale

    @unintercepted
    def before_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self.recording.adapter.holds(module) and not _has_gradient((args, kwargs)):
            return  # such as a transform of the data
        self._tail.switch_off()
        self._end_call()
        if self.has_graphs or self.has_overflowed or torch._C._are_functorch_transforms_active():
            return
        self._owner = os.getpid(), threading.get_ident()
        self._call = call = self._tape.begin(module, args, kwargs, current_line())
        call.generators, call.situation = Generators(), self.recording.adapter.situation()
        call.forward = vars(modules.unwrapped(module)).get("forward")
        if self.is_probing:
            call.probes, patches.State.escort = Probes(self.guarded), self._module_call
            self._memory_at_start = self._memory_at_start or self._memory_in_use()
            buffers = [item for _, item in modules.buffers_of({"": module}) if local_floats(item) is item]
            self._buffered += sum(item.nbytes for item in buffers)
            if self._buffered <= _MOST_BUFFERED:
                call.buffers = [(item, item.detach().clone()) for item in buffers]

    def _end_call(self) -> Call | None:
        call, self._call = self._call, None
        if patches.State.escort == self._module_call:
            patches.State.escort = None
        return call

    def after_forward(self, module: nn.Module, output: Any, is_held: bool) -> None:
        if self._call and self._call.function is module and (call := self._end_call()):
            self._end(call, output)
            if any(call.results) and not self.has_overflowed:
                self._tail.switch_on()

    def _end(self, call: Call, result: Any) -> None:
        self._tape.end(call, result)
        self._note_scalars(call, result)
        if self._tape.is_full:
            self._tape.clear()
            self.has_overflowed = True
            for taped in self.passes:
                taped.calls.clear()

    @unintercepted
    def _note_scalars(self, call: Call, result: Any) -> None:
        if call.is_first and any(call.results):
            self._unused[call] = _Unused(len(self.passes), len(self.losses), [])
        latest = next(reversed(self._unused), None)
        for slot, tensor in zip(call.results, found_in(result), strict=True):
            local = local_floats(tensor) if tensor.numel() == 1 else None
            if slot and local is not None and latest and getattr(latest.function, "training", False):
                self._unused[latest].scalars.append((slot, local.detach()))

    def _module_call(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        output = original(module, *args, **kwargs)
        is_own = threading.get_ident() == self._owner[1] and not patches.is_recomputing()
        if is_own and self._call and self._call.probes:
            self.recording.shield.run(self._call.probes.after_module, name_of(module, self.names), output)
        return output

    def _hear(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], None] | None:
        name, run = getattr(function, "__name__", ""), self.recording.shield.run
        if patches.thread.in_module or self.has_overflowed or name in _NO_STEP:
            return None
        if name == "__get__" and getattr(function.__self__, "__name__", "") not in _VIEWS:
            return None
        if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
            call = self._begin_function(function, args, kwargs, True)
            return (lambda result: run(self._end, call, args[0] if result is None else result)) if call else None
        return partial(run, self._add_function, function, args, kwargs)

    def _add_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if _has_gradient(result) and (call := self._begin_function(function, args, kwargs, False)):
            self._end(call, result)

    @unintercepted
    def _begin_function(self, function: Any, args: tuple[Any, ...], kwargs: Any, writes: bool) -> Call | None:
        is_aside = patches.is_recomputing() or patches.is_rehearsing() or graphs.is_capturing()
        if is_aside or not _has_gradient((args, kwargs)):
            return None
        writes = writes and bool(args) and isinstance(args[0], torch.Tensor)
        return self._tape.begin(function, args, kwargs, current_line(), writes)

    def _backward(self, request: dict[str, Any], run: Callable[[], Any]) -> Any:
        is_aside = patches.is_rehearsing() or graphs.is_capturing()
        if is_aside or not request.get("accumulate_grad") or os.getpid() != self._owner[0]:
            return run()
        if torch._C._current_graph_task_id() != -1:
            if self._pass and self._pass.probes:
                self.recording.shield.run(unintercepted(self._pass.probes.follow_within), request["tensors"])
            return run()
        self._tail.switch_off()
        self._before_pass(request["tensors"], request["grad_tensors"])
        try:
            return run()
        finally:
            if self._pass and self._pass.probes:
                self._pass.probes.stop_following()
            self._pass = None
            if request["keep_graph"] and not self.recording.shield.failure:
                self._tail.switch_on()

    @unintercepted
    def _begin_pass(self, roots: Any, upstream: Any) -> None:
        """The loss is awaited here, while the graph that made it can still be read."""
        is_odd = False
        if (loss := loss_among(roots)) is not None and not any(
            item is not None and item.numel() > 1 for item in upstream
        ):
            self.scale = self.scale if self.scale is not None else self.recording.adapter.loss_scale()
            self.losses.append(unscaled := loss / (1 if self.scale is None else self.scale.item() or 1))
            is_odd = not math.isfinite(unscaled) or self._trend.rise(unscaled) is not None
            self._trend.add(unscaled, is_usual=not is_odd)
        else:
            loss = None
        if self.has_overflowed or self.has_graphs:
            self._unused.clear()
            return
        self._pass = taped = self._tape.pass_from(roots, upstream)
        for call in taped.calls if taped.roots else list(self._unused):
            self._unused.pop(call, None)
        taped.loss = loss
        self.passes.append(taped)
        if self.is_probing:
            self.memory_needed = self._memory_for_a_pass()
        if (self.is_probing or (is_odd and self.wants_oddities)) and taped.roots and losses.can_be_hooked():
            taped.probes = Probes(self.guarded)
            taped.probes.follow(roots, self.has_backward or is_odd)

    def _memory_in_use(self) -> int:
        return torch.cuda.memory_allocated(self._device) if self._device.type == "cuda" else 0

    def _memory_for_a_pass(self) -> int:
        if self._device.type != "cuda":
            return 0
        peak = torch.cuda.max_memory_allocated(self._device) - self._memory_at_start
        return min(peak, 2 * (self._memory_in_use() - self._memory_at_start))


def _has_gradient(tree: Any) -> bool:
    return any(tensor.requires_grad for tensor in found_in(tree))


class _Graphs:
    """A CUDA graph writes into the step's own memory, so it must never run for us."""

    def __init__(self, taping: Taping) -> None:
        self._taping = taping

    def before_capture(self, graph: Any) -> None:
        self._taping.has_graphs = True

    before_replay = before_capture
