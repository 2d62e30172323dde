"""FSDP2's own operators, which copy parameters and gradients into and out of its collectives' buffers."""

from typing import Any

import torch

from accuracy_kit.portable.rules.arithmetic import cast
from accuracy_kit.portable.rules.registry import BY_NAME
from accuracy_kit.portable.torch_support import require_support_for_ranks


def _as(tensors: list[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    """The operators would cast by themselves, and give a NaN the device's own bits."""
    return [tensor if tensor.dtype == dtype else cast(tensor, dtype=dtype) for tensor in tensors]


def _copy_in(operator: Any, tensors: list[torch.Tensor], buffer: torch.Tensor, *args: Any) -> Any:
    require_support_for_ranks("FSDP2")
    return operator(_as(tensors, buffer.dtype), buffer, *args)


def _chunk_cat(operator: Any, tensors: list[torch.Tensor], *args: Any, out: torch.Tensor) -> None:
    operator(_as(tensors, out.dtype), *args, out=out)


def _split(operator: Any, *args: Any, out: list[torch.Tensor]) -> None:
    operator(*args, out=out)


BY_NAME.update(
    {"fsdp::all_gather_copy_in": _copy_in, "fsdp::chunk_cat": _chunk_cat, "fsdp::split_with_sizes_copy": _split}
)
