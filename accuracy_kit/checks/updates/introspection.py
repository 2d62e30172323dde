"""Read an optimizer's settings and counters, without waiting for those that are on a GPU."""

import inspect
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from accuracy_kit.capture.tensors import are_dense
from accuracy_kit.checks.updates import claims

Number = float | torch.Tensor
_HOMES = ("torch.optim.adam", "torch.optim.adamw", "torch.optim.sgd")
_LINKS = ("optimizer", "chained_optimizers")
"""The attributes that lead through Megatron's optimizers, which are none of torch's."""


def innermost(optimizer: Any, passed: tuple[Any, ...] = ()) -> Iterator[Optimizer]:
    """Those that do the arithmetic for a wrapper, such as ZeRO's, Lookahead or a container."""
    passed = (*passed, optimizer)
    inner = [
        item
        for key, value in getattr(optimizer, "__dict__", {}).items()
        for item in (value if isinstance(value, list | tuple) else [value])
        if (isinstance(item, Optimizer) or (key in _LINKS and item is not None)) and item not in passed
    ]
    for item in inner:
        yield from innermost(item, passed)
    if not inner and isinstance(optimizer, Optimizer) and "_optimizer_step_pre_hooks" in vars(optimizer):
        yield optimizer


def identity_of(optimizer: Optimizer) -> dict[str, Any]:
    kind = type(optimizer)
    bases = [base.__name__.lower() for base in kind.__mro__ if base.__module__ in _HOMES]
    if bases and getattr(inspect.unwrap(kind.step), "__module__", None) in _HOMES:
        return {"optimizer": kind.__name__, "claim": "torch", "formula": bases[0]}
    formula = claims.formula_in(kind.__name__) or ("sgd" if "sgd" in bases else "adam")
    return {"optimizer": kind.__name__, "claim": claims.claim_of(kind.__name__, bool(bases)), "formula": formula}


def number(value: Any) -> Number | None:
    """As it is now, since the step may change a tensor in place."""
    if isinstance(value, torch.Tensor):
        is_scalar = are_dense([value]) and value.numel() == 1 and not value.is_complex()
        return value.detach().to(torch.float32, copy=True) if is_scalar else None
    return float(value) if isinstance(value, numbers.Real) else None


def settings_of(optimizer: Optimizer, group: Mapping[str, Any]) -> dict[str, Number]:
    given = {**vars(optimizer), **group}
    if isinstance(betas := given.get("betas"), list | tuple) and len(betas) == 2:
        given["beta1"], given["beta2"] = betas
    found = {}
    for setting, keys in claims.SETTINGS.items():
        if values := [value for key in keys if (value := number(given.get(key))) is not None]:
            found[setting] = values[0]
    return found


def values_elsewhere(optimizer: Optimizer, setting: str) -> tuple[float, ...]:
    """Those that a step might take by mistake: the default first, and then an attribute's and other groups'."""
    holders = [optimizer.defaults, vars(optimizer), *optimizer.param_groups]
    values = (holder.get(key) for holder in holders for key in claims.SETTINGS[setting])
    return tuple(dict.fromkeys(float(value) for value in values if isinstance(value, numbers.Real)))


def foreign_settings(optimizer: Optimizer, group: Mapping[str, Any], weights: Sequence[torch.Tensor]) -> list[str]:
    """Whatever is switched on that the formulas do not know, and that may thus be a reason to depart from them."""
    given = {**vars(optimizer), **group}
    found = [str(key) for key, value in given.items() if claims.is_foreign(str(key)) and _is_on(value)]
    found += ["main_grad"] * any("main_grad" in vars(weight) for weight in weights)
    return found + claims.departures_in(type(optimizer).__name__)


def _is_on(value: Any) -> bool:
    return bool(value) if isinstance(value, numbers.Real | str | list | tuple | dict | set) else value is not None


def counters_of(optimizer: Optimizer, group: Mapping[str, Any], weights: Sequence[torch.Tensor]) -> dict[str, Any]:
    """All that may count the steps: one number for all, or under `own` one for each weight."""
    holders: dict[str, Any] = {"group": group, "optimizer": vars(optimizer), "state": optimizer.state}
    shared = {f"{at}.{key}": number(holder.get(key)) for at, holder in holders.items() for key in claims.COUNTERS}
    found: dict[str, Any] = {key: value for key, value in shared.items() if value is not None}
    own = [_count_in(state_of(optimizer, weight)) for weight in weights]
    if tensors := [count for count in own if isinstance(count, torch.Tensor)]:
        device = tensors[0].device
        counts = [
            count.to(device, non_blocking=device.type != "cpu").reshape(())
            if isinstance(count, torch.Tensor)
            else torch.full((), count, device=device)
            for count in own
        ]
        return found | {"own": torch.stack(counts)}
    return found | {"own": tuple(own)}


def _count_in(state: Mapping[str, Any]) -> Number:
    for key in claims.COUNTERS:
        value = state.get(key)
        if isinstance(value, numbers.Real):
            return float(value)
        if value is not None and are_dense([value]) and value.numel() == 1:
            return value
    return 0.0


def state_of(optimizer: Optimizer, weight: torch.Tensor) -> Mapping[str, Any]:
    """Without making an entry, as looking it up would."""
    state = optimizer.state.get(weight)
    return state if isinstance(state, Mapping) else {}
