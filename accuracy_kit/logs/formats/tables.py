"""Read CSV and TSV files with a header, as Lightning, dashboards and spreadsheets write them."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from accuracy_kit import text
from accuracy_kit.errors import RecordError, listed
from accuracy_kit.logs import metric_names
from accuracy_kit.logs.metric_log import NUMBER, Entry, log_record, writer_of
from accuracy_kit.logs.metric_names import LOSS
from accuracy_kit.records.schema import Record

_SEPARATORS = ",\t;|"
_HEADER_LINES, _HEADER_CHARACTERS = 30, 1 << 17
_MISSING = ("", "null", "none", "n/a", "#n/a", "na", "-")
_NAME_COLUMNS = ("key", "metric", "tag", "name")
_WANDB_BOUND = re.compile(r"__(MIN|MAX)$")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")

Row = tuple[str, dict[str, str]]
"""Where it is, and its filled cells by label."""


def read(path: Path) -> Record | None:
    if not (header := _header(path)):
        return None
    above, separator, labels = header
    if doubled := [label for label in labels if label and labels.count(label) > 1]:
        raise RecordError(f"{path} has two columns called {doubled[0]}. Keep one, or rename the other.")
    rows = list(_rows(path, above, separator, labels))
    if not rows:
        raise RecordError(f"{path} has a header and no rows: nothing to compare. Save it again, whole.")
    step = metric_names.step_label(labels)
    commas = (cell for _, cells in rows for cell in cells.values() if _DECIMAL_COMMA.fullmatch(cell))
    has_decimal_commas = not all(map(_THOUSANDS.fullmatch, commas))
    for label in labels:
        _to_decimal_points(rows, label, label == step, has_decimal_commas)
    common = [name for label in labels if metric_names.common_metric(name := label.rpartition(" - ")[2])]
    entries = [
        Entry(place, cells.get(step, "") if step else None, cells, [name for name in common if name not in cells])
        for place, cells in _by_metric(path, rows)
    ]
    writer = writer_of([*labels, *{label for entry in entries for label in entry.fields}])
    return log_record(path, entries, writer, form="table", description="a table of metrics")


def _header(path: Path) -> tuple[int, str, list[str]] | None:
    """Find the first line that names a step or a loss beside another column, and has a number in the row below."""
    lines = [line[:_HEADER_CHARACTERS] for line in itertools.islice(text.lines(path), _HEADER_LINES)]
    for (index, line), separator in itertools.product(enumerate(lines), _SEPARATORS):
        labels = _cells(text.STRAY.sub("", line), separator)
        has_loss = any(metric_names.common_metric(label.rpartition(" - ")[2]) == LOSS for label in labels)
        if (has_loss or metric_names.step_label(labels)) and sum(map(bool, labels)) > 1:
            below = [cell for row in lines[index + 1 :] for cell in _cells(row, separator) if cell]
            if not below or any(NUMBER.fullmatch(cell.replace(",", ".")) for cell in below):
                return index + 1, separator, labels
    return None


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _rows(path: Path, above: int, separator: str, labels: Sequence[str]) -> Iterator[Row]:
    lines = list(itertools.islice(text.lines(path), above, None))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=False)
    try:
        for written in reader:
            number, line = above + reader.line_num, lines[reader.line_num - 1]
            cells = [cell.strip(" \t\xa0") for cell in written]
            if cells == labels or line.startswith("#") or not any(re.search(r"\w", cell) for cell in cells):
                continue
            if len(cells) < len(labels) and not line.endswith("\n"):
                raise text.broken_line_error(path, number, line)
            if any(cells[len(labels) :]):
                raise RecordError(
                    f"{path}, line {number}: {line.strip()!r:.100} has {len(cells)} cells, and the header has "
                    f"{len(labels)}. Repair that row. Numbers with decimal commas need quotes or another separator."
                )
            if any(text.STRAY.search(cell) and NUMBER.fullmatch(text.STRAY.sub("", cell)) for cell in cells):
                raise text.stray_byte_error(path, number, line)
            filled = {label: cell for label, cell in zip(labels, cells, strict=False) if cell.lower() not in _MISSING}
            filled.pop("", None)
            yield f"{path}, line {number}", filled
    except csv.Error as error:
        raise RecordError(f"{path}, line {above + reader.line_num}: {error}. Close the quote that is open.") from None


def _to_decimal_points(rows: Sequence[Row], label: str, is_step: bool, has_decimal_commas: bool) -> None:
    """Rewrite a column whose commas can only be decimal commas, or only separate thousands."""
    column = [(place, cells) for place, cells in rows if label in cells]
    with_comma = [(place, cells) for place, cells in column if "," in cells[label]]
    are_decimal = all(_DECIMAL_COMMA.fullmatch(cells[label]) for _, cells in with_comma)
    are_thousands = all(_THOUSANDS.fullmatch(cells[label]) for _, cells in with_comma)
    if is_step or any("." in cells[label] for _, cells in column):
        are_decimal = is_step and are_decimal and not are_thousands
    elif with_comma and are_decimal and not has_decimal_commas and metric_names.is_result(label):
        place, cells = with_comma[0]
        raise RecordError(
            f"{place}: {label} is {cells[label]!r}, whose comma may mark decimals or thousands. "
            "Save the table with decimal points and no thousands separators."
        )
    for _, cells in with_comma if are_decimal or are_thousands else ():
        cells[label] = cells[label].replace(",", "." if are_decimal else "")


def _by_metric(path: Path, rows: Sequence[Row]) -> list[Row]:
    """Undo the layouts of dashboards: MLflow's row for each value, and the run's name in W&B's labels."""
    labels = {metric_names.plain(label): label for _, cells in rows for label in cells}
    name = next((labels[column] for column in _NAME_COLUMNS if column in labels), None)
    if name and "value" in labels:
        value = labels["value"]
        step = metric_names.step_label(labels.values())
        return [
            (place, {cells.get(name, value): cells[value]} | ({step: cells[step]} if step and step in cells else {}))
            for place, cells in rows
            if value in cells
        ]
    runs = sorted({label.rpartition(" - ")[0] for label in labels.values()} - {""})
    if len(runs) > 1:
        raise RecordError(f"{path} has columns of {len(runs)} runs: {listed(runs)}. Export one run to each file.")
    return [(place, dict(_without_bounds(place, cells))) for place, cells in rows] if runs else list(rows)


def _without_bounds(place: str, cells: dict[str, str]) -> Iterator[tuple[str, str]]:
    for label, cell in cells.items():
        metric, is_bound = _WANDB_BOUND.subn("", label)
        name = metric.rpartition(" - ")[2]
        if not is_bound:
            yield label if name in cells else name, cell
        elif cell != cells.get(metric) and metric_names.is_result(name):
            raise RecordError(
                f"{place}: {label} differs from {metric}, so the row sums up several steps or runs. "
                "Export one run's full history, without grouping or smoothing."
            )
