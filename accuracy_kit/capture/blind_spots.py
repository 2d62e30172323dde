"""Notice work beside the training whose results no row holds: evaluation, and moving averages of the weights."""

import gc
from itertools import compress
from typing import Any

import torch
from torch import nn

from accuracy_kit.capture import dtensors, modules
from accuracy_kit.capture.adapters.base import parameters_of
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.tensors import are_dense, digest, is_freed, likeness, tensors_in
from accuracy_kit_kernels.dispatch import unintercepted

_EVALUATION = (
    "the model also ran outside the training steps, as in an evaluation, and those outputs are not recorded. "
    "Pass what matters of them to Recorder.record before an optimizer step"
)
_COPY = (
    "the script keeps a copy of {name} that no recorded step has, such as a moving average. Make it a copy of the "
    "whole module before the first step, or save it in the run's `checkpoint`"
)
_RESEMBLANCE = 0.5


class BlindSpots:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._modes: dict[int, set[bool]] = {}
        self._has_evaluated = self._awaits_update = False
        self._copies: list[dict[str, str]] = []
        self._there_before = self._lookalikes()

    def after_forward(self, module: nn.Module) -> None:
        # Reentrant checkpointing also runs without gradients, within a function of autograd's.
        is_checkpointed = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        if torch.is_grad_enabled() or is_checkpointed:
            self._awaits_update = True
            modes = self._modes.setdefault(id(module), set())
            modes.add(module.training)
            self._has_evaluated |= len(modes) > 1
        elif not self._has_evaluated:
            # A frozen teacher's outputs show in the loss.
            self._has_evaluated = any(parameter.requires_grad for parameter in module.parameters())

    def after_update(self) -> None:
        """A search takes some milliseconds, so it is made ever more rarely."""
        self._awaits_update = False
        steps = self._recording.steps - self._recording.first_step
        if steps > 1 and (steps == 3 or steps.bit_count() == 1):
            self.look_for_copies()

    def at_the_end(self) -> list[dict[str, str]]:
        self.look_for_copies()
        has_evaluated = self._has_evaluated or self._awaits_update
        return [*self._copies, *([{"kind": "evaluation", "reason": _EVALUATION}] if has_evaluated else [])]

    def look_for_copies(self) -> None:
        """The merge excuses those whose digest it has, such as a snapshot of an earlier step."""
        found = [
            {"kind": "copy", "reason": _COPY.format(name=name), "unless_recorded": bits}
            for name, bits in self._lookalikes() - self._there_before
        ]
        self._copies = found or self._copies

    @unintercepted
    def _lookalikes(self) -> set[tuple[str, str]]:
        """The digests of the unrecorded tensors that resemble the largest weight, with its name."""
        parameters = modules.parameters_of(self._recording.adapter.models)
        readable = ((name, _local(item)) for name, item in parameters.items() if item.requires_grad)
        trained = {name: local for name, local in readable if local is not None}
        if not trained:
            return set()
        name = max(trained, key=lambda name: trained[name].numel())
        known = self._known_memory(list(parameters.values()))
        return {
            (name, digest(tensor))
            for tensor in _live_tensors(trained[name].shape)
            if _memory_of(tensor) not in known and likeness(tensor, trained[name]) > _RESEMBLANCE
        }

    def _known_memory(self, parameters: list[torch.Tensor]) -> set[int]:
        known = [*parameters, *(buffer for _, buffer in modules.buffers_of(self._recording.adapter.models))]
        for optimizer in self._recording.optimizers:
            known += parameters_of(optimizer)
            known += [tensor for _, tensor in tensors_in("", [state for _, state in optimizer.state.items()])]
        known += [item.grad for item in known if item.is_leaf and item.grad is not None]
        return {_memory_of(local) for local in map(_local, known) if local is not None}


def _local(tensor: Any) -> torch.Tensor | None:
    local = dtensors.local_of(tensor) if dtensors.is_dtensor(tensor) else tensor
    is_readable = are_dense([local]) and not torch._C._functorch.is_functorch_wrapped_tensor(local)
    return local if is_readable and local.is_floating_point() and not is_freed(local) else None


def _memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _live_tensors(shape: torch.Size) -> list[torch.Tensor]:
    objects = gc.get_objects()
    tensors = compress(objects, map({torch.Tensor, nn.Parameter}.__contains__, map(type, objects)))
    return [tensor for tensor in tensors if _local(tensor) is not None and tensor.shape == shape]
