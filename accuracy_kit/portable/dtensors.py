"""What DTensor chooses by device or by host, above the dispatcher.

On GPUs it draws random numbers through CUDA's generator, and on CPUs it gives all shards the same ones. Here a DTensor
gets the numbers that a plain tensor of its shape would, however it is sharded. Its attention has a kernel for each
device too, and here runs the portable one on each rank's heads.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from accuracy_kit import patching
from accuracy_kit.portable.attention import attention
from accuracy_kit.portable.rules.random import truncated_normal_
from accuracy_kit.portable.rules.registry import aten, operator_named, unsupported

MODULE = "torch.distributed.tensor"
_DEVICES_PER_HOST = 8
_FILLING = (aten.normal_.default, aten.uniform_.default, aten.exponential_.default, aten.bernoulli_.float)
_MAKING = (aten.rand_like.default, aten.randn_like.default, aten.randint_like.default, aten.randint_like.low_dtype)
_INTO_OUTPUTS = "bernoulli.out bernoulli.float_out multinomial.out native_dropout.out randint_like.low_dtype_out"


def changes() -> Iterator[ExitStack]:
    """Call it once MODULE is imported."""
    api, random, costs = (sys.modules[f"{MODULE}.{name}"] for name in ("_api", "_random", "_collective_utils"))
    handlers: dict[Any, Any] = dict.fromkeys(_FILLING, partial(_draw, _store))
    handlers |= dict.fromkeys(_MAKING, partial(_draw, _cut_as))
    handlers |= {aten.bernoulli.default: _bernoulli, aten.native_dropout.default: _dropout}
    handlers |= {aten.multinomial.default: _multinomial}
    handlers |= dict.fromkeys(map(operator_named, _INTO_OUTPUTS.split()), _refuse_output)
    dispatcher = api.DTensor._op_dispatcher
    yield patching.replaced(dispatcher, "_custom_op_handlers", dispatcher._custom_op_handlers | handlers)
    yield patching.wrapped(api, "_dtensor_init_helper", _new)
    # With these, its `manual_seed` seeds torch on any device, and does nothing else.
    yield patching.wrapped(random, "is_rng_supported_mesh", lambda _, mesh: True)
    yield patching.replaced(random, "_rng_tracker", SimpleNamespace(distribute_region_enabled=False))
    # It reduces before or after an operator, whichever it thinks cheaper on a host with so many devices.
    # The object is local to a thread, and a GPU's backward has a thread of its own.
    devices_per_host = staticmethod(lambda device_type: _DEVICES_PER_HOST)
    yield patching.replaced(type(costs._mesh_resources), "num_devices_per_host", devices_per_host)
    costs.MeshTopoInfo.build_from_mesh.cache_clear()


def with_placed_gradients(step: Callable[..., None], weights: Any, gradients: Any, *args: Any, **options: Any) -> None:
    """Our optimizers read local tensors, so a gradient that still awaits its sum across ranks must get it first."""
    if MODULE in sys.modules:
        gradients = list(map(_placed_as, gradients, weights))
    step(weights, gradients, *args, **options)


def any_truncated_normal_(x: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    if not _is_dtensor(x):
        return truncated_normal_(x, *args, **kwargs)
    with torch.no_grad():
        return _store(x, truncated_normal_(_whole_like(x), *args, **kwargs))


def any_attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0, *args: Any, **kwargs: Any
) -> torch.Tensor:
    if not _is_dtensor(query) or query.device_mesh.size() == 1:
        return attention(query, key, value, attn_mask, dropout_p, *args, **kwargs)
    module, mesh = sys.modules[MODULE], query.device_mesh
    placements = [module.Replicate()] * mesh.ndim
    if not dropout_p and query.ndim == key.ndim == value.ndim:  # dropout draws for the whole
        placements = _cuts_between_heads(query, key, value)

    def local(item: Any) -> torch.Tensor:
        placed = item if _is_dtensor(item) else module.DTensor.from_local(item, mesh, run_check=False)
        return placed.redistribute(placements=placements).to_local()

    if attn_mask is not None:
        is_cut = any(place.is_shard() for place in placements)
        attn_mask = local(attn_mask.expand(*query.shape[:-1], key.shape[-2]) if is_cut else attn_mask)
    result = attention(local(query), local(key), local(value), attn_mask, dropout_p, *args, **kwargs)
    return module.DTensor.from_local(result, mesh, placements, run_check=False)


def _cuts_between_heads(query: Any, *others: Any) -> list[Any]:
    """Keep the query's even cuts of the batch and the heads, which leave each rank a problem of its own."""
    module, placements, pieces = sys.modules[MODULE], [], [1] * query.ndim
    for place, ranks in zip(query.placements, query.device_mesh.shape, strict=True):
        is_outer = type(place) is module.Shard and place.dim % query.ndim < query.ndim - 2
        if is_outer and not any(item.shape[place.dim] % (pieces[place.dim] * ranks) for item in (query, *others)):
            pieces[place.dim] *= ranks
            placements.append(place)
        else:
            placements.append(module.Replicate())
    return placements


