"""Record a training loop, with explicit control."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit import checks
from accuracy_kit.capture import launcher, stopping
from accuracy_kit.capture.adapters.base import Adapter, Training
from accuracy_kit.capture.hooks import Hooks, unwrapped_optimizer
from accuracy_kit.capture.options import Options
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.shield import Shield
from accuracy_kit.capture.tensors import as_tensor
from accuracy_kit.errors import RecordError, UsageError
from accuracy_kit.launch import departures, provenance
from accuracy_kit.observing import automatic, session
from accuracy_kit.records import merge, parts, store
from accuracy_kit.records.token_steps import Choice
from accuracy_kit_kernels.digest import Shard


class Recorder:
    """Within the `with` block, `optimizer.step()` closes a recorded step; with several, once all have stepped.

    Without `out` it does nothing, unless `accuracy-kit run` launched the process. It adds no
    collective: each rank writes its own part, and the last to finish merges them.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module] | Adapter,
        optimizer: Optimizer | Sequence[Optimizer],
        out: str | os.PathLike[str] | None = None,
        *,
        every: int = 1,
        include: Sequence[str] = ("*",),
        exclude: Sequence[str] = (),
        per_rank: Sequence[str] = (),
        activations: Sequence[str] = (),
        first_step: int = 0,
        facts: Mapping[str, Any] | None = None,
        allow_findings: Sequence[str] = (),
        sketches: bool = True,
        token_steps: Choice = "all",
        rollout_lag: int = 0,
    ) -> None:
        """Tensors are recorded `every` so many steps, and losses at all of them.

        The globs pick parameters and buffers to `include` and `exclude`, parameters that rightly differ
        `per_rank`, and modules whose outputs are `activations`. `first_step` counts the steps taken
        before. `facts` may give the `environment` and `capabilities`. `allow_findings` adds to a profile's.
        Without `sketches` the record is smaller, and cannot tell noise from a bug. With a list of
        `token_steps`, which adds to a profile's, the other steps keep only hashes of their tokens' losses.
        `rollout_lag` is how many steps a rollout engine may be behind by design.
        """
        self._options = Options(every, include, exclude, per_rank, activations, sketches, token_steps)
        self._model = model
        self._optimizers: Any = [optimizer] if hasattr(optimizer, "param_groups") else optimizer
        self._out = launcher.out() or (Path(out).resolve() if out else None)
        self._first_step = first_step or launcher.profile().get("first_step", 0)
        self._facts = dict(facts or {})
        if allow_findings:
            self._facts["settings"] = {"allow_findings": _allowed(allow_findings)}
        if not isinstance(rollout_lag, int) or rollout_lag < 0:
            raise RecordError(f"rollout_lag = {rollout_lag!r:.40} is no count of steps. Give a whole number, from 0.")
        if rollout_lag:
            self._facts["settings"] = {**self._facts.get("settings", {}), "rollout_lag": rollout_lag}
        self._hooks: Hooks | None = None
        self._shield, self._undo = Shield(), ExitStack()

    def __enter__(self) -> Self:
        if self._out is None:
            return self
        if (self._out / store.FILE_NAME).exists():
            raise RecordError(f"{self._out} already holds a run. Record into a new folder, or remove this one.")
        given = self._optimizers
        if not isinstance(given, Sequence) or not given or not all(hasattr(item, "param_groups") for item in given):
            raise RecordError(f"the optimizer is a {type(given).__name__}. Pass a torch optimizer, or a list of them.")
        automatic.give_way()
        facts = self._facts | ({} if launcher.out() else {"provenance": provenance.describe()})
        adapter = self._model if isinstance(self._model, Adapter) else None
        training = Training(
            [unwrapped_optimizer(item) if isinstance(item, Optimizer) else item for item in given],
            adapter.models if adapter else _by_prefix(self._model),
        )
        if not launcher.out() and parts.path_of(self._out, rank := launcher.place_in_launch()[0]).exists():
            raise RecordError(f"{self._out} already holds a recording of rank {rank}. Record into a new folder.")
        self._shield = Shield()
        self._shield.on_failure = lambda: stopping.keep_counting(self._hooks.recording.steps if self._hooks else 0)
        terms = (training, self._options, self._first_step, facts, self._shield, adapter)
        self._hooks = self._shield.run(session.begin, self._out, *terms)
        self._undo.enter_context(departures.heard_by(self._leave))
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        # An exception's text may quote anything, and a record is shared.
        self._close(None if is_clean else f"the training raised {type(error).__name__}")

    @property
    def failure(self) -> str | None:
        """Why the recording has ended early, while the training goes on."""
        return self._shield.failure

    def _leave(self, status: int) -> None:
        """The process ends within the block, without unwinding it."""
        if self._hooks and self._hooks.is_this_processes:
            self._close(f"the training exited with status {status}" if status else None)

    def _close(self, failure: str | None) -> None:
        self._undo.close()
        hooks, self._hooks = self._hooks, None
        if hooks is None or self._out is None:
            return
        hooks.close(finished=failure is None)
        ranks = hooks.recording.ranks
        if not launcher.out() and (ranks == 1 or all(parts.is_finished(self._out, rank) for rank in range(ranks))):
            Shield().run(merge.finish_once, self._out, self._shield.failure or failure, judge=checks.Panel)

    def _add(self, add: Callable[[Recording], object]) -> None:
        """What the script asks for by name and cannot have is its mistake, and it hears of that."""

        def add_to(recording: Recording) -> None:
            try:
                add(recording)
            except RecordError as error:
                raise UsageError(str(error)) from None

        if self._hooks:
            self._shield.run(add_to, self._hooks.recording)

    def record_loss(self, loss: torch.Tensor | float, per_token: torch.Tensor | None = None) -> None:
        """This rank's loss, once for each micro-batch. It replaces the one that `backward` was called on."""
        if self._hooks:
            scalar = as_tensor(loss)
            if scalar.numel() != 1:
                raise RecordError(
                    f"the loss has the shape {tuple(scalar.shape)}. Pass a scalar, and the rest as per_token."
                )
            self._hooks.loss(scalar, per_token)

    def record(self, name: str, tensor: torch.Tensor, *, kind: str = "activation", per_rank: bool = True) -> None:
        """Digest any tensor into the open step. Unless `per_rank`, the ranks hold shards or replicas of one value."""
        self.record_tensors(kind, {name: tensor}, per_rank=per_rank)

    def record_tensors(
        self,
        kind: str,
        tensors: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor | Shard]],
        *,
        per_rank: bool = False,
    ) -> None:
        pieces = list(tensors.items() if isinstance(tensors, Mapping) else tensors) if self._hooks else []
        self._add(lambda recording: recording.add_tensors([kind], pieces, per_rank))

    def record_values(
        self, kind: str, name: str, values: torch.Tensor, *, per_rank: bool = False, counted: int | None = None
    ) -> None:
        """Keep a scalar or a small tensor exactly. `counted` is the number of elements behind a norm."""
        self._add(lambda recording: recording.add_values(kind, name, values, per_rank, counted=counted))

    def record_gradients(self) -> None:
        """Call this before clipping by your own means. torch's functions and ours are noticed without it."""
        if self._hooks:
            self._shield.run(self._hooks.recording.add_gradients)

    def record_checkpoint(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Digest a checkpoint's tensors one by one, after the last step. Every rank must make the call."""
        if self._hooks:
            self._hooks.recording.journal.discard_unsettled()
            for name, tensor in tensors:
                self.record_tensors("checkpoint", {name: tensor})
            self._shield.run(self._hooks.recording.append_to_last_step)


def _allowed(codes: Sequence[str]) -> list[str]:
    codes = [codes] if isinstance(codes, str) else codes
    with suppress(RecordError):  # a check that cannot be loaded ends the recording, and not the training
        checks.require_known(codes)
    return list(dict.fromkeys([*launcher.profile().get("allow_findings", ()), *codes]))


def _by_prefix(model: Any) -> Mapping[str, nn.Module]:
    models: Mapping[str, Any] = {"": model}
    if isinstance(model, Mapping):
        models = {f"{name}.": item for name, item in model.items()}
    elif isinstance(model, list | tuple):
        models = {f"model{index}.": item for index, item in enumerate(model)}
    for item in models.values():
        if not isinstance(item, nn.Module):
            raise RecordError(f"the model is a {type(item).__name__}. Pass a module, or a list or dict of them.")
    return models
