"""Read CSV and TSV files with a header, as trainers, dashboards and spreadsheets write them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from accuracy_kit import text
from accuracy_kit.errors import RecordError
from accuracy_kit.logs import metric_names
from accuracy_kit.logs.entries import NUMBER, Entry, are_equal, log_record, writer_of
from accuracy_kit.logs.formats import dashboards
from accuracy_kit.records.schema import Record

_SEPARATORS = ",\t;|"
_HEADER_LINES, _HEADER_CHARACTERS = 30, 1 << 22
_MISSING = {"null", "none", "n/a", "#n/a", "na", "-"}
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")  # and not a spreadsheet's error, such as #DIV/0!
_NAME_COLUMNS = ("key", "metric", "tag", "name")
_MONITOR = {"r", "l", "t"}
"""The reward, length and time of an episode, in the monitor files of stable-baselines."""
_TENSORBOARD = ["wall_time", "step", "value"]
_TELLING = re.compile(r"(.* - )?([\w/.()-]*|\w+ )loss[\w/.()-]*|.* - .*__MIN", re.IGNORECASE)
_WANDB_BOUND = re.compile(r"__(MIN|MAX)$", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")

Row = tuple[str, dict[str, str]]
"""Where it is, and its cells by label."""


def read(path: Path) -> Record | None:
    if not (header := _header(path)):
        return None
    above, separator, labels = header
    if doubled := [label for label, count in Counter(labels).items() if label and count > 1]:
        raise RecordError(f"{path} has two columns called {doubled[0]}. Keep one, or rename the other.")
    rows = list(_rows(path, above, separator, labels))
    if not rows:
        raise RecordError(f"{path} has a header and no rows: nothing to compare. Save it again, whole.")
    step = metric_names.step_label(labels)
    _to_decimal_points(rows, step)
    plain = {metric_names.plain(label): label for label in labels}
    name = next((plain[column] for column in _NAME_COLUMNS if column in plain and "value" in plain), None)
    names, spellings, entries = _names(path, labels, rows), dict[str, str](), []
    for place, cells in rows:
        if name:  # a row for each value, as MLflow exports them
            label = spellings.setdefault(metric_names.plain(cells[name]), cells[name] or plain["value"])
            beside = (own for own in names if own not in (name, plain["value"]))
            fields = {f"{label}/{own}" if metric_names.is_result(own) else own: cells[own] for own in beside}
            fields[label] = cells[plain["value"]]
        else:
            fields = {names[label]: cell for label, cell in cells.items() if label in names}
        entries.append(Entry(place, cells.get(step, "") if step else None, fields))
    is_export = list(plain) == _TENSORBOARD or any(" - " in label for label in labels)
    return log_record(path, entries, writer_of(entries, is_export), form="table", description="a table of metrics")


def _header(path: Path) -> tuple[int, str, list[str]] | None:
    """Find the first line that names a step, an epoch or a loss beside another column, with a number below."""
    lines = [line[:_HEADER_CHARACTERS] for line in itertools.islice(text.lines(path), _HEADER_LINES)]
    for index, line in enumerate(lines):
        if line.lstrip("# ").startswith(('{"', "{\n")):
            if not line.rstrip(" \n" + _SEPARATORS).endswith("}"):
                return None
            continue  # a title in JSON
        for separator in filter(line.__contains__, _SEPARATORS):
            labels = _cells(text.STRAY.sub("", line), separator)
            has_an_axis = metric_names.step_label(labels) or any(map(metric_names.is_epoch, labels))
            has_a_loss = any(_TELLING.fullmatch(label[-200:]) for label in labels)
            if (has_an_axis or has_a_loss or _MONITOR.issubset(map(str.lower, labels))) and sum(map(bool, labels)) > 1:
                below = [cell for row in lines[index + 1 :] for cell in _cells(row, separator) if cell]
                if not below or any(NUMBER.fullmatch(cell.replace(",", ".")) for cell in below):
                    return index + 1, separator, labels
    return None


def _cells(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:  # a field of a length that no table has
        return []


def _rows(path: Path, above: int, separator: str, labels: Sequence[str]) -> Iterator[Row]:
    lines = list(itertools.islice(text.lines(path), above, None))
    reader, has_content = csv.reader(lines, delimiter=separator, skipinitialspace=True), re.compile(r"\w").search
    try:
        for written in reader:
            number, line = above + reader.line_num, lines[reader.line_num - 1]
            cells = [cell.strip(" \t\xa0") for cell in written]
            if cells == labels or _COMMENT.match(line) or not has_content(content := "".join(cells)):
                continue
            if len(cells) < len(labels) and not line.endswith("\n"):
                raise text.broken_line_error(path, number, line)
            if any(cells[len(labels) :]):
                raise RecordError(
                    f"{path}, line {number}: {line.strip()!r:.100} has {len(cells)} cells, and the header has "
                    f"{len(labels)}. Repair that row. Numbers with decimal commas need quotes or another separator."
                )
            for cell in filter(text.STRAY.search, cells) if text.STRAY.search(content) else ():
                if NUMBER.fullmatch(text.STRAY.sub("", cell)):
                    raise text.stray_byte_error(path, number, line)
            filled = ["" if cell.lower() in _MISSING else cell for cell in cells]
            yield f"{path}, line {number}", dict(itertools.zip_longest(labels, filled, fillvalue=""))
    except csv.Error as error:
        raise RecordError(f"{path}, line {above + reader.line_num}: {error}. Close the quote that is open.") from None


def _to_decimal_points(rows: Sequence[Row], step: str | None) -> None:
    """Rewrite each column whose commas can only be decimal commas, or only separate thousands."""
    commas: dict[str, list[Row]] = {}
    for row in rows:
        for label in (label for label, cell in row[1].items() if "," in cell):
            commas.setdefault(label, []).append(row)
    written = {label: [cells[label] for _, cells in own] for label, own in commas.items()}
    is_open = all(map(_THOUSANDS.fullmatch, filter(_DECIMAL_COMMA.fullmatch, itertools.chain(*written.values()))))
    for label, own in commas.items():
        are_decimal, are_thousands = (all(map(form.fullmatch, written[label])) for form in (_DECIMAL_COMMA, _THOUSANDS))
        if label == step or any("." in cells[label] for _, cells in rows):
            are_decimal = label == step and are_decimal and not are_thousands
        elif are_decimal and is_open and metric_names.is_result(label):
            raise RecordError(
                f"{own[0][0]}: {label} is {written[label][0]!r}, whose comma may mark decimals or thousands. "
                "Save the table with decimal points and no thousands separators."
            )
        for _, cells in own if are_decimal or are_thousands else ():
            cells[label] = cells[label].replace(",", "." if are_decimal else "")


def _names(path: Path, labels: Sequence[str], rows: Sequence[Row]) -> dict[str, str]:
    """Return the label under which each column is read. W&B's have the run's name, and come with two bounds."""
    if list(map(metric_names.plain, labels)) == _TENSORBOARD and dashboards.label_of(path) != metric_names.UNNAMED:
        return dict(zip(labels, [*labels[:2], dashboards.label_of(path)], strict=True))
    known, names = set(labels), {}
    runs = {label.rpartition(" - ")[0] for label in labels if " - " in label and any(row[label] for _, row in rows)}
    for label in filter(None, labels):
        run, _, own = label.rpartition(" - ")
        metric, name = (_WANDB_BOUND.sub("", whole) for whole in (label, own))
        is_bound = metric != label and metric in known
        if is_bound and (
            not metric_names.is_result(name) or all(are_equal(row[label], row[metric]) for _, row in rows)
        ):
            continue
        names[label] = f"{run}/{own}" if run and len(runs) > 1 else label if own in known else own
        names[label] = own if metric_names.is_incidental(name) else names[label]
    return names | dict.fromkeys("tT", "time") if _MONITOR.issubset(map(str.lower, labels)) else names
