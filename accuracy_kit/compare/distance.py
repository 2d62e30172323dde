"""How far apart two rows are."""

from typing import Any

import numpy as np

from accuracy_kit.compare.pairing import Difference


def ulps(a: float, b: float, dtype: str = "float32") -> int | None:
    """How many floats lie between the two, counting -0 and +0 as neighbours. None if either is NaN."""
    if np.isnan(a) or np.isnan(b):
        return None
    return abs(int(ordinals(a, dtype)) - int(ordinals(b, dtype)))


def ordinals(values: Any, dtype: str = "float32") -> np.ndarray:
    numbers = np.array(values, dtype)
    bits = numbers.view(f"i{numbers.itemsize}").astype(np.int64)
    return bits ^ ((bits >> 63) & (2 ** (8 * numbers.itemsize - 1) - 1))


def of_scalar(difference: Difference) -> dict[str, Any] | None:
    run, reference = difference
    if not run or not reference or run["value"] is None or reference["value"] is None:
        return None
    is_float = run["dtype"] == reference["dtype"] and run["dtype"].startswith("float")
    distance = ulps(reference["value"], run["value"], run["dtype"]) if is_float else None
    return {"step": run["step"], "reference": reference["value"], "run": run["value"], "ulps": distance}


def of_first_token(difference: Difference) -> dict[str, Any] | None:
    run, reference = difference
    if not run or not reference or run["shape"] != reference["shape"] or not run["values"] or not reference["values"]:
        return None
    ours, theirs = np.array(run["values"], np.float32), np.array(reference["values"], np.float32)
    changed = np.flatnonzero(ours.view(np.int32) != theirs.view(np.int32))
    if not len(changed):
        return None
    first = changed[0]
    return {
        **{key: run[key] for key in ("step", "name", "rank")},
        "index": [int(place) for place in np.unravel_index(first, run["shape"])],
        "reference": float(theirs[first]),
        "run": float(ours[first]),
        "ulps": ulps(theirs[first], ours[first]) if run["dtype"] == "float32" else None,
    }
