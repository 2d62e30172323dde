"""Record a script that knows nothing of accuracy-kit. The launcher has this start as soon as torch is imported."""

import atexit
import sys
import threading
import weakref
from contextlib import ExitStack
from multiprocessing import util
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from accuracy_kit.capture import patches, session
from accuracy_kit.capture.model_recording import ModelRecording
from accuracy_kit.capture.models import Models
from accuracy_kit.capture.options import Options
from accuracy_kit.capture.tracing import tracing
from accuracy_kit.capture.watcher import Watcher
from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.portable.context import Portable
from accuracy_kit.profile.imports import require
from accuracy_kit.records import parts


class _Finder(patches.Listener):
    """Collects optimizers, and starts the record when training does: after loading, wrapping and broadcasting."""

    def __init__(self) -> None:
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._watcher: Watcher | None = None
        self._hook = register_optimizer_step_pre_hook(self._on_step)
        patches.listen(self)

    def retire(self) -> None:
        self._hook.remove()
        patches.stop_listening(self)

    def give_way(self) -> None:
        """A forward before the script's own Recorder may have opened a record that holds no step."""
        self.retire()
        if (
            self._watcher
            and self._watcher.recording.steps == session.profile()["first_step"]
            and (out := session.out())
        ):
            watcher, self._watcher = self._watcher, None
            watcher.close(finished=False)
            parts.path_of(out, watcher.recording.rank).unlink()

    def on_optimizer(self, optimizer: Optimizer) -> None:
        if self._watcher:
            self._adopt(self._watcher, optimizer)
        else:
            self._optimizers.append(weakref.ref(optimizer))

    def on_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_training = not self._watcher and any(parameter.requires_grad for parameter in module.parameters())
        if is_training and (watcher := self._start(module)):
            watcher.on_forward(module, args, kwargs)

    def on_backward(self, losses: Any) -> None:
        if not self._watcher and (watcher := self._start()):
            watcher.on_backward(losses)

    def _on_step(self, optimizer: Optimizer, *_: Any) -> None:
        # An optimizer that was copied or unpickled was never seen to be made.
        if not torch.compiler.is_compiling():
            self.on_optimizer(optimizer)
            if not self._watcher:
                self._start()

    def _adopt(self, watcher: Watcher, optimizer: Optimizer) -> None:
        if optimizer not in watcher.recording.optimizers:
            watcher.recording.optimizers.append(optimizer)
            watcher.watch(optimizer)

    def _start(self, called: nn.Module | None = None) -> Watcher | None:
        optimizers = list(dict.fromkeys(alive for reference in self._optimizers if (alive := reference())))
        out = session.out()
        if not optimizers or out is None or torch.utils.data.get_worker_info():
            return None
        try:
            require(session.profile()["requires"])
            options = Options(**session.profile()["record"])
            models = Models(None, options)
            models.refresh(optimizers, called)
            models.require_matches()
            recording = ModelRecording(out, models, optimizers, options, session.profile()["first_step"], {})
            self._watcher = Watcher(recording, options)
        except AccuracyKitError as error:
            session.refuse(error)
        atexit.register(self._close)
        util.Finalize(None, self._close, exitpriority=0)  # a forked multiprocessing child skips atexit
        return self._watcher

    def _close(self) -> None:
        watcher, self._watcher, self._optimizers = self._watcher, None, []
        if watcher:
            self.retire()
            # Other failures show in the exit status, which the launcher sees.
            watcher.close(finished=not hasattr(sys, "last_value"))


_finder: _Finder | None = None


def start(seed: int | None) -> None:
    """With a seed, also apply the determinism settings."""
    global _finder
    if seed is not None:
        _make_deterministic(seed)
    if session.profile()["numerics"] == "portable":
        _make_portable()
    traced = ExitStack()
    traced.enter_context(tracing())
    atexit.register(traced.close)
    _finder = _Finder()


def give_way() -> None:
    """The script has a Recorder of its own."""
    global _finder
    if _finder:
        _finder.give_way()
        _finder = None
        try:
            require(session.profile()["requires"])
        except AccuracyKitError as error:
            session.refuse(error)


def _make_deterministic(seed: int) -> None:
    """These are defaults: whatever the script sets itself comes later, and wins."""
    torch.manual_seed(seed)
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False


def _make_portable() -> None:
    """For the rest of the process. A dispatch mode holds for one thread, so each new one enters it too."""
    atexit.register(Portable(session.refuse).__enter__().__exit__)
    run_thread = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def run_portably(thread: threading.Thread) -> None:
        with Portable(session.refuse):
            run_thread(thread)

    threading.Thread._bootstrap_inner = run_portably  # type: ignore[attr-defined]
