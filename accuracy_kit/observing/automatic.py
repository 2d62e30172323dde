"""Record a script that knows nothing of accuracy-kit. The launcher has this start as soon as torch is imported."""

import atexit
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack

from torch import nn
from torch.optim import Optimizer

from accuracy_kit import patching
from accuracy_kit.capture import determinism, exact_norm, launcher, saves, stopping
from accuracy_kit.capture.adapters.base import Training
from accuracy_kit.capture.aftermath import note_unrecorded
from accuracy_kit.capture.float_clipping import FloatClipping
from accuracy_kit.capture.hooks import Hooks
from accuracy_kit.capture.options import Options
from accuracy_kit.capture.shield import Shield
from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.explain.watcher import tracing
from accuracy_kit.launch import protocol
from accuracy_kit.noise import no_dropout, watcher
from accuracy_kit.observing import session
from accuracy_kit.observing.starter import Starter
from accuracy_kit.profile.imports import require
from accuracy_kit.records import parts
from accuracy_kit.rollouts import sampler


class _Starter(Starter):
    def __init__(self) -> None:
        super().__init__()
        self._shield.on_failure = self._keep_counting
        self._undo.enter_context(saves.heard_by(lambda save: None if self._hooks else note_unrecorded(save)))

    def give_way(self) -> None:
        """A forward before the script's own Recorder may have opened a record that holds no step."""
        if (hooks := self._hooks) and hooks.recording.steps <= hooks.recording.first_step:
            self._hooks = None
            hooks.close(finished=False)
            parts.path_of(hooks.recording.out, hooks.recording.rank).unlink()
        self._undo.close()

    def _begin(self, optimizers: list[Optimizer], called: nn.Module | None) -> Hooks | None:
        out, profile, shield = launcher.out(), launcher.profile(), self._shield
        if out is None:
            return None
        try:
            require(profile["requires"])
            options, first_step = Options(**profile["record"]), profile["first_step"]
            return shield.run(session.begin, out, Training(optimizers, called=called), options, first_step, {}, shield)
        except AccuracyKitError as error:
            launcher.refuse(error)

    def _keep_counting(self) -> None:
        stopping.keep_counting(self._hooks.recording.steps if self._hooks else launcher.profile()["first_step"])

    def leave(self, status: int) -> None:
        hooks = self._hooks
        super().leave(status)
        if hooks and hooks.is_this_processes:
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
        for name in ("__enter__", "__exit__"):  # the experiments replay the step with torch's own kernels
            patching.wrap_on_import(f"accuracy_kit.portable.context:Portable.{name}", _stay_native)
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


def _stay_native(original: Callable[..., object], block: object, /, *exception: object) -> object:
    return None if exception else block


def _make_portable(numerics: str) -> None:
    """For the rest of the process. A dispatch mode holds for one thread, so each new one enters it too."""
    from accuracy_kit.portable.context import Portable  # a native recording must not load the rules

    atexit.register(Portable(launcher.refuse, numerics).__enter__().__exit__)

    def run_portably(original: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        with Portable(launcher.refuse, numerics):
            original(thread)

    patching.wrapped(threading.Thread, "_bootstrap_inner", run_portably)
