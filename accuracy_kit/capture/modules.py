"""Find the models that optimizers train, and name their parts as the unwrapped models do."""

import gc
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

# Wrappers by class name, since importing them all would take seconds, and where each keeps what it wraps.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}
_DISTRIBUTED = ("torch.nn.parallel.distributed", "torch.distributed.fsdp")
_inner_by_type: dict[type, str | None] = {}
_APART = "\0"

Slot = tuple[int, str]
"""A module's identity, and the key of one of its parameters."""


def _inner_of(module: nn.Module) -> nn.Module | None:
    kind = type(module)
    if kind not in _inner_by_type:
        keys = (_WRAPPERS.get(base.__name__) for base in kind.__mro__)
        _inner_by_type[kind] = next(filter(None, keys), None)
    key = _inner_by_type[kind]
    return module._modules.get(key) if key else None


def unwrapped(module: nn.Module) -> nn.Module:
    inner = _inner_of(module)
    return module if inner is None else unwrapped(inner)


def is_distributed(module: nn.Module) -> bool:
    """Whether torch's DDP or FSDP1 is among its wrappers."""
    if (inner := _inner_of(module)) is None:
        return False
    homes = (base.__module__ for base in type(module).__mro__)
    return any(home.startswith(_DISTRIBUTED) for home in homes) or is_distributed(inner)


def has_weights(module: nn.Module) -> bool:
    """Under FSDP1 a weight is a plain attribute."""
    is_own = any(item is not None for item in module._parameters.values())
    return is_own or isinstance(vars(module).get("weight"), torch.Tensor)


def key_for(prefix: str, number: int) -> str:
    """A key of its own for one of several models whose names have the same prefix, as a pipeline's stages do."""
    return f"{prefix}{_APART}{number}"


def modules_of(models: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, with the prefix of its parts' names, such as "layers.0."."""
    seen: set[int] = set()
    pending = [(key.partition(_APART)[0], model) for key, model in models.items()][::-1]
    while pending:
        prefix, module = pending.pop()
        module = unwrapped(module)
        if id(module) not in seen:
            seen.add(id(module))
            yield prefix, module
            pending += [
                (f"{prefix}{name}.", child) for name, child in reversed(module._modules.items()) if child is not None
            ]


def held_by(models: Mapping[str, nn.Module], table: str) -> list[tuple[str, torch.Tensor]]:
    """The `_parameters` or `_buffers` of all modules. A tied one is there under each of its names."""
    tables = ((prefix, getattr(module, table)) for prefix, module in modules_of(models))
    return [(prefix + key, item) for prefix, held in tables for key, item in held.items() if item is not None]


def parameters_of(models: Mapping[str, nn.Module]) -> dict[str, torch.Tensor]:
    return dict(held_by(models, "_parameters"))


def untied(parameters: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Each under its first name alone."""
    first = {id(item): name for name, item in reversed(list(parameters.items()))}
    return {name: item for name, item in parameters.items() if first[id(item)] == name}


def gatherers_of(models: Mapping[str, nn.Module]) -> dict[Slot, Any]:
    """FSDP2's object for each parameter that it shards. It has both the shard and the gathered stand-in."""
    found: dict[Slot, Any] = {}
    for _, module in modules_of(models):
        state = module._get_fsdp_state() if hasattr(type(module), "_get_fsdp_state") else None  # type: ignore[operator]
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for gatherer in (item for group in groups if group for item in group.fsdp_params):
            place = gatherer._module_info
            holders = zip(
                [place.module, *place.shared_modules], [place.param_name, *place.shared_param_names], strict=True
            )
            found |= {(id(holder), key): gatherer for holder, key in holders}
    return found


def buffers_of(models: Mapping[str, nn.Module]) -> list[tuple[str, torch.Tensor]]:
    buffers = held_by(models, "_buffers")
    return [(name, buffer) for name, buffer in buffers if not nn.parameter.is_lazy(buffer) and not buffer.is_meta]


def ties_of(models: Mapping[str, nn.Module]) -> list[list[str]]:
    """Names that share one parameter, or that a Hugging Face model declares should."""
    by_parameter, declared = defaultdict(list), []
    for name, parameter in parameters_of(models).items():
        by_parameter[id(parameter)].append(name)
    for prefix, module in modules_of(models):
        if isinstance(keys := vars(module).get("all_tied_weights_keys"), dict):
            declared += [[prefix + source, prefix + target] for target, source in keys.items()]
    return [names for names in by_parameter.values() if len(names) > 1] + declared


def live_instances(kind: Any, after_collecting: bool = True) -> list[Any]:
    if after_collecting:
        gc.collect()  # a dead one, as of an earlier training, must not win by chance
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kind)]


def _live_modules() -> list[nn.Module]:
    return [item for item in live_instances(nn.Module) if "_modules" in vars(item) and unwrapped(item) is item]


def live_parameters() -> list[torch.Tensor]:
    found = (item for module in _live_modules() for item in module._parameters.values() if item is not None)
    return list({id(item): item for item in found}.values())


def copies_of(models: Iterable[nn.Module], known: Iterable[int]) -> list[nn.Module]:
    """Live modules of the same class and parameter names, such as a moving average or a teacher."""
    forms = {(type(model).__name__, *parameters_of({"": model})) for model in models}
    taken = set(known)
    classes = {form[0] for form in forms}
    copies = []
    for module in _live_modules():
        parameters = parameters_of({"": module}) if type(module).__name__ in classes else {}
        is_new = not any(id(item) in taken or item.is_meta for item in parameters.values())
        if is_new and (type(module).__name__, *parameters) in forms:
            copies.append(module)
            taken.update(map(id, parameters.values()))
    return copies


def owners_of(parameters: Iterable[torch.Tensor]) -> list[nn.Module]:
    """The outermost live modules that hold these parameters, in the parameters' order."""
    places = {id(parameter): place for place, parameter in enumerate(parameters)}
    candidates = []
    for module in _live_modules():
        if held := {places[id(item)] for item in parameters_of({"": module}).values() if id(item) in places}:
            size = sum(1 for _ in modules_of({"": module}))
            candidates.append(((-len(held), -size, type(module).__qualname__), held, module))
    owners, covered = [], set[int]()
    for _, held, module in sorted(candidates, key=lambda candidate: candidate[0]):
        if not held <= covered:
            owners.append((min(held - covered), module))
            covered |= held
    return [module for _, module in sorted(owners, key=lambda owner: owner[0])]
