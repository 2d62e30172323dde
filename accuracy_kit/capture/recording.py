"""One rank's open record: which rows belong to which step, and when a step is complete."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from accuracy_kit import limits, portable
from accuracy_kit.capture import dtensors, environment, tracing
from accuracy_kit.capture.generators import Generators
from accuracy_kit.capture.journal import Journal
from accuracy_kit.capture.launch import place_in_launch
from accuracy_kit.capture.models import Models, Named, parameters_of
from accuracy_kit.capture.options import Options
from accuracy_kit.capture.state import ShardedState
from accuracy_kit.capture.tensors import are_dense, shards_of
from accuracy_kit.errors import RecordError
from accuracy_kit_kernels.digest import Shard


class Recording:
    """A step is complete when each optimizer has stepped, or when one of them steps again."""

    def __init__(
        self,
        out: Path,
        source: Models | ShardedState,
        optimizers: list[Optimizer],
        options: Options,
        first_step: int,
        facts: Mapping[str, Any],
    ) -> None:
        self.source, self.optimizers, self.steps, self._every = source, optimizers, first_step, options.every
        self.rank, self.ranks = place_in_launch()
        if self.ranks > limits.RANKS:
            raise RecordError(
                f"the job has {self.ranks:,} ranks, and the limit is {limits.RANKS:,}. Record a smaller one."
            )
        self.capabilities: dict[str, Any] = dict(facts.get("capabilities", {}))
        self._expected, self._stepped = list(optimizers), list[Optimizer]()
        self._has_gradients: set[str] = set()
        self._generators = Generators() if isinstance(source, Models) else None
        self._first_step = first_step
        self._is_portable = True
        self._is_described_as_portable = portable.is_active()
        self._has_environment = "environment" in facts
        self._news: dict[str, Any] = {}
        self._device = next(
            (parameter.device for optimizer in optimizers for parameter in parameters_of(optimizer)),
            torch.device("cpu"),
        )
        header = {
            "ranks": self.ranks,
            "first_step": first_step,
            "environment": facts.get("environment")
            or environment.describe(self._device, self._is_described_as_portable),
            "provenance": facts.get("provenance", {}),
            "profile": {"record": asdict(options)} if isinstance(source, Models) else {},
        }
        self.journal = Journal(out, self.rank, header)
        self._record_state(optimizers, initial=not first_step)
        self.journal.settle()
        self._write()

    @property
    def is_due(self) -> bool:
        """Whether the open step is one that the cadence records tensors at."""
        return (self.steps + 1) % self._every == 0

    def note_numerics(self) -> None:
        """The record claims portable numerics only if every forward, backward, clipping and update had them."""
        self._is_portable = is_portable = self._is_portable and portable.is_active()
        if (
            is_portable != self._is_described_as_portable
            and isinstance(self.source, Models)
            and not self._has_environment
        ):
            self._is_described_as_portable = is_portable
            self._news["environment"] = environment.describe(self._device, is_portable)

    def add_tensors(
        self, kinds: Sequence[str], tensors: Iterable[tuple[str, torch.Tensor | Shard]], per_rank: bool = False
    ) -> None:
        named: list[Any] = list(tensors)
        if not named:
            return
        models = self.source if isinstance(self.source, Models) and self.ranks > 1 else None
        names, held = zip(*named, strict=True)
        if (self.ranks == 1 or not (per_rank or (models and models.has_per_rank))) and are_dense(held):
            self.journal.add_tensors(kinds, names, held)
            return
        own, logical = list[tuple[str, Shard]](), list[tuple[str, Shard]]()
        for name, tensor in named:
            is_own = self.ranks > 1 and (per_rank or (models is not None and models.is_per_rank(name)))
            if dtensors.is_dtensor(tensor):
                # What awaits a reduction has no logical value yet. A sharded one has, whatever was asked.
                is_own = any(placement.is_partial() for placement in tensor.placements) or (is_own and per_rank)
                tensor = dtensors.local_of(tensor) if is_own else tensor
            for shard in [tensor] if isinstance(tensor, Shard) else shards_of(tensor):
                (own if is_own else logical).append((name, shard))
        self.journal.add_shards(kinds, logical)
        self.journal.add_shards(kinds, own, per_rank=True)

    def add_values(self, kind: str, name: str, values: torch.Tensor, per_rank: bool = False, **options: Any) -> None:
        if dtensors.is_dtensor(values):
            per_rank = per_rank or not all(placement.is_replicate() for placement in values.placements)
            values = dtensors.local_of(values)
        values = values.detach()
        if values.dtype not in (torch.float32, torch.float64, torch.int64) or (
            values.ndim and values.dtype != torch.float32
        ):
            values = values.float()
        self.journal.add_values(kind, name, values, per_rank and self.ranks > 1, **options)

    def add_gradients(self, parameters: Iterable[torch.Tensor] | None = None) -> None:
        """As they are before clipping: those of some parameters, or of all."""
        if not isinstance(self.source, Models):
            self._has_gradients.add("")
            self.add_tensors(["grad"], self.source.shards("grad") if self.is_due else ())
        elif self.is_due:
            everything = (parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer))
            self.add_tensors(
                ["grad"], self._unseen(_gradients(self.source.named(everything if parameters is None else parameters)))
            )

    def _unseen(self, gradients: list[Named]) -> list[Named]:
        unseen = [(name, gradient) for name, gradient in gradients if name not in self._has_gradients]
        self._has_gradients.update(name for name, _ in unseen)
        return unseen

    def begin_update(self, optimizer: Optimizer) -> None:
        if optimizer in self._stepped:
            self._complete_step()
        self.note_numerics()

    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are final."""
        prefix = f"optimizer{index}." if (index := self.optimizers.index(optimizer)) else ""
        for number, group in enumerate(optimizer.param_groups):
            if isinstance(rate := group.get("lr"), torch.Tensor | int | float):
                exact = (
                    rate.reshape(())
                    if isinstance(rate, torch.Tensor)
                    else torch.tensor(rate, dtype=torch.float64, device="cpu")
                )
                self.add_values("lr", f"{prefix}group.{number}", exact)
        if not self.is_due:
            return
        if not isinstance(self.source, Models):
            self.add_tensors(
                ["clipped_grad"] if self._has_gradients else ["grad", "clipped_grad"], self.source.shards("grad")
            )
            return
        self.source.refresh(self.optimizers)
        gradients = _gradients(self.source.named(parameters_of(optimizer)))
        self.add_tensors(["clipped_grad"], [named for named in gradients if named[0] in self._has_gradients])
        self.add_tensors(["grad", "clipped_grad"], self._unseen(gradients))
        self.add_tensors(["grad"], self._unseen(_gradients(self.source.untrained(self.optimizers))))

    def after_update(self, optimizer: Optimizer, nested: Sequence[Optimizer] = ()) -> None:
        """`nested` are those that the optimizer stepped itself."""
        if self.is_due:
            self._record_state([optimizer], with_the_rest=not self._stepped)
        if self._generators:
            self.add_tensors(["rng"], self._generators.drawn(), per_rank=True)
        self._has_gradients.clear()
        self.journal.settle()
        self._stepped += [optimizer, *nested]
        if all(expected in self._stepped for expected in self._expected):
            self._complete_step()

    def _record_state(self, optimizers: Sequence[Optimizer], with_the_rest: bool = True, initial: bool = False) -> None:
        source = self.source
        if not isinstance(source, Models):
            self.journal.order = source.parameter_names()
            for kind in (
                ("weight", "cast_weight", "buffer") if initial else ("weight", "cast_weight", "buffer", "optimizer")
            ):
                self.add_tensors([kind], source.shards(kind))
            return
        self.journal.order = source.names()
        weights = source.named(parameter for optimizer in optimizers for parameter in parameters_of(optimizer))
        self.add_tensors(["weight"], weights + source.untrained(self.optimizers) if with_the_rest else weights)
        if with_the_rest:
            # Buffers such as BatchNorm's statistics rightly differ from rank to rank.
            self.add_tensors(["buffer"], source.buffers(), per_rank=True)
        for optimizer in optimizers:
            self.add_tensors(["optimizer"], source.optimizer_state(optimizer))

    def _complete_step(self, may_wait: bool = True) -> None:
        self.steps += 1
        self._expected, self._stepped = self._stepped, []
        self._write(may_wait)

    def _write(self, may_wait: bool = True) -> None:
        ties = list(self.source.ties) if isinstance(self.source, Models) else []
        news, self._news = self._news, {}
        self.journal.write(self.steps, {"capabilities": dict(self.capabilities), "ties": ties, **news}, may_wait)
        tracing.reached(self.steps)

    def append_to_last_step(self) -> None:
        """What was added since the last step ended belongs to that step after all."""
        self.journal.settle()
        self._write(may_wait=False)

    def close(self, finished: bool) -> None:
        self.journal.discard_unsettled()
        if finished and self._stepped:
            self._complete_step(may_wait=False)
        if finished and self.steps % self._every and self.steps > self._first_step:
            self._record_state(self._expected)  # or the last updates would go unseen
            self.append_to_last_step()
        self.journal.close(finished)


def _gradients(parameters: Iterable[Named]) -> list[Named]:
    return [(name, gradient) for name, parameter in parameters if (gradient := parameter.grad) is not None]
