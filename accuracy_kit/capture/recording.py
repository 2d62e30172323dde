"""One rank's open record: which rows belong to which step, and when a step is complete."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from accuracy_kit import portable
from accuracy_kit.capture import dtensors, environment, tracing
from accuracy_kit.capture.journal import Journal
from accuracy_kit.capture.models import parameters_of
from accuracy_kit.capture.session import place_in_launch
from accuracy_kit.capture.tensors import are_dense, shards_of
from accuracy_kit.errors import RecordError
from accuracy_kit.records import limits
from accuracy_kit_kernels.digest import Shard


class Recording(ABC):
    """A step is complete when each optimizer has stepped, or when one of them steps again.

    A subclass knows where the tensors are.
    """

    def __init__(
        self, out: Path, optimizers: list[Optimizer], every: int, first_step: int, facts: Mapping[str, Any]
    ) -> None:
        self.optimizers, self.steps, self._every = optimizers, first_step, every
        self.rank, self.ranks = place_in_launch()
        if self.ranks > limits.RANKS:
            raise RecordError(
                f"the job has {self.ranks:,} ranks, and the limit is {limits.RANKS:,}. Record a smaller one."
            )
        self.capabilities: dict[str, Any] = dict(facts.get("capabilities", {}))
        self._expected, self._stepped = list(optimizers), list[Optimizer]()
        self._first_step = first_step
        self._device = next(
            (parameter.device for optimizer in optimizers for parameter in parameters_of(optimizer)),
            torch.device("cpu"),
        )
        header = {
            "ranks": self.ranks,
            "first_step": first_step,
            "environment": facts.get("environment") or environment.describe(self._device, portable.is_active()),
            "provenance": facts.get("provenance", {}),
            "profile": facts.get("profile", {}),
        }
        self.journal = Journal(out, self.rank, header)
        self._record_state(optimizers, initial=not first_step)
        self.journal.settle()
        self._write()

    @property
    def is_due(self) -> bool:
        """Whether the open step is one that the cadence records tensors at."""
        return (self.steps + 1) % self._every == 0

    def add_tensors(
        self, kinds: Sequence[str], tensors: Iterable[tuple[str, torch.Tensor | Shard]], per_rank: bool = False
    ) -> None:
        named: list[Any] = list(tensors)
        if not named:
            return
        names, held = zip(*named, strict=True)
        owned = () if self.ranks == 1 else set(names) if per_rank else self._own_among(names)
        if not owned and are_dense(held):
            self.journal.add_tensors(kinds, names, held)
            return
        own, logical = list[tuple[str, Shard]](), list[tuple[str, Shard]]()
        for name, tensor in named:
            is_own = name in owned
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

    def begin_update(self, optimizer: Optimizer) -> None:
        if optimizer in self._stepped:
            self._complete_step()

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
        if self.is_due:
            self._record_final_gradients(optimizer)

    def after_update(self, optimizer: Optimizer, nested: Sequence[Optimizer] = ()) -> None:
        """`nested` are those that the optimizer stepped itself."""
        if self.is_due:
            self._record_state([optimizer], with_the_rest=not self._stepped)
        self._end_update()
        self.journal.settle()
        self._stepped += [optimizer, *nested]
        if all(expected in self._stepped for expected in self._expected):
            self._complete_step()

    def _complete_step(self, may_wait: bool = True) -> None:
        self.steps += 1
        self._expected, self._stepped = self._stepped, []
        self._write(may_wait)

    def _write(self, may_wait: bool = True) -> None:
        self.journal.write(self.steps, {"capabilities": dict(self.capabilities), **self._facts_of_step()}, may_wait)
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

    @abstractmethod
    def add_gradients(self, parameters: Iterable[torch.Tensor] | None = None) -> None:
        """As they are before clipping: those of some parameters, or of all."""

    @abstractmethod
    def _record_final_gradients(self, optimizer: Optimizer) -> None:
        """Those that `add_gradients` has not seen count as unclipped too."""

    @abstractmethod
    def _record_state(self, optimizers: Sequence[Optimizer], with_the_rest: bool = True, initial: bool = False) -> None:
        """`with_the_rest` adds what none of the optimizers trains."""

    @abstractmethod
    def _end_update(self) -> None: ...

    def _own_among(self, names: Sequence[str]) -> Collection[str]:
        """The tensors that rightly differ between ranks."""
        return ()

    def _facts_of_step(self) -> dict[str, Any]:
        return {"ties": []}
