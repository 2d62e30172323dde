"""The tensors of ordinary modules and their optimizers, by name."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from operator import methodcaller
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit.capture import dtensors, modules
from accuracy_kit.capture.options import Options, matches
from accuracy_kit.errors import RecordError

_values = methodcaller("values")

Named = tuple[str, torch.Tensor]


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Models:
    def __init__(self, given: Mapping[str, nn.Module] | None, options: Options) -> None:
        """`given` maps name prefixes to models. Without it, they are found from the optimizers."""
        self.by_prefix = dict(given or {})
        self.ties = modules.ties_of(self.by_prefix)
        self._searching, self._options = given is None, options
        self._parameters: dict[str, torch.Tensor] = {}
        self._names: dict[int, str] = {}
        self._buffers: list[Named] = []
        self._modules: set[int] = set()
        self._strays: dict[int, Named] = {}
        self._wanted: dict[str, bool] = {}
        self._own: set[str] = set()
        self._copies: list[str] = []
        self._tables: list[Any] = []
        self._walked: list[int] | None = None

    def refresh(self, optimizers: Sequence[Optimizer], called: nn.Module | None = None) -> None:
        """Look again, since parameters can be replaced. `called` is a module that is about to train."""
        if self._slots() != self._walked:
            self._walk()
        unknown = [item for optimizer in optimizers for item in parameters_of(optimizer) if id(item) not in self._names]
        if not unknown:
            return
        if self._searching:
            # An optimizer whose parameters no module holds has lost its model, which must then be recorded too.
            self._adopt(modules.owners_of(unknown) or ([called] if called is not None and not self.by_prefix else []))
            self._walk()
            self._adopt_copies()
        for parameter in unknown:
            if id(parameter) not in self._names and not nn.parameter.is_lazy(parameter):
                self._strays[id(parameter)] = (f"parameter.{len(self._strays)}", parameter)
        self._walk()

    def _adopt(self, models: list[nn.Module]) -> None:
        alone = len(models) == 1 and not self.by_prefix
        found = {"" if alone else f"model{len(self.by_prefix) + index}.": model for index, model in enumerate(models)}
        self.by_prefix |= found
        self.ties += modules.ties_of(found)

    def _adopt_copies(self) -> None:
        """They may exist on some ranks only, or rightly differ, so they are each rank's own."""
        for copy in modules.copies_of(list(self.by_prefix.values()), self._names):
            prefix = f"copy{len(self._copies)}."
            self.by_prefix[prefix] = copy
            self._copies.append(f"{prefix}*")

    def _slots(self) -> list[int]:
        """The identities of all that the modules hold, which is much quicker than naming them."""
        return [*map(id, chain.from_iterable(map(_values, self._tables))), *map(id, self.by_prefix.values())]

    def _walk(self) -> None:
        self._tables = []
        before, self._parameters, self._names, self._buffers, self._modules = self._parameters, {}, {}, [], set()
        for prefix, module in modules.modules_of(self.by_prefix):
            self._modules.add(id(module))
            self._tables += [module._parameters, module._buffers, module._modules]
            for key, parameter in module._parameters.items():
                if parameter is not None and not nn.parameter.is_lazy(parameter):
                    # While FSDP2 computes, a gathered copy stands in for the parameter that is trained.
                    sharded = before.get(prefix + key)
                    is_copy = (
                        sharded is not parameter and dtensors.is_dtensor(sharded) and not dtensors.is_dtensor(parameter)
                    )
                    self._add(prefix + key, before[prefix + key] if is_copy else parameter)
            for key, buffer in module._buffers.items():
                if buffer is not None and not nn.parameter.is_lazy(buffer) and not buffer.is_meta:
                    self._buffers.append((prefix + key, buffer))
        for stray in self._strays.values():
            self._add(*stray)
        # What was seen is kept alive, so that nothing new can take its identity.
        self._seen = list(chain.from_iterable(map(_values, self._tables)))
        has_lazy = any(map(nn.parameter.is_lazy, self._seen))
        self._walked = None if has_lazy else self._slots()

    def _add(self, name: str, parameter: torch.Tensor) -> None:
        if self._names.setdefault(id(parameter), name) == name:
            self._parameters[name] = parameter
            if name not in self._wanted:
                self._is_wanted(name)
                # Megatron and FSDP1 mark their shards, which are plain tensors.
                is_shard = any(vars(parameter).get(mark) for mark in ("tensor_model_parallel", "_fsdp_flattened"))
                if is_shard or matches(name, [*self._options.per_rank, *self._copies]):
                    self._own.add(name)

    def _is_wanted(self, name: str) -> bool:
        if name not in self._wanted:
            self._wanted[name] = matches(name, self._options.include) and not matches(name, self._options.exclude)
        return self._wanted[name]

    def require_matches(self) -> None:
        """A mistyped pattern would record less than was meant, silently."""
        names = [*self._parameters, *(name for name, _ in self._buffers)]
        parts = [prefix[:-1] for prefix, _ in modules.modules_of(self.by_prefix) if prefix]
        for key, among in (("include", names), ("activations", parts)):
            for pattern in getattr(self._options, key):
                if pattern != "*" and not any(matches(name, [pattern]) for name in among):
                    raise RecordError(
                        f"{key} pattern {pattern!r} matches nothing. The names are like {', '.join(among[:4])}."
                    )

    def names(self) -> list[str]:
        return list(self._parameters)

    def contains(self, module: nn.Module) -> bool:
        """Whether the module is a part of a model, or holds one."""
        return any(id(part) in self._modules for _, part in modules.modules_of({"": module}))

    @property
    def has_per_rank(self) -> bool:
        return bool(self._own)

    def is_per_rank(self, name: str) -> bool:
        return name in self._own or name.rpartition(".")[0] in self._own

    def named(self, parameters: Iterable[torch.Tensor]) -> list[Named]:
        """Those of the parameters that are known and wanted, each once."""
        found = {self._names.get(id(parameter)): parameter for parameter in parameters}
        return [(name, parameter) for name, parameter in found.items() if name and self._wanted[name]]

    def untrained(self, optimizers: Iterable[Optimizer]) -> list[Named]:
        trained = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
        return self.named(parameter for parameter in self._parameters.values() if id(parameter) not in trained)

    def buffers(self) -> list[Named]:
        return [(name, buffer) for name, buffer in self._buffers if self._is_wanted(name)]

    def optimizer_state(self, optimizer: Optimizer) -> Iterator[Named]:
        state = vars(optimizer).get("optim", optimizer).state  # ZeroRedundancyOptimizer keeps its share there
        for name, parameter in self.named(parameters_of(optimizer)):
            for key, value in state.get(parameter, {}).items():
                if isinstance(value, torch.Tensor):
                    yield f"{name}.{key}", value
                else:
                    yield from tensors_in(f"{name}.{key}", value, numbers=True)


def tensors_in(name: str, value: object, numbers: bool = False) -> Iterator[Named]:
    """The tensors in nested lists and dictionaries, with dotted names."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(f"{name}.{key}" if name else str(key), item, numbers)
    elif numbers and (isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)):
        yield name, torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64, device="cpu")
