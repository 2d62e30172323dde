"""One rank's open record: what is recorded, which step it belongs to, and when a step is complete."""

import copy
import json
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit import portable
from accuracy_kit.capture import determinism, dtensors, environment, graphs, launcher, patches, subclasses
from accuracy_kit.capture.adapters.base import Adapter, Piece, parameters_of
from accuracy_kit.capture.bus import Bus, Listener
from accuracy_kit.capture.generators import Generators
from accuracy_kit.capture.journal import Entry, Journal, Writer, with_tensors
from accuracy_kit.capture.memory import Memory
from accuracy_kit.capture.options import Options, matches
from accuracy_kit.capture.shield import Shield
from accuracy_kit.capture.tensors import are_dense, as_tensor, shards_of
from accuracy_kit.errors import RecordError
from accuracy_kit.launch import seeds
from accuracy_kit.records import limits
from accuracy_kit.records.kinds import Is, kinds_that
from accuracy_kit.records.parts import HeldPart, PartWriter
from accuracy_kit.records.small_inputs import SMALL_INPUTS
from accuracy_kit_kernels import backends
from accuracy_kit_kernels.digest import Shard
from accuracy_kit_kernels.dispatch import unintercepted

_AT_A_CADENCE = kinds_that(Is.at_a_cadence)
_MOST_SHOWN = 4


