"""Follow which gradients torch's clipping functions are given, and when."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from accuracy_kit.capture import patches
from accuracy_kit.capture.adapters.base import parameters_of
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.recording import Recording
from accuracy_kit.checks.base import is_round


class ClipCalls(Listener):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._has_one_norm = True
        self._begin_step()

    def _begin_step(self) -> None:
        self._step = self.recording.steps
        self._norm: torch.Tensor | None = None
        self._given: set[int] = set()
        self._has_clipped = self._was_given_none = False
        self._latest: torch.Tensor | None = None
        """A parameter whose gradient the last call clipped."""
        self._before_backward: tuple[Any, ...] | None = None
        self._while_scaled: dict[int, float] = {}
        """The threshold of each parameter that was clipped while its gradient carried the loss scale."""

    def on_clip(self, parameters: Sequence[torch.Tensor], threshold: float, norm: Any, scaler: Any) -> None:
        given = [parameter for parameter in parameters if parameter.grad is not None]
        if norm is not None:
            is_another = self._norm is not None and self._norm is not norm
            self._has_one_norm &= not is_another and patches.last_norm_type() == 2
            self._norm = norm
            self._given.update(map(id, given))
        if threshold == math.inf:
            return
        self._was_given_none |= not given
        if given:
            self._has_clipped, self._latest, self._before_backward = True, given[0], None
            if scaler and not any(state["stage"].name != "READY" for state in scaler._per_optimizer_states.values()):
                self._while_scaled |= dict.fromkeys(map(id, given), threshold)

    def on_backward(self, roots: Sequence[torch.Tensor]) -> None:
        self._has_one_norm &= self._norm is None
        if self._latest is not None and self._before_backward is None:
            self._before_backward = _state_of(self._latest)

    def before_scaled_step(self, scaler: Any, optimizer: Optimizer) -> None:
        held = (self._while_scaled.get(id(parameter)) for parameter in parameters_of(optimizer))
        threshold = next(filter(None, held), None) if self._while_scaled else None
        # A script may multiply its threshold by the scale instead of unscaling.
        if threshold and (scale := scaler.get_scale()) > 1 and not (threshold >= 1 and is_round(threshold / scale, 2)):
            facts = {"threshold": threshold, "scale": scale, "in_effect": threshold / scale}
            self.recording.add_evidence("clipping", {"sign": "while scaled", **facts})

    def before_update(self, optimizer: Optimizer) -> None:
        if self._norm is None and not self._has_clipped and not self._was_given_none:
            return
        updated = {id(parameter) for parameter in parameters_of(optimizer) if parameter.grad is not None}
        if self._norm is not None:
            self._has_one_norm &= updated <= self._given
            self.recording.capabilities["norms_of_all"] = ["grad_norm"] * self._has_one_norm
        if updated and self._was_given_none and not self._has_clipped:
            self.recording.add_evidence("clipping", {"sign": "no gradient"})
        elif id(self._latest) in updated and self._before_backward not in (None, _state_of(self._latest)):
            self.recording.add_evidence("clipping", {"sign": "too early"})

    def after_update(self) -> None:
        if self.recording.steps != self._step:
            self._begin_step()
        elif self._has_clipped:
            self._latest, self._was_given_none, self._while_scaled = None, False, {}


def _state_of(parameter: Any) -> tuple[Any, ...]:
    """It changes when a gradient is added."""
    return () if parameter.grad is None else (id(parameter.grad), parameter.grad._version)
