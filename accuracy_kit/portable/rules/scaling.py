"""The gradient scaler's operators."""

import math
import operator
from collections.abc import Sequence

import torch

from accuracy_kit.portable.rules.registry import aten, rule
from accuracy_kit_kernels import pointwise


@rule(aten._amp_foreach_non_finite_check_and_unscale_.default)
def unscale_(gradients: Sequence[torch.Tensor], overflowed: torch.Tensor, inverse_scale: torch.Tensor) -> None:
    for gradient in gradients:
        overflowed.masked_fill_(~gradient.isfinite().all().to(overflowed.device), 1.0)
        pointwise.update(operator.mul, [gradient], [inverse_scale.reshape(()).to(gradient.device)])


@rule(aten._amp_update_scale_.default)
def update_scale_(
    scale: torch.Tensor, streak: torch.Tensor, overflowed: torch.Tensor, growth: float, backoff: float, interval: int
) -> torch.Tensor:
    has_overflowed = overflowed.reshape(streak.shape) > 0
    is_due = ~has_overflowed & (streak + 1 == interval)
    grown, shrunk = ((scale.double() * factor).float() for factor in (growth, backoff))
    streak.add_(1).masked_fill_(has_overflowed | is_due, 0)
    return scale.copy_(shrunk.where(has_overflowed, grown.where(is_due & (grown < math.inf), scale)))
