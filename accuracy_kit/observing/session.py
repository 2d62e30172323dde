"""Open a process's recording with the adapter that knows its training, and with the features' watchers."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from accuracy_kit import checks
from accuracy_kit.capture import launcher
from accuracy_kit.capture.adapters.base import Adapter, Training, UnknownInsides
from accuracy_kit.capture.adapters.by_rank import ByRank
from accuracy_kit.capture.adapters.deepspeed.adapter import DeepSpeed
from accuracy_kit.capture.adapters.fsdp1.adapter import FSDP1
from accuracy_kit.capture.adapters.main_copies import MainCopies
from accuracy_kit.capture.adapters.megatron.adapter import Megatron
from accuracy_kit.capture.adapters.pipeline.adapter import Pipeline
from accuracy_kit.capture.adapters.plain_torch import PlainTorch
from accuracy_kit.capture.adapters.torchtitan import Torchtitan
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.hooks import Hooks
from accuracy_kit.capture.options import Options, unmatched
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.shield import Shield
from accuracy_kit.errors import AccuracyKitError, RecordError, UsageError
from accuracy_kit.explain import watcher as tracer
from accuracy_kit.launch import protocol
from accuracy_kit.profile import plugins
from accuracy_kit.records import parts
from accuracy_kit.watch.plan import Plan

_BUILT_IN: list[type[Adapter]] = [DeepSpeed, Megatron, Torchtitan, Pipeline, FSDP1, MainCopies]


def begin(
    out: Path,
    training: Training,
    options: Options,
    first_step: int,
    facts: Mapping[str, Any],
    shield: Shield,
    adapter: Adapter | None = None,
) -> Hooks:
    """Without an adapter, the first that claims the training is taken."""
    adapter = adapter or _adapter_for(training)
    optimizers = adapter.optimizers(training)
    mistyped = unmatched(options, adapter, optimizers)
    if mistyped and (adapter.positions() is None or launcher.place_in_launch()[1] == 1):
        pattern, names = next(iter(mistyped.items()))
        raise UsageError(f"{pattern} matches nothing. The names are like {', '.join(names)}.")
    # Another pipeline stage may have a match. The merge keeps only those capabilities that all ranks state.
    doubts = {parts.UNMATCHED + pattern: True for pattern in mistyped}
    facts = {**facts, "capabilities": {**facts.get("capabilities", {}), **doubts}}
    recording = Recording(out, adapter, optimizers, options, first_step, facts, shield)
    return Hooks(recording, [*checks.watchers_for(recording), *tracer.listeners(), *_auditors(), *_explainers()])


def begin_watching(training: Training, shield: Shield, first_step: int | None = None) -> Hooks:
    from accuracy_kit.watch.diary import steps_done
    from accuracy_kit.watch.watcher import Sentinel

    adapter, plan = _adapter_for(training), Plan.given()
    first_step, options = first_step or steps_done(training.optimizers, plan), Options(sketches=False)
    recording = Recording(
        plan.folder.path, adapter, adapter.optimizers(training), options, first_step, {}, shield, True
    )
    return Hooks(recording, [Sentinel])


def _explainers() -> list[type[Listener]]:
    if protocol.WATCH_VARIABLE not in os.environ or not Plan.given().explained_step:
        return []
    from accuracy_kit.watch.watcher import Sentinel

    return [Sentinel]


def _auditors() -> list[type[Listener]]:
    if protocol.AUDIT_VARIABLE not in os.environ:
        return []
    from accuracy_kit.audit.watcher import Auditor  # an ordinary recording must not load the experiments

    return [Auditor]


def _adapter_for(training: Training) -> Adapter:
    for kind in (*plugins.installed("adapter", Adapter).values(), *_BUILT_IN):
        try:
            if adapter := kind.claim(training):
                return adapter
        except UnknownInsides as error:
            return ByRank(training, kind.__name__, str(error))
        except AccuracyKitError:
            raise
        except Exception as error:
            raise RecordError(
                f"the adapter {kind.__module__}.{kind.__name__} failed with {error!r}. Mend or uninstall its package."
            ) from error
    for optimizer in training.optimizers:
        if not isinstance(optimizer, Optimizer):  # a framework's own means something only to its adapter
            raise UsageError(
                f"no adapter knows the optimizer, a {type(optimizer).__name__}. Pass a torch optimizer, or a list."
            )
    return PlainTorch(training)
