"""The events of a recorded training, and the loop that passes them on."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit.capture import graphs

if TYPE_CHECKING:
    from accuracy_kit.capture.recording import Recording
    from accuracy_kit.capture.saves import Save


class Listener:
    """It follows one rank's training, from just after the initial state was read. It must change no bit of it."""

    hears_captures: ClassVar[bool] = False
    """Whether it also gets events while a CUDA graph is captured, when no value can be read."""

    def __init__(self, recording: "Recording") -> None:
        self.recording = recording

    def guarded(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        """Return a hook for torch in a form whose errors end the recording, and not the training."""
        return self.recording.shield.guarded(hook, type(self))

    def before_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """An outermost module is about to run, with gradients on. It need not be the model's."""

    def before_pass(self) -> None:
        """A forward or backward pass is about to begin. A listener that is added now hears all of it."""

    def on_inputs(self, inputs: Mapping[str, Any]) -> None:
        """A forward pass of the training begins, on this data."""

    def after_forward(self, module: nn.Module, output: Any, is_held: bool) -> None:
        """An outermost module has run, with gradients on or off. One that `is_held` belongs to the model."""

    def on_token_losses(self, values: torch.Tensor) -> None:
        """The adapter or the script has reported each token's loss in a micro-batch."""

    def on_any_backward(self) -> None:
        """A backward pass begins, perhaps one whose losses the adapter reports by itself."""

    def on_backward(self, roots: Sequence[torch.Tensor]) -> None:
        """One begins from these tensors, which are the training's losses."""

    def after_backward(self) -> None: ...

    def on_loss_scale(self, scale: torch.Tensor) -> None:
        """The open step's losses are multiplied by this, so its gradients may overflow."""

    def on_gradients(self) -> None:
        """A framework has summed them, and has not yet clipped them."""

    def on_norm(self, norm: torch.Tensor) -> None:
        """The training has taken its gradients' norm. A framework tells of that after the update."""

    def on_clip(self, parameters: Sequence[torch.Tensor], threshold: float, norm: Any, scaler: Any) -> None:
        """Gradients are about to be clipped, by value if there is no norm. The scaler is AMP's, if there is one."""

    def before_scaled_step(self, scaler: Any, optimizer: Optimizer) -> None: ...

    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are final."""

    def after_update(self) -> None:
        """An optimizer has stepped. If that ended a step, `recording.steps` counts it."""

    def on_other_update(self, optimizer: Optimizer) -> None:
        """An optimizer that is not followed is about to step."""

    def on_replay(self) -> None:
        """A part of the open step runs in a CUDA graph, and so gives no events."""

    def on_save(self, save: "Save") -> None: ...

    def after_write(self, step: int) -> None:
        """The record has this step, and step 0 is the initial state. It comes again if rows are added to the step."""

    def before_stop(self) -> None:
        """The steps that were asked for are taken, and the script's variables are still alive."""

    def at_the_end(self, recording: "Recording", is_final: bool) -> None:
        """Add the rows that only the end has. Unless it `is_final`, `recording` is a copy and training may go on."""

    def close(self) -> None:
        """Take any hooks off."""


class Bus:
    """An event reaches only the listeners that override it, so the others cost nothing."""

    def __init__(self, events: type, as_called: Callable[[Any, type], Any] = lambda method, _: method) -> None:
        """The class `events` has the methods to pass over. `as_called` may wrap a listener's, given its class."""
        self._events, self._as_called = events, as_called
        self.listeners: tuple[Any, ...] = ()
        self._handlers: dict[tuple[str, bool], list[Callable[..., None]]] = {}

    def add(self, listener: Any) -> None:
        self.listeners, self._handlers = (*self.listeners, listener), {}

    def remove(self, listener: Any) -> None:
        self.listeners, self._handlers = tuple(other for other in self.listeners if other is not listener), {}

    def tell(self, event: str, *arguments: Any) -> None:
        known, key = self._handlers, (event, graphs.is_capturing())
        if key not in known:
            known[key] = [
                self._as_called(getattr(listener, event), type(listener))
                for listener in self.listeners
                if getattr(type(listener), event, None) is not getattr(self._events, event, None)
                and (getattr(listener, "hears_captures", True) or not key[1])
            ]
        for handler in known[key]:
            handler(*arguments)
