"""Ordinary modules and optimizers, alone or under DDP, FSDP2 and torch's tensor parallelism."""

import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from operator import methodcaller
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit.capture import dtensors, modules
from accuracy_kit.capture.adapters import rehearsals
from accuracy_kit.capture.adapters.base import Adapter, GradientSource, Piece, Training, parameters_of
from accuracy_kit.capture.tensors import tensors_in
from accuracy_kit.errors import listed

# These keep the real weights, gradients or norm where plain torch's hooks do not look.
_FRAMEWORKS = {
    "apex.contrib.optimizers": "Apex",
    "colossalai": "Colossal-AI",
    "deepspeed": "DeepSpeed",
    "fairscale": "FairScale",
    "megatron": "Megatron",
    "nanotron": "Nanotron",
    "torch.distributed.fsdp.fully_sharded_data_parallel": "FSDP1",
    "torch.distributed.pipelining": "torch.distributed.pipelining",
}
_values = methodcaller("values")

Named = tuple[str, torch.Tensor]


class PlainTorch(Adapter):
    name = "torch"
    adopts_optimizers = True
    framework: str | None = None
    """The one that a subclass knows."""

    def __init__(self, training: Training, found: Mapping[str, nn.Module] | None = None) -> None:
        """`found` are the models as a subclass names them."""
        super().__init__(found or training.models)
        self._searches = training.models is None
        self._parameters: dict[str, torch.Tensor] = {}
        self._names: dict[int, str] = {}
        self._buffers: list[Named] = []
        self._modules: set[int] = set()
        self._gatherers: dict[modules.Slot, Any] = {}
        self._nameless: dict[int, Named] = {}
        self._tables: list[Any] = []
        self._walked: list[int] | None = None
        self._optimizers = training.optimizers
        self.refresh(training.optimizers, training.called)
        self._note_framework([*training.optimizers, *training.visible_models.values()])
        self._has_run = False

    def _note_framework(self, parts: Sequence[object]) -> None:
        homes = [base.__module__ for part in parts for base in type(part).__mro__]
        homes += [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe())]
        for package, framework in _FRAMEWORKS.items():
            if framework != self.framework and any(f"{home}.".startswith(f"{package}.") for home in homes):
                self.unseen["framework"] = (
                    f"the training runs under {framework}, which no adapter knows in this form, so what it keeps in "
                    "buffers of its own is missing or in pieces. Write an accuracy_kit.Adapter for it"
                )

    def data_among(self, module: nn.Module, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        # A Recorder may be opened before the framework takes the model.
        if not self._has_run and "framework" not in self.unseen:
            self._has_run = True
            self._note_framework([module])
        return inputs

    def split(self, parameter: torch.Tensor, tensor: torch.Tensor) -> Iterable[Piece]:
        name = self._names.get(id(parameter))
        return [(name, tensor)] if name else []

    def pieces(self, kind: str, parameters: Sequence[torch.Tensor]) -> Iterator[Piece]:
        """The same as `split` gives, with less Python for each tensor."""
        if kind == "weight":
            yield from self._named(parameters)
        elif kind == "grad":
            yield from ((name, grad) for name, item in self._named(parameters) if (grad := item.grad) is not None)

    def compute_weights(self, module: nn.Module | None) -> Iterable[Piece]:
        return self._named(parameters_of(*self._optimizers))

    def gradient_sources(self, module: nn.Module) -> Iterable[GradientSource]:
        """FSDP2 delivers to a gathered stand-in, which exists once the weight has been gathered for the first time."""
        sources: list[GradientSource] = []
        for key, parameter in module._parameters.items():
            source: Any = parameter
            if gatherer := self._gatherers.get((id(module), key)):
                parameter, source = gatherer.sharded_param, getattr(gatherer, "_unsharded_param", None)
            name = self._names.get(id(parameter))
            if name and id(parameter) in self._trained and source is not None and source.requires_grad:
                sources.append((source, partial(_delivered, name)))
        return sources

    def optimizer_state(self, optimizer: Optimizer) -> Iterator[tuple[str, Piece]]:
        state = vars(optimizer).get("optim", optimizer).state  # ZeroRedundancyOptimizer keeps its share there
        if not state and any(inner.state for inner in optimizers_within(optimizer)):
            self.unseen["optimizer"] = (
                f"the optimizer, a {type(optimizer).__name__}, steps others, whose state and rates are not recorded. "
                "Step them from the loop, or write an accuracy_kit.Adapter for it"
            )
        for name, parameter in self._named(parameters_of(optimizer)):
            for key, value in state.get(parameter, {}).items():
                if isinstance(value, torch.Tensor):
                    yield key, (name, value)
                else:
                    yield from ((inner, (name, item)) for inner, item in tensors_in(str(key), value, numbers=True))

    def untrained(self, optimizers: Sequence[Optimizer]) -> Sequence[Named]:
        trained = set(map(id, parameters_of(*optimizers)))
        return [(name, parameter) for name, parameter in self._parameters.items() if id(parameter) not in trained]

    def exit_weights(self, optimizers: Sequence[Optimizer]) -> Iterable[Piece]:
        """The model's own, which the script may have replaced since the last step."""
        self._walk()
        return [*self._parameters.items(), *self._buffers]

    def buffers(self) -> Iterable[Piece]:
        return self._buffers

    def names(self) -> Sequence[str]:
        return list(self._parameters)

    def is_per_rank(self, name: str) -> bool:
        # Copies may exist on some ranks only. Megatron and FSDP1 mark their shards, which are plain tensors.
        marks = vars(self._parameters[name]) if name in self._parameters else {}
        return name.startswith(self.unhanded) or any(map(marks.get, ("tensor_model_parallel", "_fsdp_flattened")))

    def holds(self, module: nn.Module) -> bool:
        return any(id(part) in self._modules for _, part in modules.modules_of({"": module}))

    def why_no_rehearsal(self) -> str | None:
        if self.framework or "framework" in self.unseen:
            return f"a step cannot be computed again under {self.framework or 'a framework that no adapter knows'}"
        return None

    def rehearsing(self) -> AbstractContextManager[Any]:
        return rehearsals.in_torchs_wrappers(self.models)

    def gathers_weights(self) -> bool:
        return bool(self._gatherers)

    def _named(self, parameters: Iterable[torch.Tensor]) -> list[Named]:
        found = {self._names.get(id(parameter)): parameter for parameter in parameters}
        return [(name, parameter) for name, parameter in found.items() if name]

    def refresh(self, optimizers: Sequence[Optimizer], called: nn.Module | None = None) -> None:
        self._optimizers = optimizers
        self._trained = set(map(id, parameters_of(*optimizers)))
        if self._slots() != self._walked:
            self._walk()
        unknown = list(filter(self._is_unknown, parameters_of(*optimizers)))
        if not unknown:
            return
        if self._searches:
            owners = modules.owners_of(unknown)
            # An optimizer whose parameters no module holds has lost its model, which must then be recorded too.
            if not owners and called is not None and not self.models:
                owners = [called]
            self._adopt(owners)
            self._walk()
            self._adopt_copies()
        self._number(item for item in unknown if id(item) not in self._names and not nn.parameter.is_lazy(item))
        self._walk()

    def _is_unknown(self, parameter: torch.Tensor) -> bool:
        return id(parameter) not in self._names

    def _adopt(self, models: list[nn.Module]) -> None:
        is_alone = len(models) == 1 and not self.models
        found = {"" if is_alone else f"model{len(self.models) + index}.": model for index, model in enumerate(models)}
        self.models |= found
        self.ties += modules.ties_of(found)

    def _adopt_copies(self) -> None:
        for copy in self._copies_among_the_live():
            prefix = f"copy{len(self.unhanded)}."
            self.models[prefix] = copy
            self.unhanded += (prefix,)

    def _copies_among_the_live(self) -> list[nn.Module]:
        return modules.copies_of(list(self.models.values()), self._names)

    def _number(self, nameless: Iterable[torch.Tensor]) -> None:
        for parameter in nameless:
            self._nameless.setdefault(id(parameter), (f"parameter.{len(self._nameless)}", parameter))
        if self._nameless:
            self.unseen["names"] = (
                f"no module holds the optimizer's tensors {listed([name for name, _ in self._nameless.values()])}, so "
                "they have no names, and the weights that the model computes on are not checked against them. Make "
                "them a module's parameters or, if a framework made them, write an accuracy_kit.Adapter for it"
            )

    def _slots(self) -> list[int]:
        """The identities of all that the modules hold, which is much quicker than naming them."""
        return [*map(id, chain.from_iterable(map(_values, self._tables))), *map(id, self.models.values())]

    def _walk(self) -> None:
        before, self._gatherers = self._parameters, modules.gatherers_of(self.models)
        self._parameters, self._names, self._modules, self._tables = {}, {}, set(), []
        for prefix, module in modules.modules_of(self.models):
            self._modules.add(id(module))
            self._tables += [module._parameters, module._buffers, module._modules]
            for key, parameter in module._parameters.items():
                if parameter is not None and not nn.parameter.is_lazy(parameter):
                    name = self._name_of(prefix, module, key)
                    self._add(name, self._trained_for((id(module), key), parameter, before.get(name)))
        for name, nameless in self._nameless.values():
            self._add(name, nameless)
        self._buffers = modules.buffers_of(self.models)
        # What was seen is kept alive, so that nothing new can take its identity.
        self._seen = list(chain.from_iterable(map(_values, self._tables)))
        has_lazy = any(map(nn.parameter.is_lazy, self._seen))
        self._walked = None if has_lazy else self._slots()

    def _name_of(self, prefix: str, module: nn.Module, key: str) -> str:
        return prefix + key

    def _trained_for(self, slot: modules.Slot, held: torch.Tensor, earlier: torch.Tensor | None) -> torch.Tensor:
        """While FSDP2 computes, a module holds a gathered copy in place of the parameter that is trained."""
        gatherer = self._gatherers.get(slot)
        if gatherer and gatherer.sharded_state.name != "SHARDED":
            return gatherer.sharded_param
        return earlier if dtensors.is_dtensor(earlier) and not dtensors.is_dtensor(held) else held

    def _add(self, name: str, parameter: torch.Tensor) -> None:
        if self._names.setdefault(id(parameter), name) == name:
            self._parameters[name] = parameter


def optimizers_within(optimizer: Any) -> list[Optimizer]:
    """Those that a container steps."""
    inner = vars(optimizer).get("optimizers")
    return [item for item in inner if isinstance(item, Optimizer)] if isinstance(inner, list | tuple) else []


def _delivered(name: str, gradient: torch.Tensor) -> list[Piece]:
    if not dtensors.is_dtensor(gradient):
        return [(name, gradient)]
    if any(placement.is_partial() for placement in gradient.placements):
        return []
    return [(name, shard) for shard in dtensors.shards_of(gradient)]
