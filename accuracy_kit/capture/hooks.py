"""Turn what a training does into calls on its recording. The events come from torch's calls or from the adapter."""

import functools
import inspect
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit.capture import dtensors, launcher, modules, patches
from accuracy_kit.capture.adapters.base import Piece
from accuracy_kit.capture.blind_spots import BlindSpots
from accuracy_kit.capture.evidence.clip_calls import ClipCalls
from accuracy_kit.capture.evidence.deliveries import Deliveries
from accuracy_kit.capture.evidence.model_calls import ModelCalls
from accuracy_kit.capture.evidence.windows import Windows
from accuracy_kit.capture.recording import Recording, as_tensor, matches
from accuracy_kit.capture.tensors import tensors_in
from accuracy_kit.capture.use_order import UseOrder
from accuracy_kit.records.schema import AMP_SCALE, AMP_SKIPPED, FUSED_HEAD
from accuracy_kit_kernels.dispatch import is_in_memory, unintercepted


class Stop(SystemExit):
    """The steps that were asked for are recorded."""


class Hooks(patches.Listener):
    """It implements the `Events` that adapters report to."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self._adapter = recording, recording.adapter
        self._calls = frozenset(recording.adapter.torch_calls)
        self._opener = self._trainer = os.getpid()
        self._last_step = launcher.profile().get("steps") or math.inf
        self.peers: Sequence[Hooks] = [self]
        """Those of all records of this training. A plain one may count the steps otherwise."""
        self._undo = ExitStack()
        self._nested: list[Optimizer] = []
        self._awaits_gradients = False
        self._scaler: Any = None
        self._scaling: Any = None
        self._loss_scale: torch.Tensor | None = None
        self._is_muted = self._is_in_own_backward = False
        self._deliveries = Deliveries(recording, self._hears_gradients)
        self._undo.callback(self._deliveries.close)
        self._clip_calls, self._windows = ClipCalls(recording), Windows(recording)
        self._model_calls = ModelCalls(recording)
        self._computed: set[int] = set()
        self._blind_spots = BlindSpots(recording) if "forward" in self._calls else None
        learns_order = self._calls >= {"forward", "backward"} and self._adapter.positions() is None
        self._use_order = UseOrder(self._adapter.models) if learns_order else None
        if "clip" in self._calls:
            recording.capabilities.setdefault("clips", False)
        if self._calls - {"step"}:
            patches.listen(self)
            self._undo.callback(patches.stop_listening, self)
        if self._use_order:
            self._undo.enter_context(self._use_order)
        for optimizer in recording.optimizers:
            self._watch_steps(optimizer)
        for prefix, module in modules.modules_of(self._adapter.models):
            if prefix and matches(prefix[:-1], recording.options.activations):
                hook = _LocalHook(functools.partial(self._on_activation, prefix[:-1]))
                self._undo.enter_context(module.register_forward_hook(hook))
        self._adapter.watch(self)
        launcher.mark_training()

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
            self.recording.close(finished, self._blind_spots.at_the_end() if self._blind_spots and finished else ())

    def _hears(self, call: str) -> bool:
        """A data loader's forked workers inherit the hooks."""
        return call in self._calls and not self._is_muted and os.getpid() == self._trainer

    def _hears_gradients(self) -> bool:
        """`autograd.grad` passes through a weight's hooks too, and delivers nothing to it."""
        if self._is_in_own_backward:
            return True
        return not self._is_muted and (patches.is_recomputing() or "backward" not in self._calls)

    def _stop_if_done(self) -> None:
        """Stop only as the next step begins, so that the script can still log and save the last one."""
        if all(peer.recording.steps >= self._last_step for peer in self.peers):
            if self._blind_spots:
                self._blind_spots.before_stop()
            launcher.mark_stopped(self.recording.rank)
            raise Stop(0)

    # The events.

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._undo.enter_context(patches.wrapped(owner, name, wrapper))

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

    def inputs(self, inputs: Mapping[str, Any]) -> None:
        self._stop_if_done()
        self.recording.note_numerics()
        self._deliveries.on_inputs(inputs)
        # What has a history is another module's output, not data.
        data = [named for named in tensors_in("", inputs) if named[1].grad_fn is None or not named[1].requires_grad]
        self.recording.add_tensors(["input"], [named for named in data if _is_readable(named[1])], per_rank=True)

    def compute_weights(self, pieces: Iterable[Piece]) -> None:
        self.recording.add_compute_weights(pieces)

    def loss(self, loss: torch.Tensor | None, per_token: torch.Tensor | None = None) -> None:
        if per_token is not None:
            self.recording.add_values("token_loss", "loss", per_token, per_rank=True)
        if loss is not None:
            self.recording.add_values("loss", "loss", loss.detach().reshape(()), per_rank=True)

    def loss_scale(self, scale: torch.Tensor | float) -> None:
        self._loss_scale = as_tensor(scale).reshape(()).to(torch.float32, copy=True)

    def values(self, kind: str, name: str, values: Any, per_rank: bool = False) -> None:
        self.recording.add_values(kind, name, values, per_rank)

    def tensors(self, kind: str, pieces: Iterable[Piece], per_rank: bool = False) -> None:
        self.recording.add_tensors([kind], pieces, per_rank)

    def declare(self, **capabilities: Any) -> None:
        self.recording.capabilities |= capabilities

    def observe(self, code: str | None, told: str) -> None:
        self.recording.observe(code, told.replace("{step}", str(self.recording.steps + 1)))

    def gradients_ready(self) -> None:
        self.recording.add_gradients()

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

    def before_update(self, optimizer: Optimizer) -> None:
        self._begin_update(optimizer)
        self._gradients_are_final(optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        if self._scaler:
            (scaler, stepped), self._scaler = self._scaler, None
            found = list(scaler._per_optimizer_states[id(stepped)]["found_inf_per_device"].values())
            overflowed = torch.stack([flag.to(found[0].device) for flag in found]).sum()
            self.recording.add_values("optimizer", AMP_SKIPPED, overflowed)
        if self._loss_scale is not None:
            self.recording.add_values("optimizer", AMP_SCALE, self._loss_scale)
            self._loss_scale = None
        if self._use_order:
            self.recording.journal.use_order = self._use_order.finish(self._adapter.names())
            self._use_order = None
        nested, self._nested = self._nested, []
        self.recording.after_update(optimizer, nested)
        self._computed.clear()
        self._deliveries.after_update()
        self._clip_calls.after_update()
        if self._blind_spots:
            self._blind_spots.after_update()

    # torch's calls.

    def on_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._hears("forward") or not self._adapter.holds(module):
            return
        # An evaluation after the last step does not begin the next, even with gradients on.
        is_done = self.recording.steps >= self._last_step
        if not (is_done and self._blind_spots and self._blind_spots.evaluations.is_switched_to_evaluation(module)):
            self.inputs(self._adapter.data_among(module, {"args": args, **kwargs}))

    def after_forward(self, module: nn.Module, output: Any) -> None:
        if self._hears("forward") and self._blind_spots:
            is_held = self._adapter.holds(module)
            self._blind_spots.evaluations.after_forward(module, is_held)
            self._model_calls.after_forward(module, is_held)
            if is_held and torch.is_grad_enabled():
                self._note_compute_weights(module)
                if (losses := self._adapter.token_losses_in(output)) is not None:
                    self.recording.add_values("token_loss", FUSED_HEAD, losses, per_rank=True, is_fallback=True)

    def _note_compute_weights(self, module: nn.Module | None) -> None:
        """After the forward pass, since a framework may refresh the weights in a hook as that begins."""
        if id(module) not in self._computed and self.recording.wants_compute_weights:
            self._computed.add(id(module))
            self.compute_weights(self._adapter.compute_weights(module))

    def _on_activation(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or patches.is_recomputing() or self._is_muted:
            return
        if module.training and self.recording.is_due:
            outputs = [named for named in tensors_in(name, output) if _is_readable(named[1])]
            self.recording.add_tensors(["activation"], outputs, per_rank=True)

    def on_cross_entropy(self, result: torch.Tensor, arguments: dict[str, Any]) -> None:
        # On a DTensor this would add a collective, and under vmap there are no plain values.
        if self._hears("cross_entropy") and type(result) is torch.Tensor and _is_readable(result):
            if _is_readable(target := arguments["target"]) and target.grad_fn is None:
                self.recording.add_tensors(["input"], [("target", target)], per_rank=True)
            losses = _token_losses(result, arguments)
            self.recording.add_values("token_loss", "cross_entropy", losses, per_rank=True, is_fallback=True)

    def on_backward(self, losses: Any) -> None:
        self._deliveries.on_backward()
        if not self._hears("backward"):
            return
        self._clip_calls.on_backward()
        self._stop_if_done()
        self.recording.note_numerics()
        self._note_compute_weights(None)
        for _, loss in tensors_in("", losses):
            if self._use_order:
                self._use_order.read_graph(loss)
            if loss.numel() == 1:
                self._windows.on_backward(loss)
                value = _unscaled(loss.detach().reshape(()), self._loss_scale)
                self.recording.add_values("loss", "loss", value, per_rank=True, is_fallback=True)

    def after_backward(self) -> None:
        if self._hears("backward"):
            self._windows.after_backward()

    def on_scale(self, scaler: Any) -> None:
        if self._hears("backward"):
            self._scaling = scaler
            self.loss_scale(scaler._scale)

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
            self._windows.gradients_ready()
            self._clip_calls.on_clip(parameters, threshold, norm, self._scaling)
            if norm is not None:
                self.norm(norm, threshold, is_reproducible, coefficient)

    def around_scaled_step(self, scaler: Any, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        """A step that AMP skips counts too, so that steps stay in line with the loop's iterations."""
        inner = unwrapped_optimizer(optimizer)
        if "step" not in self._calls or inner not in self.recording.optimizers:
            return step()
        self._scaler = (scaler, optimizer)
        self._clip_calls.before_scaled_step(scaler, inner)
        try:
            result = step()
            if self._scaler:
                self._before_step(inner, (inner,), {})
                self._after_step(inner)
        finally:
            self._scaler = None
        return result

    # The optimizers' own hooks.

    def _watch_steps(self, optimizer: Optimizer) -> None:
        if "step" in self._calls:
            # Keeping the compiler out imports it, which the reference training has no other need for.
            guard = patches.uncompiled if self._calls - {"step"} else lambda hook: hook
            self._undo.enter_context(optimizer.register_step_pre_hook(guard(self._before_step)))
            self._undo.enter_context(optimizer.register_step_post_hook(guard(self._after_step)))

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _is_within_another_step():
            self._nested.append(optimizer)
            return None
        self._begin_update(optimizer)
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._gradients_are_final(optimizer)
            return None

        # With a closure, as under Lightning, the forward and backward happen inside the step.
        def watched(*arguments: Any, **options: Any) -> Any:
            loss = closure(*arguments, **options)
            self._gradients_are_final(optimizer)
            return loss

        if kwargs.get("closure"):
            return args, kwargs | {"closure": watched}
        return (args[0], watched, *args[2:]), kwargs

    def _begin_update(self, optimizer: Optimizer) -> None:
        self.recording.begin_update(optimizer)
        self._stop_if_done()
        self._awaits_gradients = True

    def _gradients_are_final(self, optimizer: Optimizer) -> None:
        if self._awaits_gradients:
            self._awaits_gradients = False
            self.recording.before_update(optimizer)
            self._deliveries.before_update(optimizer)
            self._clip_calls.before_update(optimizer)
            self._windows.before_update(optimizer)
            self._model_calls.before_update()

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not _is_within_another_step():
            self.after_update(optimizer)


class _LocalHook:
    """A hook that a copy or a pickle of its module leaves behind."""

    def __init__(self, hook: Callable[..., None] | None = None) -> None:
        self._hook = hook

    def __call__(self, *arguments: Any) -> None:
        if self._hook:
            self._hook(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _LocalHook, ()


def unwrapped_optimizer(optimizer: Any) -> Optimizer:
    """Accelerate and Lightning hand out stand-ins that pass each call on."""
    inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
    return unwrapped_optimizer(inner) if isinstance(inner, Optimizer) else optimizer


def _is_within_another_step() -> bool:
    """Read off the stack: a counter would stay raised after a step that threw an exception."""
    steps, frame = 0, inspect.currentframe()
    while frame:  # `traceback.walk_stack` would also work out each frame's line
        steps += frame.f_code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper"
        frame = frame.f_back
    return steps > 1


@unintercepted
def _unscaled(loss: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    if scale is None or dtensors.is_dtensor(loss):
        return loss
    return loss.to(torch.promote_types(loss.dtype, torch.float32)) / scale.to(loss.device, non_blocking=True)


def _is_readable(tensor: torch.Tensor) -> bool:
    has_elements = is_in_memory(tensor) or dtensors.is_dtensor(tensor)
    return has_elements and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def _token_losses(result: torch.Tensor, arguments: dict[str, Any]) -> torch.Tensor:
    """Each token's share of a cross-entropy that may have been reduced."""
    if result.ndim:
        return result
    node: Any = result.grad_fn
    # The log-probabilities are kept for the backward anyway, unless a hook such as checkpointing took them.
    has_hook = torch._C._autograd._top_saved_tensors_default_hooks(True)
    with torch.no_grad():
        if type(node).__name__ == "NllLossBackward0" and not has_hook:
            options = {"ignore_index": arguments.get("ignore_index", -100), "reduction": "none"}
            return nn.functional.nll_loss(node._saved_self, node._saved_target, node._saved_weight, **options)
        unreduced: dict[str, Any] = {"size_average": None, "reduce": None, "reduction": "none"}
        return nn.functional.cross_entropy(**arguments | unreduced)
