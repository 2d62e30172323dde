"""A forward pass on other weights than the last update left, unless those are only rounded stochastically."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.checks.base import Check, Finding, some
from accuracy_kit.compare.pairing import equal_digests, partners, row_at
from accuracy_kit.records.schema import SCHEMA, Metadata, Record
from accuracy_kit.records.steps import Merged, Step

_CHANGED = (
    "and the forward pass of step {step}. Weights changed so in {count:,} of {steps:,} steps, as when a script clamps "
    "or loads them"
)
_GRIDS = {"bfloat16": (7, -126), "float16": (10, -14)}
"""The bits after the point, and the least exponent."""
_LEAST_DRAWS = 3
_MOST_DEVIATIONS = 5


class StaleWeights(Check):
    """The merge follows a model that computes on the optimizer's own tensors. The rows show copies that are wrong."""

    codes = ("stale-weights",)
    sentences = {
        "old copies": "the optimizer moved the main weights in step {before}, but step {step} ran on the old compute "
        "weights ({weights})",
        "other copies": "step {step} ran on compute weights that are not the main weights rounded to their dtype "
        "({weights})",
        "put back": "the optimizer moved the weights in step {before}, but step {step} ran on the old ones again: "
        "something puts back {weights:some}",
        "changed": "{weights:some} changed between the update of step {before} " + _CHANGED,
        "changed at first": "{weights:some} changed between the start " + _CHANGED,
    }

    def __init__(self) -> None:
        self._last_copies = SCHEMA.empty_table()
        self.changed: set[str] = set()
        self._updated: dict[str, str] = {}
        self._used: dict[str, str] = {}
        self._first: tuple[int, list[str]] | None = None
        self._changed_steps = self._steps = 0
        self._undone: list[tuple[int, list[str]]] = []

    def add(self, step: Step) -> None:
        used, updated = _whole(step, "compute_weight"), _whole(step, "weight")
        # Where optimizers take turns, the first forward pass of a step may follow one of its updates.
        names = [
            name
            for name, digest in used.items()
            if digest != self._updated.get(name, digest)
            and (digest != updated.get(name) or digest == self._used.get(name))
        ]
        self._steps += bool(used and self._updated)
        if names:
            self.changed.update(names)
            self._changed_steps += 1
            self._first = self._first or (step.number, names)
        if len(self._undone) < 2:
            undone = [name for name in names if used[name] == self._used.get(name)]
            self._undone = [*self._undone, (step.number, undone)] if undone else []
        copied = step.digests("cast_weight")
        self._used = used
        self._updated = {name: digest for name, digest in updated.items() if name not in copied} if copied else updated

    def findings(self, run: Merged, earlier: Mapping[str, Check]) -> Iterator[Finding]:
        if not self._first:
            return
        # One weight may be clamped at its bound, and one update rejected, but not most weights time after time.
        if len(self._undone) > 1 and all(2 * len(names) > len(self._used) for _, names in self._undone):
            step, names = self._undone[0]
            yield Finding("stale-weights", step, "put back", before=step - 1, weights=some(names))
            return
        (step, names), counts = self._first, {"count": self._changed_steps, "steps": self._steps}
        sign = "changed" if step > 1 else "changed at first"
        yield Finding(None, step, sign, before=step - 1, weights=some(names), **counts)

    def read(self, window: Record) -> Iterator[Finding]:
        copies = pa.concat_tables([self._last_copies, window.of_kind("compute_weight", "cast_weight")])
        if len(copies) and not window.metadata.capabilities.get("rounds_stochastically"):
            self._last_copies = copies.filter(pc.equal(copies["step"], pc.max(copies["step"])))
            yield from _wrong_copies(Record(copies, window.metadata, window.path))


