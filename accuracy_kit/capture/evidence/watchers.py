"""Pass a training's events on to those who gather evidence. They read values as they come, so not in a CUDA graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit.capture.evidence import roundings
from accuracy_kit.capture.evidence.clip_calls import ClipCalls
from accuracy_kit.capture.evidence.deliveries import Deliveries
from accuracy_kit.capture.evidence.model_calls import ModelCalls
from accuracy_kit.capture.evidence.windows import Windows
from accuracy_kit.capture.graphs import is_capturing
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.shield import Shield


class Watchers:
    def __init__(self, recording: Recording, hears_gradients: Callable[[], bool], shield: Shield) -> None:
        self._deliveries = Deliveries(recording, hears_gradients, shield)
        self._clip_calls, self._windows = ClipCalls(recording), Windows(recording)
        self._model_calls, self._recording = ModelCalls(recording), recording

    def close(self) -> None:
        self._deliveries.close()

    def lose_sight(self) -> None:
        """A part of the open step has run in a graph, so what was gathered of it is not the whole."""
        self._deliveries.skip_step()
        self._windows.skip_window()

    def on_inputs(self, inputs: Mapping[str, Any]) -> None:
        if not is_capturing():
            self._deliveries.on_inputs(inputs)

    def after_forward(self, module: nn.Module, is_held: bool) -> None:
        if not is_capturing():
            self._model_calls.after_forward(module, is_held)

    def count_backward(self) -> None:
        """Also one that the adapter reports by itself."""
        if not is_capturing():
            self._deliveries.on_backward()

    def on_backward(self) -> None:
        if not is_capturing():
            self._clip_calls.on_backward()

    def on_loss(self, loss: torch.Tensor) -> None:
        if not is_capturing():
            self._windows.on_backward(loss)

    def after_backward(self) -> None:
        if not is_capturing():
            self._windows.after_backward()

    def on_clip(self, parameters: Sequence[torch.Tensor], threshold: float, norm: Any, scaler: Any) -> None:
        if not is_capturing():
            self._windows.gradients_ready()
            self._clip_calls.on_clip(parameters, threshold, norm, scaler)

    def before_scaled_step(self, scaler: Any, optimizer: Optimizer) -> None:
        if not is_capturing():
            self._clip_calls.before_scaled_step(scaler, optimizer)

    def before_update(self, optimizer: Optimizer) -> None:
        if not is_capturing():
            self._deliveries.before_update(optimizer)
            self._clip_calls.before_update(optimizer)
            self._windows.before_update(optimizer)
            self._model_calls.before_update()
            roundings.add_samples(self._recording, optimizer)

    def after_update(self) -> None:
        self._deliveries.after_update()
        self._clip_calls.after_update()
