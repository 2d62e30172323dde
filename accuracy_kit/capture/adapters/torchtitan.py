"""Record torchtitan, which steps its optimizers through a container and takes its loss in chunks."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit import patching
from accuracy_kit.capture import dtensors, patches
from accuracy_kit.capture.adapters.base import Events, Piece, Training, within
from accuracy_kit.capture.adapters.pipeline.adapter import Pipeline
from accuracy_kit.capture.adapters.plain_torch import PlainTorch, optimizers_within

_LOSSES = "torchtitan.components.loss"
_NO_TOKEN_LOSSES = (
    "under tensor parallelism torchtitan takes the loss over shards of the vocabulary, without cross_entropy, so the "
    'tokens\' losses are not seen. Accept it with allow_unseen = ["token_loss"]'
)


class Torchtitan(PlainTorch):
    name = "torchtitan"
    adopts_optimizers = False
    _is_in_loss = False

    @classmethod
    def claim(cls, training: Training) -> Any:
        if not any(map(_is_container, training.optimizers)):
            return None
        return _Staged.claim_stages(training) or cls(training)

    def optimizers(self, training: Training) -> Sequence[Optimizer]:
        inner = [item for outer in filter(_is_container, training.optimizers) for item in optimizers_within(outer)]
        return [optimizer for optimizer in training.optimizers if optimizer not in inner]

    def optimizer_state(self, optimizer: Optimizer) -> Iterator[tuple[str, Piece]]:
        return chain.from_iterable(map(super().optimizer_state, optimizers_within(optimizer) or [optimizer]))

    def data_among(self, module: nn.Module, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """The loss calls the head on detached chunks of the hidden states."""
        return {} if self._is_in_loss else super().data_among(module, inputs)

    def watch(self, events: Events) -> None:
        super().watch(events)
        for container in filter(_is_container, self._optimizers):
            events.wrap(container, "step", partial(self._update, events, container))
        if chunked := getattr(sys.modules.get(_LOSSES), "ChunkedLossWrapper", None):
            events.wrap(chunked, "__call__", partial(self._chunked_loss, events))
        if any(map(_is_under_tp, self._parameters.values())):
            self.unseen["token_loss"] = _NO_TOKEN_LOSSES

    def _update(self, events: Events, container: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The container's own group has no rate."""
        groups = (group for optimizer in optimizers_within(container) for group in optimizer.param_groups)
        for number, group in enumerate(groups):
            events.values("lr", f"group.{number}", group["lr"], per_rank=self.has_own_rates)
        return original(*args, **kwargs)

    def _chunked_loss(self, events: Events, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Each chunk has a backward pass through the head. The micro-batch's loss is their sum, which has its own."""
        without_a_loss = partial(within, events.own_backward)
        with patches.Inside(self, "_is_in_loss"), patching.wrapped(torch.autograd, "backward", without_a_loss):
            return original(*args, **kwargs)


class _Staged(Torchtitan, Pipeline):
    name = "torchtitan pipeline"


def _is_container(optimizer: Any) -> bool:
    homes = (kind.__module__ for kind in type(optimizer).__mro__)
    return any(home.startswith("torchtitan.") for home in homes) and bool(optimizers_within(optimizer))


def _is_under_tp(parameter: torch.Tensor) -> bool:
    if not dtensors.is_dtensor(parameter):
        return False
    mesh = parameter.device_mesh
    return dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=False)).get("tp", 1) > 1
