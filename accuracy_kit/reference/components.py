"""The parts of the training that a profile, or a fault, can swap."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from accuracy_kit.errors import CapabilityError
from accuracy_kit.parallel import combine, mfsdp, norm
from accuracy_kit.parallel.collectives import Group
from accuracy_kit.profile import settings
from accuracy_kit.profile.imports import resolve
from accuracy_kit.reference.optimizer import UnfusedAdamW

_BUILT_IN: Mapping[str, Mapping[str, Any]] = {
    "norm": norm.BUILT_IN,
    "refresh": {"default": mfsdp.refresh},
    "combine": {"default": combine.reduce_rows},
}

ModelNorm = Callable[[Sequence[norm.Held], Group, torch.device, norm.NormProvider], norm.Norm]


@dataclass(frozen=True)
class Components:
    norm: norm.NormProvider
    refresh: Callable[[Sequence[mfsdp.FlatGroup]], None]
    combine: combine.Reducer
    model_norm: ModelNorm
    optimizer: Callable[[Sequence[torch.Tensor], settings.Optimizer], UnfusedAdamW]


def load(names: settings.Components) -> Components:
    chosen = {role: _component(role, getattr(names, role)) for role in _BUILT_IN}
    return Components(**chosen, model_norm=norm.model_norm, optimizer=UnfusedAdamW)


def _component(role: str, name: str) -> Any:
    if name in _BUILT_IN[role]:
        return _BUILT_IN[role][name]
    try:
        component = resolve(name)
    except CapabilityError as error:
        what = "the provider of the reproducible norm" if role == "norm" else f"the {role}"
        raise CapabilityError(
            f"components.{role} names {what}, but {error} The built-in ones are: {', '.join(_BUILT_IN[role])}."
        ) from None
    if not callable(component):
        raise CapabilityError(f"components.{role} = {name!r} is a {type(component).__name__}. Name a function.")
    return component
