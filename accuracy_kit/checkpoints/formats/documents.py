"""Digest a folder's text files, vocabularies and logs, less the places, times and credentials that are known in them.

Each gives one entry, so that nothing of its content reaches a baseline or a report.
"""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from accuracy_kit import text
from accuracy_kit.checkpoints.stored import Entries, RawFile
from accuracy_kit.errors import RecordError
from accuracy_kit.logs import event_entries
from accuracy_kit.records import entry_names
from accuracy_kit.records.timings import has_a_word_of_timing, is_timing

_EVENTS = re.compile(r"events\.out\.tfevents\..*")
_LOG = re.compile(r".*\.(log|out|err|wandb)|workerlog\.\d+|(.*_)?(log|logs|stdout|stderr)(\.txt)?|records\.parquet")
_STARTED = re.compile(r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_[^/]*|(?<=tfevents\.).*|\d{4}-?\d\d-?\d\d[-_T]?[-:_\d]*\d")
_JOB = re.compile(r"(?<=slurm-)\d+")
_MOMENT = re.compile(
    r"\d{4}[-/]\d\d[-/]\d\d|\d{1,2}:\d\d:\d\d([.,]\d+)?|[\d.]{1,20} ?(it/s|s/it|ms|s|sec|seconds)(?![\w=:])"
)
_MEASURED = re.compile(r"""([A-Za-z_][\w/() -]{0,80}?)['"]? ?[:=] *['"]?[\d.,]+(?:e[-+]?\d+)?""")
_OF_WORK = re.compile(r"(?i)(\d|took|taken|spent|step|iter|epoch|batch|data|total)\W*$")
_WRITTEN_TO = re.compile(r"(?i)\b((?:sav|writ|logg)\w*\b.{0,60}?\b(?:to|in|at):? )\S*/\S*")
_PROGRESS_BAR = re.compile(r"\d+%\|[^|]*\| *\d+/\d+ \[[^]]*\]")
_CARD_NAME = re.compile(r"(?m)^(- name: |model_name: |# Model Card for |(?<=-->\n\n)# ).*")
_YAML_KEY = re.compile(r"( *)([\w.-]+):(?: +(.*))?\n?")
# Anywhere else, a key such as `time` or `save` may be data.
_OF_METRICS = re.compile(r"(?i)(.*[-_.])?(metrics|results|summary|logs?|logging|history|progress|stats|scalars)")
_OF_SETTINGS = re.compile(r"(?i).*(config|cfg|conf|params|parameters|args|arguments|settings|options|opts?|hydra).*")
_MOST_PARSED = 1 << 26
"""A larger file is digested as it is."""


@dataclass(frozen=True)
class Digest:
    digest: str

    def __repr__(self) -> str:
        return f"<digest {self.digest}>"


def is_log(file: Path) -> bool:
    return bool(_EVENTS.fullmatch(file.name) or _LOG.fullmatch(file.name))


def steady_label(label: str, file: Path) -> str:
    """A log is often named after its start, its host or its job."""
    return _JOB.sub("N", _STARTED.sub("N", label)) if is_log(file) else label


def read(file: Path) -> Entries:
    """A log's free text may tell a time or a place in any way, so a difference in it proves nothing."""
    name = entry_names.FREE_TEXT if is_log(file) else entry_names.CONTENTS
    if parts := _reader_of(file):
        with suppress(RecordError, ValueError, RecursionError, csv.Error):  # it is not what its name says
            state = xxhash.xxh3_128()
            for part in parts(file):
                state.update(part.encode(errors="surrogatepass"))
            return [(name, Digest(state.hexdigest()))]
    return [(name, Digest(RawFile.of(file).digest))]


def _reader_of(file: Path) -> Callable[[Path], Iterable[str]] | None:
    if _EVENTS.fullmatch(file.name):
        return _events
    if file.stat().st_size > _MOST_PARSED:
        return None
    if is_log(file):
        return _log
    readers = {".json": _json, ".jsonl": _json, ".csv": _table, ".tsv": _table, ".yaml": _yaml, ".yml": _yaml}
    return _model_card if file.name == "README.md" else readers.get(file.suffix)


def _lines(file: Path) -> Iterator[str]:
    with file.open(encoding="utf-8-sig") as stream:
        yield from stream


def _is_timing(file: Path, key: str) -> bool:
    return bool(_OF_METRICS.fullmatch(file.stem)) and is_timing(key)


def _is_incidental(file: Path, keys: str) -> bool:
    group = "args" if file.stem.endswith(("args", "run_config")) else "hparams"
    has_places = _OF_SETTINGS.fullmatch(file.stem) or _OF_METRICS.fullmatch(file.stem)
    return bool(has_places) and entry_names.is_incidental_text(f"{group}.{keys}")


def _steady(value: Any, file: Path, keys: str = "") -> Any:
    if isinstance(value, list):
        return [_steady(item, file, keys) if isinstance(item, list | dict) else item for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _steady(item, file, f"{keys}{key}.") if isinstance(item, list | dict) else item
        for key, item in value.items()
        if not _is_timing(file, key) and not (isinstance(item, str) and _is_incidental(file, keys + key))
    }


def _json(file: Path) -> Iterator[str]:
    for written in filter(str.strip, _lines(file)) if file.suffix == ".jsonl" else ["".join(_lines(file))]:
        yield json.dumps(_steady(json.loads(written, object_pairs_hook=text.with_unique_keys), file), sort_keys=True)


def _table(file: Path) -> Iterator[str]:
    """Lightning's columns come in any order."""
    rows = csv.reader(_lines(file), delimiter="\t" if file.suffix == ".tsv" else ",")
    labels = next(rows, [])
    in_order = sorted(enumerate(labels), key=lambda item: item[1])
    kept = [place for place, label in in_order if not _is_timing(file, label)]
    yield repr([labels[place] for place in kept])
    for row in rows:
        yield repr([*(row[place : place + 1] for place in kept), *row[len(labels) :]])


def _yaml(file: Path) -> Iterator[str]:
    above: list[tuple[int, str]] = []
    for line in _lines(file):
        if found := _YAML_KEY.fullmatch(line):
            above = [*(outer for outer in above if outer[0] < len(found[1])), (len(found[1]), found[2])]
            if found[3] and _is_incidental(file, ".".join(key for _, key in above)):
                continue
        yield line


def _model_card(file: Path) -> Iterator[str]:
    """`Trainer` names the model after its folder."""
    card = "".join(_lines(file))
    is_generated = "generated_from_trainer" in card or "information the Trainer had access to" in card
    yield _CARD_NAME.sub(r"\1", card) if is_generated else card


def _log(file: Path) -> Iterator[str]:
    for line in _lines(file):
        line = _MEASURED.sub(_unless_timing, _WRITTEN_TO.sub(r"\1", _PROGRESS_BAR.sub("", line)))
        yield f"{line}\n" if (line := _MOMENT.sub("", line).strip()) else ""


def _unless_timing(found: re.Match[str]) -> str:
    """The mark parts a result from its unit, which would make it a duration."""
    if is_timing(found[1]):
        return found[1]
    return found[0] if has_a_word_of_timing(found[1]) or _OF_WORK.search(found[1]) else f"{found[0]}\0"


def _events(file: Path) -> list[str]:
    values = ((entry.step, *item) for entry in event_entries(file) for item in entry.fields.items())
    return sorted(repr((step, label, value)) for step, label, value in values if not is_timing(label))
