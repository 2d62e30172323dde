"""Put the stretches that the ranks have recorded before the checks of one run."""

import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from accuracy_kit import checks
from accuracy_kit.errors import RecordError
from accuracy_kit.records import merge, parts
from accuracy_kit.watch.incidents import Incident
from accuracy_kit.watch.plan import NON_FINITE, Folder

_OF_A_BEGINNING = ("weights-start-equal", "stuck-weights", "updates-lost")
"""Later they would mistake a schedule's low rates, or weights that have converged."""


class Judge:
    def __init__(self, folder: Folder, allowed: Collection[str]) -> None:
        self._folder = folder
        self._told = {NON_FINITE, *allowed}
        """Each code is told once, and the ranks tell of NaNs themselves."""

    def ready(self) -> Iterator[Path]:
        """Those that every rank has handed over, in order. Each is removed once it was dealt with."""
        found = {tuple(map(int, place.name.split("-"))): place for place in self._folder.checks.glob("[0-9]*-[0-9]*")}
        for (first, ranks), place in sorted(found.items()):
            is_whole = len(parts.ranks_present(place)) == ranks
            if is_whole and _claim(place):
                yield place
                shutil.rmtree(place, ignore_errors=True)
            elif not is_whole and first < max(found)[0] and len(found) > 2:  # a rank has left it out
                shutil.rmtree(place, ignore_errors=True)

    def findings(self, place: Path) -> Iterator[Incident]:
        record = merge.merge(place, judge=checks.Panel)
        if not record.metadata.finished:
            raise RecordError(str(record.metadata.failure))
        for finding in checks.findings_of(record):
            is_apt = not record.metadata.first_step or finding.code not in _OF_A_BEGINNING
            if is_apt and finding.code not in self._told:
                self._told.add(finding.code)
                yield Incident(finding.code, finding.step, finding.message)


def _claim(place: Path) -> bool:
    """Each host may have a launcher."""
    try:
        (place / "claimed").touch(exist_ok=False)
    except (FileExistsError, FileNotFoundError):
        return False
    return True
