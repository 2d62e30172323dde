"""Hold two taps, or two files of log-probabilities, against each other."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from accuracy_kit import text
from accuracy_kit.errors import IncomparableError
from accuracy_kit.parity import report, taps, verdict
from accuracy_kit.parity.log_probs import judging, reading


def compare(
    run: Path, reference: Path, mapping: Sequence[str], ignore: Sequence[str], precision: str | None, key: str | None
) -> report.Report:
    """Raises IncomparableError when there can be no verdict."""
    for path in (run, reference):
        if not path.exists():
            raise IncomparableError(f"{path} does not exist. Give two taps, or two files of log-probabilities.")
    if run.is_dir() != reference.is_dir():
        raise IncomparableError(f"of {run} and {reference}, one is a folder and one a file. Give two of one sort.")
    if run.samefile(reference):
        raise IncomparableError(f"{run} is compared with itself, which proves nothing. Give the other side too.")
    if misplaced := (key and "--key") if run.is_dir() else (mapping and "--map") or (ignore and "--ignore"):
        raise IncomparableError(f"{misplaced} means nothing for {'taps' if run.is_dir() else 'files'}. Leave it out.")
    least = next((name for name in taps.PRECISIONS if name == precision), taps.PRECISIONS[0])
    if not run.is_dir():
        return report.of_log_probs(judging.agreement(reading.read(run, key), reading.read(reference, key), least))
    rules = [rule for given in mapping for rule in _rules(given)]
    return report.of_taps(verdict.parity(taps.read(run), taps.read(reference), rules, ignore, least))


def _rules(given: str) -> Iterator[tuple[str, str]]:
    if "=" in given:
        pattern, _, replacement = given.rpartition("=")
        yield pattern, replacement
        return
    names = text.parse_json(Path(given)) if Path(given).is_file() else None
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise IncomparableError(
            f'--map {given} is neither PATTERN=REPLACEMENT nor a JSON file like {{"a.name": "b.name"}}. Give one.'
        )
    yield from ((re.escape(ours), theirs.replace("\\", r"\\")) for ours, theirs in names.items())
