"""Spread the model's layers over the meshes, and put their weights into MFSDP groups.

A block's weights are gathered only while it runs, forward and backward, and then its gradients are reduced.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from accuracy_kit.parallel.grid import share
from accuracy_kit.parallel.gtp import Weight
from accuracy_kit.parallel.moves import Paired
from accuracy_kit.parallel.weight_group import WeightGroup
from accuracy_kit.portable import random
from accuracy_kit.profile.settings import Profile
from accuracy_kit.reference.arithmetic import Arithmetic
from accuracy_kit.reference.experts import Experts, Placement
from accuracy_kit.reference.layers import Layer
from accuracy_kit.reference.model import Transformer
from accuracy_kit.reference.parameter import Parameter
from accuracy_kit_kernels.digest import Shard
from accuracy_kit_kernels.dispatch import unintercepted
from accuracy_kit_kernels.spans import row_major_strides

Groups = Sequence[WeightGroup]


class ParallelModel:
    """The embeddings and head are one MFSDP group, and each block has two: dense weights and experts."""

    def __init__(self, profile: Profile, placement: Placement, arithmetic: Arithmetic, device: torch.device) -> None:
        self.model = Transformer(profile.model, profile.data.sequence_length)
        self.on_gather: Callable[[WeightGroup], None] | None = None
        self._profile, self._device, self._gradient_dtype = profile, device, arithmetic.gradient_dtype
        self._parameters: dict[str, Parameter] = {}
        for name, module in self.model.named_modules():
            if isinstance(module, Experts):
                module.name, module.placement = name, placement
            elif isinstance(module, Layer):
                module.name, module.arithmetic = name, arithmetic
                self._place(name, module, placement)
        self.names = list(self._parameters)
        """Of every logical tensor, whichever rank holds it, in the order of use."""
        self.peaks = torch.zeros(len(self.names), dtype=torch.float64, device=device)
        for place, (name, parameter) in enumerate(self._parameters.items()):
            if name == parameter.weight.names[0]:
                parameter.peaks = self.peaks[place : place + len(parameter.weight.names)]

        model = self.model
        self.root = self._group("root", model.embedding, model.positions, model.norm, model.head)
        self.groups = [self.root]
        for name, block in model.layers.named_children():
            experts = block.get_submodule("experts")
            dense = (child for child in block.children() if child is not experts)
            groups = [self._group(f"layers.{name}", *dense), self._group(f"layers.{name}.experts", experts)]
            block.register_forward_pre_hook(partial(self._before_block, groups))
            block.register_forward_hook(partial(self._after_block, groups))
            self.groups += groups

    def forward_backward(self, inputs: Sequence[torch.Tensor], loss_weights: torch.Tensor) -> torch.Tensor:
        """Add one micro-batch to the gradients, and return its per-token losses."""
        self._gather([self.root])
        losses = self.model(*inputs)
        self.root.open_gradients(self._gradient_dtype)
        losses.backward(loss_weights)
        _finish_backward([self.root])
        return losses.detach()

    def _gather(self, groups: Groups) -> None:
        for group in groups:
            group.gather()
            if self.on_gather:
                self.on_gather(group)

    def _before_block(self, groups: Groups, block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        self._gather(groups)
        return _on_backward(inputs[0], partial(_finish_backward, groups)), *inputs[1:]

    def _after_block(self, groups: Groups, block: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        for group in groups:
            group.release()
        return _on_backward(output, partial(self._start_backward, groups))

    def _start_backward(self, groups: Groups) -> None:
        for group in groups:
            group.gather()
            group.open_gradients(self._gradient_dtype)

    def _place(self, layer_name: str, layer: Layer, placement: Placement) -> None:
        block, experts, projection = layer_name.partition(".experts.")
        for key, parameter in _parameters_of(layer):
            if parameter in self._parameters.values():
                continue  # tied to an earlier one
            if experts:
                names = [f"{block}{experts}{index}.{projection}.{key}" for index in range(self._profile.model.experts)]
                mesh, ep = placement.expert, placement.expert.ep
                local = [names[index] for index in share(len(names), ep.size, ep.index)]
                parameter.weight = Weight(local, parameter.shape, parameter.tp_dim, parameter.over_gtp, mesh)
            else:
                names = [f"{layer_name}.{key}"]
                parameter.weight = Weight(names, parameter.shape, parameter.tp_dim, parameter.over_gtp, placement.dense)
            self._parameters |= dict.fromkeys(names, parameter)

    def _group(self, name: str, *modules: nn.Module) -> WeightGroup:
        layers = (layer for module in modules for layer in module.modules() if isinstance(layer, Layer))
        parameters = dict.fromkeys(parameter for layer in layers for _, parameter in _parameters_of(layer))
        weights = [parameter.weight for parameter in parameters]
        dtype, sharding = getattr(torch, self._profile.model.dtype), self._profile.parallel.sharding
        group = WeightGroup(name, weights, self._initialize, dtype, sharding, self._device)
        for parameter in parameters:
            parameter.group = group
        return group

    @unintercepted
    def _initialize(self, name: str, shard: Shard) -> None:
        """Each element's value follows from its name and logical index, so that every layout starts alike."""
        indices = torch.zeros((), dtype=torch.int64, device=self._device)
        for start, size, stride in zip(shard.offset, shard.local.shape, row_major_strides(shard.shape), strict=True):
            indices = indices[..., None] + torch.arange(start, start + size, device=self._device) * stride
        parameter = self._parameters[name]
        shard.local.copy_(random.uniform(self._profile.seed, name, indices) * parameter.radius + parameter.centre)


def _parameters_of(layer: Layer) -> Iterator[tuple[str, Parameter]]:
    yield "weight", layer.weight
    if layer.bias:
        yield "bias", layer.bias


def _finish_backward(groups: Groups) -> None:
    for group in groups:
        group.release()
        group.reduce_gradients()


def _on_backward(x: torch.Tensor, action: Callable[[], None]) -> torch.Tensor:
    """Pass a tensor on, and call an action when its gradient comes back."""

    def back(gradient: torch.Tensor) -> torch.Tensor:
        action()
        return gradient

    return Paired.apply(lambda same: same, back, x)
