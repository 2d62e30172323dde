"""Collectives as linear maps between the ranks' tensors, whose transposes give the slope across ranks."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from accuracy_kit.audit.tape.entries import Exchange, items_in
from accuracy_kit.capture.collectives import group_of

_KINDS = {
    "reduce": "allreduce_ all_reduce all_reduce_",
    "gather": "allgather_ _allgather_base_ all_gather_into_tensor",
    "scatter": "reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor",
    "exchange": "alltoall_ alltoall_base_ all_to_all_single",
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names.split()}
_OPERATIONS = ("sum", "avg", "product", "min", "max")
"""In the order of torch's `RedOpType`."""


class Collective(NamedTuple):
    kind: str | None
    """None if a replay cannot repeat it."""
    group: Any
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    """Those that it writes to, unless it returns new ones."""
    sent: list[int] | None = None
    received: list[int] | None = None


def described(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Collective:
    name = func.overloadpacket.__name__
    given = dict(zip((item.name for item in func._schema.arguments), args, strict=False)) | kwargs
    group = group_of(func, args, kwargs)
    first, second = (list(items_in(args[place : place + 1], torch.Tensor)) for place in (0, 1))
    is_in_place = func.namespace == "c10d" or name.endswith("_")
    inputs, outputs = second or first, first if is_in_place else []
    kind, sent, received = _KIND_OF.get(name), None, None
    if kind in ("reduce", "scatter"):
        operation = given["reduce_op"]
        operation = (
            operation.lower() if isinstance(operation, str) else dict(enumerate(_OPERATIONS)).get(operation.op())
        )
        is_known = operation in ("sum", "avg") or (kind == "reduce" and operation in ("min", "max"))
        kind = f"{kind} {operation}" if is_known else None
    elif name == "alltoall_":
        sent, received = ([item.numel() for item in side] for side in (inputs, outputs))
    elif kind == "exchange":
        width = inputs[0].shape[1:].numel()
        sent, received = (
            [width * rows for rows in given[f"{side}_split_sizes"]] or None for side in ("input", "output")
        )
    return Collective(kind, group, inputs, outputs, sent, received)


def _apply(entry: Exchange, kind: str, flat: torch.Tensor, sent: Any, received: Any) -> torch.Tensor:
    group, (way, _, operation) = entry.group, kind.partition(" ")
    flat = flat.detach().clone(memory_format=torch.contiguous_format)
    if group.size() == 1:
        return flat
    if way == "gather":
        parts = [torch.empty_like(flat) for _ in range(group.size())]
        dist.all_gather(parts, flat, group)
        return torch.cat(parts)
    if way == "exchange":
        result = flat.new_empty(sum(received) if received else len(flat))
        dist.all_to_all_single(result, flat, received, sent, group)
        return result
    dist.all_reduce(flat, {"min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}.get(operation, dist.ReduceOp.SUM), group)
    flat = flat.view(group.size(), -1)[group.rank()].clone() if way == "scatter" else flat
    return flat / group.size() if operation == "avg" else flat


class Exchanged(torch.autograd.Function):
    """A baton goes through all of a replay's collectives, so that each rank runs every backward, in one order."""

    @staticmethod
    def forward(ctx: Any, entry: Exchange, flat: torch.Tensor, baton: torch.Tensor) -> Any:
        ctx.entry = entry
        return _apply(entry, entry.kind, flat, entry.sent, entry.received), baton.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor, baton: torch.Tensor) -> Any:
        entry = ctx.entry
        way, _, operation = entry.kind.partition(" ")
        if operation in ("min", "max"):  # they steady a softmax or set a scale, and have no slope to give
            return None, None, baton
        transposed = {"gather": "scatter sum", "scatter": "gather"}.get(way, entry.kind)
        result = _apply(entry, transposed, gradient, entry.received, entry.sent)
        return None, result / entry.group.size() if entry.kind == "scatter avg" else result, baton
