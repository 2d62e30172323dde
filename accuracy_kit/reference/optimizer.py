"""`native_unfused_adamw`: AdamW as separate FP32 operations, each rounded, in a fixed order."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from accuracy_kit.parallel.norm import clip_coefficient
from accuracy_kit.profile import settings

MOMENTS = ("exp_avg", "exp_avg_sq")


class UnfusedAdamW(torch.optim.Optimizer):
    def __init__(self, parameters: Sequence[torch.Tensor], options: settings.Optimizer) -> None:
        stated = {"betas": (options.beta1, options.beta2), "eps": options.eps, "weight_decay": options.weight_decay}
        super().__init__(parameters, {"lr": options.lr, **stated})
        self.options = options
        for parameter in parameters:
            self.state[parameter] = {moment: torch.zeros_like(parameter) for moment in MOMENTS}
        self.steps = 0
        self._powers = (1.0, 1.0)
        self._schedule()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # torch's wrapper only hides the call from the compiler, which it takes seconds to import.
        inspect.unwrap(torch.optim.Optimizer.add_param_group)(self, param_group)

    def advance(self) -> None:
        """Count a step. Powers are taken by repeated multiplication, since `pow` differs between C libraries."""
        self.steps += 1
        self._powers = (self._powers[0] * self.options.beta1, self._powers[1] * self.options.beta2)
        self._schedule()

    def _schedule(self) -> None:
        self.param_groups[0]["lr"] = self.options.lr * min(1.0, (self.steps + 1) / (self.options.warmup_steps + 1))

    def clip(self, norm: torch.Tensor) -> torch.Tensor:
        """Scale the gradients, and return the coefficient."""
        coefficient = clip_coefficient(norm, self.options.clip_grad)
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.mul_(coefficient)
        return coefficient

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        options, lr = self.options, self.param_groups[0]["lr"]
        self.advance()
        step_size, correction = lr / (1 - self._powers[0]), 1 / (1 - self._powers[1])
        for weight in self.param_groups[0]["params"]:
            gradient, (mean, square) = weight.grad, (self.state[weight][moment] for moment in MOMENTS)
            mean.mul_(options.beta1).add_(gradient * (1 - options.beta1))
            square.mul_(options.beta2).add_((gradient * gradient).mul_(1 - options.beta2))
            update = (mean * step_size) / (square * correction).sqrt().add_(options.eps)
            weight.mul_(1 - lr * options.weight_decay).sub_(update)
