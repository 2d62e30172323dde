"""Keep subnormal numbers, whatever `torch.set_flush_denormal` says."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def kept(work: Callable[..., Result], *arguments: Any) -> Result:
    """The setting belongs to a thread, and new threads inherit it. torch cannot be asked for it, so try it out."""
    if sys.float_info.min / 2:
        return work(*arguments)
    torch.set_flush_denormal(False)
    try:
        return work(*arguments)
    finally:
        torch.set_flush_denormal(True)
