"""The faults that one run shows by itself. Each check is a class, and a line in the registry.

A run is put before them all: step by step in the merge, and window by window in a report.
"""

import dataclasses
import json
from typing import Any

import numpy as np

from accuracy_kit.checks.base import Check, Finding
from accuracy_kit.checks.base import is_sampled as is_sampled
from accuracy_kit.checks.lookout import Lookout as Lookout
from accuracy_kit.checks.registry import BUILT_IN, WATCHING, all_checks, blaming
from accuracy_kit.checks.registry import codes_of_one_run as codes_of_one_run
from accuracy_kit.checks.registry import require_known as require_known
from accuracy_kit.checks.registry import watchers_for as watchers_for
from accuracy_kit.checks.spikes import GRADIENT_NORM as GRADIENT_NORM
from accuracy_kit.checks.spikes import LOSS as LOSS
from accuracy_kit.checks.spikes import Rise as Rise
from accuracy_kit.checks.spikes import Trend as Trend
from accuracy_kit.checks.spikes import first_trouble as first_trouble
from accuracy_kit.compare import result
from accuracy_kit.errors import RecordError
from accuracy_kit.records.schema import Metadata, Record
from accuracy_kit.records.steps import OBSERVED, Merged, Step
from accuracy_kit.reports.record import Review


def _new_checks() -> dict[str, Check]:
    checks = {}
    for name, kind in all_checks().items():
        with blaming(name):
            checks[name] = kind()
    return checks


class Panel:
    """The judge that the merge is handed."""

    def __init__(self) -> None:
        self._checks = _new_checks()
        self._observed: dict[str, dict[str, Any]] = {}
        self._found: dict[str, dict[str, Finding]] = {name: {} for name in self._checks}
        self._watching: list[set[str]] = []

    def add(self, step: Step) -> None:
        self._watching = self._watching or [set() for _ in step.lines]
        for rank, name in step.on(WATCHING):
            self._watching[rank].add(name)
        for _, (code, message) in step.on(OBSERVED):
            self._observed.setdefault(code or message, {"code": code, "message": message, "step": step.number})
        for name, check in self._checks.items():
            with blaming(name):
                for finding in check.add(step) or ():
                    self._found[name].setdefault(finding.code or finding.sign, finding)

    def concluded(self, run: Merged) -> Metadata:
        metadata, observations, earlier = run.metadata, list(self._observed.values()), dict[str, Check]()
        if metadata.finished:
            self._require_same_checks()
        for name, check in self._checks.items():
            with blaming(name):
                found = [*self._found[name].values(), *check.findings(run, earlier)]
                observations += [_as_stored(name, check, finding) for finding in found]
                metadata, earlier[name] = check.amended(metadata), check
                if account := check.account():
                    metadata = dataclasses.replace(metadata, checked=metadata.checked | {name: dict(account)})
        return dataclasses.replace(metadata, observations=observations)

    def _require_same_checks(self) -> None:
        """A watcher without its judge, or a judge without its watcher, would find nothing."""
        judging = {name for name, check in self._checks.items() if check.watcher and name not in BUILT_IN}
        for rank, watching in enumerate(self._watching):
            if odd := sorted(judging ^ watching):
                raise RecordError(
                    f"the check {odd[0]} is installed either here or in the Python of rank {rank}, and not in both. "
                    "Install it in both, or in neither."
                )


def _as_stored(name: str, check: Check, finding: Finding) -> dict[str, Any]:
    if finding.code and finding.code not in check.codes:
        raise RecordError(f"{finding.code} is not among its codes")
    return json.loads(json.dumps({"check": name, **vars(finding), "step": int(finding.step)}, default=_as_json))


def _as_json(fact: Any) -> Any:
    if not isinstance(fact, np.generic | np.ndarray):
        raise RecordError(f"one of its facts is a {type(fact).__name__}, and no JSON value")
    return fact.tolist()


def observations_in(metadata: Metadata) -> list[dict[str, Any]]:
    """The stored findings and notes, each with its `message`."""
    return [seen if "message" in seen else seen | {"message": _words(seen)} for seen in metadata.observations]


def _words(seen: dict[str, Any]) -> str:
    name, finding = seen["check"], Finding(seen["code"], seen["step"], seen["sign"], **seen["facts"])
    if (kind := all_checks().get(name)) is None:
        return f"the check {name}, which is not installed here, found {Check.words(finding)}"
    with blaming(name):
        return kind.words(finding)


def notes_on(metadata: Metadata) -> list[str]:
    """What would be a fault in some trainings, and is intended in others."""
    return [seen["message"] for seen in observations_in(metadata) if not seen["code"]]


def findings_of(record: Record) -> list[result.Finding]:
    """The first sign of each fault, earliest first. It takes one pass over the rows."""
    metadata = record.metadata
    # Another tool's file can only be non-finite.
    checks = _new_checks() if metadata.is_run else {"non-finite": BUILT_IN["non-finite"]()}
    found: list[result.Finding] = []
    for window in (window for window in record.windows() if len(window.rows)):
        for name, check in checks.items():
            with blaming(name):
                found += [_worded(check, finding) for finding in check.read(window) or ()]
    stored = (seen for seen in observations_in(metadata) if seen["code"])
    found += [result.Finding(seen["code"], seen["message"], seen["step"]) for seen in stored]
    for name, check in checks.items():
        with blaming(name):
            found += [_worded(check, finding) for finding in check.findings_in_rows(metadata)]
    return result.settle(found, metadata)


def _worded(check: Check, finding: Finding) -> result.Finding:
    if not finding.code or finding.code not in check.codes:
        raise RecordError(f"{finding.code} is not among its codes, and only the merge keeps notes")
    return result.Finding(finding.code, check.words(finding), int(finding.step))


def review_of(record: Record) -> Review:
    return Review(findings_of(record), observations_in(record.metadata), notes_on(record.metadata))
