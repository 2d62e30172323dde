"""An audit as text, as JSON, as a page and as a line of a suite."""

import shlex
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from accuracy_kit.audit.results import Outcome, folder_of
from accuracy_kit.audit.verdict import Audit
from accuracy_kit.reports import page
from accuracy_kit.reports.comparison import unseen_lines
from accuracy_kit.reports.layout import Section, count, share
from accuracy_kit.reports.suite import Entry

NOTHING: dict[str, Any] = {"notes": [], "experiments": [], "step": None, "ranks": None, "run": None}
"""What an audit that never began adds to the JSON of no verdict."""

_WORDS = ("PASSED", "FAULTY", "NO VERDICT")
_MOST_OF_A_CODE = 3
_MOST_NOTES = 6
_LINE = 84  # what the longest experiment's name leaves of one


class Found(NamedTuple):
    code: str
    message: str
    module: str | None
    step: int
    allowed: bool
    script: str | None
    """Its path from the working folder."""


def findings_of(audit: Audit) -> list[Found]:
    """Those that fail the audit come first."""
    checked = {(own.code, own.message): own for own in audit.checked}
    found = [
        Found(
            fault.code,
            fault.message,
            fault.module,
            audit.step,
            fault.code in audit.allowed,
            str(folder_of(audit.run) / fault.script) if fault.script else None,
        )
        for outcome in audit.experiments
        for fault in outcome.faults
        if (fault.code, fault.message) not in checked
    ]
    found += [Found(own.code, own.message, None, own.step, own.allowed, None) for own in checked.values()]
    return sorted(dict.fromkeys(found), key=lambda own: own.allowed)


def as_json(audit: Audit) -> dict[str, Any]:
    keys = ("name", "result", "reason", "sensitivity")
    return {
        "passed": audit.status == 0,
        "reason": _reason(audit),
        "findings": [found._asdict() for found in findings_of(audit)],
        "notes": list(audit.notes),
        "experiments": [{key: getattr(outcome, key) for key in keys} for outcome in audit.experiments],
        "unseen": [gap._asdict() for gap in audit.unseen],
        "step": audit.step,
        "ranks": audit.ranks,
        "run": str(audit.run),
    }


def _reason(audit: Audit) -> str:
    if audit.status == 1:
        codes = [found.code for found in findings_of(audit) if not found.allowed]
        return ", ".join(dict.fromkeys(codes or [own.name for own in audit.experiments if audit.is_red(own)]))
    if audit.status == 2:
        unable = [f"{own.name} could not run: {own.reason}" for own in audit.experiments if own.result == "unable"]
        return audit.failure or "\n".join(unable)
    return _tally(audit)


def _tally(audit: Audit) -> str:
    results = Counter(_result(audit, outcome).lower() for outcome in audit.experiments)
    return ", ".join(f"{number} {result}" for result, number in sorted(results.items(), key=lambda item: -item[1]))


def title_of(audit: Audit) -> str:
    return f"{_WORDS[audit.status]}  {audit.run}, step {audit.step} on {count(audit.ranks, 'rank')}: {_tally(audit)}"


def sections_of(audit: Audit) -> list[Section]:
    lines: list[Section] = []
    for index, outcome in enumerate(audit.experiments):
        is_repeated = outcome.result == "unable" and any(
            own.reason == outcome.reason for own in audit.experiments[:index]
        )
        sight = f", would see {_sight(outcome)}" if outcome.sensitivity is not None else ""
        line = f"{_result(audit, outcome)}{sight}: {'for the same reason' if is_repeated else outcome.reason}"
        was_run = outcome.result in ("passed", "failed")
        lines.append((outcome.name, [textwrap.shorten(line, _LINE, placeholder=" ...") if was_run else line]))
    return _around(audit, lines, is_whole=False)


def _around(audit: Audit, experiments: list[Section], is_whole: bool) -> list[Section]:
    found, notes = findings_of(audit), list(audit.notes)
    shown = found if is_whole else _first_of_each_code(found)
    lines = list(map(_line, shown)) + _rest(len(found) - len(shown))
    return [
        ("Findings", lines or ["none"] * (audit.status == 0)),
        ("Unfinished", (audit.failure or "").splitlines()),
        *experiments,
        ("Note", notes if is_whole else notes[:_MOST_NOTES] + _rest(len(notes) - _MOST_NOTES)),
        ("Unseen", unseen_lines(audit.unseen)),
        ("Next", _advice(audit, shown)),
    ]


def _first_of_each_code(findings: list[Found]) -> list[Found]:
    by_code: dict[str, list[Found]] = {}
    for found in findings:
        by_code.setdefault(found.code, []).append(found)
    return [found for alike in by_code.values() for found in alike[:_MOST_OF_A_CODE]]


def _rest(number: int) -> list[str]:
    return [f"and {number:,} more, which --format json lists"] if number > 0 else []


def _line(found: Found) -> str:
    place = f" in {found.module}" if found.module and found.module not in found.message else ""
    return f"{found.code}{place}{' (allowed)' * found.allowed}: {found.message}"


def _result(audit: Audit, outcome: Outcome) -> str:
    if outcome.result == "failed":
        return "FAILED" if audit.is_red(outcome) else "allowed"
    return "UNABLE" if outcome.result == "unable" else outcome.result


def _sight(outcome: Outcome) -> str:
    return share(outcome.sensitivity) if outcome.sensitivity else "any change"


def _advice(audit: Audit, findings: list[Found]) -> list[str]:
    faults, run = [found for found in findings if not found.allowed], shlex.quote(str(audit.run))
    advice = [f"python {shlex.quote(found.script)}    reproduces {found.code}" for found in faults if found.script]
    advice += [f"accuracy-kit show {run} --step {found.step}" for found in audit.checked if not found.allowed][:1]
    if any(found.code.endswith("-leak") for found in faults) and not any(own.picture for own in audit.experiments):
        advice.append("add --html audit.html to see which positions each token depends on")
    if faults:
        advice.append("if a finding is intended, name it in allow_findings")
    if audit.status and (audit.failure or not faults):
        advice.append(f"read the training's output in {audit.run / 'logs'}")
    return list(dict.fromkeys(advice))


def as_entry(name: str, audit: Audit) -> Entry:
    word, detail = _WORDS[audit.status].lower(), _reason(audit).partition("\n")[0]
    return Entry(name, audit.status, word, detail, title_of(audit), sections_of(audit), as_json(audit))


def write_page(path: Path, audit: Audit) -> None:
    experiments = [
        [own.name, _result(audit, own), "" if own.sensitivity is None else _sight(own), own.reason]
        for own in audit.experiments
    ]
    # A move below what the experiment can see is rounding, and is not marked as a leak.
    pictures = [{"floor": own.sensitivity or 0, **own.picture} for own in audit.experiments if own.picture]
    sections = _around(audit, [], is_whole=True)
    page.write_document(path, title_of(audit), audit.status == 0, sections, experiments=experiments, reaches=pictures)
