"""What an adapter can tell the recorder. Each moment of a step becomes rows, and an event on the bus."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit import patching
from accuracy_kit.capture import determinism, dtensors, launcher, losses, patches, stopping
from accuracy_kit.capture.tensors import as_tensor, has_elements, tensors_in
from accuracy_kit.records.schema import AMP_SCALE, AMP_SKIPPED
from accuracy_kit.records.steps import OBSERVED

if TYPE_CHECKING:
    from accuracy_kit.capture.adapters.base import Piece
    from accuracy_kit.capture.recording import Recording

_Method = TypeVar("_Method", bound=Callable[..., Any])


def shielded(method: _Method) -> _Method:
    """For all that the training calls."""

    @functools.wraps(method)
    def guarded(self: "Events", /, *args: Any, **kwargs: Any) -> Any:
        self._has_news = True
        return self._shield.run(method, self, *args, **kwargs)

    return guarded  # type: ignore[return-value]


class Events:
    """The calls come in the order of a step."""

    def __init__(self, recording: "Recording") -> None:
        self.recording, self._adapter, self._shield = recording, recording.adapter, recording.shield
        self._calls, self._tell = frozenset(recording.adapter.torch_calls), recording.bus.tell
        self._trainer = os.getpid()
        self._last_step = launcher.profile().get("steps") or math.inf
        self._undo = ExitStack()
        self._nested: list[Optimizer] = []
        """Those that were stepped within another's step."""
        self._awaits_gradients = self._has_news = self._has_token_losses = False
        self._scaler: Any = None
        self._scaling: Any = None
        self._loss_scale: torch.Tensor | None = None
        self._computed: set[int] = set()

    def _hears(self, call: str) -> bool:
        """A data loader's forked workers inherit the hooks."""
        return call in self._calls and not self.recording.is_muted and os.getpid() == self._trainer

    def _work_begins(self) -> None:
        """Stop only as the next step begins, so that the script can still log and save the last one."""
        determinism.note_mode()
        if tape := self.recording.tapes.open:
            tape.begins_step = True
        elif self.recording.steps >= self._last_step:
            self.recording.was_stopped = True
            self._tell("before_stop")
            stopping.stop(self.recording.rank)
        else:
            self.recording.journal.wake()

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Until the recording ends, `owner.name(...)` calls `wrapper(original, ...)`."""
        self._undo.enter_context(patching.wrapped(owner, name, functools.partial(self._shield.around, wrapper)))

    def guarded(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        """Return the hook in a form whose errors end the recording, and not the training."""
        return self._shield.guarded(hook)

    def muted(self) -> AbstractContextManager[None]:
        """torch's calls within are no part of the training, as when a pipeline infers its shapes."""
        return patches.Inside(self.recording, "is_muted")

    @contextmanager
    def own_backward(self, losses: Sequence[torch.Tensor] = ()) -> Iterator[None]:
        """Around a backward pass that goes past `torch.autograd.backward`, with the losses that it starts from."""
        self.on_backward(losses)
        self.recording.is_in_own_backward = not self.recording.is_muted
        try:
            with self.muted():  # checkpointing may run the forward pass again
                yield
        finally:
            self.recording.is_in_own_backward = False
        self.after_backward()

    @shielded
    def inputs(self, inputs: Mapping[str, Any]) -> None:
        """A forward pass of the training begins, on this data."""
        self._work_begins()
        self.recording.note_numerics()
        self._tell("before_pass")
        self._tell("on_inputs", inputs)
        if self.recording.is_asleep:
            return
        # What has a history is another module's output, not data.
        data = [named for named in tensors_in("", inputs) if named[1].grad_fn is None or not named[1].requires_grad]
        self.recording.add_inputs([named for named in data if has_elements(named[1])])

    @shielded
    def compute_weights(self, pieces: Iterable["Piece"]) -> None:
        """The forward pass uses these. Each name counts once in a step."""
        self.recording.add_compute_weights(pieces)

    def _note_compute_weights(self, module: nn.Module | None) -> None:
        """After the forward pass, since a framework may refresh the weights in a hook as that begins."""
        if id(module) not in self._computed and self.recording.wants_compute_weights:
            self._computed.add(id(module))
            self.compute_weights(self._adapter.compute_weights(module))

    @shielded
    def loss(self, loss: torch.Tensor | None, per_token: torch.Tensor | None = None) -> None:
        """This rank has the loss of a micro-batch."""
        if per_token is not None:
            self._tell("on_token_losses", per_token)
            self._add_token_losses("loss", per_token, is_fallback=False)
        if loss is not None:
            self.recording.add_values("loss", "loss", loss.detach().reshape(()), per_rank=True)

    def _add_token_losses(self, name: str, values: torch.Tensor, is_fallback: bool = True) -> None:
        self._has_token_losses = True
        if self._adapter.unseen.get("token_loss") == losses.OWN_CROSS_ENTROPY:
            del self._adapter.unseen["token_loss"]
        self.recording.add_values("token_loss", name, values, per_rank=True, is_fallback=is_fallback)

    @shielded
    def loss_scale(self, scale: torch.Tensor | float) -> None:
        """The losses that `backward` is called on in this step are multiplied by this."""
        self._set_loss_scale(as_tensor(scale).reshape(()).to(torch.float32, copy=True))
        self._tell("on_loss_scale", self._loss_scale)

    def _set_loss_scale(self, scale: torch.Tensor | None) -> None:
        self._loss_scale = scale
        if tape := self.recording.tapes.open:
            tape.actions.append(functools.partial(self._set_loss_scale, scale))

    @shielded
    def values(self, kind: str, name: str, values: Any, per_rank: bool = False) -> None:
        """Keep a number or a small tensor exactly."""
        self.recording.add_values(kind, name, values, per_rank)

    @shielded
    def tensors(self, kind: str, pieces: Iterable["Piece"], per_rank: bool = False) -> None:
        """Digest any other tensors."""
        self.recording.add_tensors([kind], pieces, per_rank)

    def declare(self, **capabilities: Any) -> None:
        """State facts for the findings, such as `clip_grad`, the threshold that was asked for."""
        self.recording.capabilities |= capabilities

    @shielded
    def observe(self, code: str | None, told: str) -> None:
        """Report a finding that no row shows, or without a code a note. `{step}` in the text is the open step."""
        self.evidence(OBSERVED, (code, told.replace("{step}", str(self.recording.steps + 1))))

    @shielded
    def evidence(self, topic: str, entry: Any) -> None:
        """Give plain values to the checks that read this topic."""
        self.recording.add_evidence(topic, entry)

    @shielded
    def gradients_ready(self) -> None:
        """The gradients are summed and not yet clipped."""
        self.recording.add_gradients()
        self._tell("on_gradients")

    @shielded
    def norm(
        self, norm: torch.Tensor, threshold: float, is_reproducible: bool, coefficient: torch.Tensor | None = None
    ) -> None:
        """The gradients are about to be clipped, by torch's formula unless a `coefficient` is given.

        A threshold of infinity means that the norm is only measured.
        """
        recording = self.recording
        recording.add_values("grad_norm", "grad_norm", norm)
        self._tell("on_norm", norm)
        # Some trainers clip to infinity only to learn the norm.
        if threshold == math.inf or recording.is_asleep:
            return
        if not is_reproducible:
            launcher.refuse_float_norm(f"the script clips to {threshold:g} with a float norm")
        is_proven = is_reproducible and recording.capabilities.get("reproducible_norm", True)
        recording.capabilities |= {"clips": True, "reproducible_norm": is_proven}
        is_whole = not dtensors.is_dtensor(norm) or all(placement.is_replicate() for placement in norm.placements)
        if coefficient is None and is_whole:
            local = dtensors.local_or_itself(norm).detach()
            coefficient = (threshold / (local + 1e-6)).clamp(max=1.0)
        if coefficient is not None:
            recording.add_values("clip_coef", "clip_coef", coefficient)

    @shielded
    def on_backward(self, roots: Any) -> None:
        self._tell("before_pass")
        self._tell("on_any_backward")
        if self._hears("backward"):
            self._backward_begins(roots)
        if os.getpid() == self._trainer:
            self.recording.journal.write_meanwhile()

    def _backward_begins(self, roots: Any) -> None:
        self._work_begins()
        self.recording.note_numerics()
        self._note_compute_weights(None)
        tensors = [tensor for _, tensor in tensors_in("", roots)]
        self._tell("on_backward", tensors)
        for loss in () if self.recording.is_asleep else tensors:
            if loss.numel() == 1:
                value = losses.unscaled(loss.detach().reshape(()), self._loss_scale)
                self.recording.add_values("loss", "loss", value, per_rank=True, is_fallback=True)
                if not self._has_token_losses and losses.is_from_another_cross_entropy(loss):
                    self._adapter.unseen.setdefault("token_loss", losses.OWN_CROSS_ENTROPY)

    @shielded
    def after_backward(self) -> None:
        if self._hears("backward"):
            self._tell("after_backward")

    @shielded
    def on_scale(self, scaler: Any) -> None:
        """A subclass of torch's `GradScaler` has multiplied a loss by its own code."""
        if self._hears("backward"):
            self._scaling = scaler
            self.loss_scale(scaler._scale)

    @shielded
    def on_clip(
        self,
        parameters: list[torch.Tensor],
        threshold: float,
        norm: torch.Tensor | None,
        is_reproducible: bool,
        coefficient: torch.Tensor | None = None,
    ) -> None:
        """Where `torch_calls` has `clip`: the framework's own function clips, and counts as torch's would."""
        if "clip" in self._calls:
            self.recording.note_numerics()
            self.recording.add_gradients(parameters)
            self._tell("on_clip", parameters, threshold, norm, self._scaling)
            if norm is not None:
                self.norm(norm, threshold, is_reproducible, coefficient)

    @shielded
    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are final."""
        self._begin_update(optimizer)
        self._gradients_are_final(optimizer)

    def _begin_update(self, optimizer: Optimizer) -> None:
        self.recording.tapes.when_run(functools.partial(self.recording.begin_update, optimizer))
        self._work_begins()
        self._awaits_gradients = True

    def _gradients_are_final(self, optimizer: Optimizer) -> None:
        if self._awaits_gradients:
            self._awaits_gradients = False
            self.recording.before_update(optimizer)
            self._tell("before_update", optimizer)

    @shielded
    def after_update(self, optimizer: Optimizer) -> None:
        """The main weights are updated. The step ends when all optimizers have come here."""
        scaled, self._scaler = self._scaler, None
        if scaled and not self.recording.is_asleep:
            scaler, stepped = scaled
            found = list(scaler._per_optimizer_states[id(stepped)]["found_inf_per_device"].values())
            overflowed = torch.stack([flag.to(found[0].device) for flag in found]).sum()
            self.recording.add_values("optimizer", AMP_SKIPPED, overflowed)
        if self._loss_scale is not None:
            self.recording.add_values("optimizer", AMP_SCALE, self._loss_scale)
            self._set_loss_scale(None)
        nested, self._nested = self._nested, []
        self.recording.after_update(optimizer, nested)
        self._computed.clear()
        self.recording.tapes.when_run(functools.partial(self._tell, "after_update"))
