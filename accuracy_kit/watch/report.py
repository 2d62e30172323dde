"""Describe a watched job from its folder, while it runs or afterwards."""

import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from accuracy_kit.checks import LOSS
from accuracy_kit.reports import course, page
from accuracy_kit.reports.course import Course, Mark, Series
from accuracy_kit.reports.layout import Section, count, share
from accuracy_kit.watch import history, incidents
from accuracy_kit.watch.history import History, Points
from accuracy_kit.watch.plan import Folder

_SILENT = 600.0
"""After so many seconds without news, a job that never said goodbye is taken for dead."""
_MOST_LISTED = 20


def is_folder(path: Path) -> bool:
    return Folder(path).mark.is_file()


class Job:
    def __init__(self, path: Path, has_ended: bool = False) -> None:
        self._folder = folder = Folder(path)
        first = History.read(history.path_of(folder, 0))
        self._facts = first.facts if first else {}
        ranks = self._facts.get("ranks", 0)
        others = (
            History.read(history.path_of(folder, rank)) for rank in range(1, ranks) if history.is_kept_by(rank, ranks)
        )
        self._histories = [item for item in (first, *others) if item]
        self.incidents = list(incidents.all_in(folder))
        is_fresh = first is not None and time.time() - history.path_of(folder, 0).stat().st_mtime < _SILENT
        self.is_live = is_fresh and not (has_ended or self._facts["has_ended"])

    @property
    def title(self) -> str:
        return f"{'WATCHING' if self.is_live else 'WATCHED'}  {self._folder.path}"

    def as_json(self) -> dict[str, Any]:
        facts = {key: self._facts.get(key) for key in ("step", "ranks", "starts", "rechecks", "repeating", "obstacle")}
        found = [incident.as_json() | {"folder": str(place)} for place, incident in self.incidents]
        return {"folder": str(self._folder.path), "is_live": self.is_live, **facts, "incidents": found}

    def sections(self) -> list[Section]:
        facts = self._facts
        if not facts:
            return [("Job", ["no step was seen so far"]), *self._of_incidents()]
        restarts = f", after {count(facts['starts'] - 1, 'restart')}" if facts["starts"] > 1 else ""
        rechecks = f"{facts.get('rechecks', 0):,} since the last start"
        if facts.get("rechecks"):
            rechecks += f". In the latest, {share(facts['repeating'])} of the step's results could be judged"
        losses = self._curve(LOSS).values
        return [
            ("Job", [f"at step {facts['step']:,}, on {count(facts['ranks'], 'rank')}{restarts}"]),
            ("Loss", [f"{losses[0]:.6g} -> {losses[-1]:.6g}"] if len(losses) else []),
            ("Rechecks", [rechecks]),
            (
                "Limits",
                list(
                    dict.fromkeys(
                        item.facts[key]
                        for item in self._histories
                        for key in ("obstacle", "failure")
                        if item.facts[key]
                    )
                ),
            ),
            *self._of_incidents(),
        ]

    def _of_incidents(self) -> list[Section]:
        lines = [f"step {incident.step:,}, {incident.code}: {_gist(incident)}" for _, incident in self.incidents]
        more = [f"and {len(lines) - _MOST_LISTED:,} more"] * (len(lines) > _MOST_LISTED)
        return [("Incidents", [*lines[:_MOST_LISTED], *more] or ["none"])]

    def _curve(self, name: str) -> Series:
        """The loss is the mean of the ranks that have one."""
        column = history.CURVES.index(name)
        known = [
            points for item in self._histories if np.isfinite((points := item.curves.points()).means[:, column]).any()
        ]
        series = [_series(points, column) for points in (known if name == LOSS else known[:1])]
        if len(series) < 2:
            return series[0] if series else Series([], [])
        by_step = defaultdict(list)
        for own in series:
            for step, *values in zip(own.steps, own.values, own.highs or (), strict=True):
                by_step[step].append(values)
        means, highs = np.array([np.mean(by_step[step], 0) for step in series[0].steps]).T
        return Series(series[0].steps, means.tolist(), highs.tolist())

    def write_page(self, path: Path) -> None:
        layers: dict[str, Series] = {}
        for item in self._histories:
            points = item.updates.points()
            for column, name in enumerate(item.facts["layers"]):
                layers.setdefault(name, _series(points, column))
        marks = [Mark(incident.step, incident.code, _gist(incident)) for _, incident in self.incidents]
        drawn = course.pictures(
            Course({name: self._curve(name) for name in history.CURVES}, layers, marks), self.is_live
        )
        sections = [section for section in self.sections() if not (marks and section[0] == "Incidents")]
        page.write_document(path, self.title, False if marks else None, sections, **drawn)


def _series(points: Points, column: int) -> Series:
    return Series(points.steps.tolist(), points.means[:, column].tolist(), points.highs[:, column].tolist())


def _gist(incident: incidents.Incident) -> str:
    facts = (f"{label.lower()} {lines[0]}" for label, lines in incident.sections()[2:-1] if lines)
    return "; ".join([incident.message, *facts])