def _is_dtensor(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, getattr(sys.modules.get(MODULE), "DTensor", ()))


def _placed_as(gradient: Any, weight: Any) -> torch.Tensor:
    if not _is_dtensor(gradient) or gradient.placements == weight.placements:
        return gradient
    return gradient.redistribute(placements=weight.placements, async_op=False)


def _whole_like(x: Any) -> torch.Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=x._local_tensor.device)


def _settled(x: Any) -> list[Any]:
    """Its placements, with whole values where it has partial ones."""
    return [sys.modules[MODULE].Replicate() if place.is_partial() else place for place in x.placements]


def _cut_as(x: Any, whole: torch.Tensor) -> Any:
    """Every rank has drawn the whole, so nothing is sent."""
    return sys.modules[MODULE].distribute_tensor(whole, x.device_mesh, _settled(x), src_data_rank=None)


def _store(x: Any, whole: torch.Tensor) -> torch.Tensor:
    if any(place.is_partial() for place in x.placements):
        raise unsupported(f"filling a DTensor placed as {x.placements} with random numbers", "Redistribute it first")
    if x._local_tensor.numel() and not whole.is_meta:
        x._local_tensor.copy_(_cut_as(x, whole)._local_tensor)
    return x


def _draw(place: Callable[..., Any], operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return place(args[0], operator(_whole_like(args[0]), *args[1:], **kwargs))


def _bernoulli(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _cut_as(args[0], operator(args[0].detach().full_tensor(), **kwargs))


def _multinomial(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The samples keep the cuts between the rows."""
    module, weights = sys.modules[MODULE], args[0]
    placements = [
        place if weights.ndim == 2 and place.is_shard(0) else module.Replicate() for place in weights.placements
    ]
    samples = operator(weights.detach().full_tensor(), *args[1:], **kwargs)
    return module.distribute_tensor(samples, weights.device_mesh, placements, src_data_rank=None)


def _refuse_output(operator: Any, *_: Any) -> NoReturn:
    raise unsupported(f"the operator {operator} on a DTensor", "Leave `out=` out")


def _dropout(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x, p, train = args
    is_kept = _cut_as(x, operator(_whole_like(x).zero_(), p, train)[1])
    gain = 1.0 if train is False else 1 / (1 - p) if p < 1 else 0.0
    return aten.native_dropout_backward(x.detach().redistribute(placements=_settled(x)), is_kept, gain), is_kept


def _new(original: Callable[..., Any], factory: Any, *args: Any, **kwargs: Any) -> Any:
    if factory not in (torch.rand, torch.randn):
        return original(factory, *args, **kwargs)
    result = original(torch.empty, *args, **kwargs)
    with torch.no_grad():
        return result.uniform_() if factory is torch.rand else result.normal_()
