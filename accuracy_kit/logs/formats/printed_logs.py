"""Read the lines that torchtitan and nanoGPT print, and those of any other log by a pattern that the user gives."""

import re
from collections.abc import Iterator
from pathlib import Path

from accuracy_kit import text
from accuracy_kit.errors import RecordError
from accuracy_kit.logs import metric_names
from accuracy_kit.logs.entries import Entry, log_record
from accuracy_kit.logs.model import StepLoss, Writer
from accuracy_kit.logs.precision import FIXED
from accuracy_kit.records.schema import Record

EXAMPLE_PATTERN = r"--pattern 'step (?P<step>\d+) loss (?P<loss>\S+)'"

_TITAN_HEAD = re.compile(r"\bstep:\s*\d+\s+loss:")
_TITAN = re.compile(r"(validate )?\bstep:\s*(\d+)\s+(loss:\s*\S+\s+(?:\w+:\s*\S+\s+)*?)memory:")
_PAIR = re.compile(r"(\w+):\s*(\S+)")
_NANOGPT_HEAD = re.compile(r"\biter \d+: loss\b|\bstep \d+: train loss\b")
_NANOGPT = re.compile(
    r"\biter (\d+): loss (\S+), time\b|\bstep (\d+): train loss (\S+), val loss (\d+\.\d{4}|nan|inf)(?!\d)"
)
_NUMBER_GOES_ON = re.compile(r"\.?\d|[eE][-+]?\d")


def read_torchtitan(path: Path) -> Record | None:
    entries = [
        Entry(place, found[2], {"eval_" * bool(found[1]) + label: value for label, value in _PAIR.findall(found[3])})
        for place, found in matches_in(path, _TITAN, _TITAN_HEAD, having="memory:")
    ]
    # Early releases printed the mean since the previous line, and later ones print the step's own loss.
    writer = Writer(counts_from=1, step_loss=StepLoss.total, roundings={"*": [FIXED]})
    return log_record(path, entries, writer, form="torchtitan", description="a torchtitan log") if entries else None


def read_nanogpt(path: Path) -> Record | None:
    entries = [
        Entry(place, str(int(found[1][:20]) + 1), {"loss": found[2]})
        if found[1]
        # Its evaluation at "step N" comes before iteration N, and so after N updates.
        else Entry(place, found[3], {"eval_train_loss": found[4], "eval_loss": found[5]})
        for place, found in matches_in(path, _NANOGPT, _NANOGPT_HEAD, having="iter")
    ]
    if not any("loss" in entry.fields for entry in entries):
        return None
    writer = Writer(1, False, StepLoss.last, roundings={"*": [FIXED]})
    notes = [f"{path} counts from 0, so its iter 0 is step 1 here"]
    return log_record(path, entries, writer, form="nanogpt", description="a nanoGPT log", notes=notes)


def compiled(pattern: str) -> re.Pattern[str]:
    try:
        expression = re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise RecordError(f"--pattern {pattern} is not valid: {error}. Write it as in {EXAMPLE_PATTERN}.") from None
    if not any(map(metric_names.is_result, expression.groupindex)):
        raise RecordError(f"--pattern {pattern} has no named group for a result. Write it as in {EXAMPLE_PATTERN}.")
    return expression


def read_by_pattern(pattern: re.Pattern[str], path: Path) -> Record | None:
    step_group, entries = metric_names.step_label(pattern.groupindex), []
    for place, found in matches_in(path, pattern):
        fields = {label: value.strip() for label, value in found.groupdict().items() if value}
        for label in (label for label in fields if _is_part_of_a_number(found.string, *found.span(label))):
            raise RecordError(
                f"{place}: the group {label} of --pattern takes {found[label]!r:.40}, which is only part of a number "
                f"in {found.string.strip()!r:.100}. Widen the group, as in (?P<{label}>[-+.\\w]+)."
            )
        entries.append(Entry(place, fields.get(step_group or ""), fields))
    if not any(entry.fields for entry in entries):
        return None
    description = "a log that is read by a pattern"
    return log_record(path, entries, Writer(), form="pattern", description=description, pattern=pattern.pattern)


def _is_part_of_a_number(line: str, start: int, end: int) -> bool:
    """The digits that a group leaves out would go uncompared."""
    lacks_start = re.search(r"(\d\.?|(?<![\w-])-)$", line[max(start - 2, 0) : start]) and line[start] in "0123456789."
    return bool(lacks_start or (line[end - 1] in "0123456789." and _NUMBER_GOES_ON.match(line, end)))


def matches_in(
    path: Path, whole: re.Pattern[str], part: re.Pattern[str] | None = None, having: str = ""
) -> Iterator[tuple[str, re.Match[str]]]:
    """Yield each entry with its place. In a file that has some, a `part` outside of any is a broken one."""

    def matches(line: str) -> list[re.Match[str]]:
        # A user's pattern may begin after the launcher's prefix, or take in what looks like one, such as `12: `.
        return list(() if part else whole.finditer(text.without_prefixes(line))) or list(whole.finditer(line))

    has_entries, damage = False, None
    for number, written in enumerate(text.prefixed_lines(path, having), 1):
        line = written.removesuffix("\n").replace("\xa0", " ")  # as a browser leaves the padding
        found = matches(cleaned := text.STRAY.sub("", line))
        if cleaned != line and [own[0] for own in found] != [own[0] for own in matches(line)]:
            raise text.stray_byte_error(path, number, line)
        if part and not damage and part.search(whole.sub("", cleaned) if found else cleaned):
            damage = text.broken_line_error(path, number, line)
        has_entries |= bool(found)
        if has_entries and damage:
            raise damage
        yield from ((f"{path}, line {number}", own) for own in found)
