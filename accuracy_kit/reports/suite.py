"""Report several profiles at once: as one table, as Markdown, as JSON and as JUnit's XML."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

from accuracy_kit.compare.result import Comparison
from accuracy_kit.records.schema import Record
from accuracy_kit.reports import comparison as comparisons
from accuracy_kit.reports import layout
from accuracy_kit.reports import record as records
from accuracy_kit.reports.layout import Section, count

JUNIT_START = rb'<\?xml[^>]*>\s*<testsuites name="accuracy-kit"'
MARKDOWN_START = rb"## (PASSED|FAILED|NO VERDICT) \d"

_LONGEST_DETAIL = 90
_WORDS = {0: "PASSED", 1: "FAILED", 2: "NO VERDICT"}
_NOT_IN_XML = re.compile("[\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Entry:
    """What became of one profile. It holds no record, so that a suite's memory does not grow with its length."""

    name: str
    status: int
    """What `run` would exit with for this profile alone."""
    word: str
    detail: str
    title: str
    sections: Sequence[Section]
    document: Mapping[str, Any]
    seconds: float = 0.0


@dataclass
class Suite:
    entries: list[Entry]
    folder: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def status(self) -> int:
        return max(entry.status for entry in self.entries)


def checked(name: str, comparison: Comparison) -> Entry:
    title, sections = comparisons.title_of(comparison), comparisons.sections_of(comparison)
    document, lines = comparisons.as_json(comparison), dict(sections)
    detail = (lines["Compared"] if comparison.passed else lines.get("First") or lines["Finding"])[0]
    word = comparisons.verdict_word(comparison).lower()
    return Entry(name, int(not comparison.passed), word, _with_warnings(detail, document), title, sections, document)


def recorded(name: str, record: Record, review: records.Review) -> Entry:
    document, is_faulty = records.as_json(record, review), not all(finding.allowed for finding in review.findings)
    detail = _with_warnings(count(record.metadata.steps, "step"), document)
    word, title = "faulty" if is_faulty else "recorded", records.title_of(record, is_faulty)
    return Entry(name, int(is_faulty), word, detail, title, records.outcome(record, review), document)


def without_verdict(name: str, reason: str, results: Mapping[str, object] = {}) -> Entry:
    lines, document = reason.splitlines() or [""], comparisons.no_verdict_as_json(reason, results)
    return Entry(name, 2, "no verdict", lines[0], f"NO VERDICT  {name}", [("Reason", lines)], document)


def _with_warnings(detail: str, document: Mapping[str, Any]) -> str:
    """Put them first, where shortening cannot remove them."""
    codes = [f"{found['code']}{' (allowed)' if found['allowed'] else ''}" for found in document["findings"]]
    kinds = [f"unseen {gap['kind']}" for gap in document["unseen"]]
    return "; ".join([*(word for word in dict.fromkeys([*codes, *kinds]) if not detail.startswith(word)), detail])


def title_of(suite: Suite) -> str:
    words = Counter(entry.word for entry in suite.entries)
    word = "RECORDED" if set(words) == {"recorded"} else _WORDS[suite.status]
    tally = ", ".join(f"{number} {result}" for result, number in words.items())
    return f"{word}  {count(len(suite.entries), 'profile')}{f' in {suite.folder}' if suite.folder else ''}: {tally}"


def _rows(suite: Suite) -> list[Sequence[str]]:
    rows: list[Sequence[str]] = [("Profile", "Result", "Time", "Detail")]
    for entry in suite.entries:
        detail = entry.detail if len(entry.detail) <= _LONGEST_DETAIL else f"{entry.detail[: _LONGEST_DETAIL - 3]}..."
        rows.append([entry.name, entry.word.upper() if entry.status else entry.word, f"{entry.seconds:.0f} s", detail])
    return rows


def as_text(suite: Suite) -> str:
    notes = [f"  Note: {note}" for note in suite.notes]
    return "\n\n".join([title_of(suite), layout.table_as_text(_rows(suite)), *notes])


def as_markdown(suite: Suite) -> str:
    parts = [f"## {layout.escaped(title_of(suite))}\n", layout.table_as_markdown(_rows(suite))]
    parts += [f"{layout.escaped(f'Note: {note}')}\n" for note in suite.notes]
    parts += [layout.as_markdown(entry.title, entry.sections) for entry in suite.entries if entry.status]
    return "\n".join(parts)


def as_json(suite: Suite) -> dict[str, Any]:
    profiles = [
        {**entry.document, "profile_name": entry.name, "status": entry.status, "seconds": entry.seconds}
        for entry in suite.entries
    ]
    is_checked = any(entry.word != "recorded" for entry in suite.entries)
    passed = suite.status == 0 if is_checked else None
    return {"passed": passed, "status": suite.status, "runs": suite.folder, "notes": suite.notes, "profiles": profiles}


def as_junit(suite: Suite) -> str:
    statuses = Counter(entry.status for entry in suite.entries)
    totals = {
        "name": "accuracy-kit",
        "tests": str(len(suite.entries)),
        "failures": str(statuses[1]),
        "errors": str(statuses[2]),
        "time": f"{sum(entry.seconds for entry in suite.entries):.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    cases = ElementTree.SubElement(root, "testsuite", totals)
    for entry in suite.entries:
        names = {"classname": "accuracy-kit", "name": _for_xml(entry.name), "time": f"{entry.seconds:.3f}"}
        case = ElementTree.SubElement(cases, "testcase", names)
        tag = ("system-out", "failure", "error")[entry.status]
        problem = {"type": entry.word, "message": _for_xml(entry.detail)} if entry.status else {}
        ElementTree.SubElement(case, tag, problem).text = _for_xml(layout.as_text(entry.title, entry.sections))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True).decode() + "\n"


def _for_xml(text: str) -> str:
    return _NOT_IN_XML.sub(lambda found: ascii(found[0])[1:-1], layout.inert(text))
