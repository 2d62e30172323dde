"""Record a script that knows nothing of accuracy-kit. The launcher has this start as soon as torch is imported."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from accuracy_kit import patching
from accuracy_kit.capture import determinism, exact_norm, graphs, launcher, patches, saves, stopping
from accuracy_kit.capture.adapters.base import Training
from accuracy_kit.capture.adapters.deepspeed.engines import is_initializing
from accuracy_kit.capture.aftermath import note_unrecorded
from accuracy_kit.capture.float_clipping import FloatClipping
from accuracy_kit.capture.hooks import Hooks
from accuracy_kit.capture.options import Options
from accuracy_kit.capture.shield import Shield
from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.explain.watcher import tracing
from accuracy_kit.launch import departures, protocol
from accuracy_kit.noise import no_dropout, watcher
from accuracy_kit.observing import session
from accuracy_kit.profile.imports import require
from accuracy_kit.records import parts
from accuracy_kit.rollouts import sampler
from accuracy_kit_kernels.dispatch import is_faking


class _Starter:
    """Collects optimizers, and starts the record when training does: after loading, wrapping and broadcasting."""

    def __init__(self) -> None:
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._hooks: Hooks | None = None
        self._shield = Shield()
        self._shield.on_failure = self._keep_counting
        self._undo = ExitStack()
        self._undo.enter_context(register_optimizer_step_pre_hook(self._on_step))
        self._undo.enter_context(departures.heard_by(self.leave, self.rest))
        self._undo.enter_context(saves.heard_by(lambda save: None if self._hooks else note_unrecorded(save)))
        patches.listen(self)
        self._undo.callback(patches.stop_listening, self)

    def give_way(self) -> None:
        """A forward before the script's own Recorder may have opened a record that holds no step."""
        if (hooks := self._hooks) and hooks.recording.steps <= hooks.recording.first_step:
            self._hooks = None
            hooks.close(finished=False)
            parts.path_of(hooks.recording.out, hooks.recording.rank).unlink()
        self._undo.close()

    def on_optimizer(self, optimizer: Optimizer) -> None:
        if self._hooks:
            self._hooks.adopt(optimizer)
        elif not self._shield.failure:
            self._optimizers.append(weakref.ref(optimizer))

    def on_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Within `torch.func.grad`, the model holds stand-ins for its weights.
        is_ready = self._is_waiting and not torch._C._are_functorch_transforms_active()
        is_trained = is_ready and any(parameter.requires_grad for parameter in module.parameters())
        if is_trained and (hooks := self._start(module)):
            hooks.on_forward(module, args, kwargs)

    def on_backward(self, losses: Any) -> None:
        if self._is_waiting and (hooks := self._start()):
            hooks.on_backward(losses)

    def before_capture(self, graph: Any) -> None:
        """The initial state cannot be read during a capture."""
        if self._is_waiting and not patches.is_rehearsing() and (hooks := self._start()):
            hooks.before_capture(graph)

    @property
    def _is_waiting(self) -> bool:
        return not self._hooks and not self._shield.failure and not graphs.is_capturing()

    def _on_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._on_eager_step(optimizer)

    @torch._disable_dynamo
    def _on_eager_step(self, optimizer: Optimizer) -> None:
        # An optimizer that was copied or unpickled was never seen to be made.
        self.on_optimizer(optimizer)
        if self._is_waiting and not is_faking() and not is_initializing():
            self._start()

    def _start(self, called: nn.Module | None = None) -> Hooks | None:
        """Return the hooks, which have not yet heard of the call that started them."""
        optimizers = list(dict.fromkeys(alive for reference in self._optimizers if (alive := reference())))
        out, profile = launcher.out(), launcher.profile()
        if not optimizers or out is None or torch.utils.data.get_worker_info():
            return None
        training, shield = Training(optimizers, called=called), self._shield
        try:
            require(profile["requires"])
            options, first_step = Options(**profile["record"]), profile["first_step"]
            self._hooks = shield.run(session.begin, out, training, options, first_step, {}, shield)
        except AccuracyKitError as error:
            launcher.refuse(error)
        if self._hooks:
            # Other failures show in the exit status, which the launcher sees.
            atexit.register(lambda: self.leave(int(hasattr(sys, "last_value"))))
        return self._hooks

    def _keep_counting(self) -> None:
        stopping.keep_counting(self._hooks.recording.steps if self._hooks else launcher.profile()["first_step"])

    def rest(self) -> None:
        if self._hooks:
            self._hooks.rest()

    def leave(self, status: int) -> None:
        if status:
            launcher.mark_failed()
        hooks, self._hooks, self._optimizers = self._hooks, None, []
        if hooks:
            hooks.close(finished=not status)
            self._undo.close()
            if hooks.is_this_processes:
                _float_clipping.finish()


_starter: _Starter | None = None
_float_clipping = FloatClipping()


def start() -> None:
    global _starter
    if launcher.profile()["deterministic"]:
        determinism.switch_on()
    if launcher.profile()["numerics"] != "native":
        _make_portable(launcher.profile()["numerics"])
    lasting = ExitStack()
    lasting.enter_context(tracing())
    lasting.enter_context(watcher.if_asked())
    if not launcher.profile().get("dropout", True):
        lasting.enter_context(no_dropout.switched_off())
    if protocol.AUDIT_VARIABLE in os.environ:
        from accuracy_kit.audit import regions  # graphs may be compiled before the recording begins

        regions.follow()
    if launcher.wants_exact_norm():
        # clip_grad_norm_ looks the first up at each call, so even a reference that was imported earlier gets it.
        for owner, name in ((nn.utils.clip_grad, "_get_total_norm"), (nn.utils, "get_total_norm")):
            lasting.enter_context(patching.wrapped(owner, name, exact_norm.substitute.total_norm))
    atexit.register(lasting.close)
    _starter = _Starter()
    if out := launcher.out():
        lasting.enter_context(sampler.following(out, Shield()))
    if launcher.demands_reproducible_norm():
        _float_clipping.start()
        atexit.register(_float_clipping.finish)


def give_way() -> None:
    """The script has a Recorder of its own."""
    global _starter
    if _starter:
        _starter.give_way()
        _starter = None
        try:
            require(launcher.profile()["requires"])
        except AccuracyKitError as error:
            launcher.refuse(error)


def _make_portable(numerics: str) -> None:
    """For the rest of the process. A dispatch mode holds for one thread, so each new one enters it too."""
    from accuracy_kit.portable.context import Portable  # a native recording must not load the rules

    atexit.register(Portable(launcher.refuse, numerics).__enter__().__exit__)

    def run_portably(original: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        with Portable(launcher.refuse, numerics):
            original(thread)

    patching.wrapped(threading.Thread, "_bootstrap_inner", run_portably)
