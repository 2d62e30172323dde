"""Collectives pass if they only move data, or reduce integers. A float sum's order is the back end's secret."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from accuracy_kit.portable.rules.registry import RULES, is_integral, unsupported

MOVING = {
    "c10d": """
        allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_ alltoall_ alltoall_base_
        barrier monitored_barrier_ broadcast_ gather_ scatter_ send recv_ recv_any_source_
    """,
    "_c10d_functional": """
        all_gather_into_tensor all_gather_into_tensor_coalesced all_to_all_single broadcast broadcast_ wait_tensor
    """,
}
REDUCING = {
    "c10d": """
        allreduce_ allreduce_coalesced_ reduce_ reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_
    """,
    "_c10d_functional": """
        all_reduce all_reduce_ all_reduce_coalesced reduce_scatter_tensor reduce_scatter_tensor_coalesced
    """,
}


def _operators(table: dict[str, str]) -> list[Any]:
    return [
        getattr(getattr(torch.ops, space), name).default
        for space, names in (table.items() if dist.is_available() else ())
        for name in names.split()
    ]


def _reduce(operator: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    if not is_integral(tensors) and _ranks(args) > 1:
        raise unsupported(f"the collective {operator} on {tensors[0].dtype}", "Train on one rank")
    return operator(*args, **kwargs)


def _ranks(args: tuple[Any, ...]) -> int:
    boxed = next((item for item in args if isinstance(item, torch.ScriptObject)), None)
    if boxed is not None:
        return dist.ProcessGroup.unbox(boxed).size()
    group = args[-1]
    return (
        group if isinstance(group, dist.ProcessGroup) else dist.distributed_c10d._resolve_process_group(group)
    ).size()


RULES.update({operator: operator for operator in _operators(MOVING)})
RULES.update({operator: partial(_reduce, operator) for operator in _operators(REDUCING)})
