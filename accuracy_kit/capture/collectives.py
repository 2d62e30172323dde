"""The ranks that take part in an operator."""

from typing import Any

import torch
import torch.distributed as dist


def is_collective(func: Any) -> bool:
    return "c10d" in func.namespace or func.namespace == "_dtensor"


def group_of(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """None for an operator that only waits."""
    given = dict(zip((item.name for item in func._schema.arguments), args, strict=False)) | kwargs
    group = given.get("process_group", given.get("group_name"))
    if isinstance(group, str):
        return dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    return dist.ProcessGroup.unbox(group) if isinstance(group, torch.ScriptObject) else group
