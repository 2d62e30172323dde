"""Merge the ranks' parts into one record."""

import dataclasses
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from accuracy_kit.errors import RecordError
from accuracy_kit.records import gc_pause, parts, store
from accuracy_kit.records.audit.audit import Audit
from accuracy_kit.records.rows import Columns, Reader
from accuracy_kit.records.schema import SCHEMA, Metadata, Record
from accuracy_kit.records.stage_names import StageNames

_BATCH_ROWS = 1 << 16


def merge(
    run: Path, failure: str | None = None, checkpoint: Record | None = None, plan: Metadata | None = None
) -> Record:
    """The steps that every rank finished. Without a `failure`, the record is finished if every part is."""
    try:
        with gc_pause.paused():
            return _merge(run, plan or parts.read_plan(run), failure, checkpoint)
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        OverflowError,
        RecursionError,
        pa.ArrowException,
    ) as error:
        raise RecordError(
            f"the files in {run / parts.FOLDER} are damaged ({error!r:.100}). Make the run again."
        ) from error


def _merge(run: Path, metadata: Metadata, failure: str | None, checkpoint: Record | None) -> Record:
    files = {rank: parts.entries(run, rank) for rank in parts.ranks_present(run)}
    headers = [header for file in files.values() if (header := next(file, None))]
    if headers:
        first = headers[0]
        metadata = dataclasses.replace(
            metadata,
            ranks=first["ranks"],
            first_step=first["first_step"],
            adapter=first.get("adapter"),
            provenance=first["provenance"] | metadata.provenance,
            profile=metadata.profile | first["profile"],
        )
    complete = len(headers) == metadata.ranks and list(files) == list(range(metadata.ranks))
    environments = {rank: header["environment"] for rank, header in enumerate(headers)}
    reader, table, stage_names = Reader(), _Table(), StageNames(headers)
    audit = Audit(reader)
    step, finished, unseen = metadata.first_step, False, []
    for entries in zip(*files.values(), strict=False) if complete else ():
        if len({entry.get("step") for entry in entries}) > 1:
            at = ", ".join(f"rank {rank}: {entry.get('step', 'the end')}" for rank, entry in enumerate(entries[:8]))
            failure = failure or f"the ranks recorded different steps after step {step} ({at})"
            break
        if finished := "end" in entries[0]:
            unseen = [gap for entry in entries for gap in entry.get("unseen", ())]
            break
        entries = stage_names.applied(entries)
        if entries[0]["step"] > (metadata.profile.get("steps") or math.inf):
            continue  # the training went on for its other record, which counts the steps otherwise
        try:
            groups = reader.columns(entries)
        except RecordError as error:
            failure = failure or str(error)
            break
        table.add(groups)
        audit.add(entries, groups)
        step = entries[0]["step"]
        ties = dict.fromkeys(tuple(names) for entry in entries for names in entry["ties"])
        metadata = dataclasses.replace(metadata, capabilities=_capabilities(entries), ties=list(map(list, ties)))
        environments |= {rank: entry["environment"] for rank, entry in enumerate(entries) if "environment" in entry}
    if unmatched := [key for key in metadata.capabilities if key.startswith(parts.UNMATCHED)]:
        failure = failure or f"{unmatched[0].removeprefix(parts.UNMATCHED)} matches nothing on any rank. Correct it"
    if headers and not complete:
        failure = failure or f"only ranks {list(files)[:16]} of {metadata.ranks} recorded anything"
    if not finished:
        failure = failure or "it was stopped, or is still running"
    # One rank on torch's own kernels ties the whole run to its environment.
    environment = min(environments.values(), key=lambda own: own.get("key") == "portable", default=metadata.environment)
    metadata = dataclasses.replace(
        metadata, steps=step, finished=failure is None, failure=failure, environment=environment
    )
    record = Record(table.whole(), metadata, run / store.FILE_NAME)
    return audit.concluded(_with_unseen(_ending_with(record, checkpoint) if checkpoint else record, unseen))


