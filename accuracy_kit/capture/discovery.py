"""Find the models that optimizers train, and name their parts as the unwrapped models do."""

import gc
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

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
_inner_by_type: dict[type, str | None] = {}


def unwrapped(module: nn.Module) -> nn.Module:
    kind = type(module)
    if kind not in _inner_by_type:
        _inner_by_type[kind] = next(
            (_WRAPPERS[base.__name__] for base in kind.__mro__ if base.__name__ in _WRAPPERS), None
        )
    inner = module._modules.get(_inner_by_type[kind] or "")
    return module if inner is None else unwrapped(inner)


def modules_of(models: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, with the prefix of its parts' names, such as "layers.0."."""
    seen: set[int] = set()
    pending = list(models.items())[::-1]
    while pending:
        prefix, module = pending.pop()
        module = unwrapped(module)
        if id(module) not in seen:
            seen.add(id(module))
            yield prefix, module
            pending += [
                (f"{prefix}{name}.", child) for name, child in reversed(module._modules.items()) if child is not None
            ]


def ties_of(models: Mapping[str, nn.Module]) -> list[list[str]]:
    """Names that share one parameter, or that a Hugging Face model declares should."""
    by_parameter, declared = defaultdict(list), []
    for prefix, module in modules_of(models):
        for name, parameter in module._parameters.items():
            if parameter is not None:
                by_parameter[id(parameter)].append(prefix + name)
        if isinstance(keys := vars(module).get("all_tied_weights_keys"), dict):
            declared += [[prefix + source, prefix + target] for target, source in keys.items()]
    return [names for names in by_parameter.values() if len(names) > 1] + declared


def owners_of(parameters: Iterable[torch.Tensor]) -> list[nn.Module]:
    """The outermost live modules that hold these parameters, in the parameters' order."""
    gc.collect()  # a dead module must not win by chance
    places = {id(parameter): place for place, parameter in enumerate(parameters)}
    candidates = []
    for module in gc.get_objects():
        if issubclass(type(module), nn.Module) and "_modules" in vars(module) and unwrapped(module) is module:
            parts = list(modules_of({"": module}))
            held = {places[id(item)] for _, part in parts for item in part._parameters.values() if id(item) in places}
            if held:
                candidates.append(((-len(held), -len(parts), type(module).__qualname__), held, module))
    owners, covered = [], set[int]()
    for _, held, module in sorted(candidates, key=lambda candidate: candidate[0]):
        if not held <= covered:
            owners.append((min(held - covered), module))
            covered |= held
    return [module for _, module in sorted(owners, key=lambda owner: owner[0])]
