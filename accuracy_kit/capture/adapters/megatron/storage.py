"""Which elements of which parameter each of Megatron's optimizers holds, and where the compute weights are."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from accuracy_kit.capture.adapters.base import UnknownInsides, parameters_of


class Holding(NamedTuple):
    parameter: torch.Tensor
    """As the model made it."""
    main: torch.Tensor
    """What the optimizer updates: a copy of the parameter, a flat slice of that, or the parameter itself."""
    start: int
    """The first of the parameter's elements that `main` has."""
    compute: Callable[[], torch.Tensor] | None = None
    """FSDP's share of the compute weights, where the parameter itself has no lasting memory."""
    compute_start: int = 0


def is_a(thing: object, *class_names: str) -> bool:
    return any(base.__name__ in class_names for base in type(thing).__mro__)


def links_of(optimizer: Any) -> list[Any]:
    """Dense and expert parameters have an optimizer each, and a chain holds them."""
    links = getattr(optimizer, "chained_optimizers", None)
    return [optimizer] if links is None else [leaf for link in links for leaf in links_of(link)]


def leaves_of(optimizer: Any) -> list[Any]:
    """Without the stubs, which have no gradients and only join the other ranks' collectives."""
    return [link for link in links_of(optimizer) if not getattr(link, "is_stub_optimizer", False)]


def holdings_of(leaf: Any) -> Iterator[Holding]:
    """Of the parameters that are not under FSDP."""
    if hasattr(leaf, "model_param_group_index_map"):
        mains = [*_flat(leaf.shard_fp32_groups), *_flat(leaf.shard_fp32_from_float16_groups)]
        parameters = [*_flat(leaf.model_fp32_groups), *_flat(leaf.model_float16_groups)]
        # The precision-aware optimizer has no main copy of its own, and updates the model's slice.
        own = [*_flat(leaf.shard_fp32_groups), *_flat(leaf.shard_float16_groups)]
        for parameter, main, model_slice in zip(parameters, mains, own, strict=True):
            start = leaf._get_model_param_range_map(parameter)["param"].start
            yield Holding(parameter, model_slice if main is None else main, start)
    elif hasattr(leaf, "float16_groups"):
        pairs = zip(_flat(leaf.float16_groups), _flat(leaf.fp32_from_float16_groups), strict=True)
        yield from (Holding(parameter, main, 0) for parameter, main in pairs)
        yield from (Holding(parameter, parameter, 0) for parameter in _flat(leaf.fp32_from_fp32_groups))
    elif is_a(leaf, "FP32Optimizer"):
        yield from (Holding(parameter, parameter, 0) for parameter in parameters_of(leaf))


def fsdp_holdings_of(wrapper: torch.nn.Module) -> Iterator[Holding]:
    """Of all parameters under Megatron-FSDP, also frozen ones and those of which this rank has nothing."""
    for module in wrapper.modules():
        # Version 1 has one object for all buffers, which its wrappers share. Version 2 has groups on each unit.
        if type(module).__name__ == "MegatronFSDP":
            yield from _of_version_1(module.param_and_grad_buffer)
        elif is_a(module, "FsdpModule"):
            yield from (holding for group in module.parameter_groups for holding in _of_version_2(group))  # type: ignore[union-attr]


def _of_version_1(buffers: Any) -> Iterator[Holding]:
    for _, main in buffers.optimizer_named_parameters:
        parameter = main.orig_param
        group = buffers.parameter_groups[buffers.param_to_param_group[parameter]]
        weights = group.model_weight_buffer
        start = 0
        if main._local_tensor.numel() != parameter.numel():
            source = group.main_weight_buffer or weights
            start = source._get_item_slice_in_shard(source.param_idx[parameter])[0]
        if weights is None:
            yield Holding(parameter, main, start)
            continue
        item = weights.param_idx[parameter]
        first = weights.locate_item_in_global_item(item)[0]
        yield Holding(parameter, main, start, partial(weights.get_item, item), first)


def _of_version_2(group: Any) -> Iterator[Holding]:
    if group.dtype == torch.uint8:
        raise UnknownInsides("its compute weights are quantized")
    for index, held in enumerate(group.fsdp_parameters):
        owned = (buffer._get_owned_range(index) for buffer in (group.main_weight, group.model_weight))
        start, first = (0 if span is None else span.tensor_relative_offset for span in owned)
        yield Holding(held.unsharded, held.sharded, start, partial(_compute_shard, group, index), first)


def _compute_shard(group: Any, index: int) -> torch.Tensor:
    """Some releases replace the buffer at each refresh, and name its method otherwise."""
    weights = group.model_weight
    return (getattr(weights, "get_tensor_view", None) or weights.get_local_tensor)(index)


def _flat(groups: list[list[Any]]) -> list[Any]:
    return [item for group in groups for item in group]
