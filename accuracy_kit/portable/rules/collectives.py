"""Collectives. Those that move data or reduce integers pass, and no back end is left to add floats.

An all-to-all gives each rank one chunk of every rank's values, which it reduces by itself. An all-gather then shares
the results. Those are the bytes that a ring sends. All of it happens within the call, even for `async_op`, so the
ranks start their collectives in the script's order, and a future's callbacks run under the rules.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from accuracy_kit.portable import process_groups, rank_sums
from accuracy_kit.portable.process_groups import finished_work
from accuracy_kit.portable.rules.arithmetic import cast, multiply
from accuracy_kit.portable.rules.registry import BY_NAME, NARROW_FLOATS, arguments_of, is_integral, unsupported

MOVING = {
    "c10d": """
        allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_ alltoall_ alltoall_base_
        barrier monitored_barrier_ broadcast_ gather_ scatter_ send recv_ recv_any_source_ check_for_nan
    """,
    "_c10d_functional": """
        all_gather_into_tensor all_gather_into_tensor_out all_gather_into_tensor_coalesced all_to_all_single broadcast
        broadcast_ isend irecv batch_p2p_ops wait_tensor _wrap_tensor_autograd
    """,
    "_c10d_functional_autograd": "all_gather_into_tensor all_to_all_single",
    "_dtensor": "shard_dim_alltoall",
    "fsdp": "split_with_sizes_copy",
}
# In the order of torch's `RedOpType`.
_OPERATIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
_REDUCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "sum": rank_sums.total,
    "avg": rank_sums.mean,
    "product": rank_sums.product,
    "min": partial(rank_sums.extreme, torch.amin),
    "max": partial(rank_sums.extreme, torch.amax),
    "premul_sum": rank_sums.total,
}

Tensors = list[torch.Tensor]


class _Reducer:
    """One call's group, operation and timeout."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        operation = arguments["reduce_op"]
        self.group = _group_of(arguments)
        self.ranks: int = self.group.size()
        self.operation: str = operation.lower() if isinstance(operation, str) else _OPERATIONS[operation.op()]
        self._timeout = timedelta(milliseconds=arguments.get("timeout", -1))
        self._factor = process_groups.call.factor

    def all_reduce(self, tensor: torch.Tensor, *_: Any) -> torch.Tensor:
        own = self._own_chunk(self._flat(tensor))
        chunks = own.new_empty(self.ranks * len(own))
        self._send("_allgather_base", "AllgatherOptions", _bytes(chunks), _bytes(own))
        return _shaped(chunks, tensor.shape, tensor.dtype)

    def all_reduce_(self, tensors: Tensors, *_: Any) -> Tensors:
        return [tensor.copy_(self.all_reduce(tensor)) for tensor in tensors]

    def reduce_(self, tensors: Tensors, _group: Any, _operation: Any, root: int, *_: Any) -> Any:
        tensor = _only(tensors)
        own = self._own_chunk(self._flat(tensor))
        is_root = self.group.rank() == root
        chunks = own.new_empty(self.ranks if is_root else 0, len(own))
        targets = [[_bytes(chunk) for chunk in chunks]] if is_root else []
        self._send("gather", "GatherOptions", targets, [_bytes(own)], rootRank=root)
        if is_root:
            tensor.copy_(_shaped(chunks.flatten(), tensor.shape, tensor.dtype))
        return finished_work(tensors)

    def reduce_scatter(self, tensor: torch.Tensor, *_: Any) -> torch.Tensor:
        if not tensor.ndim or len(tensor) % self.ranks:
            raise RuntimeError(f"a reduce-scatter cannot cut a tensor of shape {list(tensor.shape)} in {self.ranks}")
        shape = torch.Size((len(tensor) // self.ranks, *tensor.shape[1:]))
        return _shaped(self._own_chunk(self._flat(tensor)), shape, tensor.dtype)

    def reduce_scatter_into(self, target: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        if (tensor.numel(), tensor.dtype) != (target.numel() * self.ranks, target.dtype):
            raise RuntimeError(
                f"a reduce-scatter into {target.numel()} elements of {target.dtype} on {self.ranks} ranks needs "
                f"{target.numel() * self.ranks} of them, not {tensor.numel()} of {tensor.dtype}"
            )
        return target.copy_(self.reduce_scatter(tensor.reshape(-1)).view(target.shape))

    def reduce_scatter_each(self, targets: Tensors, tensors: Tensors, *_: Any) -> Any:
        return finished_work([self.reduce_scatter_into(*pair) for pair in zip(targets, tensors, strict=True)])

    def reduce_scatter_parts(self, targets: Tensors, lists: list[Tensors], *_: Any) -> tuple[Any, Any]:
        """The parts may differ in size."""
        target, parts = _only(targets), _only(lists)
        if len(parts) != self.ranks or parts[self.group.rank()].numel() != target.numel():
            raise RuntimeError(
                f"a reduce-scatter on {self.ranks} ranks needs as many parts, with this rank's the size of its output"
            )
        flat = [self._flat(part) for part in parts]
        own = self._reduce(torch.cat(flat), [len(part) for part in flat])
        target.copy_(_shaped(own, target.shape, parts[0].dtype))
        return _with_work(targets)

    def _flat(self, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's terms, as real numbers in their logical order."""
        if tensor.is_complex() and self.operation in ("sum", "avg", "premul_sum"):
            tensor = torch.view_as_real(tensor.resolve_conj())
        is_supported = tensor.layout == torch.strided and tensor.dtype in (*NARROW_FLOATS, torch.float64)
        if not is_supported or self.operation not in _REDUCTIONS:
            raise unsupported(
                f"the {self.operation} across ranks of a {tensor.layout} tensor of {tensor.dtype}",
                "Reduce dense tensors of float32, bfloat16, float16 or float64",
            )
        flat = tensor.reshape(-1)
        if self.operation != "premul_sum":
            return flat
        if self._factor is None:
            raise unsupported("a pre-multiplied sum whose factor cannot be read", "Multiply first")
        return multiply(flat, self._factor.reshape(()) if isinstance(self._factor, torch.Tensor) else self._factor)

    def _own_chunk(self, flat: torch.Tensor) -> torch.Tensor:
        if padding := -len(flat) % self.ranks:
            flat = torch.cat([flat, flat.new_zeros(padding)])
        return self._reduce(flat, [len(flat) // self.ranks] * self.ranks)

    def _reduce(self, flat: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
        """Rank i gets the reduction of the i-th run of elements, of which there are `sizes[i]`."""
        terms = flat.new_empty(self.ranks, sizes[self.group.rank()])
        if len(flat):
            received, sent = [terms[0].nbytes] * self.ranks, [size * flat.itemsize for size in sizes]
            splits = (received, sent) if sent != received else ([], [])
            self._send("alltoall_base", "AllToAllOptions", _bytes(terms), _bytes(flat), *splits)
        return _REDUCTIONS[self.operation](terms) if terms.numel() else terms[0]

    def _send(self, method: str, options_name: str, *arguments: Any, **settings: int) -> None:
        if not any(leaf.numel() for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)):
            return
        options = getattr(torch._C._distributed_c10d, options_name)()
        for name, value in {"timeout": self._timeout, **settings}.items():
            setattr(options, name, value)
        # On NCCL this makes the stream wait, and not the host.
        getattr(self.group, method)(*arguments, options).wait()


def _group_of(arguments: dict[str, Any]) -> Any:
    group: Any = arguments.get("process_group", arguments.get("group_name"))
    if isinstance(group, str):
        group = torch._C._distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    return group if isinstance(group, dist.ProcessGroup) else dist.ProcessGroup.unbox(group)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Every back end carries bytes. Of a contiguous tensor they are a view."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _shaped(flat: torch.Tensor, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """Drop the padding."""
    if dtype.is_complex:
        flat = torch.view_as_complex(flat[: 2 * shape.numel()].view(shape.numel(), 2))
    return flat[: shape.numel()].view(shape)


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise unsupported(f"a reduction over {len(items)} tensors on each rank", "Give each device a rank of its own")
    return items[0]


def _with_work(result: Any) -> tuple[Any, Any]:
    return result, finished_work(result if isinstance(result, list) else [result])


# Each takes the reducer, and then the operator's own arguments.
REDUCING: dict[str, Callable[..., Any]] = {
    "c10d::allreduce_": lambda reducer, tensors, *_: _with_work(reducer.all_reduce_([_only(tensors)])),
    "c10d::allreduce_coalesced_": lambda *args: finished_work(_Reducer.all_reduce_(*args)),
    "c10d::reduce_": _Reducer.reduce_,
    "c10d::reduce_scatter_": _Reducer.reduce_scatter_parts,
    "c10d::_reduce_scatter_base_": lambda reducer, out, x, *_: _with_work(reducer.reduce_scatter_into(out, x)),
    "c10d::reduce_scatter_tensor_coalesced_": _Reducer.reduce_scatter_each,
    "_c10d_functional::all_reduce": _Reducer.all_reduce,
    "_c10d_functional::all_reduce_": lambda reducer, x, *_: x.copy_(reducer.all_reduce(x)),
    "_c10d_functional::all_reduce_coalesced": lambda reducer, xs, *_: list(map(reducer.all_reduce, xs)),
    "_c10d_functional::all_reduce_coalesced_": _Reducer.all_reduce_,
    "_c10d_functional::reduce_scatter_tensor": _Reducer.reduce_scatter,
    "_c10d_functional::reduce_scatter_tensor_out": lambda reducer, x, *rest: reducer.reduce_scatter_into(rest[-1], x),
    "_c10d_functional::reduce_scatter_tensor_coalesced": lambda reducer, xs, *_: list(map(reducer.reduce_scatter, xs)),
    "_c10d_functional_autograd::reduce_scatter_tensor": _Reducer.reduce_scatter,
}


def _reduce(operator: Any, *args: Any, **kwargs: Any) -> Any:
    if is_integral(leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)):
        return operator(*args, **kwargs)
    values = arguments_of(operator, args, kwargs)
    arguments = {item.name: value for item, value in zip(operator._schema.arguments, values, strict=True)}
    if not process_groups.SUPPORTS_RANKS and _group_of(arguments).size() == 1:  # there is nothing to add
        return operator(*args, **kwargs)
    process_groups.require_support_for_ranks("a float reduction across ranks")
    reducer = _Reducer(arguments)
    if reducer.ranks == 1 and reducer.operation not in ("avg", "premul_sum"):  # which not every back end has
        return operator(*args, **kwargs)
    if process_groups.call.is_batched:
        raise unsupported("a float reduction in a coalescing manager that was given a device", "Leave the device out")
    return REDUCING[operator.name()](reducer, *values)


def _move(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return operator(*args, **kwargs)


def _as(tensors: list[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    """FSDP2's copies into its buffers would cast by themselves, and give a NaN the device's own bits."""
    return [tensor if tensor.dtype == dtype else cast(tensor, dtype=dtype) for tensor in tensors]


def _copy_in(operator: Any, tensors: list[torch.Tensor], buffer: torch.Tensor, *args: Any) -> Any:
    process_groups.require_support_for_ranks("FSDP2")
    return operator(_as(tensors, buffer.dtype), buffer, *args)


def _chunk_cat(operator: Any, tensors: list[torch.Tensor], *args: Any, out: torch.Tensor) -> None:
    operator(_as(tensors, out.dtype), *args, out=out)


BY_NAME.update({"fsdp::all_gather_copy_in": _copy_in, "fsdp::chunk_cat": _chunk_cat})
BY_NAME.update({f"{space}::{name}": _move for space, names in MOVING.items() for name in names.split()})
BY_NAME.update(dict.fromkeys(REDUCING, _reduce))
