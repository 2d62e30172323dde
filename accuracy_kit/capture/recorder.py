"""Record a training loop."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist

from accuracy_kit.capture import dtensors, environment
from accuracy_kit.capture.journal import Journal
from accuracy_kit.capture.state import ModuleState, ShardedState
from accuracy_kit.capture.tensors import shards_of
from accuracy_kit.errors import RecordError
from accuracy_kit.records import parts, provenance
from accuracy_kit_kernels.digest import Shard

OUT_VARIABLE = "ACCURACY_KIT_OUT"
"""Set by `accuracy-kit run`, which then merges the parts itself."""


class Recorder:
    """Within the `with` block, each `optimizer.step()` closes a recorded step.

    Without `out` it does nothing, unless `accuracy-kit run` launched the process. It adds no
    collective: each rank writes its own part, and the last to finish merges them.
    """

    def __init__(
        self,
        model: torch.nn.Module | ShardedState,
        optimizer: torch.optim.Optimizer,
        out: str | os.PathLike[str] | None = None,
        *,
        first_step: int = 0,
        facts: Mapping[str, Any] | None = None,
    ) -> None:
        """`first_step` counts the steps taken before. `facts` may give the `environment` and `capabilities`."""
        self._state = model if isinstance(model, ShardedState) else ModuleState(model, optimizer)
        self._optimizer = optimizer
        self._launched = OUT_VARIABLE in os.environ
        folder = os.environ.get(OUT_VARIABLE) or out
        self._out = Path(folder).resolve() if folder else None
        self._facts = dict(facts or {})
        self._journal: Journal | None = None
        self._step = first_step
        self._losses = 0
        self._has_gradients = False
        self._rank, self._ranks = 0, 1

    def __enter__(self) -> Self:
        if self._out is None:
            return self
        if (self._out / "records.parquet").exists():
            raise RecordError(f"{self._out} already holds a run. Record into a new folder, or remove this one.")
        if dist.is_available() and dist.is_initialized():
            self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        device = self._optimizer.param_groups[0]["params"][0].device
        header = {
            "ranks": self._ranks,
            "first_step": self._step,
            "environment": self._facts.get("environment") or environment.describe(device, portable=False),
            "capabilities": self._facts.get("capabilities", {}),
            "provenance": {} if self._launched or self._rank else provenance.describe(),
        }
        self._journal = Journal(self._out, self._rank, header)
        self._journal.set_order(self._state.parameter_names())
        self._record_state(self._journal, "weight", "cast_weight", "buffer")
        self._journal.write(self._step)
        self._hooks = [
            self._optimizer.register_step_pre_hook(self._before_step),
            self._optimizer.register_step_post_hook(self._after_step),
        ]
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._journal is None or self._out is None:
            return
        for hook in self._hooks:
            hook.remove()
        self._journal.close(finished=error_type is None)
        self._journal = None
        if not self._launched:
            from accuracy_kit.records import merge

            if self._ranks == 1 or all(parts.is_finished(self._out, rank) for rank in range(self._ranks)):
                merge.finish_once(self._out, f"the training raised {error_type.__name__}" if error_type else None)

    def record_loss(self, loss: torch.Tensor | float, per_token: torch.Tensor | None = None) -> None:
        """This rank's loss. Call it once for each micro-batch."""
        name = f"loss.{self._losses}" if self._losses else "loss"
        self._losses += 1
        if per_token is not None:
            self.record_values("token_loss", name, per_token, per_rank=True)
        self.record_values("loss", name, torch.as_tensor(loss).reshape(()), per_rank=True)

    def record_gradients(self) -> None:
        """Call this just before clipping. Otherwise `grad` is what the optimizer received."""
        if self._journal:
            self._record_state(self._journal, "grad")
            self._has_gradients = True

    def record_tensors(
        self,
        kind: str,
        tensors: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor | Shard]],
        *,
        per_rank: bool = False,
    ) -> None:
        """Digest tensors into the open step. Unless `per_rank`, ranks hold shards or replicas of one value."""
        if self._journal:
            named = tensors.items() if isinstance(tensors, Mapping) else tensors
            shards = (
                (name, shard)
                for name, held in named
                for shard in ([held] if isinstance(held, Shard) else shards_of(held))
            )
            self._journal.add_shards(kind, shards, per_rank and self._ranks > 1)

    def record_values(
        self, kind: str, name: str, values: torch.Tensor, *, per_rank: bool = False, counted: int | None = None
    ) -> None:
        """Keep a scalar or a small tensor exactly, as FP32. `counted` is the number of elements behind a norm."""
        if self._journal:
            values = dtensors.local_of(values) if dtensors.is_dtensor(values) else values
            if values.ndim or values.dtype not in (torch.float64, torch.int64) or kind == "loss":
                values = values.detach().float()
            self._journal.add_values(kind, name, values, per_rank and self._ranks > 1, counted)

    def record_checkpoint(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Digest a checkpoint's tensors one by one, after the last step. Every rank must make the call."""
        if self._journal:
            for name, tensor in tensors:
                self.record_tensors("checkpoint", {name: tensor})
            self._journal.write(self._step)

    def _before_step(self, *_: Any) -> None:
        if self._journal:
            if not self._has_gradients:
                self._record_state(self._journal, "grad")
            self._journal.add_shards("clipped_grad", self._state.shards("grad"))
            for index, group in enumerate(self._optimizer.param_groups):
                if group.get("lr") is not None:
                    self.record_values("lr", f"group.{index}", torch.as_tensor(group["lr"], dtype=torch.float64))

    def _after_step(self, *_: Any) -> None:
        if self._journal:
            self._record_state(self._journal, "weight", "cast_weight", "buffer", "optimizer")
            self._step += 1
            self._journal.write(self._step)
            self._losses, self._has_gradients = 0, False

    def _record_state(self, journal: Journal, *kinds: str) -> None:
        for kind in kinds:
            # Buffers such as BatchNorm's statistics rightly differ from rank to rank.
            journal.add_shards(kind, self._state.shards(kind), per_rank=kind == "buffer" and self._ranks > 1)