def _wrong_copies(record: Record) -> Iterator[Finding]:
    # If the ranks agree on a main weight and not on its compute weight, some rank's is wrong.
    used = record.of_kind("compute_weight").filter(pc.field("rank").is_null() | pc.field("replica"))
    due = _a_step_later(record.of_kind("cast_weight").filter(pc.field("rank").is_null()))
    partner = partners(used, due, ("step", "name"))
    # A NaN's bits depend on which kernel cast it.
    finite = used["non_finite"].fill_null(0).to_numpy() == 0
    wrong = used.filter((partner >= 0) & finite & ~equal_digests(used, due, partner))
    if not len(wrong):
        return
    step = row_at(wrong, 0)["step"]
    wrong, before = wrong.filter(pc.field("step") == step), _a_step_later(used)
    first, *others = pc.unique(wrong["name"]).to_pylist()
    which = f"{first} and {len(others)} more" if others else first
    is_old = equal_digests(wrong, before, partners(wrong, before, ("step", "name", "rank"))).all()
    yield Finding("stale-weights", step, "old copies" if is_old else "other copies", before=step - 1, weights=which)


def _a_step_later(rows: pa.Table) -> pa.Table:
    return rows.set_column(0, "step", pc.add(rows["step"], pa.scalar(1, pa.int32())))


def _whole(step: Step, kind: str) -> dict[str, str]:
    """Without those on which replicas disagree, which are a finding of their own."""
    digests = step.digests(kind)
    for name in itertools.compress(step.columns[kind]["name"], step.columns[kind]["replica"]) if digests else ():
        digests.pop(name, None)
    return digests


class Roundings(Check):
    """Stochastic rounding takes either neighbour afresh, and leans neither to zero nor to where the weight was."""

    codes = ("stale-weights",)
    watcher = f"{__name__}.watcher:Copies"
    sentences = {
        "note": "the compute weights are the main weights rounded stochastically",
        "stale-weights": "step {step} ran on compute weights that no rounding of the main weights gives "
        "({weights:some})",
    }

    def __init__(self) -> None:
        self._before: dict[tuple[int, str], tuple[np.ndarray, np.ndarray]] = {}
        self._sums = defaultdict[str, np.ndarray](lambda: np.zeros(4))
        """The fresh draws of the farther neighbour, the two leanings, and their variance."""
        self._far: dict[str, int] = {}

    @np.errstate(all="ignore")
    def add(self, step: Step) -> None:
        for rank, (forms, *texts) in step.on("roundings"):
            ends = np.cumsum([size for *_, size in forms])[:-1]
            samples = zip(forms, *(np.split(step.floats(text), ends) for text in texts), strict=True)
            for (name, dtype, _), main, weight in (sample for sample in samples if sample[0][1] in _GRIDS):
                old_main, old_weight = self._before.get((rank, name), (main, weight))
                self._before[rank, name] = main, weight
                off, off_old = (_places_between(weight, own, dtype) for own in (main, old_main))
                if (abs(off) >= 1).any():
                    self._far.setdefault(name, step.number)
                draws = ((abs(off) > 0.5) & (abs(off_old) > 0.5) & (weight != old_weight)).sum()
                leanings = [off @ np.nan_to_num(np.sign(way)) for way in (main, main - old_main)]
                self._sums[name] += [draws, *leanings, off @ off]

    @property
    def _are_stochastic(self) -> bool:
        near = (sums for name, sums in self._sums.items() if name not in self._far)
        draws, *leanings, variance = sum(near, np.zeros(4))
        return bool(draws >= _LEAST_DRAWS and max(map(abs, leanings)) < _MOST_DEVIATIONS * math.sqrt(variance))

    def findings(self, run: Merged, earlier: Mapping[str, Check]) -> Iterator[Finding]:
        if not self._are_stochastic:
            return
        yield Finding(None, 0)
        if self._far:
            yield Finding("stale-weights", min(self._far.values()), weights=some(list(self._far)))

    def amended(self, metadata: Metadata) -> Metadata:
        rounding = {"rounds_stochastically": True} if self._are_stochastic else {}
        return dataclasses.replace(metadata, capabilities=metadata.capabilities | rounding)

    def unsettled(self) -> tuple[str, ...]:
        """It takes many draws to tell stochastic rounding. A weight that no rounding gives is a fault either way."""
        return self.codes if self._before and not self._far else ()


def _places_between(weight: np.ndarray, main: np.ndarray, dtype: str) -> np.ndarray:
    bits, least = _GRIDS[dtype]
    exponents = np.where(main == 0, least, np.frexp(main)[1] - 1).clip(min=least)
    return np.nan_to_num(np.ldexp(weight - main, bits - exponents), posinf=0, neginf=0)
