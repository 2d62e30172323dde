"""Find tensors, tell what sort they are, and digest them where they lie."""

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from accuracy_kit.capture import dtensors
from accuracy_kit.capture.groups import sum_over
from accuracy_kit.errors import RecordError
from accuracy_kit.records import digests
from accuracy_kit_kernels.digest import Shard, lane_count, summarize
from accuracy_kit_kernels.dispatch import is_in_memory, is_wrapper, unintercepted

_SAMPLE = 1 << 16


def digest(tensor: torch.Tensor) -> str:
    """A hex string that is the same for the same dtype, shape and bits, on any device, strides or sharding.

    For a DTensor, every rank of its mesh must make the call.
    """
    if dtensors.is_dtensor(tensor) and tensor.device_mesh.get_coordinate() is None:
        raise RecordError("this rank is outside the DTensor's mesh. Take the digest on the mesh's ranks.")
    shards, groups = shards_of(tensor), dtensors.sharding_groups(tensor) if dtensors.is_dtensor(tensor) else ()
    if dtensors.is_dtensor(tensor) and dtensors.has_two_layouts(tensor):
        shards = dtensors.shards_of(tensor, _holds_on_all(dtensors.is_cut_as_by_fsdp(tensor), groups, tensor.device))
    lanes = _lanes(shards, groups, tensor.device)
    return digests.of_lanes(dtype_name(tensor.dtype), tensor.shape, lanes[: lane_count(tensor.dtype)])


@unintercepted
def _holds_on_all(holds: bool, groups: Sequence[dist.ProcessGroup], device: torch.device) -> bool:
    return not sum_over(torch.tensor([int(not holds)], device=device), *groups).item()


@unintercepted
def _lanes(shards: list[Shard], groups: Sequence[dist.ProcessGroup], device: torch.device) -> list[int]:
    lanes = summarize(shards, statistics=False).lanes
    if len(shards) != 1:
        lanes = lanes.sum(0, keepdim=True).to(device)
    return sum_over(lanes, *groups).tolist()[0]


def shards_of(tensor: torch.Tensor) -> list[Shard]:
    """The boxes of the logical tensor that this rank holds."""
    if not isinstance(tensor, torch.Tensor):
        raise RecordError(f"a {type(tensor).__name__} has no digest. Pass a tensor.")
    if dtensors.is_dtensor(tensor):
        return dtensors.shards_of(tensor)
    if not is_in_memory(tensor) or tensor.is_quantized or is_freed(tensor):
        raise RecordError(
            f"this {type(tensor).__name__} on {tensor.device} does not hold its elements in plain memory, "
            "so it has no digest. Pass a dense tensor or a DTensor."
        )
    return [Shard.whole(tensor if tensor.layout == torch.strided else tensor.to_dense())]


def are_dense(tensors: Sequence[Any]) -> bool:
    """Whether all are ordinary tensors. It costs far less for each than `shards_of`."""
    if not set(map(type, tensors)) <= {torch.Tensor, torch.nn.Parameter}:
        return False
    forms = set(map(attrgetter("layout", "is_meta", "is_nested", "is_quantized"), tensors))
    return forms == {(torch.strided, False, False, False)}


def is_freed(tensor: torch.Tensor) -> bool:
    """FSDP frees a parameter's storage and keeps its shape. So does a framework that offloads one."""
    try:
        return tensor.layout == torch.strided and tensor.numel() > 0 and not tensor.untyped_storage().nbytes()
    except RuntimeError:  # it has no storage, or a CUDA graph has taken that back
        return True


def has_elements(tensor: torch.Tensor) -> bool:
    """Unlike one that has only a shape, or that stands for a batch of others under `vmap`."""
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or tensor.is_meta:
        return False
    return is_wrapper(type(tensor)) or not tensor.is_nested


def local_floats(tensor: Any) -> torch.Tensor | None:
    """This rank's part of a floating-point tensor, if it can be read."""
    local = dtensors.local_or_itself(tensor)
    is_readable = are_dense([local]) and not torch._C._functorch.is_functorch_wrapped_tensor(local)
    return local if is_readable and local.is_floating_point() and not is_freed(local) else None


def held_in(piece: torch.Tensor | Shard) -> torch.Tensor:
    return piece.local if isinstance(piece, Shard) else piece


def as_tensor(values: Any) -> torch.Tensor:
    """Through NumPy, since torch would round Python's floats to FP32."""
    if isinstance(values, torch.Tensor):
        return values.detach()
    array = np.array(values)
    if array.dtype.kind not in "biufc" or array.dtype.name in ("float128", "complex256"):
        raise RecordError(f"{values!r:.60} cannot be recorded exactly. Pass a tensor, or numbers of at most 64 bits.")
    return torch.from_numpy(array)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tensors_in(name: str, value: object, numbers: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in nested lists and dictionaries, with dotted names. With `numbers`, Python's count too."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(f"{name}.{key}" if name else str(key), item, numbers)
    elif numbers and (isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)):
        yield name, torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64, device="cpu")


@unintercepted
def likeness(one: torch.Tensor | None, other: torch.Tensor | None) -> float:
    """The cosine between two tensors of one shape, from a bounded sample. It is 0 if either is missing or zero."""
    if one is None or other is None:
        return 0.0
    stride = one.numel() // _SAMPLE + 1
    ours, theirs = (tensor.detach().reshape(-1)[::stride].cpu().double().numpy() for tensor in (one, other))
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(ours @ theirs / np.sqrt((ours @ ours) * (theirs @ theirs))))
