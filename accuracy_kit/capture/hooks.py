"""Turn what a training does into calls on its recording. The events come from torch's calls or from the adapter."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit import patching
from accuracy_kit.capture import determinism, dtensors, launcher, losses, modules, patches, saves, stopping
from accuracy_kit.capture.adapters.base import Piece
from accuracy_kit.capture.aftermath import Aftermath, note_unrecorded
from accuracy_kit.capture.blind_spots import BlindSpots
from accuracy_kit.capture.evaluations import Evaluations
from accuracy_kit.capture.evidence.watchers import Watchers
from accuracy_kit.capture.optimizer_steps import Steps, unwrapped_optimizer
from accuracy_kit.capture.options import matches
from accuracy_kit.capture.recording import Recording, as_tensor
from accuracy_kit.capture.shield import Shield
from accuracy_kit.capture.tensors import has_elements, tensors_in
from accuracy_kit.capture.use_order import UseOrder
from accuracy_kit.records.schema import AMP_SCALE, AMP_SKIPPED, FUSED_HEAD

_Method = TypeVar("_Method", bound=Callable[..., Any])
_EARLIER_GRAPH = (
    "the training replays a CUDA graph that was captured before the recording began, so what it computes is not seen. "
    "Open the Recorder, or make the optimizer, before the capture"
)


def _shielded(method: _Method) -> _Method:
    """For all that the training calls."""

    @functools.wraps(method)
    def guarded(self: "Hooks", /, *args: Any, **kwargs: Any) -> Any:
        self._has_news = True
        return self._shield.run(method, self, *args, **kwargs)

    return guarded  # type: ignore[return-value]


class Hooks(patches.Listener):
    """It implements the `Events` that adapters report to."""

    def __init__(self, recording: Recording, shield: Shield) -> None:
        self.recording, self._adapter, self._shield = recording, recording.adapter, shield
        self._calls = frozenset(recording.adapter.torch_calls)
        self._opener = self._trainer = os.getpid()
        self._last_step = launcher.profile().get("steps") or math.inf
        self._undo = ExitStack()
        self._steps = Steps(self._begin_update, self._gradients_are_final, self.after_update, self.guarded)
        self._awaits_gradients = self._has_news = self._has_token_losses = False
        self._scaler: Any = None
        self._scaling: Any = None
        self._loss_scale: torch.Tensor | None = None
        self._is_muted = self._is_in_own_backward = False
        self._computed: set[int] = set()
        self._evaluations, self._aftermath = Evaluations(recording), Aftermath(recording)
        with self._undo as undo:
            self._watchers = Watchers(recording, self._hears_gradients, shield)
            undo.callback(self._watchers.close)
            self._blind_spots = BlindSpots(recording) if "forward" in self._calls else None
            learns_order = self._calls >= {"forward", "backward"} and self._adapter.positions() is None
            self._use_order = undo.enter_context(UseOrder(self._adapter.models)) if learns_order else None
            self._start_hearing()
            self._undo = undo.pop_all()
        launcher.mark_training()

    def _start_hearing(self) -> None:
        if "clip" in self._calls:
            self.recording.capabilities.setdefault("clips", False)
        if self._calls - {"step"}:
            patches.listen(self)
            self._undo.callback(patches.stop_listening, self)
            self._undo.enter_context(saves.heard_by(self._on_save))
        for optimizer in self.recording.optimizers:
            self._watch_steps(optimizer)
        for prefix, module in modules.modules_of(self._adapter.models):
            if prefix and matches(prefix[:-1], self.recording.options.activations):
                hook = _LocalHook(functools.partial(self._on_activation, prefix[:-1]))
                self._undo.enter_context(module.register_forward_hook(hook))
        self._adapter.watch(self)

    @_shielded
    def adopt(self, optimizer: Optimizer) -> None:
        """Follow an optimizer that was made after the recording began, perhaps in a forked process."""
        if self._trainer != os.getpid() and not torch.utils.data.get_worker_info():
            self._trainer = os.getpid()
            launcher.mark_training()
        if optimizer not in self.recording.optimizers and self._adapter.adopts_optimizers:
            self.recording.optimizers.append(optimizer)
            self._watch_steps(optimizer)

    def close(self, finished: bool) -> None:
        self._undo.close()
        if os.getpid() == self._opener:
            if finished:
                self._shield.run(self.recording.finish, functools.partial(self._last_look, is_final=True))
            self.recording.journal.close()

    def rest(self) -> None:
        """Leave the record whole, in case nothing follows."""
        if self._has_news and os.getpid() == self._opener:
            self._has_news = False
            self._shield.run(self.recording.rest, functools.partial(self._last_look, is_final=False))

    def _last_look(self, recording: Recording, is_final: bool) -> list[dict[str, str]]:
        self._evaluations.record_unreached(recording)
        self._evaluations.note_compiled()
        self._aftermath.at_the_end(recording)
        if not self._blind_spots:
            return []
        return self._blind_spots.at_the_end() if is_final else self._blind_spots.at_rest()

    def _hears(self, call: str) -> bool:
        """A data loader's forked workers inherit the hooks."""
        return call in self._calls and not self._is_muted and os.getpid() == self._trainer

    def _hears_gradients(self) -> bool:
        """`autograd.grad` passes through a weight's hooks too, and delivers nothing to it."""
        if self._is_in_own_backward:
            return True
        return not self._is_muted and (patches.is_in_backward() or "backward" not in self._calls)

    def _work_begins(self) -> None:
        """Stop only as the next step begins, so that the script can still log and save the last one."""
        determinism.note_mode()
        if tape := self.recording.tapes.open:
            tape.begins_step = True
        elif self.recording.steps >= self._last_step:
            self.recording.was_stopped = True
            if self._blind_spots:
                self._blind_spots.before_stop()
            stopping.stop(self.recording.rank)
        else:
            self.recording.journal.wake()

    # The events.

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._undo.enter_context(patching.wrapped(owner, name, functools.partial(self._shield.around, wrapper)))

    def guarded(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        return patches.uncompiled(functools.partial(self._shield.run, hook))

    @contextmanager
    def muted(self) -> Iterator[None]:
        was_muted, self._is_muted = self._is_muted, True
        try:
            yield
        finally:
            self._is_muted = was_muted

    @contextmanager
    def own_backward(self, losses: Sequence[torch.Tensor] = ()) -> Iterator[None]:
        self.on_backward(losses)
        self._is_in_own_backward = not self._is_muted
        try:
            with self.muted():  # checkpointing may run the forward pass again
                yield
        finally:
            self._is_in_own_backward = False
        self.after_backward()

    @_shielded
    def inputs(self, inputs: Mapping[str, Any]) -> None:
        self._work_begins()
        self.recording.note_numerics()
        self._watchers.on_inputs(inputs)
        # What has a history is another module's output, not data.
        data = [named for named in tensors_in("", inputs) if named[1].grad_fn is None or not named[1].requires_grad]
        self.recording.add_inputs([named for named in data if has_elements(named[1])])

    @_shielded
    def compute_weights(self, pieces: Iterable[Piece]) -> None:
        self.recording.add_compute_weights(pieces)

    @_shielded
    def loss(self, loss: torch.Tensor | None, per_token: torch.Tensor | None = None) -> None:
        if per_token is not None:
            self._add_token_losses("loss", per_token, is_fallback=False)
        if loss is not None:
            self.recording.add_values("loss", "loss", loss.detach().reshape(()), per_rank=True)

    def _add_token_losses(self, name: str, values: torch.Tensor, is_fallback: bool = True) -> None:
        self._has_token_losses = True
        if self._adapter.unseen.get("token_loss") == losses.OWN_CROSS_ENTROPY:
            del self._adapter.unseen["token_loss"]
        self.recording.add_values("token_loss", name, values, per_rank=True, is_fallback=is_fallback)

    @_shielded
    def loss_scale(self, scale: torch.Tensor | float) -> None:
        self._set_loss_scale(as_tensor(scale).reshape(()).to(torch.float32, copy=True))

    def _set_loss_scale(self, scale: torch.Tensor | None) -> None:
        self._loss_scale = scale
        if tape := self.recording.tapes.open:
            tape.actions.append(functools.partial(self._set_loss_scale, scale))

    @_shielded
    def values(self, kind: str, name: str, values: Any, per_rank: bool = False) -> None:
        self.recording.add_values(kind, name, values, per_rank)

    @_shielded
    def tensors(self, kind: str, pieces: Iterable[Piece], per_rank: bool = False) -> None:
        self.recording.add_tensors([kind], pieces, per_rank)

    def declare(self, **capabilities: Any) -> None:
        self.recording.capabilities |= capabilities

    @_shielded
    def observe(self, code: str | None, told: str) -> None:
        self.recording.observe(code, told.replace("{step}", str(self.recording.steps + 1)))

    @_shielded
    def gradients_ready(self) -> None:
        self.recording.add_gradients()

    @_shielded
    def norm(
        self, norm: torch.Tensor, threshold: float, is_reproducible: bool, coefficient: torch.Tensor | None = None
    ) -> None:
        recording = self.recording
        recording.add_values("grad_norm", "grad_norm", norm)
        # Some trainers clip to infinity only to learn the norm.
        if threshold == math.inf:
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

    @_shielded
    def before_update(self, optimizer: Optimizer) -> None:
        self._begin_update(optimizer)
        self._gradients_are_final(optimizer)

    @_shielded
    def after_update(self, optimizer: Optimizer) -> None:
        if self._scaler:
            (scaler, stepped), self._scaler = self._scaler, None
            found = list(scaler._per_optimizer_states[id(stepped)]["found_inf_per_device"].values())
            overflowed = torch.stack([flag.to(found[0].device) for flag in found]).sum()
            self.recording.add_values("optimizer", AMP_SKIPPED, overflowed)
        if self._loss_scale is not None:
            self.recording.add_values("optimizer", AMP_SCALE, self._loss_scale)
            self._set_loss_scale(None)
        if self._use_order:
            self.recording.journal.use_order = self._use_order.finish(self._adapter.names())
            self._use_order = None
        nested, self._steps.nested = self._steps.nested, []
        self.recording.after_update(optimizer, nested)
        self._computed.clear()
        for follower in (self._watchers, self._evaluations, self._aftermath, self._blind_spots):
            if follower:
                self.recording.tapes.when_run(follower.after_update)

    # torch's calls.

    @_shielded
    def on_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._hears("forward") or not self._adapter.holds(module):
            return
        # An evaluation after the last step does not begin the next, even with gradients on.
        is_done = self.recording.steps >= self._last_step
        if not (is_done and self._evaluations.is_switched_to_evaluation(module)):
            self.inputs(self._adapter.data_among(module, {"args": args, **kwargs}))

    @_shielded
    def after_forward(self, module: nn.Module, output: Any) -> None:
        if self._hears("forward"):
            is_held = self._adapter.holds(module)
            self._evaluations.add(module, output, is_held)
            self._watchers.after_forward(module, is_held)
            if is_held and torch.is_grad_enabled():
                self._note_compute_weights(module)
                if (values := self._adapter.token_losses_in(output)) is not None:
                    self._add_token_losses(FUSED_HEAD, values)

    @_shielded
    def _on_save(self, save: saves.Save) -> None:
        if os.getpid() != self._trainer:
            note_unrecorded(save)
            return
        self._aftermath.add_saved(save)
        if self._blind_spots:
            self._blind_spots.after_save()

    def _note_compute_weights(self, module: nn.Module | None) -> None:
        """After the forward pass, since a framework may refresh the weights in a hook as that begins."""
        if id(module) not in self._computed and self.recording.wants_compute_weights:
            self._computed.add(id(module))
            self.compute_weights(self._adapter.compute_weights(module))

    @_shielded
    def _on_activation(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        is_training = module.training and not (patches.is_recomputing() or patches.is_rehearsing() or self._is_muted)
        if is_training and self.recording.is_due:
            outputs = [named for named in tensors_in(name, output) if has_elements(named[1])]
            self.recording.add_tensors(["activation"], outputs, per_rank=True)

    @_shielded
    def on_cross_entropy(self, result: torch.Tensor, arguments: dict[str, Any]) -> None:
        # On a DTensor this would add a collective, and under vmap there are no plain values.
        if self._hears("cross_entropy") and type(result) is torch.Tensor and has_elements(result):
            if has_elements(target := arguments["target"]) and target.grad_fn is None:
                self.recording.add_inputs([("target", target)])
            self._add_token_losses("cross_entropy", losses.of_tokens(result, arguments))

    @_shielded
    def on_backward(self, roots: Any) -> None:
        self._watchers.count_backward()
        if not self._hears("backward"):
            return
        self._watchers.on_backward()
        self._work_begins()
        self.recording.note_numerics()
        self._note_compute_weights(None)
        for _, loss in tensors_in("", roots):
            if self._use_order:
                self._use_order.read_graph(loss)
            if loss.numel() == 1:
                self._watchers.on_loss(loss)
                value = losses.unscaled(loss.detach().reshape(()), self._loss_scale)
                self.recording.add_values("loss", "loss", value, per_rank=True, is_fallback=True)
                if not self._has_token_losses and losses.is_from_another_cross_entropy(loss):
                    self._adapter.unseen.setdefault("token_loss", losses.OWN_CROSS_ENTROPY)

    @_shielded
    def after_backward(self) -> None:
        if self._hears("backward"):
            self._watchers.after_backward()

    @_shielded
    def on_scale(self, scaler: Any) -> None:
        if self._hears("backward"):
            self._scaling = scaler
            self.loss_scale(scaler._scale)

    @_shielded
    def on_clip(
        self,
        parameters: list[torch.Tensor],
        threshold: float,
        norm: torch.Tensor | None,
        is_reproducible: bool,
        coefficient: torch.Tensor | None = None,
    ) -> None:
        if "clip" in self._calls:
            self.recording.note_numerics()
            self.recording.add_gradients(parameters)
            self._watchers.on_clip(parameters, threshold, norm, self._scaling)
            if norm is not None:
                self.norm(norm, threshold, is_reproducible, coefficient)

    @_shielded
    def before_scaled_step(self, scaler: Any, optimizer: Optimizer) -> None:
        inner = unwrapped_optimizer(optimizer)
        if "step" in self._calls and inner in self.recording.optimizers:
            self._scaler = (scaler, optimizer)
            self._watchers.before_scaled_step(scaler, inner)

    @_shielded
    def after_scaled_step(self, optimizer: Optimizer | None) -> None:
        """A step that AMP skips counts too, so that steps stay in line with the loop's iterations."""
        if self._scaler and optimizer is not None:
            inner = unwrapped_optimizer(optimizer)
            self._before_step(inner, (inner,), {})
            self._after_step(inner)
        self._scaler = None

    @_shielded
    def before_capture(self, graph: Any) -> None:
        self._computed.clear()
        self.recording.before_capture(graph)

    @_shielded
    def before_replay(self, graph: Any) -> None:
        tape = self.recording.tapes.of(graph)
        if tape and tape.begins_step:
            self._work_begins()
            self._watchers.lose_sight()
        elif tape is None and self._hears("forward") and not (patches.is_in_module() or patches.is_recomputing()):
            self._adapter.unseen.setdefault("framework", _EARLIER_GRAPH)

    @_shielded
    def after_replay(self, graph: Any) -> None:
        # Within a module, the graph is a part of a pass that has been heard of.
        if (tape := self.recording.tapes.of(graph)) and not (patches.is_in_module() or patches.is_recomputing()):
            for action in tape.actions:
                action()

    # The optimizers' own hooks.

    def _watch_steps(self, optimizer: Optimizer) -> None:
        if "step" in self._calls:
            # Keeping the compiler out imports it, which the reference training has no other need for.
            guard = patches.uncompiled if self._calls - {"step"} else lambda hook: hook
            self._undo.enter_context(optimizer.register_step_pre_hook(guard(self._before_step)))
            self._undo.enter_context(optimizer.register_step_post_hook(guard(self._after_step)))

    @_shielded
    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._steps.before(optimizer, args, kwargs)

    def _begin_update(self, optimizer: Optimizer) -> None:
        self.recording.tapes.when_run(functools.partial(self.recording.begin_update, optimizer))
        self._work_begins()
        self._awaits_gradients = True

    def _gradients_are_final(self, optimizer: Optimizer) -> None:
        if self._awaits_gradients:
            self._awaits_gradients = False
            self.recording.before_update(optimizer)
            self._watchers.before_update(optimizer)

    @_shielded
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._steps.after(optimizer)


class _LocalHook:
    """A hook that a copy or a pickle of its module leaves behind."""

    def __init__(self, hook: Callable[..., None] | None = None) -> None:
        self._hook = hook and patches.uncompiled(hook)

    def __call__(self, *arguments: Any) -> None:
        if not torch.compiler.is_compiling() and self._hook:
            self._hook(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _LocalHook, ()
