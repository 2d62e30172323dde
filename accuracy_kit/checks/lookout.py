"""The findings of a run that is still going on. Its verdict comes from the merge, which takes nothing from here."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from accuracy_kit.checks.base import Check, Finding
from accuracy_kit.checks.registry import BUILT_IN, all_checks
from accuracy_kit.compare import result
from accuracy_kit.records.following import Follower
from accuracy_kit.records.schema import Record
from accuracy_kit.records.steps import OBSERVED, Step


class Lookout:
    """It tells each code once, and only if the run's report will have it too."""

    def __init__(self, run: Path, tell: Callable[[result.Finding], None]) -> None:
        self._run, self._tell, self._follower = run, tell, Follower(run, self._add)
        kinds = {name: kind for name, kind in all_checks().items() if kind.codes}
        # Checks that only gather for the end are left out, and with them most of the work and all that grows.
        self._adding = [kind() for kind in kinds.values() if _may_find(kind.add) or _amends(kind)]
        # There is no telling what another package's check will have learnt by the end.
        readers = (kind for name, kind in kinds.items() if name in BUILT_IN or not _amends(kind))
        self._reading = [kind() for kind in readers if _may_find(kind.read)]
        self._in_rows: dict[str, result.Finding] = {}
        self._in_evidence: dict[str, result.Finding] = {}
        self._told: set[str] = set()

    def look(self) -> bool:
        """Judge one stretch of steps, and say whether more are waiting."""
        if len(rows := self._follower.next_rows()):
            metadata = dataclasses.replace(self._follower.metadata, steps=rows["step"][-1].as_py())
            for check in self._adding:
                metadata = check.amended(metadata)
            self._judge(Record(rows, metadata, self._run))
        return self._follower.is_behind

    def _judge(self, window: Record) -> None:
        for check in self._reading:
            _keep(self._in_rows, check, check.read(window))
        withheld = self._told | {code for check in self._adding for code in check.unsettled()}
        # In the report's order, so that the words are the same too.
        for found in result.settle([*self._in_rows.values(), *self._in_evidence.values()], window.metadata):
            if not found.allowed and found.code not in withheld and found.step <= window.metadata.steps:
                self._told.add(found.code)
                self._tell(found)

    def _add(self, step: Step) -> None:
        for _, (code, message) in step.on(OBSERVED):
            if code:
                self._in_evidence.setdefault(code, result.Finding(code, message, step.number))
        for check in self._adding:
            _keep(self._in_evidence, check, check.add(step))


def _keep(firsts: dict[str, result.Finding], check: Check, findings: Iterable[Finding] | None) -> None:
    for finding in findings or ():
        if finding.code and finding.code in check.codes and finding.code not in firsts:
            firsts[finding.code] = result.Finding(finding.code, check.words(finding), int(finding.step))


def _may_find(method: Callable[..., Any]) -> bool:
    return method not in (Check.add, Check.read) and inspect.signature(method).return_annotation not in (None, "None")


def _amends(kind: type[Check]) -> bool:
    return kind.amended is not Check.amended
