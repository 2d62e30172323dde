"""Read and write alignment logs, which give the MD5 of each rank's losses for each micro-batch."""

import dataclasses
import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from accuracy_kit import text
from accuracy_kit.errors import RecordError
from accuracy_kit.logs.source import TokenLog
from accuracy_kit.records import token_steps
from accuracy_kit.records.schema import SCHEMA, Metadata, Record

_FILES = ("workerlog.*", "*.log", "*.out")
_LABELS = {"token_loss": "per_token_loss", "loss": "final_loss"}
_START = re.compile(r"(?:per_token|final)_loss:\s*rank\s*=")
_CUT_LABEL = re.compile(r"(?:per_t|final_)\w*:?\s*(?:r|ra|ran|rank)?$")
_ENTRY = re.compile(
    r"(?:per_token_loss:\s*rank=(?P<token_loss>\d{1,9})\s+shape=[\[(](?P<shape>(?:\s*\d{1,18}\s*(?:,|(?=[\])])))*)[\])]"
    r"|final_loss:\s*rank=(?P<loss>\d{1,9})\s+val=(?P<value>[-+]?(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|nan|inf)))"
    r"\s+md5=(?P<md5>[0-9a-f]{32})(?:(?=final_loss)|(?![0-9a-f]))",
    re.IGNORECASE | re.ASCII,
)


class Entry(NamedTuple):
    """One micro-batch's line."""

    rank: int
    kind: str
    digest: str
    shape: list[int]
    value: float | None


def read(path: Path) -> Record | None:
    """Read a log or a folder of them. Each micro-batch counts as a step, until the record is `regrouped`."""
    files = sorted({file for pattern in _FILES for file in path.glob(pattern)}) if path.is_dir() else [path]
    streams: dict[tuple[int, str], tuple[Path, list[Entry]]] = {}
    cut = None
    for file in files:
        found, cut_here = _read_file(file)
        cut = cut or cut_here
        for key, entries in _streams(found).items():
            # Launchers also copy a rank's output into a log of their own.
            home, earlier = streams.setdefault(key, (file, entries))
            if [entry.digest for entry in earlier] != [entry.digest for entry in entries]:
                raise RecordError(
                    f"{home} and {file} both have lines of rank {key[0]}, and they differ. "
                    "Keep the logs of one run in a folder, or name one file."
                )
    if not streams and not cut:
        return None
    metadata = Metadata("", form="log", notes=[cut] if cut else []).as_foreign("token_losses", "an alignment log", {})
    return _record([entry for _, own in streams.values() for entry in own], metadata, path, 1)


def _streams(entries: Iterable[Entry]) -> dict[tuple[int, str], list[Entry]]:
    """Return the entries of each rank and kind, in the order of the micro-batches."""
    streams = defaultdict(list)
    for entry in entries:
        streams[entry.rank, entry.kind].append(entry)
    return streams


def _read_file(file: Path) -> tuple[list[Entry], str | None]:
    """Return the file's entries, and where it is cut short if it is."""
    entries: list[Entry] = []
    for number, line in enumerate(text.prefixed_lines(file, having="_loss:"), 1):
        cleaned, strays = text.STRAY.subn("", line)
        if strays and len(_ENTRY.findall(cleaned)) > len(_ENTRY.findall(line)):  # elsewhere they do no harm
            raise text.stray_byte_error(file, number, line)
        for start in _START.finditer(line) if "_loss:" in line else ():
            found = _ENTRY.match(line, start.start())
            if not found and not line.endswith("\n"):
                return entries, f"{file} is cut short in line {number}"
            if not found:
                raise RecordError(
                    f"{file}, line {number}: {line[start.start() :].strip()!r:.120} is cut short, or other output "
                    "broke into it. Give each rank a log of its own, or repair that line."
                )
            kind = "loss" if found["loss"] else "token_loss"
            shape = list(map(int, re.findall(r"\d+", found["shape"] or "")))
            value = float(found["value"]) if found["value"] else None
            entries.append(Entry(int(found[kind]), kind, found["md5"].lower(), shape, value))
        if not line.endswith("\n") and _CUT_LABEL.search(line):
            return entries, f"{file} is cut short in line {number}"
    return entries, None


