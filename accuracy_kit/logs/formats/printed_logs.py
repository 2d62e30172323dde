"""Read the lines that torchtitan and nanoGPT print, and those of any other log by a pattern that the user gives."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from accuracy_kit import text
from accuracy_kit.errors import RecordError
from accuracy_kit.logs import metric_names, precision
from accuracy_kit.logs.metric_log import Entry, Writer, log_record
from accuracy_kit.logs.metric_names import Metric
from accuracy_kit.logs.traits import StepLoss
from accuracy_kit.records.schema import Record

EXAMPLE_PATTERN = r"--pattern 'step (?P<step>\d+) loss (?P<loss>\S+)'"

_TITAN_HEAD = re.compile(r"\bstep:\s*\d+\s+loss:")
_TITAN = re.compile(r"(validate )?\bstep:\s*(\d+)\s+(loss:\s*\S+\s+(?:\w+:\s*\S+\s+)*?)memory:")
_NANOGPT_HEAD = re.compile(r"\biter \d+: loss\b|\bstep \d+: train loss\b")
_NANOGPT = re.compile(
    r"\biter (\d+): loss (\S+), time\b|\bstep (\d+): train loss (\S+), val loss (\d+\.\d{4}|nan|inf)(?!\d)"
)
_NUMBER_GOES_ON = re.compile(r"\.?\d|[eE][-+]?\d")


def _fixed_format(_: Metric, texts: Sequence[str]) -> str | None:
    is_fixed = len(set(map(precision.places, texts))) == 1 and not any("e" in written for written in texts)
    return f".{precision.places(texts[0])}f" if is_fixed else precision.evident_format(texts)


def read_torchtitan(path: Path) -> Record | None:
    def entry(place: str, found: re.Match[str]) -> Entry:
        prefix = "eval_" if found[1] else ""
        pairs = re.findall(r"(\w+):\s*(\S+)", found[3])
        return Entry(place, found[2], {prefix + label: value for label, value in pairs})

    entries = _entries(path, _TITAN, entry, _TITAN_HEAD)
    # Early releases printed the mean since the previous line, and later ones print the step's own loss.
    writer = Writer(counts_from=1, step_loss=StepLoss.total, format_of=_fixed_format)
    return log_record(path, entries, writer, form="torchtitan", description="a torchtitan log") if entries else None


def read_nanogpt(path: Path) -> Record | None:
    def entry(place: str, found: re.Match[str]) -> Entry:
        if found[1]:
            return Entry(place, str(int(found[1][:20]) + 1), {"loss": found[2]})
        # Its evaluation at "step N" comes before iteration N, and so after N updates.
        return Entry(place, found[3], {"eval_train_loss": found[4], "eval_loss": found[5]})

    entries = _entries(path, _NANOGPT, entry, _NANOGPT_HEAD)
    if not any("loss" in entry.fields for entry in entries):
        return None
    writer = Writer(1, False, StepLoss.last, _fixed_format)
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
    step_group = metric_names.step_label(pattern.groupindex)

    def entry(place: str, found: re.Match[str]) -> Entry:
        fields = {label: value.strip() for label, value in found.groupdict().items() if value}
        for label in fields:
            _require_whole_number(place, found, label)
        return Entry(place, fields.get(step_group or ""), fields)

    entries = _entries(path, pattern, entry)
    if not any(entry.fields for entry in entries):
        return None
    description = "a log that is read by a pattern"
    return log_record(path, entries, Writer(), form="pattern", description=description, pattern=pattern.pattern)


def _require_whole_number(place: str, found: re.Match[str], label: str) -> None:
    """The digits that a group leaves out would go uncompared."""
    line, (start, end) = found.string, found.span(label)
    lacks_start = re.search(r"(\d\.?|(?<![\w-])-)$", line[max(start - 2, 0) : start]) and line[start] in "0123456789."
    if lacks_start or (line[end - 1] in "0123456789." and _NUMBER_GOES_ON.match(line, end)):
        raise RecordError(
            f"{place}: the group {label} of --pattern takes {found[label]!r:.40}, which is only part of a number in "
            f"{line.strip()!r:.100}. Widen the group, as in (?P<{label}>[-+.\\w]+)."
        )


def _entries(
    path: Path,
    whole: re.Pattern[str],
    entry: Callable[[str, re.Match[str]], Entry],
    head: re.Pattern[str] | None = None,
) -> list[Entry]:
    """Find the entries. In a file that has some, a `head` without the rest is a broken one."""
    entries, damage = [], None
    for number, written in enumerate(text.prefixed_lines(path), 1):
        line = written.removesuffix("\n").replace("\xa0", " ")  # as a browser leaves the padding
        cleaned = text.STRAY.sub("", line)
        if head and "loss" not in cleaned:
            continue
        matches = _matches(whole, cleaned)
        if cleaned != line and [found[0] for found in matches] != [found[0] for found in _matches(whole, line)]:
            raise text.stray_byte_error(path, number, line)
        if head and not damage and len(head.findall(cleaned)) > len(matches):
            damage = text.broken_line_error(path, number, line)
        entries += [entry(f"{path}, line {number}", found) for found in matches]
    if entries and damage:
        raise damage
    return entries


def _matches(pattern: re.Pattern[str], line: str) -> list[re.Match[str]]:
    """A user's pattern may begin after the launcher's prefix, or take in what looks like one, such as `12: `."""
    return list(pattern.finditer(text.without_prefixes(line))) or list(pattern.finditer(line))
