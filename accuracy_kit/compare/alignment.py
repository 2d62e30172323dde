"""Bring two sides to the rows that are to be judged, and book all others."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare import earlier_formats, naming
from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.compare.pairing import Differences, partners
from accuracy_kit.compare.result import Detail
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError
from accuracy_kit.records.kinds import OUTCOMES
from accuracy_kit.records.schema import PLAIN, SCHEMA, Record


@dataclass(frozen=True)
class Aligned:
    """Two sides that are ready to be paired. A feature that knows more of its rows makes a subclass."""

    run: Record
    reference: Record
    notes: Sequence[str] = ()
    approximations: Sequence[str] = ()
    """Why a match would not be bit for bit."""
    one_sided_steps: tuple[int, int] = (0, 0)
    ignored: int = 0

    @property
    def sides(self) -> tuple[Record, Record]:
        return self.run, self.reference

    def differences(self) -> Differences:
        return Differences(self.run.rows, self.reference.rows)

    def tolerated(self, differences: Differences, scope: Scope) -> np.ndarray:
        """For each difference, whether the tolerance that was asked for admits it."""
        result = np.zeros(len(differences), bool)
        if scope.tolerance:
            for index in differences.with_values():
                result[index] = scope.tolerance.admits_row(*differences[index])
        return result

    def details(self, differences: Differences, scope: Scope) -> list[Detail]:
        return []


Align = Callable[[Record, Record, Scope, Coverage], Aligned]
"""It gives the rows that both sources can hold, and tells the coverage the ground for leaving out each other one."""


def named(run: Record, reference: Record, scope: Scope, coverage: Coverage) -> Aligned:
    """Apply --ignore and --rename. A glob may match a name before or after it is rewritten."""
    ours, in_run = naming.renamed(naming.without(run, scope.ignore), scope.rename)
    theirs, in_reference = naming.renamed(naming.without(reference, scope.ignore), scope.rename)
    ours, theirs = naming.without(ours, scope.ignore), naming.without(theirs, scope.ignore)
    coverage.omit_between(Ground.asked, "--ignore", (run, reference), (ours, theirs))
    ignored = len(run.rows) + len(reference.rows) - len(ours.rows) - len(theirs.rows)
    are_plain = (pc.all(pc.starts_with(side.rows["dtype"], PLAIN), min_count=0).as_py() for side in (ours, theirs))
    if ignored and not run.metadata.is_run and all(are_plain):
        raise IncomparableError("nothing to compare: --ignore leaves no tensor or loss. Narrow it.")
    notes = [f"--rename changed {in_run:,} names of the run and {in_reference:,} of the reference"]
    return Aligned(ours, theirs, notes * bool(scope.rename), ignored=ignored)


def covered(run: Record, reference: Record, scope: Scope, coverage: Coverage, align: Align) -> Aligned:
    """The rows to be judged. `coverage` gets the ground on which each of the others is left out."""
    aligned = align(*earlier_formats.in_common(run, reference, coverage), scope, coverage)
    ours, theirs = (narrowed(side, scope, aligned) for side in aligned.sides)
    flags = {"--only": scope.only, "--steps": scope.steps, "--from-step": scope.from_step}
    coverage.omit_between(Ground.asked, ", ".join(flag for flag in flags if flags[flag]), aligned.sides, (ours, theirs))
    coverage.balance([len(run.rows), len(reference.rows)], [len(ours.rows), len(theirs.rows)])
    return dataclasses.replace(aligned, run=_told_apart_by_savers(ours, theirs), reference=theirs)


def narrowed(side: Record, scope: Scope, among: Aligned) -> Record:
    """To the steps and kinds of the scope. What follows the last of those steps depends on where a run ends."""
    ours, theirs, steps = among.run.metadata, among.reference.metadata, side.rows["step"].to_numpy()
    wanted = (steps >= (scope.from_step or -np.inf)) & (steps <= (scope.steps or np.inf))
    if scope.only:
        wanted &= side.is_of(*scope.only)
    if scope.steps and not (ours.steps == theirs.steps and ours.finished and theirs.finished):
        wanted &= ~((steps == scope.steps) & side.is_of(*OUTCOMES))
    return side if wanted.all() else dataclasses.replace(side, rows=side.rows.filter(wanted))


def _told_apart_by_savers(run: Record, reference: Record) -> Record:
    """The run, with other names for what other ranks save than in the reference."""
    if not run.metadata.ranks == reference.metadata.ranks > 1 or "saved" not in run.kinds & reference.kinds:
        return run
    ours, theirs = run.of_kind("saved"), reference.of_kind("saved")
    partner = partners(ours, theirs)
    counts, others = (side["counted"].fill_null(0).to_numpy() for side in (ours, theirs))
    is_odd = (partner >= 0) & (counts != others[partner])
    if not is_odd.any():
        return run
    names = run.rows["name"].to_pylist()
    for place, count in zip(np.flatnonzero(run.is_of("saved"))[is_odd], counts[is_odd], strict=True):
        names[place] += f" (by {count} of the ranks)"
    return dataclasses.replace(run, rows=run.rows.set_column(2, SCHEMA.field("name"), pa.array(names, pa.string())))
