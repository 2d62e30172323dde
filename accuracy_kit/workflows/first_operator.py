"""Replay two sides to their first bad step, and name the first operator that tells them apart."""

import dataclasses
import json
import linecache
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accuracy_kit.compare.compare import weigh
from accuracy_kit.compare.operators import first_parting, module_around
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import TrainingError
from accuracy_kit.launch import protocol
from accuracy_kit.readers import registry
from accuracy_kit.records import traces
from accuracy_kit.records.schema import Record
from accuracy_kit.records.tensor_data import Elements
from accuracy_kit.workflows.trials import Say, Trial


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
    elements: Elements | None
    measured_at: str | None = None
    """The module whose output `elements` describes, where the operators' own outputs are not counterparts."""


def zoom(sides: tuple[Trial, Trial], step: int, folder: Path, say: Say) -> Culprit:
    """Raises TrainingError, with the reason, if the replays show nothing."""
    say(f"replaying both sides to step {step}, with every module and operator")
    records = [_replay(side, step, None, folder / f"traced-{index}") for index, side in enumerate(sides)]
    if not len(weigh(records[0], records[1], Scope(steps=max(step, 1))).differences):
        raise TrainingError(
            f"the traced replays agree up to step {step}: the difference is rare, or needs compiled code"
        )
    found = []
    for rank in range(min(record.metadata.ranks for record in records)):
        ours, theirs = (traces.read(record.path.parent, rank) for record in records)
        if ours is None or theirs is None:
            side = "run" if ours is None else "reference"
            raise TrainingError(f"the {side}'s replay left no trace of step {step}: its accuracy-kit may be too old")
        if parting := first_parting(ours, theirs):
            found.append((parting, rank, ours, theirs))
    if not found:
        raise TrainingError(
            f"all traced operators of step {step} agree, so the difference arises outside torch's dispatcher"
        )
    # A rank that only received the difference sees it later, or as an input.
    parting, rank, ours, theirs = min(found, key=lambda item: (item[0].how == "input", item[0].run))
    events = (ours[parting.run : parting.run + 1], theirs[parting.reference : parting.reference + 1])
    run, reference = (_site(event[0], side) if event else None for event, side in zip(events, sides, strict=True))
    if not run or not reference:
        return Culprit(parting.how, step, rank, run, reference, None)
    places, module = (parting.run, parting.reference), None
    if parting.how == "sequence" or (parting.how == "input" and run.source != reference.source):
        if (ends := module_around(ours, theirs, *places)) is None:
            return Culprit(parting.how, step, rank, run, reference, None)
        places, module = ends, ours[ends[0]].module
    say("replaying again, to measure the difference")
    elements = _measure(sides, step, places, rank, folder)
    return Culprit(parting.how, step, rank, run, reference, elements, module if elements else None)


def _replay(trial: Trial, step: int, keep: int | None, out: Path) -> Record:
    variables = {**trial.variables, protocol.TRACE_VARIABLE: json.dumps({"step": step, "keep": keep})}
    settings: dict[str, Any] = {"checkpoint": ""} if "command" in trial.overrides else {}
    return dataclasses.replace(trial.with_settings(steps=max(step, 1), **settings), variables=variables).run(out)


def _measure(
    sides: tuple[Trial, Trial], step: int, places: tuple[int, int], rank: int, folder: Path
) -> Elements | None:
    runs = [_replay(side, step, places[index], folder / f"measured-{index}") for index, side in enumerate(sides)]
    files = [traces.kept_path(run.path.parent, rank) for run in runs]
    if not all(file.exists() for file in files):
        return None
    tensors = weigh(registry.open_one(files[0]), registry.open_one(files[1])).tensors
    return next((tensor.elements for tensor in tensors if tensor.elements), None)


def _site(event: traces.Event, trial: Trial) -> Site:
    file, _, line = event.place.rpartition(":")
    source, path = linecache.getline(file, int(line or 0)).strip(), Path(file)
    if trial.tree and path.is_relative_to(trial.tree.path):
        path = trial.tree.repository / path.relative_to(trial.tree.path)
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return Site(
        event.module,
        event.operator,
        event.arguments,
        event.is_backward,
        str(shown),
        int(line) if line else None,
        source,
    )
