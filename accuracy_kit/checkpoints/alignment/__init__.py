"""Hold a checkpoint against another, or against a run. Two runs may have recorded one too."""

import numpy as np

from accuracy_kit.checkpoints import findings
from accuracy_kit.checkpoints.alignment import earlier_readings, files, incidentals, tensors
from accuracy_kit.checkpoints.report import CheckpointReport
from accuracy_kit.checkpoints.source import Checkpoint
from accuracy_kit.compare.alignment import Aligned, named
from accuracy_kit.compare.coverage import Coverage
from accuracy_kit.compare.pairing import Differences
from accuracy_kit.compare.result import Detail
from accuracy_kit.compare.scope import Scope
from accuracy_kit.records.schema import Record


class _Entries(Aligned):
    def differences(self) -> Differences:
        findings.match_renamed(differences := super().differences())
        return differences

    def tolerated(self, differences: Differences, scope: Scope) -> np.ndarray:
        result = super().tolerated(differences, scope)
        run, reference = (side.held if isinstance(side, Checkpoint) else {} for side in self.sides)
        for index in differences.indices("checkpoint") if scope.tolerance and run and reference else ():
            ours, theirs = differences[index]
            is_alike = ours and theirs and all(ours[key] == theirs[key] for key in ("name", "dtype", "shape"))
            if ours and is_alike and (name := ours["name"]) in run and name in reference:
                elements = run[name].elements(reference[name], scope.tolerance)
                result[index] = elements is not None and not elements.beyond_tolerance
        return result

    def details(self, differences: Differences, scope: Scope) -> list[Detail]:
        if not len(differences.indices("checkpoint")):
            return []
        return [CheckpointReport(differences, list(map(Checkpoint.of, self.sides)), scope.tolerance)]


def align(run: Record, reference: Record, scope: Scope, coverage: Coverage) -> Aligned:
    earlier_readings.require_same_names((run, reference))
    notes: list[str] = []
    chosen = named(*files.files_in_common((run, reference), coverage, notes), scope, coverage)
    sides = earlier_readings.in_common(chosen.sides, coverage, notes)
    sides = incidentals.without_incidentals(sides, coverage, notes)
    if not (run.has_steps and reference.has_steps):
        sides = tensors.tensors_in_common(sides, scope, coverage, notes)
    return _Entries(*sides, [*notes, *chosen.notes], ignored=chosen.ignored)
