"""The elementary functions on FP64 tensors."""

import torch

from accuracy_kit_kernels import pointwise
from accuracy_kit_kernels.pointwise import elementary


def exp(x: torch.Tensor) -> torch.Tensor:
    return pointwise.compute(elementary.exp, [x], torch.float64, backend="reference")


def log(x: torch.Tensor) -> torch.Tensor:
    return pointwise.compute(elementary.log, [x], torch.float64, backend="reference")


def sigmoid(x: torch.Tensor) -> torch.Tensor:
    return pointwise.compute(elementary.sigmoid, [x], torch.float64, backend="reference")
