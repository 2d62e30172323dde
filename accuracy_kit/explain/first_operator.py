"""Replay two sides to their first bad step, and name the first operator that tells them apart."""

import json
import linecache
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from accuracy_kit import checkpoints
from accuracy_kit.compare import effects, extents
from accuracy_kit.compare.pairing import rows_of
from accuracy_kit.errors import TrainingError
from accuracy_kit.explain import traces
from accuracy_kit.explain.operators import Parting, module_around, origin_of, parting_behind
from accuracy_kit.launch import protocol
from accuracy_kit.records.schema import Record
from accuracy_kit.verdicts import weigh
from accuracy_kit.workflows.trials import Say, Trial

_LOOK_BACK = 8
"""What is saved may have been built up over many steps, as an average is. So many more are traced."""


@dataclass(frozen=True)
class Site:
    module: str
    operator: str
    arguments: str
    backward: bool
    file: str
    line: int | None
    source: str


@dataclass(frozen=True)
class Culprit:
    how: str
    step: int
    rank: int
    run: Site | None
    reference: Site | None
    """None on a side whose step had ended."""
    elements: checkpoints.Elements | None = None
    measured_at: str | None = None
    """The module whose output `elements` describes, where the operators' own outputs are not counterparts."""
    where: extents.Where | None = None
    given: tuple[Site | None, Site | None] | None = None
    """What made the two sides' tensors, if the operator was given different ones."""
    is_after_training: bool = False


class _Window(NamedTuple):
    """What is traced."""

    step: int
    since: int | None = None
    has_end: bool = True
    """Or else the training ends before the step does."""

    def replay(self, trial: Trial, keep: int | None, out: Path) -> Record:
        request = {"step": self.step, "keep": keep} | ({"since": self.since} if self.since else {})
        variables = {**trial.variables, protocol.TRACE_VARIABLE: json.dumps(request)}
        trial = trial.until(max(self.step, 1)) if self.has_end else trial
        return replace(trial, variables=variables).run(out)


def zoom(sides: tuple[Trial, Trial], step: int, folder: Path, say: Say, after: int | None = None) -> Culprit:
    """Raises TrainingError, with the reason, if the replays show nothing.

    `after` is given if the difference follows the step's update. It is the training's last step.
    """
    window = _Window(step) if after is None else _Window(step + 1, max(step + 1 - _LOOK_BACK, 1), step < after)
    say(f"replaying both sides to step {step}, with every module and operator")
    records = [window.replay(side, None, folder / f"traced-{index}") for index, side in enumerate(sides)]
    parting, rank, ours, theirs = _parting(records, step)
    places, module = (parting.run, parting.reference), None
    events = [side[place] if place < len(side) else None for side, place in zip((ours, theirs), places, strict=True)]
    shown: list[traces.Event | traces.View | None] = list(events)
    given = None
    if parting.how == "view":
        shown = [view or event for view, event in zip(origin_of(ours, theirs, *places)[1:], events, strict=True)]
    elif parting.how == "operand":
        _, a, b = origin_of(ours, theirs, *places)
        given = _site(a, sides[0]), _site(b, sides[1])
    run, reference = map(_site, shown, sides)
    at = next((event.step for event in events if event and event.step), step) if window.since else step
    is_after = after is not None and at > after
    culprit = Culprit(parting.how, at - is_after, rank, run, reference, given=given, is_after_training=is_after)
    if not run or not reference:
        return culprit
    if parting.how == "sequence" or (parting.how == "input" and run.source != reference.source):
        if (ends := module_around(ours, theirs, *places)) is None:
            return culprit
        places, module = ends, ours[ends[0]].module
    say("replaying again, to measure the difference")
    runs = [window.replay(side, places[index], folder / f"measured-{index}") for index, side in enumerate(sides)]
    kept = [traces.kept_path(run.path.parent, rank, "pt") for run in runs]
    if not all(file.exists() for file in kept) or not (elements := checkpoints.first_difference(*kept)):
        return culprit
    return replace(culprit, elements=elements, measured_at=module, where=_locate(runs, culprit))


def _parting(records: list[Record], step: int) -> tuple[Parting, int, list[traces.Event], list[traces.Event]]:
    differences = weigh(records[0], records[1]).differences
    if not len(differences):
        raise TrainingError(
            f"the traced replays agree up to step {step}: the difference is rare, or needs compiled code"
        )
    real = np.flatnonzero(effects.in_values(differences) & (np.minimum(*differences.places) >= 0))
    digests = (
        pc.utf8_slice_codeunits(side["digest"].take(places[real]), 0, traces.DIGITS).to_pylist()
        for side, places in zip((differences.run, differences.reference), differences.places, strict=True)
    )
    results, found = list(zip(*digests, strict=True)), []
    for rank in range(min(record.metadata.ranks for record in records)):
        ours, theirs = (traces.read(record.path.parent, rank) for record in records)
        if ours is None or theirs is None:
            side = "run" if ours is None else "reference"
            raise TrainingError(f"the {side}'s replay left no trace of step {step}: its accuracy-kit may be too old")
        if parting := parting_behind(ours, theirs, results):
            found.append((parting, rank, ours, theirs))
    if not found:
        raise TrainingError(
            f"all traced operators of step {step} agree, so the difference arises outside torch's dispatcher"
        )
    # A rank that only received the difference sees it later, or as an input.
    return min(found, key=lambda item: (item[0].how == "received", item[0].how == "input", item[0].run))


def _locate(runs: list[Record], culprit: Culprit) -> extents.Where | None:
    files = [traces.kept_path(run.path.parent, culprit.rank, "npz") for run in runs]
    if not all(file.exists() for file in files):
        return None
    inputs = rows_of(runs[0].rows, max(culprit.step, 1), "input").select(["rank", "shape"]).to_pylist()
    batch = extents.Batch.of([row["shape"] for row in inputs if row["rank"] in (None, culprit.rank)])
    weights = {tuple(sorted(shape)) for shape in runs[0].of_kind("weight", columns=["shape"])["shape"].to_pylist()}
    with np.load(files[0]) as ours, np.load(files[1]) as theirs:
        for a, b in zip(ours.values(), theirs.values(), strict=False):
            # A weight, or its gradient, may have as many rows as there are samples.
            is_batched = tuple(sorted(a.shape)) not in weights
            if found := extents.where(a, b, batch if is_batched else extents.Batch()):
                return found
    return None


def _site(event: traces.Event | traces.View | None, trial: Trial) -> Site | None:
    if event is None:
        return None
    file, _, line = event.place.rpartition(":")
    source, path = linecache.getline(file, int(line or 0)).strip(), Path(file)
    if trial.tree and path.is_relative_to(trial.tree.path):
        path = trial.tree.repository / path.relative_to(trial.tree.path)
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    number = int(line) if line else None
    return Site(event.module, event.operator, event.arguments, event.is_backward, str(shown), number, source)