class Recording:
    """A step is complete when each optimizer has stepped, or when one of them steps again."""

    def __init__(
        self,
        out: Path,
        adapter: Adapter,
        optimizers: Sequence[Optimizer],
        options: Options,
        first_step: int,
        facts: Mapping[str, Any],
        shield: Shield,
        is_asleep: bool = False,
    ) -> None:
        self.shield, self.bus = shield, Bus(Listener, shield.blaming)
        self.out, self.adapter, self.options, self.optimizers = out, adapter, options, list(optimizers)
        self.steps = self.first_step = first_step
        self.rank, self.ranks = launcher.place_in_launch()
        if self.ranks > limits.RANKS:
            raise RecordError(
                f"the job has {self.ranks:,} ranks, and the limit is {limits.RANKS:,}. Record a smaller one."
            )
        self.capabilities: dict[str, Any] = dict(facts.get("capabilities", {}))
        self.settings: Mapping[str, Any] = launcher.profile() | facts.get("settings", {})
        self._expected, self._stepped = list(optimizers), list[Optimizer]()
        self._wanted: dict[str, bool] = {}
        self._per_rank: set[str] = set()
        self._has_gradient: set[str] = set()
        self._has_compute_weight: set[str] = set()
        self._generators = Generators() if adapter.uses_global_generators else None
        self.device = next((item.device for item in parameters_of(*self.optimizers)), torch.device("cpu"))
        self._numerics: set[str | None] = set()
        self._described_numerics = portable.in_force()
        self._has_environment = "environment" in facts
        self._news: dict[str, Any] = {}
        self._seeded_by_kit = seeds.relied_on()
        self.was_stopped = self.is_muted = self.is_in_own_backward = False
        self.suspected: Sequence[Mapping[str, str]] = ()
        """What may be unseen. The merge excuses an entry if the record has one of its `unless_recorded` digests."""
        self.engines = weakref.WeakValueDictionary[int, nn.Module]()
        """The modules that were sampled from, whose weights show in the rollouts."""
        self.final_facts: dict[str, Any] = {}
        self.tapes = graphs.Tapes()
        self._header = {
            "ranks": self.ranks,
            "adapter": adapter.name,
            "stages": adapter.stages(),
            "environment": facts.get("environment") or environment.describe(self.device, portable.in_force()),
            "provenance": facts.get("provenance", {}),
            "profile": {"record": asdict(options), **facts.get("settings", {})},
        }
        self.is_asleep = is_asleep
        """It then counts the steps and passes their events on, and reads nothing."""
        if is_asleep:
            self.journal = Journal(out, self.rank, {}, writer=partial(HeldPart, lambda _: None))
        else:
            self.wake(PartWriter)

    def wake(self, writer: Writer) -> None:
        """Begin a record between two steps, with the state that the training has now."""
        self.is_asleep, self.first_step = False, self.steps
        header = self._header | {"first_step": self.steps}
        self.journal = Journal(self.out, self.rank, header, self.options.sketches, writer)
        has_state = bool(self.steps) or self.adapter.records_initial_optimizer_state
        self._add_state(self.optimizers, with_optimizer_state=has_state)

    def sleep(self) -> None:
        self.finish()
        self.journal.close()
        self.is_asleep = True

    def heard_by(self, kinds: Iterable[type[Listener]]) -> ExitStack:
        """One of each listens until the result is closed."""
        with ExitStack() as undo:
            for kind in kinds:
                listener = self.shield.blaming(self._new_listener, kind)(kind)
                undo.callback(self.shield.clean_up, self.shield.blaming(listener.close, kind))
                self.bus.add(listener)
            return undo.pop_all()

    def _new_listener(self, kind: type[Listener]) -> Listener:
        if not issubclass(kind, Listener):
            raise RecordError(f"{kind.__name__} is no subclass of accuracy_kit.Listener")
        return kind(self)

    @property
    def is_due(self) -> bool:
        """Whether the open step is one that the cadence records tensors at."""
        return not self.is_asleep and ((self.steps + 1) % self.options.every == 0 or graphs.is_capturing())

    @property
    def wants_compute_weights(self) -> bool:
        """They are held against the main weights of the step before, so they follow a step that was due."""
        return not self.is_asleep and (self.steps % self.options.every == 0 or graphs.is_capturing())

    @property
    def is_delivering(self) -> bool:
        """Whether a gradient that a weight's hook sees now is the training's. `autograd.grad` delivers nothing."""
        is_heard = patches.State.in_backward or "backward" not in self.adapter.torch_calls
        return self.is_in_own_backward or (is_heard and not self.is_muted)

    def _is_wanted(self, name: str) -> bool:
        if name not in self._wanted:
            self._wanted[name] = matches(name, self.options.include) and not matches(name, self.options.exclude)
            if self.adapter.is_per_rank(name) or matches(name, self.options.per_rank):
                self._per_rank.add(name)
        return self._wanted[name]

    def chosen(self, pieces: Iterable[Piece]) -> list[Piece]:
        return [piece for piece in pieces if self._wanted.get(piece[0]) or self._is_wanted(piece[0])]

    def is_own(self, name: str) -> bool:
        """Whether each rank has a value of its own under a name that was chosen."""
        return self.ranks > 1 and name in self._per_rank

    def add_evidence(self, topic: str, entry: Any) -> None:
        """For the checks, with the open step: plain values, and dense tensors in lists and dictionaries."""
        if not graphs.is_capturing() and not self.is_asleep:
            # Whoever gave what cannot be written gets the error.
            json.dumps(with_tensors(entry, lambda tensor: None if are_dense([tensor]) else tensor))
            self.journal.add_evidence(topic, with_tensors(entry, _copied))

    def _new(self, pieces: Iterable[Piece], seen: set[str]) -> list[Piece]:
        if graphs.is_capturing():  # each replay decides
            return self.chosen(pieces)
        new = [piece for piece in self.chosen(pieces) if piece[0] not in seen]
        seen.update(name for name, _ in new)
        return new

    def add_tensors(
        self, kinds: Sequence[str], pieces: Iterable[Piece], per_rank: bool = False, is_fallback: bool = False
    ) -> None:
        """A fallback is dropped if its step has other rows of the kind."""
        named: list[Any] = [] if self.is_asleep else list(pieces)
        if not named:
            return
        names, tensors = zip(*named, strict=True)
        own_names = self._own_among(names, per_rank)
        if not own_names and are_dense(tensors):
            self.journal.add_tensors(kinds, names, tensors, is_fallback)
        else:
            own, logical = list[tuple[str, Shard]](), list[tuple[str, Shard]]()
            for name, piece in named:
                for own_name, shard, is_own in self._shards_of(name, piece, name in own_names, per_rank):
                    (own if is_own else logical).append((own_name, shard))
            self.journal.add_shards(kinds, logical, is_fallback=is_fallback)
            self.journal.add_shards(kinds, own, per_rank=True, is_fallback=is_fallback)
        self._tape(has_cadence=kinds[0] in _AT_A_CADENCE)

    def add_inputs(self, inputs: Sequence[tuple[str, torch.Tensor]]) -> None:
        """A report can show the values of the smallest, such as a count of tokens."""
        self.add_tensors(["input"], inputs, per_rank=True)
        for name, tensor in inputs:
            if 0 < tensor.numel() <= _MOST_SHOWN and are_dense([tensor]) and not tensor.is_complex():
                self.journal.add_evidence(SMALL_INPUTS, [name, tuple(tensor.shape), _copied(tensor, torch.float64)])

    def _shards_of(self, name: str, piece: Any, is_own: bool, per_rank: bool) -> Iterator[tuple[str, Shard, bool]]:
        """Each with its name, and whether it is this rank's own."""
        if dtensors.is_dtensor(piece):
            # What awaits a reduction has no logical value yet. A sharded one has, whatever was asked.
            is_own = any(placement.is_partial() for placement in piece.placements) or (is_own and per_rank)
            piece = dtensors.local_of(piece) if is_own else piece
        parts: Iterable[Any] = [(name, piece, False)]
        if subclasses.is_wrapped(piece):
            parts = subclasses.inner_pieces(name, piece)
        for own_name, part, is_local in parts:
            for shard in [part] if isinstance(part, Shard) else shards_of(part):
                yield own_name, shard, is_own or (is_local and self.ranks > 1)

    def _tape(self, has_cadence: bool) -> None:
        """Hand what was only captured to its graph's tape."""
        if self.journal.captured and (tape := self.tapes.open):
            tape.actions += [partial(self._add_replayed, entry, has_cadence) for entry in self.journal.captured]
            self.journal.captured.clear()

    def _add_replayed(self, entry: Entry, has_cadence: bool) -> None:
        """A graph reads all that any step could need, and this one takes its share."""
        kind, names = entry.kinds[0], set(entry.layout[0])
        if not (self.wants_compute_weights if kind == "compute_weight" else self.is_due or not has_cadence):
            return
        seen = {"compute_weight": self._has_compute_weight, "grad": self._has_gradient}.get(kind, set())
        if kind in ("weight", "buffer") and self._stepped:  # what no optimizer trains came with the first
            seen = {name for name, _ in (*self.adapter.untrained(self.optimizers), *self.adapter.buffers())}
        self.journal.add_replayed(entry, entry.kinds, names - seen)
        if entry.kinds[1:]:
            self.journal.add_replayed(entry, entry.kinds[1:], names & seen)
        seen |= names

    def before_capture(self, graph: Any) -> None:
        """Nothing may wait for the GPU meanwhile, not even the journal's thread."""
        self.journal.flush()
        self.tapes[graph] = graphs.Tape()
        if self.device.type == "cuda" and not self.is_asleep and backends.resolve(self.device) != "triton":
            raise RecordError("only the Triton kernels can read tensors within a CUDA graph. Install Triton.")

    def _own_among(self, names: Sequence[str], per_rank: bool) -> set[str]:
        """The names under which each rank has a value of its own. An optimizer's state follows its weight."""
        if self.ranks == 1 or not (per_rank or self._per_rank):
            return set()
        return {name for name in names if per_rank or {name, name.rpartition(".")[0]} & self._per_rank}

    def add_values(self, kind: str, name: str, values: Any, per_rank: bool = False, **options: Any) -> None:
        """Keep a scalar or a small tensor with all of its bits."""
        if self.is_asleep:
            return
        if dtensors.is_dtensor(values):
            per_rank = per_rank or not all(placement.is_replicate() for placement in values.placements)
            values = dtensors.local_of(values)
        self.journal.add_values(kind, name, _storable(as_tensor(values)), per_rank and self.ranks > 1, **options)
        self._tape(has_cadence=False)

    def note_numerics(self) -> None:
        """The record claims portable numerics only if every forward, backward, clipping and update had them."""
        self._numerics.add(now := portable.in_force())
        throughout = now if len(self._numerics) == 1 else None
        if throughout != self._described_numerics and not self._has_environment:
            self._described_numerics = throughout
            self._news["environment"] = environment.describe(self.device, throughout)

    def add_compute_weights(self, pieces: Iterable[Piece]) -> None:
        if self.wants_compute_weights:
            self.add_tensors(["compute_weight"], self._new(pieces, self._has_compute_weight), is_fallback=True)

    def add_gradients(self, parameters: Sequence[torch.Tensor] | None = None) -> None:
        """Record them as they are before clipping: those of some parameters, or of all."""
        if self.is_due:
            parameters = parameters_of(*self.optimizers) if parameters is None else parameters
            self.add_tensors(["grad"], self._new(self.adapter.pieces("grad", parameters), self._has_gradient))

    def begin_update(self, optimizer: Optimizer) -> None:
        if optimizer in self._stepped:
            self._complete_step()
        self.note_numerics()

    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are final."""
        if self.is_asleep:
            return
        prefix = f"optimizer{index}." if (index := self.optimizers.index(optimizer)) else ""
        for number, group in enumerate(optimizer.param_groups):
            if isinstance(rate := group.get("lr"), torch.Tensor | int | float):
                value = rate.reshape(()) if isinstance(rate, torch.Tensor) else float(rate)
                self.add_values("lr", f"{prefix}group.{number}", value, self.adapter.has_own_rates)
        if not self.is_due:
            return
        self.adapter.refresh(self.optimizers)
        received = self.chosen(self.adapter.pieces("grad", parameters_of(optimizer)))
        if not graphs.is_capturing():
            self.add_tensors(["clipped_grad"], [piece for piece in received if piece[0] in self._has_gradient])
        # Those that no clipping came by count as both, from one read.
        self.add_tensors(["grad", "clipped_grad"], self._new(received, self._has_gradient))
        self.add_tensors(["grad"], self._new(self.adapter.stranded_gradients(self.optimizers), self._has_gradient))

    def after_update(self, optimizer: Optimizer, nested: Sequence[Optimizer] = ()) -> None:
        """`nested` are those that the optimizer stepped itself."""
        if self.is_due:
            self._add_state([optimizer], with_the_rest=not self._stepped or graphs.is_capturing())
        self.tapes.when_run(partial(self._count_update, optimizer, nested))

    def _count_update(self, optimizer: Optimizer, nested: Sequence[Optimizer]) -> None:
        if self._generators and not self.is_asleep:
            self.add_tensors(["rng"], self._generators.drawn(), per_rank=True)
        if not self.adapter.updates_together:
            self._has_gradient.clear()
        self.journal.settle()
        self._stepped += [optimizer, *nested]
        if all(expected in self._stepped for expected in self._expected):
            self._complete_step()

    def _add_state(
        self, optimizers: Sequence[Optimizer], with_the_rest: bool = True, with_optimizer_state: bool = True
    ) -> None:
        """`with_the_rest` adds what none of the optimizers trains."""
        adapter = self.adapter
        self.journal.order = adapter.positions() or adapter.names()
        parameters = parameters_of(*optimizers)
        untrained = self._readable(adapter.untrained(self.optimizers)) if with_the_rest else ()
        self.add_tensors(["weight"], self.chosen([*adapter.pieces("weight", parameters), *untrained]))
        self.add_tensors(["cast_weight"], self.chosen(_cast_weights(adapter, parameters)))
        if with_the_rest:
            buffers = self._readable(self.chosen(adapter.buffers()))
            self.add_tensors(["buffer"], buffers, per_rank=adapter.buffers_are_per_rank())
        for optimizer in optimizers if with_optimizer_state else ():
            state = [
                (f"{name}.{key}" if key != "" else name, value)
                for key, (name, value) in adapter.optimizer_state(optimizer)
                if self._is_wanted(name)
            ]
            self.add_tensors(["optimizer"], state)

    def _readable(self, pieces: Sequence[Piece]) -> Sequence[Piece]:
        """A copy of the model that was only found may be an engine's, whose memory is gone while it sleeps."""
        if not (prefixes := self.adapter.unhanded):
            return pieces
        memory = Memory()
        return [piece for piece in pieces if not piece[0].startswith(prefixes) or memory.holds(piece[1])]

    def _complete_step(self, may_wait: bool = True) -> None:
        self.steps += 1
        self._expected, self._stepped = self._stepped, []
        self._has_gradient.clear()
        self._has_compute_weight.clear()
        self._write(may_wait)

    def _write(self, may_wait: bool) -> None:
        facts = {"capabilities": dict(self.capabilities), "ties": list(self.adapter.ties), **self._news}
        if self.adapter.copies:
            facts["copies"] = self.adapter.copies
        if self.adapter.unseen:  # for a record that never gets its end
            facts["unseen"] = self._gaps()
        self._news = {}
        if not self.is_asleep:
            self.journal.write(self.steps, facts, may_wait)
        self.bus.tell("after_write", self.steps)

    def append_to_last_step(self, may_wait: bool = False) -> None:
        """What was added since the last step ended belongs to that step, or before any to the initial state."""
        self.journal.settle()
        self._write(may_wait)

    def _gaps(self) -> list[Mapping[str, str]]:
        return [{"kind": kind, "reason": reason} for kind, reason in self.adapter.unseen.items()]

    def rest(self) -> None:
        """Write the end that the record has if the training never goes on."""
        twin = copy.copy(self)
        twin.journal, twin._has_gradient, twin._has_compute_weight = self.journal.ending(), set(), set()
        twin.finish(is_final=False)
        twin.journal.close()

    def finish(self, is_final: bool = True) -> None:
        if self.is_asleep:
            return
        self.journal.discard_unsettled()
        if self._stepped:
            self._complete_step(may_wait=False)
        self.journal.discard_evidence()
        if self.steps % self.options.every and self.steps > self.first_step:
            self._add_state(self._expected)  # or the last updates would go unseen
        self.bus.tell("at_the_end", self, is_final)
        self.append_to_last_step()
        facts = {
            "unseen": [*self._gaps(), *self.suspected],
            "was_stopped": self.was_stopped,
            "nondeterministic": determinism.unsteady_operators(),
            "seeded_by_kit": sorted(self._seeded_by_kit | seeds.relied_on()),
        }
        self.journal.finish(facts | self.final_facts)


@unintercepted
def _copied(tensor: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return tensor.detach().to(dtype, copy=True)


@unintercepted
def _cast_weights(adapter: Adapter, parameters: Sequence[torch.Tensor]) -> list[Piece]:
    """The framework casts with torch's own operator, even under portable numerics."""
    return list(adapter.pieces("cast_weight", parameters))


def _storable(values: torch.Tensor) -> torch.Tensor:
    """The same numbers in FP32, FP64 or 64-bit integers."""
    if values.is_complex():
        return _storable(torch.view_as_real(values.resolve_conj()))
    if values.dtype.itemsize == 8:
        return values
    return values.long() if values.dtype in (torch.int32, torch.uint32) else values.float()
