"""Name the parts of a rank's stages as the whole model does."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from accuracy_kit.capture import modules

_NUMBERED = re.compile(r"model\d+\.")


def whole_model_of(stages: Sequence[Any], given: Mapping[str, nn.Module] | None) -> dict[str, nn.Module]:
    """The model that the stages were taken from, by its prefix. A stage that is a pruned model needs none."""
    own = [modules.unwrapped(stage.submod) for stage in stages]
    held = {id(item): item for module in own for item in modules.parameters_of({"": module}).values()}
    candidates = given.items() if given else [("", module) for module in modules.owners_of(held.values())[:1]]
    for prefix, candidate in candidates:
        model = modules.unwrapped(candidate)
        # A list of the stages, or the tracer's container for them, only numbers them.
        is_container = type(model) in (nn.ModuleList, nn.ModuleDict) and all(part in own for part in model.children())
        is_traced = isinstance(model, torch.fx.GraphModule) or hasattr(model, "split_gm")
        has_all = held.keys() <= set(map(id, modules.parameters_of({"": model}).values()))
        if has_all and not (model in own or is_container or is_traced):
            return {prefix: model}
    return {}


def parts_of(stage: Any, whole: Mapping[str, nn.Module], given: Mapping[str, nn.Module]) -> list[tuple[str, nn.Module]]:
    """The modules that make up a stage, each with its prefix."""
    module = modules.unwrapped(stage.submod)
    prefixes = {id(part): prefix for prefix, part in modules.modules_of(whole)}
    if found := _known_parts(module, prefixes):
        return found
    chosen = (prefix for prefix, model in given.items() if modules.unwrapped(model) is module)
    return [(next((prefix for prefix in chosen if not _NUMBERED.fullmatch(prefix)), ""), module)]


def _known_parts(module: nn.Module, prefixes: Mapping[int, str]) -> list[tuple[str, nn.Module]] | None:
    """None if a weight or a buffer would be left without a name."""
    module = modules.unwrapped(module)
    if id(module) in prefixes:
        return [(prefixes[id(module)], module)]
    if any(item is not None for item in (*module._parameters.values(), *module._buffers.values())):
        return None
    found = []
    for child in module.children():
        if (parts := _known_parts(child, prefixes)) is None:
            return None
        found += parts
    return found
