"""Turn what a training loop does into rows."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit.capture import dtensors, modules, patches, session
from accuracy_kit.capture.model_recording import ModelRecording
from accuracy_kit.capture.models import tensors_in
from accuracy_kit.capture.options import Options, matches
from accuracy_kit.capture.steps import StepWatcher, unwrapped_optimizer
from accuracy_kit.capture.token_losses import token_losses
from accuracy_kit.errors import CapabilityError
from accuracy_kit.records.schema import AMP_SKIPPED
from accuracy_kit_kernels.dispatch import is_in_memory


class _LocalHook:
    """A hook that a copy or a pickle of its module leaves behind."""

    def __init__(self, hook: Callable[..., None] | None = None) -> None:
        self._hook = hook

    def __call__(self, *arguments: Any) -> None:
        if self._hook:
            self._hook(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _LocalHook, ()


class Watcher(StepWatcher, patches.Listener):
    recording: ModelRecording

    def __init__(self, recording: ModelRecording, options: Options) -> None:
        super().__init__(recording, patches.uncompiled)
        self._scaler: Any = None
        recording.capabilities.setdefault("clips", False)
        for prefix, module in modules.modules_of(recording.models.by_prefix):
            if prefix and matches(prefix[:-1], options.activations):
                hook = _LocalHook(partial(self._on_activation, prefix[:-1]))
                self._hooks.enter_context(module.register_forward_hook(hook))
        patches.listen(self)
        self._hooks.callback(patches.stop_listening, self)

    def on_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_home() and self.recording.models.contains(module):
            self._stop_if_done()
            self.recording.note_numerics()
            self._add_inputs({"args": args, **kwargs})

    def _add_inputs(self, inputs: dict[str, Any]) -> None:
        # What has a history is another module's output, not data.
        data = [named for named in tensors_in("", inputs) if named[1].grad_fn is None or not named[1].requires_grad]
        self.recording.add_tensors(["input"], [named for named in data if _is_dense(named[1])], per_rank=True)

    def _on_activation(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if (
            not torch.compiler.is_compiling()
            and module.training
            and not patches.is_recomputing()
            and self.recording.is_due
        ):
            outputs = [named for named in tensors_in(name, output) if _is_dense(named[1])]
            self.recording.add_tensors(["activation"], outputs, per_rank=True)

    def on_cross_entropy(self, result: torch.Tensor, arguments: dict[str, Any]) -> None:
        # On a DTensor this would add a collective, and under vmap there are no plain values.
        if self._is_home() and type(result) is torch.Tensor and _is_dense(result):
            self._add_inputs({"target": arguments["target"]})
            self.recording.add_values(
                "token_loss", "cross_entropy", token_losses(result, arguments), True, is_fallback=True
            )

    def on_backward(self, losses: Any) -> None:
        if self._is_home():
            self._stop_if_done()
            self.recording.note_numerics()
            for _, loss in tensors_in("", losses):
                if loss.numel() == 1:
                    self.recording.add_values("loss", "loss", loss.detach().reshape(()), True, is_fallback=True)

    def on_clip(
        self, parameters: list[torch.Tensor], threshold: float, norm: torch.Tensor | None, is_reproducible: bool
    ) -> None:
        recording = self.recording
        recording.note_numerics()
        recording.add_gradients(parameters)
        if norm is None:
            return
        recording.add_values("grad_norm", "grad_norm", norm)
        # Some trainers clip to infinity only to learn the norm.
        if threshold == math.inf:
            return
        if not is_reproducible and session.profile().get("accuracy_mode"):
            session.refuse(
                CapabilityError(
                    f"the script clips to {threshold:g} with torch's own function, and accuracy mode demands a "
                    "reproducible norm. Use accuracy_kit.clip_grad_norm_ in its place, or set accuracy_mode = false."
                )
            )
        proven = is_reproducible and recording.capabilities.get("reproducible_norm", True)
        recording.capabilities |= {"clips": True, "reproducible_norm": proven}
        if not dtensors.is_dtensor(norm) or all(placement.is_replicate() for placement in norm.placements):
            local = (dtensors.local_of(norm) if dtensors.is_dtensor(norm) else norm).detach()
            top = torch.full_like(local, threshold) if is_reproducible else threshold  # each divides in its own way
            recording.add_values("clip_coef", "clip_coef", (top / (local + 1e-6)).clamp(max=1.0))

    def around_scaled_step(self, scaler: Any, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        """A step that AMP skips counts too, so that steps stay in line with the loop's iterations."""
        inner = unwrapped_optimizer(optimizer)
        if inner not in self.recording.optimizers:
            return step()
        self._scaler = (scaler, optimizer)
        try:
            result = step()
            if self._scaler:
                self._before_step(inner, (inner,), {})
                self._after_step(inner)
        finally:
            self._scaler = None
        return result

    def _end_step(self, optimizer: Optimizer) -> None:
        if self._scaler:
            (scaler, stepped), self._scaler = self._scaler, None
            found = list(scaler._per_optimizer_states[id(stepped)]["found_inf_per_device"].values())
            overflowed = torch.stack([flag.to(found[0].device) for flag in found]).sum()
            self.recording.add_values("optimizer", AMP_SKIPPED, overflowed)
        super()._end_step(optimizer)


def _is_dense(tensor: torch.Tensor) -> bool:
    is_readable = is_in_memory(tensor) or dtensors.is_dtensor(tensor)
    return is_readable and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
