"""One rank's evidence on some tensors of one group: a row of elements for each, from before and after the update."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from accuracy_kit.checks.updates import claims
from accuracy_kit.records.steps import Step

TOPIC, UNJUDGED = "updates", "unjudged updates"
STATE = "state."
WIDTH = 32
"""How many elements a row has. They come in their tensor's order, and include its first and its last."""

_GRIDS = {"bfloat16": (8, -126), "float16": (11, -14)}
"""The significant bits, and the least exponent."""
_OF_FP32 = (24, -126)


def _numbers(value: Any) -> np.ndarray:
    return Step.floats(value) if isinstance(value, str) else np.array(value, np.float64).reshape(-1)


def _scalars(values: Mapping[str, Any]) -> dict[str, float]:
    return {key: _numbers(value).item() for key, value in values.items()}


def _rows(side: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {column: Step.floats(text).reshape(-1, WIDTH) for column, text in side["samples"].items()}


class Samples:
    """`before` and `after` go by role: `weight`, and the moments `first`, `second` and `peak`."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        self.optimizer: str = entry["optimizer"]
        self.claim: claims.Claim = entry["claim"]
        self.formula: str = entry["formula"]
        self.settings, scaling = _scalars(entry["settings"]), _scalars(entry["scaling"])
        self.elsewhere: Mapping[str, list[float]] = entry["elsewhere"]
        self.later_lr = self.settings["lr"] if entry["later_lr"] is None else _numbers(entry["later_lr"]).item()
        self.is_skipped = bool(scaling.get("found_inf"))
        self.names: list[str] = [name for name, *_ in entry["parts"]]
        self.sizes, self.copies, self.is_contiguous = (
            np.array(own) for own in [*zip(*entry["parts"], strict=True)][1:]
        )
        before, after = _rows(entry["before"]), _rows(entry["after"])
        self.gradient = before["grad"] * scaling.get("factor", 1.0) / scaling.get("grad_scale", 1.0)
        self.keys = self._roles(after)
        """The column that has each role."""
        self.is_readable = self.keys.keys() >= {"weight", *self.moments} and self.keys["weight"] in after
        self.is_new = np.ones(len(self.names), bool)
        """Which had no moments before."""
        self.before, self.after = dict[str, np.ndarray](), dict[str, np.ndarray]()
        self.is_finite = np.isfinite(self.gradient)
        for role in ("weight", *self.moments) if self.is_readable else ():
            old = before.get(self.keys[role], np.full_like(self.gradient, np.nan))
            self.before[role] = np.where(np.isnan(old), before["weight"] if role == "weight" else 0.0, old)
            self.after[role] = after[self.keys[role]]
            self.is_finite &= np.isfinite(self.before[role]) & np.isfinite(self.after[role])
            self.is_new &= np.isnan(old).all(1) | (role == "weight")
        self.carried = np.nan_to_num(abs(before.get(self.keys.get("compensation", ""), np.zeros(1))))
        """What a compensated sum may add to the update."""
        dtypes = entry["before"]["dtypes"] | entry["after"]["dtypes"]
        used = [self.keys[role] for role in self.after]
        self.dtype: str = dtypes[used[0]][0] if used else ""
        self.is_half = self.dtype in _GRIDS
        grids = [_GRIDS.get(dtype, _OF_FP32) for column in ("grad", *used) for dtype in dtypes[column]]
        self.unit = 2.0 ** -min(bits for bits, _ in grids)
        """The relative error of one rounding, in the narrowest dtype that takes part."""
        self.tiny = max(2.0 ** (least - (9 if bits == 11 else -1)) for bits, least in grids)
        """The absolute error of an underflow. Only FP16's subnormal numbers are never flushed."""
        self.weight_unit = 2.0 ** -_GRIDS.get(self.dtype, _OF_FP32)[0]
        unused = [column.removeprefix(STATE) for column in after if column not in ("weight", *used)]
        self.more_state: list[str] = [*unused, *entry["after"]["foreign"]]
        # FP16 cannot hold a second moment, so such state may be stored with a scale.
        is_scaled = self.dtype != "float16" and any("float16" in dtypes[column] for column in used)
        self.foreign: list[str] = [*entry["foreign"], *self.more_state, *["FP16 state"] * is_scaled]
        self.counters = self._counters(entry["before"]["counters"], entry["after"]["counters"])

    @property
    def moments(self) -> tuple[str, ...]:
        if self.formula == "sgd":
            return ("first",) if self.settings.get("momentum") else ()
        return ("first", "second", "peak") if self.settings.get("amsgrad") else ("first", "second")

    def _roles(self, after: Mapping[str, np.ndarray]) -> dict[str, str]:
        """By their keys, or else by their signs."""
        roles, left = dict[str, str](), []
        for column in (column for column in after if column.startswith(STATE)):
            role = claims.role_of(column.removeprefix(STATE))
            if role is None or role in roles or (role == "second" and self.formula == "sgd"):
                left.append(column)
            else:
                roles[role] = column
        left.sort(key=lambda column: not (after[column] < 0).any())
        roles |= dict(zip([role for role in self.moments if role not in roles], left, strict=False))
        return roles | {"weight": roles.get("main", "weight")}

    def _counters(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Columns of the counts before and after, with the tensors' own first."""
        keys = sorted(after, key=lambda key: key != "own")
        pairs = [(_numbers(before.get(key, 0.0)), _numbers(after[key])) for key in keys]
        # DeepSpeed's FusedAdam counts for a whole group in the state of its last weight.
        pairs.append((pairs[0][0].max(keepdims=True), pairs[0][1].max(keepdims=True)))
        zeros = np.zeros((len(self.names), 1))
        return [(old[:, None] + zeros, new[:, None] + zeros) for old, new in pairs]

    def least_move(self, direction: np.ndarray) -> np.ndarray:
        """Half the way from each weight to its neighbour in that direction. Anything less rounds back."""
        (bits, least), weight = _GRIDS.get(self.dtype, _OF_FP32), self.before["weight"]
        fraction, exponent = np.frexp(weight)
        exponent = exponent - ((abs(fraction) == 0.5) & (direction * weight < 0))
        return np.ldexp(0.5, np.where(weight == 0, least + 1, exponent).clip(min=least + 1) - bits)