def regrouped(record: Record, micro_batches: int) -> Record:
    entries = (Entry(**row) for row in record.rows.select(list(Entry._fields)).to_pylist())
    return _record(entries, record.metadata, record.path, micro_batches)


def _record(entries: Iterable[Entry], metadata: Metadata, path: Path, micro_batches: int) -> Record:
    rows, found = [], _streams(entries)
    # A rank that lacks one kind of line altogether is as short as can be.
    kinds = {kind for _, kind in found}
    streams = {(rank, kind): found.get((rank, kind), []) for rank, _ in found for kind in kinds}
    longest = max(map(len, streams.values()), default=0)
    keys = sorted(streams, key=lambda key: (key[1] == "loss", key[0]))
    for position in range(longest):
        step, index = divmod(position, micro_batches)
        shared = {"step": step + 1, "name": f"micro_batch.{index}", "dtype": "float32", "replica": False}
        for entry in (streams[key][position] for key in keys if position < len(streams[key])):
            non_finite = None if entry.value is None else int(not math.isfinite(entry.value))
            rows.append(shared | entry._asdict() | {"non_finite": non_finite})
    shortest = min(keys, key=lambda key: len(streams[key]), default=None)
    whole = len(streams[shortest]) if shortest else 0
    failure = next(iter(metadata.notes), None)
    if shortest and whole < longest:
        failure = f"rank {shortest[0]} has {whole} {_LABELS[shortest[1]]} lines, where others have {longest}"
    elif whole % micro_batches:
        failure = f"each rank has {whole} micro-batches, which is no multiple of --micro-batches {micro_batches}"
    metadata = dataclasses.replace(
        metadata,
        steps=whole // micro_batches,
        ranks=len({rank for rank, _ in keys}),
        micro_batches=micro_batches,
        finished=failure is None,
        failure=failure,
    )
    return TokenLog(pa.Table.from_pylist(rows, SCHEMA), metadata, path)


def of_run(run: Record) -> Record:
    entries = list(_entries(run))
    most = max(map(len, _streams(entries).values()), default=0)
    per_step = max(most // max(run.metadata.steps - run.metadata.first_step, 1), 1)
    return _record(entries, dataclasses.replace(run.metadata, first_step=0), run.path, per_step)


def lines_of(run: Record) -> Iterator[str]:
    for rank, kind, md5, shape, value in _entries(run):
        detail = f"shape={shape}" if value is None else f"val={value:.20f}"
        yield f"{_LABELS[kind]}: rank={rank} {detail} md5={md5}\n"


def _entries(run: Record) -> Iterator[Entry]:
    """The reference training has one logical batch for each step, whatever its layout: that is rank 0's."""
    sequences, rows = [], run.of_kind("token_loss", "loss")
    if (hashed := token_steps.are_hashed(rows)).any():
        raise RecordError(
            f"{run.path} has only hashes of the tokens' losses at step {rows['step'][hashed.argmax()]}, and an "
            f"alignment log's MD5 needs their values. Make the run again with --set {token_steps.KEY}=all, and with no "
            "token_steps in a Recorder."
        )
    for row in rows.to_pylist():
        values = np.array(row["value"] if row["values"] is None else row["values"], "<f4").reshape(row["shape"])
        if row["kind"] == "token_loss" and row["name"].startswith("sequence."):
            sequences.append(values)
            continue
        if sequences:
            yield _entry(0, "token_loss", np.stack(sequences))
            sequences = []
        yield _entry(row["rank"] or 0, row["kind"], values)


def _entry(rank: int, kind: str, values: np.ndarray) -> Entry:
    md5 = hashlib.md5(values.tobytes(), usedforsecurity=False).hexdigest()
    return Entry(rank, kind, md5, list(values.shape), float(values) if kind == "loss" else None)
