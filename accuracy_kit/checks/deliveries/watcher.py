"""Sample the gradients that autograd delivers to each weight, and those that the optimizer receives.

A hook on a leaf tensor only reads, and adds nothing to the graph, so it changes no bit. The hooks cost time, and are
there only in the first steps and then ever more rarely.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import unserializable_hook

from accuracy_kit.capture import dtensors, graphs, modules, patches
from accuracy_kit.capture.adapters.base import Piece, parameters_of
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.tensors import local_floats, shards_of, tensors_in
from accuracy_kit.checks.base import SAMPLES, is_sampled
from accuracy_kit_kernels.digest import Shard
from accuracy_kit_kernels.dispatch import unintercepted

# Later passes before the last, and later deliveries within a pass, are summed.
_MOST_PASSES, _MOST_USES = 4, 3
_WATCHED_WEIGHTS = 4
_GOLDEN = (math.sqrt(5) - 1) / 2


class _Pass(NamedTuple):
    number: int
    uses: list[torch.Tensor]


class Gradients(Listener):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._undo = ExitStack()
        self._count = 0
        self._begin_step()

    def _begin_step(self) -> None:
        self.close()
        self._step = self.recording.steps
        self._is_on = is_sampled(self._step - self.recording.first_step)
        self._hooked: dict[int, torch.Tensor] = {}
        self._passes: dict[str, dict[tuple[int, ...], list[_Pass]]] = defaultdict(lambda: defaultdict(list))
        """By name, and by the places among the samples that a piece holds."""
        self._reached: dict[int, set[str]] = defaultdict(set)
        self._weights: dict[int, list[torch.Tensor]] = {}
        self._has_input_gradient = self._has_swept = False
        if self._is_on:
            self._undo.enter_context(patches.hearing_every_module(partial(self.recording.shield.run, self._hook)))

    def close(self) -> None:
        self._undo.close()

    def on_replay(self) -> None:
        self._is_on = False
        self.close()

    def on_inputs(self, inputs: Mapping[str, Any]) -> None:
        if self._is_on:
            self._has_input_gradient |= any(item.is_leaf and item.requires_grad for _, item in tensors_in("", inputs))
            self._sweep()

    def on_any_backward(self) -> None:
        self._count += 1
        if self._is_on:
            self._sweep()

    def _sweep(self) -> None:
        """Some modules are never called, or only within a compiled region."""
        if not self._has_swept:
            self._has_swept = True
            for _, module in modules.modules_of(self.recording.adapter.models):
                self._hook(module)

    def _hook(self, module: nn.Module) -> None:
        for leaf, cut in self.recording.adapter.gradient_sources(module):
            if id(leaf) not in self._hooked and leaf.requires_grad and leaf.is_leaf:
                self._hooked[id(leaf)] = leaf
                hook = unserializable_hook(self.guarded(partial(self._take, leaf, cut)))
                self._undo.enter_context(leaf.register_hook(hook))

    @unintercepted
    @torch.no_grad()
    def _take(self, leaf: torch.Tensor, cut: Callable[[torch.Tensor], Iterable[Piece]], gradient: Any) -> None:
        if graphs.is_capturing() or not self.recording.is_delivering or local_floats(gradient) is None:
            return
        for name, places, values in _sampled(self.recording.chosen(cut(gradient))):
            self._reached[self._count].add(name)
            _add(self._passes[name][places], self._count, values)
        if id(leaf) in self._weights or len(self._weights) < _WATCHED_WEIGHTS:
            weight = local_floats(leaf)
            for _, _, values in _sampled([("", weight)] if weight is not None else []):
                self._weights.setdefault(id(leaf), [values, values])[1] = values

    @unintercepted
    def before_update(self, optimizer: Optimizer) -> None:
        if not self._is_on or not self._reached:
            return
        recording = self.recording
        received = recording.chosen(recording.adapter.pieces("grad", parameters_of(optimizer)))
        parts: list[tuple[str, tuple[int, ...], Any, torch.Tensor]]
        parts = [(name, places, None, values) for name, places, values in _sampled(received)]
        # A rank may deliver to weights of which its optimizer holds no shard.
        is_alone = len(recording.optimizers) == 1
        for name in list(self._passes) if is_alone else self._passes.keys() & {name for name, _ in received}:
            for places, passes in self._passes.pop(name).items():
                for order, (number, uses) in enumerate(passes):
                    parts += [(name, places, (order, use, number), values) for use, values in enumerate(uses)]
        if not parts:
            return
        device = parts[0][-1].device
        entry = {
            "parts": [(name, recording.is_own(name), places, delivery) for name, places, delivery, _ in parts],
            "values": torch.cat([values.to(device) for *_, values in parts]),
            "reached": [(number, len(names)) for number, names in self._reached.items()],
            "weights": list(self._weights.values()),
            "has_input_gradient": self._has_input_gradient,
            "is_framework": recording.adapter.accumulates_gradients,
        }
        recording.add_evidence("deliveries", entry)

    def after_update(self) -> None:
        if self.recording.steps != self._step:
            self._begin_step()


def _add(passes: list[_Pass], number: int, values: torch.Tensor) -> None:
    if passes and passes[-1].number == number:
        _add_use(passes[-1].uses, min(len(passes[-1].uses), _MOST_USES - 1), values)
        return
    if len(passes) == _MOST_PASSES:
        for use, earlier in enumerate(passes.pop().uses):
            _add_use(passes[-1].uses, use, earlier)
    passes.append(_Pass(number, [values]))


def _add_use(uses: list[torch.Tensor], use: int, values: torch.Tensor) -> None:
    if use < len(uses):
        uses[use] = uses[use] + values
    else:
        uses.append(values)


def _sampled(pieces: Iterable[Piece]) -> Iterator[tuple[str, tuple[int, ...], torch.Tensor]]:
    """The values that each piece holds of its tensor's samples, with their places among those."""
    for name, piece in pieces:
        is_partial = dtensors.is_dtensor(piece) and any(placement.is_partial() for placement in piece.placements)
        if is_partial or local_floats(piece.local if isinstance(piece, Shard) else piece) is None:
            continue
        for local, shape, offset in [piece] if isinstance(piece, Shard) else shards_of(piece):
            places, indices = _positions(tuple(shape), tuple(offset), tuple(local.shape), local.device)
            if places and local.is_floating_point() and local.element_size() > 1:
                # Apple's MPS has no `take`, which elsewhere spares a strided tensor the copy.
                values = local.detach().reshape(-1)[indices] if local.is_mps else local.detach().take(indices)
                yield name, places, values.float()


@lru_cache(maxsize=4096)
def _positions(
    shape: tuple[int, ...], offset: tuple[int, ...], size: tuple[int, ...], device: torch.device
) -> tuple[tuple[int, ...], torch.Tensor]:
    """The samples within a box, and their row-major indices in it. They depend on the whole shape alone."""
    count, order = math.prod(shape), np.arange(SAMPLES)
    chosen = order[:count] if count <= SAMPLES else ((order + 1) * _GOLDEN % 1 * count).astype(np.int64)
    within = np.column_stack(np.unravel_index(chosen, shape or (1,))) - (offset or 0)
    places = np.flatnonzero(((within >= 0) & (within < (size or 1))).all(axis=1))
    indices = np.ravel_multi_index(tuple(within[places].T), size or (1,))
    return tuple(places.tolist()), torch.from_numpy(indices).to(device, non_blocking=True)
