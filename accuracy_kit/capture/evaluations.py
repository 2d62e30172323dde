"""Tell the calls of a model that are an evaluation from those that serve a training step."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn

from accuracy_kit.capture import modules
from accuracy_kit.capture.adapters.base import parameters_of
from accuracy_kit.capture.memory import Memory
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.tensors import digest, local_floats


@dataclass
class _Bystander:
    """A module that ran without being trained: a teacher, or else a copy that is evaluated."""

    module: weakref.ref[nn.Module]
    weights: list[str]
    last_update: int = 0
    steps: set[int] = field(default_factory=set)
    """The numbers of steps that were complete when it ran."""


class Evaluations:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._modes: dict[int, set[bool]] = {}
        self._bystanders: dict[int, _Bystander] = {}
        self._has_evaluated = self._awaits_update = False
        self._updates = 0

    def is_switched_to_evaluation(self, module: nn.Module) -> bool:
        return not module.training and True in self._modes.get(id(module), ())

    def call_of(self, module: nn.Module, is_held: bool) -> Callable[[], None]:
        """Return what counts a call of the module in the present modes. A CUDA graph's replay repeats it."""
        # Reentrant checkpointing also runs without gradients, within a function of autograd's.
        is_checkpointed = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        return partial(self._count, module, is_held, torch.is_grad_enabled() or is_checkpointed, module.training)

    def _count(self, module: nn.Module, is_held: bool, has_gradients: bool, is_training: bool) -> None:
        if self._has_evaluated:
            return
        if is_held and has_gradients:
            self._awaits_update = True
            modes = self._modes.setdefault(id(module), set())
            modes.add(is_training)
            self._has_evaluated = len(modes) > 1
        elif is_held and self._is_trained(module):
            self._has_evaluated = True
        elif id(module) in self._bystanders or is_held or self._has_copy(module):
            if id(module) not in self._bystanders:
                self._bystanders[id(module)] = _Bystander(weakref.ref(module), _weights_of(module))
            bystander = self._bystanders[id(module)]
            bystander.last_update = self._updates
            bystander.steps.add(self._recording.steps)
            self._has_evaluated = bystander.module() is None  # a copy was made for one use

    def after_update(self) -> None:
        self._awaits_update = False
        self._updates += 1

    def has_any(self, was_stopped: bool) -> bool:
        is_evaluated = (self._is_evaluated(bystander, was_stopped) for bystander in self._bystanders.values())
        return self._has_evaluated or self._awaits_update or any(is_evaluated)

    def _is_evaluated(self, bystander: _Bystander, was_stopped: bool) -> bool:
        """A teacher's outputs show in the loss. It runs ahead of a step, and either in each or with fixed weights."""
        module, recording = bystander.module(), self._recording
        is_last = bystander.last_update == self._updates
        # In the first step, it may have run before the recording began.
        if bystander.steps.issuperset(range(recording.first_step + 1, recording.steps)):
            return is_last and not was_stopped
        if is_last and (not was_stopped or len(bystander.steps) == 1):
            return True
        # It is not running now, so its memory may be gone.
        is_readable = module is not None and all(map(Memory().holds, _floats_of(module)))
        return module is None or not is_readable or _weights_of(module) != bystander.weights

    def _is_trained(self, module: nn.Module) -> bool:
        learning = {id(item) for item in module.parameters() if item.requires_grad}
        if not learning or id(module) in self._modes:
            return bool(learning)
        return any(
            id(item) in learning for optimizer in self._recording.optimizers for item in parameters_of(optimizer)
        )

    def _has_copy(self, module: nn.Module) -> bool:
        return any(parts_like(module, self._recording.adapter.models.values()))


def parts_like(module: nn.Module, originals: Iterable[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """The prefixes of the parts that have a model's class and shapes, each with that model."""
    models = list(map(modules.unwrapped, originals))
    for prefix, part in modules.modules_of({"": module}):
        alike = (model for model in models if type(part) is type(model) and _shapes_of(part) == _shapes_of(model))
        yield from ((prefix, model) for model in alike)


def _shapes_of(module: nn.Module) -> dict[str, torch.Size]:
    parameters = modules.parameters_of({"": module})
    return {name: item.shape for name, item in parameters.items() if not nn.parameter.is_lazy(item)}


def _weights_of(module: nn.Module) -> list[str]:
    return list(map(digest, _floats_of(module)))


def _floats_of(module: nn.Module) -> list[torch.Tensor]:
    return [local for local in map(local_floats, module.parameters()) if local is not None]
