"""Attach a recording to its training, and turn torch's calls into events."""

import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit.capture import launcher, losses, modules, patches, saves
from accuracy_kit.capture.aftermath import Aftermath, note_unrecorded
from accuracy_kit.capture.blind_spots import BlindSpots
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.evaluations import Evaluations
from accuracy_kit.capture.events import Events, shielded
from accuracy_kit.capture.options import matches
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.tensors import has_elements, tensors_in
from accuracy_kit.capture.use_order import UseOrder
from accuracy_kit.records.schema import FUSED_HEAD

_EARLIER_GRAPH = (
    "the training replays a CUDA graph that was captured before the recording began, so what it computes is not seen. "
    "Open the Recorder, or make the optimizer, before the capture"
)


class Hooks(Events):
    def __init__(self, recording: Recording, watchers: Iterable[type[Listener]]) -> None:
        """`watchers` listen beside those that every recording has."""
        super().__init__(recording)
        self._opener, self._thread = os.getpid(), threading.current_thread()
        with self._undo as undo:
            undo.enter_context(recording.heard_by([*watchers, *self._own_listeners()]))
            self._evaluations = next((item for item in recording.bus.listeners if isinstance(item, Evaluations)), None)
            recording.append_to_last_step(may_wait=True)
            self._start_hearing()
            self._undo = undo.pop_all()
        launcher.mark_training()

    def _own_listeners(self) -> list[type[Listener]]:
        """They are for a record of the whole training."""
        if self.recording.is_asleep:
            return []
        kinds: list[type[Listener]] = [Evaluations, Aftermath, *[BlindSpots] * ("forward" in self._calls)]
        knows_order = self._adapter.positions() is not None
        return [*kinds, UseOrder] if self._calls >= {"forward", "backward"} and not knows_order else kinds

    def _start_hearing(self) -> None:
        if "clip" in self._calls:
            self.recording.capabilities.setdefault("clips", False)
        if self._calls - {"step"}:
            patches.listen(self)
            self._undo.callback(patches.stop_listening, self)
            self._undo.enter_context(saves.heard_by(self._on_save))
        for optimizer in self.recording.optimizers:
            self._watch_steps(optimizer)
        for prefix, module in modules.modules_of(self._adapter.models):
            if prefix and matches(prefix[:-1], self.recording.options.activations):
                hook = _LocalHook(functools.partial(self._on_activation, prefix[:-1]))
                self._undo.enter_context(module.register_forward_hook(hook))
        self._adapter.watch(self)

    @shielded
    def adopt(self, optimizer: Optimizer) -> None:
        """Follow an optimizer that was made after the recording began, perhaps in a forked process."""
        if self._trainer != os.getpid() and not torch.utils.data.get_worker_info():
            self._trainer = os.getpid()
            launcher.mark_training()
        if optimizer not in self.recording.optimizers and self._adapter.adopts_optimizers:
            self.recording.optimizers.append(optimizer)
            self._watch_steps(optimizer)

    @property
    def is_this_processes(self) -> bool:
        """A fork inherits them."""
        return os.getpid() == self._opener

    def close(self, finished: bool) -> None:
        self._undo.close()
        if self.is_this_processes:
            if finished:
                self._shield.run(self.recording.finish)
            self.recording.journal.close()

    def rest(self) -> None:
        """Leave the record whole, in case nothing follows."""
        # A worker may answer other calls, such as polls, while a thread of its own trains.
        is_idle = self._thread is threading.current_thread() or not self._thread.is_alive()
        if is_idle and self._has_news and self.is_this_processes:
            self._has_news = False
            self._shield.run(self.recording.rest)

    @shielded
    def on_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """An outermost module is about to run, with gradients on."""
        if not self._hears("forward"):
            return
        # An evaluation after the last step does not begin the next, even with gradients on.
        is_done = self.recording.steps >= self._last_step
        is_last_evaluation = is_done and self._evaluations and self._evaluations.is_switched_to_evaluation(module)
        if self._adapter.holds(module) and not is_last_evaluation:
            self.inputs(self._adapter.data_among(module, {"args": args, **kwargs}))
        self._tell("before_forward", module, args, kwargs)

    @shielded
    def after_forward(self, module: nn.Module, output: Any) -> None:
        if self._hears("forward"):
            is_held = self._adapter.holds(module)
            self._tell("after_forward", module, output, is_held)
            if is_held and torch.is_grad_enabled() and not self.recording.is_asleep:
                self._note_compute_weights(module)
                if (values := self._adapter.token_losses_in(output)) is not None:
                    self._add_token_losses(FUSED_HEAD, values)

    @shielded
    def after_graph(self, graph: int, outputs: Any) -> None:
        if self._hears("forward") and self._evaluations:
            self._evaluations.after_graph(graph, outputs)

    @shielded
    def _on_save(self, save: saves.Save) -> None:
        if os.getpid() == self._trainer:
            self._tell("on_save", save)
        else:
            note_unrecorded(save)

    @shielded
    def _on_activation(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        is_aside = patches.is_recomputing() or patches.is_rehearsing() or self.recording.is_muted
        if module.training and not is_aside and self.recording.is_due:
            outputs = [named for named in tensors_in(name, output) if has_elements(named[1])]
            self.recording.add_tensors(["activation"], outputs, per_rank=True)

    @shielded
    def on_cross_entropy(self, result: torch.Tensor, arguments: dict[str, Any]) -> None:
        # On a DTensor this would add a collective, and under vmap there are no plain values.
        is_wanted = self._hears("cross_entropy") and not self.recording.is_asleep
        if is_wanted and type(result) is torch.Tensor and has_elements(result):
            if has_elements(target := arguments["target"]) and target.grad_fn is None:
                self.recording.add_inputs([("target", target)])
            self._add_token_losses("cross_entropy", losses.of_tokens(result, arguments))

    @shielded
    def before_scaled_step(self, scaler: Any, optimizer: Optimizer) -> None:
        inner = unwrapped_optimizer(optimizer)
        if "step" in self._calls and inner in self.recording.optimizers:
            self._scaler = (scaler, optimizer)
            self._tell("before_scaled_step", scaler, inner)

    @shielded
    def after_scaled_step(self, optimizer: Optimizer | None) -> None:
        """A step that AMP skips counts too, so that steps stay in line with the loop's iterations. None: it raised."""
        if self._scaler and optimizer is not None:
            inner = unwrapped_optimizer(optimizer)
            self._before_step(inner, (inner,), {})
            self._after_step(inner)
        self._scaler = None

    @shielded
    def before_capture(self, graph: Any) -> None:
        self._computed.clear()
        self.recording.before_capture(graph)

    @shielded
    def before_replay(self, graph: Any) -> None:
        tape = self.recording.tapes.get(graph)
        if tape and tape.begins_step:
            self._work_begins()
            self._tell("on_replay")
        elif tape is None and self._hears("forward") and not (patches.thread.in_module or patches.is_recomputing()):
            self._adapter.unseen.setdefault("framework", _EARLIER_GRAPH)

    @shielded
    def after_replay(self, graph: Any) -> None:
        # Within a module, the graph is a part of a pass that has been heard of.
        if (tape := self.recording.tapes.get(graph)) and not (patches.thread.in_module or patches.is_recomputing()):
            for action in tape.actions:
                action()

    # The optimizers' own hooks.

    def _watch_steps(self, optimizer: Optimizer) -> None:
        if "step" in self._calls:
            # Keeping the compiler out imports it, which the reference training has no other need for.
            guard = patches.uncompiled if self._calls - {"step"} else lambda hook: hook
            self._undo.enter_context(optimizer.register_step_pre_hook(guard(self._before_step)))
            self._undo.enter_context(optimizer.register_step_post_hook(guard(self._after_step)))

    @shielded
    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _is_within_another_step():
            self._nested.append(optimizer)
            return None
        self._begin_update(optimizer)
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._gradients_are_final(optimizer)
            return None
        gradients_are_final = self.guarded(self._gradients_are_final)

        # With a closure, as under Lightning, the forward and backward happen inside the step.
        def watched(*arguments: Any, **options: Any) -> Any:
            loss = closure(*arguments, **options)
            gradients_are_final(optimizer)
            return loss

        if kwargs.get("closure"):
            return args, kwargs | {"closure": watched}
        return (args[0], watched, *args[2:]), kwargs

    @shielded
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not _is_within_another_step():
            self.after_update(optimizer)


def unwrapped_optimizer(optimizer: Any) -> Optimizer:
    """Accelerate and Lightning hand out stand-ins that pass each call on."""
    inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
    return unwrapped_optimizer(inner) if isinstance(inner, Optimizer) else optimizer


def _is_within_another_step() -> bool:
    """Read off the stack: a counter would stay raised after a step that threw an exception."""
    steps, frame = 0, inspect.currentframe()
    while frame:  # `traceback.walk_stack` would also work out each frame's line
        steps += frame.f_code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper"
        frame = frame.f_back
    return steps > 1


class _LocalHook:
    """A hook that a copy or a pickle of its module leaves behind."""

    def __init__(self, hook: Callable[..., None] | None = None) -> None:
        self._hook = hook and patches.uncompiled(hook)

    def __call__(self, *arguments: Any) -> None:
        if not torch.compiler.is_compiling() and self._hook:
            self._hook(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _LocalHook, ()
