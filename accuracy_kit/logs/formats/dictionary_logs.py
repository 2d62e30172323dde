"""Read logs with a dictionary for each entry: trainer_state.json, JSON lines, and the lines that `Trainer` prints."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from accuracy_kit import text
from accuracy_kit.errors import RecordError
from accuracy_kit.logs import metric_names
from accuracy_kit.logs.entries import NUMBER, TRAINER, Entry, log_record, writer_of
from accuracy_kit.logs.metric_names import LOSS, RATE, SUMMARY, SWIFT_STEP
from accuracy_kit.logs.model import Writer
from accuracy_kit.logs.precision import EXACT, FP32
from accuracy_kit.records import entry_names
from accuracy_kit.records.schema import Record

_OPENING = re.compile(r"""\{\s*["']""")
_MARK = re.compile(r"""(?:loss|step|steps|iter|iteration)["']\s*:\s*["']?(?:[-\d]|nan|inf)""", re.IGNORECASE)
_PAIR = r"'([^']*)': (?:'([^']*)'|(?:tensor|np\.float\d+)\(([^,()]*)[^()]*\)|([^,{}']*))"
_PRINTED = re.compile(rf"\{{{_PAIR}(?:, {_PAIR})*\}}")
_BAR = re.compile(r"\|\s*(\d{1,9})/(\d{1,9}) \[")
_LOSS_KEY = re.compile(r"""["'](eval_)?loss["']\s*:""")
_DECODER = json.JSONDecoder(parse_float=str, object_pairs_hook=text.with_unique_keys)
# The rate is written in full, however few digits that takes.
_IN_PYTHON = {**TRAINER.roundings, RATE[1]: (EXACT,)}
_BY_SWIFT = {"loss": (".4f", ".8f", FP32), RATE[1]: (".8f", EXACT), "*": (".8f", FP32)}


def read_state(path: Path) -> Record | None:
    start = list(itertools.islice(text.lines(path), 50)) if text.is_json(path) else []
    first = next((line for line in start if line.lstrip().startswith("{")), "")
    # ms-swift's JSON lines end with a copy of the state.
    if not any('"log_history"' in line for line in ([first] if first.rstrip().endswith("}") else start)):
        return None
    state = text.parse_json(path)
    history: Any = state.get("log_history")
    entries = _entries_of(path, history, "its log_history")
    if not history:
        raise RecordError(f"{path} has an empty log_history. Train with logging_steps below the number of steps.")
    interval, last_step = (state.get(key) for key in ("logging_steps", "global_step"))
    # With logging_strategy="epoch" the file still states an interval, which its entries then do not keep to.
    steps = [logs.get("step") for logs in history if "loss" in logs]
    is_kept = type(interval) is int and interval > 0 and interval in steps
    is_kept = is_kept and all(step in (1, last_step) or (type(step) is int and step % interval == 0) for step in steps)
    rest = {
        SUMMARY + key: repr(value)
        for key, value in state.items()
        if key != "log_history" and not entry_names.is_incidental(f"trainer_state.json:{key}", is_text=True)
    }
    return log_record(
        path,
        [*entries, Entry(str(path), "0", rest)],
        dataclasses.replace(TRAINER, roundings=_IN_PYTHON),
        form="trainer-state",
        description="a Trainer's state",
        interval=interval if is_kept else None,
        last_step=last_step if type(last_step) is int else None,
    )


def read_array(path: Path) -> Record | None:
    """Read a JSON array of entries, such as a log_history that was saved by itself."""
    if not text.starts_json(path, r'\A\[\s*\{\s*"'):
        return None
    entries = _entries_of(path, text.parse_json(path, "["), "its JSON array")
    return log_record(path, entries, _writer(entries), form="json-array", description="a JSON array of metrics")


def _entries_of(path: Path, history: Any, what: str) -> list[Entry]:
    if not isinstance(history, list) or not all(isinstance(logs, dict) for logs in history):
        raise RecordError(f"{path}: {what} is not a list of objects. Give one for each step, as `Trainer` does.")
    return [Entry.of(f"{path}, entry {number}", dict(_flat(logs))) for number, logs in enumerate(history, 1)]


def read_lines(path: Path) -> Record | None:
    """Read JSON lines or printed dictionaries, amid any other output."""
    entries: list[Entry] = []
    bars: list[list[tuple[int, int]]] = []  # those after each entry, with (0, 0) for any other line
    others: list[tuple[str, dict[str, str]]] = []
    damage, is_printed, is_quoted = None, False, False
    for number, line in enumerate(text.lines(path, having="{"), 1):
        cleaned = text.STRAY.sub("", line) if "{" in line else line
        opening = _OPENING.search(cleaned)
        written = cleaned[opening.start() : cleaned.rfind("}") + 1] if opening else ""
        is_marked = bool(opening and _MARK.search(cleaned))
        fields = _fields(written) if is_marked or (written and written == cleaned.strip()) else None
        is_entry = is_marked and fields and _is_entry(fields)
        if fields and not is_entry:
            others.append((f"{path}, line {number}", fields))
        if opening and fields and is_entry:
            if written not in line:
                raise text.stray_byte_error(path, number, line)
            entries.append(Entry.of(f"{path}, line {number}", fields))
            bars.append([])
            is_printed |= opening[0].endswith("'")
            is_quoted |= "'loss': '" in written
        elif opening and is_marked:
            if fields is None and (_LOSS_KEY.search(cleaned) or not cleaned[: opening.start()].strip()):
                damage = damage or text.broken_line_error(path, number, line)
        elif entries and line.lstrip().startswith("{") and not line.endswith("\n") and "}" not in line:
            damage = damage or text.broken_line_error(path, number, line)
        elif bars and len(bars[-1]) < 4 and text.STRAY.sub("", line).strip():
            bar = _BAR.search(line)
            bars[-1].append((int(bar[1]), int(bar[2])) if bar else (0, 0))
    labels = {label for entry in entries for label, value in entry.fields.items() if value}
    # Amid other output, a dictionary without a loss is likelier to hold settings than results.
    if not any(map(_is_loss, labels)):
        first = list(itertools.islice(filter(None, map(str.strip, text.lines(path))), 20))
        if is_printed or len(first) < 2 or not all(line.startswith('{"') and line.endswith("}") for line in first):
            return None
    if not entries:  # it may go by epoch
        entries = [Entry.of(place, fields) for place, fields in others if any(map(metric_names.is_epoch, fields))]
        others = [(place, fields) for place, fields in others if not any(map(metric_names.is_epoch, fields))]
    if not entries:
        raise RecordError(f"{path} has JSON lines, but none with a step or a loss. Give each a `step` and a `loss`.")
    if damage:
        raise damage
    writer = _writer(entries, is_printed, is_quoted)
    # A dictionary without a step or a loss may hold settings, or a final score.
    asides = [Entry(place, None, {SUMMARY + key: own[key] for key in filter(_is_steady, own)}) for place, own in others]
    if is_printed:
        entries = _numbered_by_bars(entries, bars) + asides
        return log_record(path, entries, writer, form="printed", description="a log of printed dictionaries")
    return log_record(path, entries + asides, writer, form="json-lines", description="a file of JSON lines")


def _is_steady(label: str) -> bool:
    return not (metric_names.is_incidental(label) or entry_names.is_incidental_text(f"args.{label.replace('/', '.')}"))


def _fields(written: str) -> dict[str, str] | None:
    """Return the values as they are written, or None if this is no whole dictionary."""
    if _PRINTED.fullmatch(written):
        values = {label: "".join(value) for label, *value in re.findall(_PAIR, written)}
        return {label: "" if value == "None" else value for label, value in values.items()}
    try:
        logs = _DECODER.decode(written)
        # ms-swift ends with a copy of the whole state, which is no entry.
        return {} if "log_history" in logs else dict(_flat(logs))
    except (ValueError, RecursionError):
        return None


def _flat(logs: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for label, value in logs.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{label}/")
        else:
            yield prefix + label, "" if value is None else str(value)


def _is_entry(fields: Mapping[str, str]) -> bool:
    """Other dictionaries, such as settings, have neither a step nor a number as their loss."""
    has_step = metric_names.step_label(filter(fields.get, fields)) not in (None, "steps")
    losses = (value for label, value in fields.items() if _is_loss(label))
    return has_step or any(value[:1].isdigit() or NUMBER.fullmatch(value) for value in losses)


def _is_loss(label: str) -> bool:
    return metric_names.common_metric(label) == LOSS or label == "eval_loss"


def _writer(entries: Sequence[Entry], is_printed: bool = False, is_quoted: bool = False) -> Writer:
    labels = {label for entry in entries for label in entry.fields}
    # Since version 5, `Trainer` prints four digits in quotes, after any rounding by ms-swift.
    if SWIFT_STEP in labels:
        return dataclasses.replace(TRAINER, next_rate=True, roundings={"*": [".8f .3E"]} if is_quoted else _BY_SWIFT)
    if is_printed and {"loss", "learning_rate", "epoch"} <= labels:
        return dataclasses.replace(TRAINER, roundings={"*": [".3E"]} if is_quoted else _IN_PYTHON)
    return writer_of(entries)


def _numbered_by_bars(entries: list[Entry], bars: Sequence[Sequence[tuple[int, int]]]) -> list[Entry]:
    """`Trainer` prints no step, but tqdm draws its bar again right after each line, unless buffering parts them."""
    after_losses = [[*after, (0, 0)][0] for entry, after in zip(entries, bars, strict=True) if "loss" in entry.fields]
    steps, totals = [0, *(step for step, _ in after_losses)], {total for _, total in after_losses}
    if len(totals) != 1 or steps != sorted(set(steps)) or any(entry.step for entry in entries):
        return entries
    found = [next((str(step) for step, total in after if total in totals), None) for after in bars]
    are_all_found = all(step for entry, step in zip(entries, found, strict=True) if "eval_loss" in entry.fields)
    return [
        entry._replace(step=step) if are_all_found or "loss" in entry.fields else entry
        for entry, step in zip(entries, found, strict=True)
    ]
