"""Does a compiled model still compute what its Python does? Dynamo may have baked in a value that has since changed."""

import math
from typing import Any

import torch

from accuracy_kit.audit.precision import gap, size_of
from accuracy_kit.audit.sites import ModuleCall
from accuracy_kit.audit.tape.copies import copy_if_readable, is_readable
from accuracy_kit.audit.tape.entries import mapped
from accuracy_kit.capture.again import Randomness, autocasting
from accuracy_kit.capture.tensors import tensors_in


def can_repeat(call: ModuleCall) -> bool:
    """Any other argument, such as a cache, may have changed since."""

    def is_plain(item: Any) -> bool:
        if type(item) in (list, tuple, dict):
            return all(map(is_plain, item.values() if isinstance(item, dict) else item))
        return is_readable(item) or isinstance(item, int | float | str | None)

    return is_plain(call.arguments)


def outputs_of(call: ModuleCall, autocast: dict[str, torch.dtype], stance: str) -> dict[str, torch.Tensor]:
    named = mapped(copy_if_readable, call.arguments, torch.Tensor)
    # Those before one that has only a number were given by their places.
    count = max((int(name[5:]) + 1 for name in named if name.startswith("args.")), default=0)
    buffers = [(buffer, buffer.clone()) for buffer in call.module.buffers()]
    try:
        with torch.compiler.set_stance(stance), Randomness().again(), autocasting(autocast), torch.enable_grad():
            result = call.module(*list(named.values())[:count], **dict(list(named.items())[count:]))
    finally:
        for buffer, before in buffers:
            buffer.detach().copy_(before)
    return {name: item.detach().clone() for name, item in tensors_in("", result) if item.is_floating_point()}


def error_between(one: dict[str, torch.Tensor], other: dict[str, torch.Tensor]) -> float:
    if [item.shape for item in one.values()] != [item.shape for item in other.values()]:
        return math.inf
    return max((gap(one[name], item) / size for name, item in other.items() if (size := size_of(item))), default=0.0)
