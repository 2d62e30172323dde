"""Notice a copy of the weights that no row holds, such as a moving average that is never saved."""

import gc
import math
from collections.abc import Iterator
from itertools import compress

import torch
from torch import nn

from accuracy_kit.capture import modules
from accuracy_kit.capture.adapters.base import parameters_of
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.memory import Memory
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.saves import Save
from accuracy_kit.capture.tensors import digest, held_in, likeness, local_floats, tensors_in
from accuracy_kit_kernels.dispatch import unintercepted

_COPY = (
    "the script keeps a copy of {name} that it has not saved and that no recorded step has, such as a moving average. "
    "Save it, make it a copy of the whole module before the first step, or accept that with "
    'allow_unseen = ["copy"]'
)
_RESEMBLANCE = 0.5


class BlindSpots(Listener):
    hears_captures = True

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._copies: list[dict[str, str]] = []
        gc.collect()  # a dead tensor must not excuse a live one with its bits
        self._there_before = self._lookalikes(-math.inf)
        """The weight may come to resemble any of these, such as those of an earlier training."""
        self._next_search = 2
        self._was_stopped, self._rested_at = False, recording.steps

    def after_update(self) -> None:
        """A search visits all of Python's objects, which can take 100 ms, so it is made ever more rarely."""
        steps = self.recording.steps - self.recording.first_step
        if steps >= self._next_search:
            self._next_search = steps + 1 if steps < 4 else steps * 2
            self._look_for_copies()

    def on_save(self, save: Save) -> None:
        """A copy that was found before has moved on since, and may be gone by the end."""
        if self._copies:
            self._look_for_copies()
            # It may move on again, and never be saved again.
            self._next_search = min(self._next_search, self.recording.steps - self.recording.first_step + 2)

    def before_stop(self) -> None:
        if not self._was_stopped:
            self._was_stopped = True
            self._look_for_copies()

    def at_the_end(self, recording: Recording, is_final: bool) -> None:
        """A worker may rest after every step, which is too often for a search."""
        steps, self._rested_at = self.recording.steps - self._rested_at, self.recording.steps
        if not self._was_stopped and (is_final or steps > 1):
            self._look_for_copies()
        recording.suspected = self._copies

    def _look_for_copies(self) -> None:
        """The merge excuses those whose digest it has, such as a snapshot of an earlier step."""
        found = [
            {"kind": "copy", "reason": _COPY.format(name=name), "unless_recorded": bits}
            for name, bits in self._lookalikes() - self._there_before
        ]
        self._copies = found or self._copies

    @unintercepted
    def _lookalikes(self, resemblance: float = _RESEMBLANCE) -> set[tuple[str, str]]:
        """The digests of the unrecorded tensors that resemble the largest weight, with its name."""
        parameters = modules.parameters_of(self.recording.adapter.models)
        elements_of = self.recording.adapter.elements_of
        in_order = [(name, elements_of(item)) for name, item in modules.untied(parameters).items()]
        readable = {name: local for name, item in in_order if (local := local_floats(item)) is not None}
        copies = self.recording.adapter.unhanded
        trained = {
            name: local
            for name, local in readable.items()
            if parameters[name].requires_grad and not name.startswith(copies)
        }
        if not trained:
            return set()
        name = max(trained, key=lambda name: trained[name].numel())
        starts = dict(_place_in_vector(name, weights) for weights in (readable, trained))
        known = self._known_memory([*parameters.values(), *readable.values()])
        memory = Memory()
        return {
            (name, _as_it_may_be_saved(tensor))
            for tensor in _live_tensors(trained[name].shape, starts)
            if memory.holds(tensor)
            and _memory_of(tensor) not in known
            and likeness(tensor, trained[name]) > resemblance
        }

    def _known_memory(self, parameters: list[torch.Tensor]) -> set[int]:
        adapter = self.recording.adapter
        known = [*parameters, *(buffer for _, buffer in modules.buffers_of(adapter.models))]
        known += [item for _, module in modules.modules_of(adapter.models) for item in _derived_weights(module)]
        known += [held_in(piece) for model in adapter.models.values() for _, piece in adapter.compute_weights(model)]
        known += [item for engine in self.recording.engines.values() for item in engine.parameters()]
        for optimizer in self.recording.optimizers:
            known += parameters_of(optimizer)
            known += [tensor for _, tensor in tensors_in("", [state for _, state in optimizer.state.items()])]
        known += [item.grad for item in known if item.is_leaf and item.grad is not None]
        return {_memory_of(local) for local in map(local_floats, known) if local is not None}


def _derived_weights(module: nn.Module) -> list[torch.Tensor]:
    """Pruning and the norms of weights compute them anew for each pass, from recorded parameters."""
    sources = (key.rpartition("_") for key, _ in module._parameters.items())
    derived = (vars(module).get(name) for name, _, ending in sources if ending in ("orig", "v"))
    return [item for item in derived if isinstance(item, torch.Tensor)]


def _as_it_may_be_saved(tensor: torch.Tensor) -> str:
    narrower = [dtype for dtype in (torch.bfloat16, torch.float16) if dtype.itemsize < tensor.dtype.itemsize]
    return " ".join(digest(tensor.to(dtype)) for dtype in (tensor.dtype, *narrower))


def _place_in_vector(name: str, weights: dict[str, torch.Tensor]) -> tuple[int, int]:
    """The length of all the weights laid end to end, and where this one starts."""
    sizes = [weight.numel() for weight in weights.values()]
    return sum(sizes), sum(sizes[: list(weights).index(name)])


def _memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _live_tensors(shape: torch.Size, starts: dict[int, int]) -> Iterator[torch.Tensor]:
    """Those of this shape, and the weight's stretch of each vector that has one of the lengths."""
    objects = gc.get_objects()
    for tensor in compress(objects, map({torch.Tensor, nn.Parameter}.__contains__, map(type, objects))):
        if local_floats(tensor) is None:
            continue
        if tensor.shape == shape:
            yield tensor
        elif tensor.ndim == 1 and len(tensor) in starts:
            yield tensor.detach().narrow(0, starts[len(tensor)], shape.numel()).view(shape)
