"""A comparison, a run or an audit as one HTML page that needs no other file."""

import json
from pathlib import Path
from typing import Any

from accuracy_kit.compare.result import Comparison
from accuracy_kit.errors import RecordError
from accuracy_kit.records.atomic import replacing
from accuracy_kit.records.schema import Record
from accuracy_kit.reports import course, course_rows, pictures, rollouts
from accuracy_kit.reports import record as records
from accuracy_kit.reports.comparison import itemised, sections_of, title_of
from accuracy_kit.reports.layout import Section, strict

_TEMPLATE = Path(__file__).with_name("page.html")
_ROLLOUTS = Path(__file__).with_name("rollouts.js")
_COURSE = Path(__file__).with_name("course.js")


def write(path: Path, comparison: Comparison) -> None:
    changes = {"Setting": itemised(comparison.settings), "Environment": comparison.environment}
    sections = [section for section in sections_of(comparison) if section[0] not in ("Settings", "Environment")]
    shown = {
        "changes": [[label, key, str(old), str(new)] for label, found in changes.items() for key, old, new in found],
        "curves": pictures.curves(comparison.differences, comparison.are_runs),
        "spread": pictures.spread(comparison.differences),
        "tokens": None if comparison.looser_verdict else pictures.token_distances(comparison.differences),
        **rollouts.pictures(comparison.run.metadata),
        **{key: picture for detail in comparison.details for key, picture in detail.pictures().items()},
    }
    write_document(path, title_of(comparison), comparison.passed, sections, **shown)


def write_record(path: Path, record: Record, review: records.Review) -> None:
    """It is red for a faulty or unfinished record, and never green, since nothing was compared."""
    is_finished = record.metadata.finished
    is_faulty = is_finished and not all(finding.allowed for finding in review.findings)
    title = records.title_of(record, is_faulty) if is_faulty else records.heading_of(record)
    drawn, details = course.of_record(record, review), records.details(record)
    updates = "Updates", course_rows.update_lines(record, bool(drawn.layers))
    sections = [*records.outcome(record, review), updates, *details]
    shown = {
        "appendix": [label for label, _ in details],
        **course.pictures(drawn),
        **rollouts.pictures(record.metadata),
    }
    passed = False if is_faulty or not is_finished else None
    write_document(path, title, passed, sections, **shown)


def write_no_verdict(path: Path, reason: str) -> None:
    """Or an older page, perhaps a green one, would pass for this result."""
    write_document(path, "NO-VERDICT  nothing was judged", False, [("Reason", reason.splitlines())])


def write_document(path: Path, title: str, passed: bool | None, sections: list[Section], **shown: Any) -> None:
    """`passed` is None on a page that gives no verdict and shows no fault."""
    # A slip such as `--html model.pt` must not cost a file.
    if path.is_dir() or (path.exists() and path.suffix not in (".html", ".htm")):
        raise RecordError(f"--html {path} exists, and is no HTML file. Give a name that ends in .html.")
    document = {"title": title, "passed": passed, "sections": [section for section in sections if section[1]], **shown}
    # With no "<" left in it, no name can end the script element.
    data = json.dumps(strict(document, lambda _: None), separators=(",", ":")).replace("<", "\\u003c")
    template = _TEMPLATE.read_text("utf-8").replace("/*ROLLOUTS*/", _ROLLOUTS.read_text("utf-8"))
    template = template.replace("/*COURSE*/", _COURSE.read_text("utf-8") if "course" in shown else "")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(template.replace("/*DATA*/", data).encode())
