"""Record a model under `FullyShardedDataParallel` by its own names, with or without `use_orig_params`."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit.capture import modules, patches
from accuracy_kit.capture.adapters.base import (
    Adapter,
    Events,
    GradientSource,
    Piece,
    Training,
    UnknownInsides,
    parameters_of,
    reading_insides,
    state_in,
)
from accuracy_kit.capture.adapters.fsdp1 import clipping
from accuracy_kit.capture.adapters.fsdp1.units import Unit
from accuracy_kit.capture.adapters.plain_torch import PlainTorch

_HOME = "torch.distributed.fsdp.fully_sharded_data_parallel"
_SCALER_HOME = "torch.distributed.fsdp.sharded_grad_scaler"


class FSDP1(PlainTorch):
    """What FSDP ignores, and any model beside it, is recorded as plain torch."""

    name = "fsdp1"
    framework = "FSDP1"

    def __init__(self, training: Training) -> None:
        self._units: dict[int, Unit] = {}
        """By the identity of the module that each wraps."""
        self._by_handle: dict[int, Unit] = {}
        self._cuts: dict[int, tuple[Unit, Callable[[torch.Tensor], Iterable[Piece]]]] = {}
        self._originals: dict[modules.Slot, torch.Tensor] = {}
        self._order: list[str] = []
        self._looked_at: set[int] = set()
        self._home: Any = sys.modules[_HOME]
        _ = self._home._pre_forward  # a release that lacks it must fail here, where there is still a fallback
        super().__init__(training)

    @classmethod
    def claim(cls, training: Training) -> Self | None:
        is_possible = _HOME in sys.modules and training.has_only_torch_optimizers
        if not is_possible or not any(map(is_flattened, training.parameters())):
            return None
        with reading_insides():
            return cls(training)

    # Which piece of which logical tensor is this?

    def _walk(self) -> None:
        named = list(modules.modules_of(self.models))
        self._find_units({id(module) for _, module in named})
        self._originals = {}
        for unit in self._units.values():
            self._originals.update(zip((member.slot for member in unit.members), unit.originals, strict=False))
        shared = (slots for unit in self._units.values() for slots in unit.shared)
        self._originals |= {other: self._originals[first] for first, other in shared if first in self._originals}
        super()._walk()
        self._name_members({id(module): prefix for prefix, module in named})
        lost = [name for name, item in self._parameters.items() if is_flattened(item) and id(item) not in self._cuts]
        if lost:
            raise UnknownInsides(f"the unit that holds {lost[0]} was not found, as after gc.freeze")

    def _find_units(self, parts: set[int]) -> None:
        """A model does not lead to the unit that wraps all of it, so the units are found among the live objects."""
        if parts <= self._looked_at:
            return
        self._looked_at |= parts
        for wrapper in modules.live_instances(self._home.FullyShardedDataParallel):
            key = id(modules.unwrapped(wrapper)) if "_modules" in vars(wrapper) else None
            if key in parts and wrapper._handle and id(wrapper._handle) not in self._by_handle:
                self._units[key] = self._by_handle[id(wrapper._handle)] = Unit(wrapper._handle)

    def _trained_for(self, slot: modules.Slot, held: torch.Tensor, earlier: torch.Tensor | None) -> torch.Tensor:
        """Between a forward and its backward pass, a module may hold a view of the gathered flat parameter."""
        return self._originals[slot] if slot in self._originals else super()._trained_for(slot, held, earlier)

    def _name_members(self, prefixes: dict[int, str]) -> None:
        def name_of(slot: modules.Slot) -> str:
            return prefixes[slot[0]] + slot[1]

        self._cuts = {}
        for unit in (unit for key, unit in self._units.items() if key in prefixes):
            unit.names = [name_of(member.slot) for member in unit.members]
            self._cuts[id(unit.flat)] = unit, unit.split_flat
            for index, original in enumerate(unit.originals):
                self._cuts[id(original)] = unit, partial(unit.split_original, index)
            for tie in ([name_of(first), name_of(other)] for first, other in unit.shared):
                if not any(set(tie) <= set(known) for known in self.ties):
                    self.ties.append(tie)
        names = [name for unit in self._units.values() for name in unit.names]
        names += [name for name, item in self._parameters.items() if id(item) not in self._cuts]
        places = {prefix: place for place, prefix in enumerate(prefixes.values())}
        self._order = sorted(names, key=lambda name: places.get(name[: name.rfind(".") + 1], len(places)))

    def names(self) -> Sequence[str]:
        return self._order

    def is_per_rank(self, name: str) -> bool:
        if id(self._parameters.get(name)) in self._cuts:
            return name.startswith(self.unhanded)
        return super().is_per_rank(name)

    def split(self, parameter: torch.Tensor, tensor: torch.Tensor) -> Iterable[Piece]:
        if id(parameter) in self._cuts:
            return self._cuts[id(parameter)][1](tensor)
        return super().split(parameter, tensor)

    def pieces(self, kind: str, parameters: Sequence[torch.Tensor]) -> Iterator[Piece]:
        return Adapter.pieces(self, kind, list({id(item): item for item in parameters}.values()))

    def compute_dtype(self, parameter: torch.Tensor) -> torch.dtype | None:
        is_used = id(parameter) in self._cuts and parameter.requires_grad
        return self._cuts[id(parameter)][0].compute_dtype() if is_used else None

    def compute_weights(self, module: nn.Module | None) -> Iterable[Piece]:
        """A unit's own are whole only while it runs, and are reported then."""
        return [(name, item) for name, item in super().compute_weights(module) if id(item) not in self._cuts]

    def gradient_sources(self, module: nn.Module) -> Iterable[GradientSource]:
        """With `use_orig_params` too, the modules compute on views of the flat parameter."""
        sources = [source for source in super().gradient_sources(module) if id(source[0]) not in self._cuts]
        unit = self._units.get(id(module))
        return [*sources, (unit.flat, unit.trained_in_whole)] if unit and self._is_trained(unit) else sources

    def _is_trained(self, unit: Unit) -> bool:
        return any(id(item) in self._trained for item in (unit.flat, *unit.originals))

    def optimizer_state(self, optimizer: Optimizer) -> Iterator[tuple[str, Piece]]:
        state = vars(optimizer).get("optim", optimizer).state
        for parameter in parameters_of(optimizer):
            for key, value in state_in(state.get(parameter, {})):
                if value.shape == parameter.shape:
                    yield from ((key, piece) for piece in self.split(parameter, value))
                    continue
                # Counters are the same everywhere. Anything else was computed from this rank's shard alone.
                is_counter = key == "step" or (not value.ndim and type(optimizer).__module__.startswith("torch.optim."))
                if id(parameter) in self._cuts and not is_counter:
                    key = f"{key}@shard{self._cuts[id(parameter)][0].handle.rank}"
                yield from ((key, (name, value)) for name in dict(self.split(parameter, parameter)))

    exit_weights = Adapter.exit_weights

    def untrained(self, optimizers: Sequence[Optimizer]) -> Sequence[Any]:
        return list(self.pieces("weight", [item for _, item in super().untrained(optimizers)]))

    def stranded_gradients(self, optimizers: Sequence[Optimizer]) -> Iterable[Piece]:
        return self.pieces("grad", [item for _, item in super().untrained(optimizers)])

    # When do things happen?

    def watch(self, events: Events) -> None:
        events.wrap(self._home, "_pre_forward", patches.uncompiled(partial(self._before_unit, events)))
        events.wrap(self._home.FullyShardedDataParallel, "clip_grad_norm_", partial(clipping.clip, events))
        if _SCALER_HOME in sys.modules:
            events.wrap(sys.modules[_SCALER_HOME].ShardedGradScaler, "scale", patches.scale)

    def _before_unit(
        self, events: Events, original: Callable[..., Any], state: Any, handle: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Once it returns, the flat parameter is gathered and cast, and the stream has waited for that."""
        result = original(state, handle, *args, **kwargs)
        unit = self._by_handle.get(id(handle))
        if unit and torch.is_grad_enabled() and not handle._force_full_precision and self._is_trained(unit):
            events.compute_weights(unit.trained_in_whole(unit.flat))
        return result


def is_flattened(parameter: torch.Tensor) -> bool:
    return bool(vars(parameter).get("_fsdp_flattened"))
