"""Operators that deal in neither tensors nor floats, such as a library's `cuda_version`, need no rule of their own."""

from typing import Any

import torch

_PLAIN = ("IntType", "SymIntType", "BoolType", "SymBoolType", "StringType", "DeviceObjType", "NoneType")
_CONTAINERS = ("OptionalType", "ListType", "TupleType", "DictType")
_KEYS = torch._C.DispatchKey


def is_tensorless(operator: Any) -> bool:
    schema = operator._schema
    return all(_is_plain(item.type) for item in (*schema.arguments, *schema.returns))


def _is_plain(declared: Any) -> bool:
    if declared.kind() in _CONTAINERS:
        return all(map(_is_plain, declared.containedTypes()))
    return declared.kind() in _PLAIN


def run(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Go straight to its kernel. An active mode then sees what the kernel calls, but not the operator again."""
    # With no tensor to choose a kernel by, torch has only these two places for one.
    by_device = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _KEYS.BackendSelect)
    key = _KEYS.BackendSelect if by_device else _KEYS.Undefined
    return operator.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)
