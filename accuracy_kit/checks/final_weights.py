"""Does the checkpoint that a run saved hold the weights that it ended with?"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, cast

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.checks.base import Check, Finding, some
from accuracy_kit.checks.stale_weights import StaleWeights
from accuracy_kit.records.schema import Metadata, Scan
from accuracy_kit.records.steps import Merged

_NOT_FINAL = "the checkpoint is not the final weights, those of step {step}: {weights:some} "
_COLUMNS = ("step", "kind", "name", "digest", "dtype", "shape", "norm", "max_abs")
_ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-10}
_NAMED_STEP = re.compile(
    r"(?i)(?:(?:^|/)|(?:checkpoint|ckpt|steps?|iter(?:ation)?)[-_=]?)(\d{1,10})(?:\.\w+|/(?:[^/]+/?)?)?$"
)
_Row = dict[str, Any]


class _History:
    """What a pass over the record shows of its weights."""

    def __init__(self, scan: Scan, last: int, saved_digests: pa.Array) -> None:
        self.latest: dict[str, int] = {}
        """For each weight, the last step at which it had bits that the checkpoint holds."""
        self.has_copy = False
        self.evaluated: set[int] = set()
        """The steps after which a model was evaluated."""
        trained, final = set[str](), dict[str, _Row]()
        for rows in scan(_COLUMNS):
            trained.update(rows["name"].filter(pc.equal(rows["kind"], "clipped_grad")).unique().to_pylist())
            self.evaluated.update(rows["step"].filter(pc.equal(rows["kind"], "evaluation")).unique().to_pylist())
            weights = rows.select(_COLUMNS).filter(pc.is_in(rows["kind"], pa.array(["weight", "cast_weight"])))
            found = weights.filter(pc.is_in(weights["digest"], saved_digests))
            self.latest.update(zip(found["name"].to_pylist(), found["step"].to_pylist(), strict=True))
            main = weights.filter(pc.equal(weights["kind"], "weight"))
            final |= {row["name"]: row for row in main.filter(pc.equal(main["step"], last)).to_pylist()}
            self.has_copy |= pc.any(pc.starts_with(main["name"], "copy0."), min_count=0).as_py()
        self.final = {name: row for name, row in final.items() if name in trained}


class FinalWeights(Check):
    codes = ("checkpoint-not-final",)
    sentences = {
        "missing": "the checkpoint has no tensor with the name or the bits of the trained weight {weights:some}",
        "earlier": _NOT_FINAL + "is in it as it was at step {as_of}",
        "untrained": _NOT_FINAL + "is in it as it was before training",
        "empty": _NOT_FINAL + "is empty in it",
        "zeros": _NOT_FINAL + "is all zeros in it",
        "other values": _NOT_FINAL + "has values in it that no recorded step had",
        "reshaped": _NOT_FINAL + "has another shape and other values in it",
    }

    def findings(self, run: Merged, earlier: Mapping[str, Check]) -> Iterator[Finding]:
        """Weights are found by their bits, so names matter only for those that are missing."""
        metadata, last, saved = run.metadata, run.metadata.steps, run.checkpoint.select(_COLUMNS)
        if not len(saved) or not metadata.finished:
            return
        history, by_ending = _History(run.scan, last, saved["digest"].unique()), _by_ending(saved.to_pylist())
        problems: dict[tuple[str, int | None], list[str]] = defaultdict(list)
        for name, weight in history.final.items():
            step = history.latest.get(name)
            if step != last and (sign := _problem(weight, _namesakes(name, by_ending), step)):
                problems[sign, step if sign == "earlier" else None].append(name)
        changed_by_script = cast(StaleWeights, earlier["stale-weights"]).changed
        for (sign, step), names in problems.items():
            is_of_all = len(names) == len(history.final)
            is_excused = sign == "missing" or (sign == "reshaped" and not is_of_all)
            if sign == "other values":
                is_excused = set(names) <= changed_by_script or run.has_copy or history.has_copy
            elif step:
                is_excused = is_of_all and _may_be_chosen(metadata, step, history.evaluated)
            yield Finding(None if is_excused else "checkpoint-not-final", last, sign, weights=some(names), as_of=step)


def _problem(weight: _Row, namesakes: list[_Row], step: int | None) -> str | None:
    """`step` is the last at which the weight had bits that the checkpoint holds."""
    if any(_is_converted(weight, row) for row in namesakes):
        return None
    # A constant start, such as zero, may be any other tensor's too.
    if step is not None and (step or namesakes):
        return "earlier" if step else "untrained"
    if not namesakes:
        return "missing"
    if not math.prod(namesakes[0]["shape"]):
        return "empty"
    if not namesakes[0]["max_abs"]:
        return "zeros"
    return "other values" if namesakes[0]["shape"] == weight["shape"] else "reshaped"


def _is_converted(weight: _Row, saved: _Row) -> bool:
    """In another dtype or shape, such as transposed or padded, only the statistics can be compared."""
    if (weight["dtype"], weight["shape"]) == (saved["dtype"], saved["shape"]):
        return False
    if not saved["dtype"].startswith(("float", "bfloat")) or saved["dtype"].startswith(("float8", "float4")):
        return True  # quantised
    rounding = _ROUNDING.get(saved["dtype"], 1e-6)
    return all(
        math.isclose(weight[key], saved[key] or 0, rel_tol=rounding, abs_tol=1e-7) for key in ("norm", "max_abs")
    )


def _by_ending(rows: list[_Row]) -> dict[str, list[_Row]]:
    """A checkpoint's names may have more in front, such as `model.` or `state_dict.`."""
    found = defaultdict(list)
    for row in rows:
        parts = row["name"].rpartition(":")[2].split(".")
        for start in range(len(parts)):
            found[".".join(parts[start:])].append(row)
    return found


def _namesakes(name: str, by_ending: dict[str, list[_Row]]) -> list[_Row]:
    """The nearest first. The recorder's own prefix for one of several models is in no checkpoint."""
    found = by_ending.get(name) or by_ending.get(re.sub(r"^model\d+\.", "", name), [])
    return sorted(found, key=lambda row: len(row["name"]))


def _may_be_chosen(metadata: Metadata, step: int, evaluated: Collection[int]) -> bool:
    """The script was stopped before its last save, or the path names the step, or that step beat a later one."""
    numbers = _NAMED_STEP.findall(str(metadata.profile.get("checkpoint")))
    was_best = step in evaluated and max(evaluated) > step
    return metadata.was_stopped or step in map(int, numbers) or was_best
