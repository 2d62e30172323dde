"""How far apart two rows are."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.pairing import Difference, Differences, Row


class StepLoss(NamedTuple):
    """The sum of the losses that a rank ran backward in a step, averaged over the ranks that have any."""

    value: float
    passes: int
    ranks: int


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


def small_value(row: Row) -> str | None:
    """Of an input with few elements. Formats 1 and 2 kept no values, but a single one's magnitude."""
    if row["kind"] != "input" or row["shape"] is None:
        return None
    is_narrow = row["dtype"] in ("float32", "float16", "bfloat16")
    if row["value"] is not None:
        return _spelled(row["value"], is_narrow)
    if row["values"]:
        return f"[{', '.join(_spelled(value, is_narrow=True) for value in row['values'])}]"
    if math.prod(row["shape"]) == 1 and row["max_abs"] is not None and not row["non_finite"]:
        return f"{'±' * bool(row['max_abs'])}{_spelled(row['max_abs'], is_narrow)}"
    return None


def _spelled(value: float, is_narrow: bool) -> str:
    return str(np.float32(value) if is_narrow else value).removesuffix(".0")


def small_values(difference: Difference) -> dict[str, str] | None:
    """Both sides', if they tell the two apart."""
    run, reference = (row and small_value(row) for row in difference)
    if not run or not reference:
        return None
    is_signless = "±" in run + reference
    same = run.strip("[]±-") == reference.strip("[]±-") if is_signless else run == reference
    return None if same else {"reference": reference, "run": run}


def step_losses(rows: pa.Table) -> dict[int, StepLoss]:
    """Of a training's rows, by step. Accumulation has already divided its losses by their number."""
    is_plain = (pc.field("kind") == "loss") & pc.match_substring_regex(pc.field("name"), r"^loss(#\d+)?$")
    losses = rows.select(["step", "kind", "name", "rank", "value"]).filter(is_plain & pc.field("value").is_valid())
    totals = losses.group_by(["step", "rank"], use_threads=False).aggregate([("value", "sum"), ("value", "count")])
    by_step = defaultdict(list)
    for total in totals.to_pylist():
        by_step[total["step"]].append((total["value_sum"], total["value_count"]))
    return {
        step: StepLoss(sum(value for value, _ in ranks) / len(ranks), max(count for _, count in ranks), len(ranks))
        for step, ranks in sorted(by_step.items())
    }


def of_first_token(differences: Differences) -> dict[str, Any] | None:
    run, reference = differences.first("token_loss") or (None, None)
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