def _with_unseen(record: Record, gaps: Sequence[dict[str, str]]) -> Record:
    """One entry of each kind. A tensor that seemed to be missing may have its digest in the record after all."""
    reasons: dict[str, str] = {}
    for gap in gaps:
        if "unless_recorded" not in gap or record.rows["digest"].index(gap["unless_recorded"]).as_py() < 0:
            reasons.setdefault(gap["kind"], gap["reason"])
    unseen = [{"kind": kind, "reason": reason} for kind, reason in reasons.items()]
    return dataclasses.replace(record, metadata=dataclasses.replace(record.metadata, unseen=unseen))


def _ending_with(run: Record, checkpoint: Record) -> Record:
    tensors, found = checkpoint.tensor_rows, checkpoint.metadata
    steps = pa.repeat(pa.scalar(run.metadata.steps, pa.int32()), len(tensors))
    rows = pa.concat_tables([run.rows, tensors.set_column(0, SCHEMA.field("step"), steps)])
    metadata = dataclasses.replace(
        run.metadata,
        companions=found.companions,
        notes=found.notes,
        with_nan=found.with_nan,
        traits=dataclasses.replace(run.metadata.traits, is_rearranged=found.traits.is_rearranged),
    )
    return Record(rows, metadata, run.path)


class _Table:
    """Arrow is slow with many small batches, and Python's lists are large."""

    def __init__(self) -> None:
        self._batches: list[pa.RecordBatch] = []
        self._pending: Columns = {name: [] for name in SCHEMA.names}

    def add(self, groups: Sequence[Columns]) -> None:
        for columns in groups:
            for name, pending in self._pending.items():
                pending += columns[name]
        if len(self._pending["step"]) >= _BATCH_ROWS:
            self._flush()

    def _flush(self) -> None:
        self._batches.append(pa.RecordBatch.from_pydict(self._pending, SCHEMA))
        self._pending = {name: [] for name in SCHEMA.names}

    def whole(self) -> pa.Table:
        self._flush()
        return pa.Table.from_batches(self._batches)


def _capabilities(entries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One counts only if every rank says the same."""
    first, *others = (entry["capabilities"] for entry in entries)
    return {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}


def finish(run: Path, failure: str | None = None, checkpoint: Record | None = None) -> Record:
    """Write the merged record, and remove the parts if it holds all that they did."""
    record, plain = merge(run, failure, checkpoint), run / parts.PLAIN_FOLDER
    try:
        if parts.ranks_present(plain):
            store.write(merge(plain, failure, _as_saved(checkpoint), parts.read_plan(run)))
        elif record.metadata.adapter == "torch" and record.metadata.traits.is_rearranged:
            plain.mkdir(exist_ok=True)
            store.write(dataclasses.replace(merge(run, failure, _as_saved(checkpoint)), path=plain / store.FILE_NAME))
        store.write(record)
    except OSError as error:
        earlier = f"{failure}\n" if failure else ""
        raise RecordError(
            f"{earlier}cannot write {record.path}: {error.strerror}. Free some space. "
            f"The {record.metadata.steps} finished steps stay readable in {run}."
        ) from None
    if record.metadata.finished:
        for folder in (run, plain):
            shutil.rmtree(folder / parts.FOLDER, ignore_errors=True)
    return record


def _as_saved(checkpoint: Record | None) -> Record | None:
    return checkpoint.as_saved() if checkpoint and checkpoint.as_saved else checkpoint


def finish_once(run: Path, failure: str | None = None) -> None:
    """For ranks that end at the same moment: only the first to claim the parts merges them."""
    try:
        (run / parts.FOLDER / "claimed").touch(exist_ok=False)
    except (FileExistsError, FileNotFoundError):
        return
    if not (run / store.FILE_NAME).exists():
        record = finish(run, failure)
        if failure is None and not record.metadata.finished:
            raise RecordError(f"{run} is unfinished: {record.metadata.failure}")
