"""Compare two large runs a few steps at a time, in bounded memory. Only the steps that a report shows are kept."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from accuracy_kit.compare.compare import Whole, covered, differences_of, weigh
from accuracy_kit.compare.coverage import Coverage
from accuracy_kit.compare.effects import in_values
from accuracy_kit.compare.findings.changed_weights import last_step_with_weights
from accuracy_kit.compare.findings.one_run import Survey
from accuracy_kit.compare.result import Comparison, Tally
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import RecordError
from accuracy_kit.records.schema import KINDS, SCHEMA, Record
from accuracy_kit.records.store import Stream

_END = 2**31


def compare_streams(run: Stream, reference: Stream, scope: Scope) -> Comparison:
    """The same result as `compare`, but that `differences` has the first steps' alone."""
    sides = [_Side(run), _Side(reference)]
    try:
        with ThreadPoolExecutor(2) as pool:
            tally, coverage = _sweep(sides, scope, pool)
    except Exception as error:
        # Damage can show as any error, long before the seal is reached.
        if not isinstance(error, RecordError):
            for stream in (run, reference):
                for _ in stream.tables():
                    pass
        raise
    ours, theirs = (side.excerpt() for side in sides)
    return weigh(ours, theirs, scope, Whole([side.survey.findings() for side in sides], tally, coverage)).proven()


def _sweep(sides: list["_Side"], scope: Scope, pool: ThreadPoolExecutor) -> tuple[Tally, Coverage]:
    tally, coverage, shown = Tally(), Coverage(), set[str]()
    for windows in _windows(sides, pool):
        aligned = covered(windows[0], windows[1], scope, of_window := Coverage())
        coverage.add(of_window)
        ours, theirs = aligned.run, aligned.reference
        differences, tolerated = differences_of(ours, theirs, scope)
        first_step = scope.from_step or min(side.metadata.first_step for side in windows) + 1
        tally += Tally.of(windows[0], windows[1], differences, first_step, tolerated, aligned.ignored)
        # Where each kind first comes up, within the scope or not, and where it first differs.
        steps: dict[str, int] = {}
        for label, part in enumerate((*windows, ours, theirs)):
            for code in np.flatnonzero(np.bincount(part.kind_codes)):
                steps[f"{label} {code}"] = part.rows["step"][(part.kind_codes == code).argmax()].as_py()
        steps |= {kind: differences.steps[found[0]] for kind in KINDS if len(found := differences.indices(kind))}
        steps |= {"any": differences.steps[0]} if len(differences) else {}
        steps |= {"values": differences.steps[real.argmax()]} if (real := in_values(differences)).any() else {}
        for step in sorted({step for label, step in steps.items() if label not in shown}):
            for side, window in zip(sides, windows, strict=True):
                side.kept[step] = _at(window, step)
        # A weight that changed outside an update shows against the last weights that both sides share.
        agreed = None if "values" in shown else last_step_with_weights(ours.rows, int(steps.get("values", _END - 1)))
        if agreed is not None:
            for side, window in zip(sides, windows, strict=True):
                side.last_agreed = {agreed: _at(window, agreed)}
        shown.update(steps)
    return tally, coverage


def _at(window: Record, step: int) -> pa.Table:
    return window.rows.filter(window.rows["step"].to_numpy() == step)


def _windows(sides: list["_Side"], pool: ThreadPoolExecutor) -> Iterator[list[Record]]:
    """Both sides' rows of the same whole steps."""
    while (lowest := min(side.open_step for side in sides)) < _END:
        list(pool.map(_Side.read, [side for side in sides if side.open_step == lowest]))
        end = min(side.open_step for side in sides)
        yield list(pool.map(_Side.take, sides, [end, end]))


class _Side:
    def __init__(self, stream: Stream) -> None:
        self._stream, self._tables = stream, stream.tables()
        self._pending = SCHEMA.empty_table()
        self.open_step = -1
        """More rows of this step may follow."""
        self.survey = Survey(stream.metadata)
        self.kept: dict[int, pa.Table] = {}
        self.last_agreed: dict[int, pa.Table] = {}

    def excerpt(self) -> Record:
        steps = self.kept | self.last_agreed
        return self.record(pa.concat_tables([SCHEMA.empty_table(), *(steps[step] for step in sorted(steps))]))

    def record(self, rows: pa.Table) -> Record:
        return Record(rows, self._stream.metadata, self._stream.path)

    def read(self) -> None:
        rows = next(self._tables, None)
        steps = np.array([_END]) if rows is None else np.append(self.open_step, rows["step"].to_numpy())
        if (np.diff(steps) < 0).any():
            for _ in self._tables:
                pass
            raise RecordError(f"the steps of {self._stream.path} are out of order. Make the run again.")
        self.open_step = int(steps[-1])
        self._pending = self._pending if rows is None else pa.concat_tables([self._pending, rows])

    def take(self, end: int) -> Record:
        count = int(np.searchsorted(self._pending["step"].to_numpy(), end))
        window, self._pending = self.record(self._pending.slice(0, count)), self._pending.slice(count)
        self.survey.add(window)
        return window
