"""Go through two records a few steps at a time, and keep only the steps that a report shows."""

from collections.abc import Iterator
from math import inf

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.accounts import Sides
from accuracy_kit.compare.causes.changed_weights import last_step_with_weights
from accuracy_kit.compare.effects import in_values
from accuracy_kit.compare.pairing import Differences
from accuracy_kit.records.kinds import KINDS
from accuracy_kit.records.schema import SCHEMA, Record


def paired(run: Record, reference: Record) -> Iterator[tuple[Sides, bool]]:
    """Both sides' rows of the same whole steps, and whether those are the last. Records in memory are one window."""
    ours, theirs = _Queue(run), _Queue(reference)
    while (end := min(ours.end, theirs.end)) < inf:
        yield (ours.take(end), theirs.take(end)), False
    yield (ours.open, theirs.open), True


class _Queue:
    def __init__(self, record: Record) -> None:
        self._windows = record.windows()
        self.open, self._next = next(self._windows), next(self._windows, None)

    @property
    def end(self) -> float:
        """Up to this step, all rows are at hand."""
        return self.open.rows["step"][-1].as_py() if self._next else inf

    def take(self, end: float) -> Record:
        record, is_taken = self.open, pc.less_equal(self.open.rows["step"], end)
        if self._next and self.end == end:
            self.open, self._next = self._next, next(self._windows, None)
            return record
        self.open = Record(record.rows.filter(pc.invert(is_taken)), record.metadata, record.path)
        return Record(record.rows.filter(is_taken), record.metadata, record.path)


class Excerpts:
    """The steps at which each kind first comes up or first differs."""

    def __init__(self) -> None:
        self._shown: set[str] = set()
        self._kept: dict[int, list[pa.Table]] = {}
        self._last_agreed: dict[int, list[pa.Table]] = {}

    def add(self, window: Sides, judged: Sides, differences: Differences) -> None:
        steps: dict[str, int] = {}
        for label, part in enumerate((*window, *judged)):
            for code in np.flatnonzero(np.bincount(part.kind_codes)):
                steps[f"{label} {code}"] = part.rows["step"][(part.kind_codes == code).argmax()].as_py()
        steps |= {kind: differences.steps[found[0]] for kind in KINDS if len(found := differences.indices(kind))}
        steps |= {"values": differences.steps[real.argmax()]} if (real := in_values(differences)).any() else {}
        steps |= {"any": differences.steps[0]} if len(differences) else {}
        self._kept |= {int(step): _at(window, step) for label, step in steps.items() if label not in self._shown}
        # A weight that changed outside an update shows against the last weights that both sides share.
        if "values" not in self._shown:
            agreed = last_step_with_weights(judged[0].rows, int(steps.get("values", 2**31 - 1)))
            self._last_agreed = self._last_agreed if agreed is None else {agreed: _at(window, agreed)}
        self._shown.update(steps)

    def of(self, run: Record, reference: Record) -> Sides:
        steps = self._kept | self._last_agreed
        ours, theirs = (
            pa.concat_tables([SCHEMA.empty_table(), *(steps[step][place] for step in sorted(steps))])
            for place in (0, 1)
        )
        return Record(ours, run.metadata, run.path), Record(theirs, reference.metadata, reference.path)


def _at(window: Sides, step: int) -> list[pa.Table]:
    return [side.rows.filter(side.rows["step"].to_numpy() == step) for side in window]
