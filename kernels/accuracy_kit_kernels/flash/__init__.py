"""Attention in half precision, from tensor-core products and FP32 arithmetic that every processor rounds alike.

A query meets its keys in blocks of 64, counted from the first that it may see. So its result does not depend on
padding, on other texts in its row, on later tokens or on other queries. blocks.py has the arithmetic.
"""

import importlib
from typing import Any

import torch

from accuracy_kit_kernels import tensor_core
from accuracy_kit_kernels.flash import blocks
from accuracy_kit_kernels.flash.settings import Saved, Settings

__all__ = ["Saved", "Settings", "backward", "forward"]

_WIDEST = 128


def _back_end(query: torch.Tensor, value: torch.Tensor) -> Any:
    fits = query.shape[3] == value.shape[3] <= _WIDEST
    return (
        importlib.import_module(f"{__name__}.gpu")
        if fits and tensor_core.is_native(query.device, query.dtype)
        else blocks
    )


def forward(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, settings: Settings) -> Saved:
    """All are by batch, head, position and width, and none is empty. Neighbouring heads may share their keys."""
    return _back_end(query, value).forward(query, key, value, settings)


def backward(
    gradient: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    saved: Saved,
    settings: Settings,
    of_mask: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`of_mask` has zeros in the scores' shape, and gets their gradient."""
    if of_mask is not None:
        return blocks.backward(gradient, query, key, value, saved, settings, of_mask)
    return _back_end(query, value).backward(gradient, query, key, value, saved, settings)
