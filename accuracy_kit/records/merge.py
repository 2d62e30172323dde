"""Merge the ranks' parts into one record."""

import itertools
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.errors import RecordError, listed
from accuracy_kit.records import gc_pause, large, limits, parts, stage_names, store, token_steps
from accuracy_kit.records.kinds import AFTER_A_STEP
from accuracy_kit.records.rows import Columns, Reader
from accuracy_kit.records.schema import PORTABLE_NUMERICS, SCHEMA, Metadata, Record, Scan
from accuracy_kit.records.steps import Judge, Merged, Step

Ending = Callable[[Record], Record]
"""It is given a run's last rows, and adds what the launcher has found since the ranks ended."""

_BATCH_ROWS = 1 << 16
_BATCH_VALUES = 1 << 22
_OF_DAMAGE = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError, pa.ArrowException)
_SAVED_ELSEWHERE = (
    "a process that does not train saved tensors after the training had begun. Name that file as the profile's "
    '`checkpoint`, and set allow_unseen = ["saved"]'
)


def merge(run: Path, failure: str | None = None, ending: Ending | None = None, *, judge: Callable[[], Judge]) -> Record:
    """The steps that every rank finished. Without a `failure`, the record is finished if every part is."""
    merger = _Merger(run, failure, ending, judge())
    with gc_pause.paused():
        rows = pa.concat_tables(merger.tables)
        return Record(rows, merger.concluded(lambda _: [rows]), run / store.FILE_NAME)


class _Merger:
    """It gives the rows a few steps at a time, and knows the metadata once they have ended."""

    def __init__(self, run: Path, failure: str | None, ending: Ending | None, judge: Judge) -> None:
        self._run, self._parts, self._reader, self._judge = run, run / parts.FOLDER, Reader(), judge
        self._gaps: list[dict[str, str]] = []
        self._saved = [SCHEMA.empty_table()]
        with self._reading():
            self.metadata = parts.read_plan(run)
        self.tables = self._tables(failure, ending)

    def concluded(self, scan: Scan) -> Metadata:
        """Some conclusions need another look at the rows."""
        with self._reading():
            metadata = replace(self.metadata, unseen=_unseen(self._gaps, scan))
            copies = [gap for gap in self._gaps if gap["kind"] == "copy"]
            has_copy = bool(_unseen(copies, lambda columns: map(_of_the_steps, scan([*columns, "kind"]))))
            return self._judge.concluded(Merged(metadata, scan, pa.concat_tables(self._saved), has_copy))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _OF_DAMAGE as error:
            raise RecordError(
                f"the files in {self._parts} are damaged ({error!r:.100}). Make the run again."
            ) from error
        except OSError as error:
            raise RecordError(
                f"cannot read {error.filename or self._parts}: {error.strerror}. Make it readable."
            ) from None

    def _tables(self, failure: str | None, ending: Ending | None) -> Iterator[pa.Table]:
        """Arrow is slow with many small batches, and Python's lists are large."""
        batch: Columns = {name: [] for name in SCHEMA.names}
        size = 0
        with self._reading():
            for groups in self._steps(failure):
                for columns in groups:
                    for name, pending in batch.items():
                        pending += columns[name]
                    size += sum(len(values) for values in columns["values"] if values is not None)
                if len(batch["step"]) >= _BATCH_ROWS or size >= _BATCH_VALUES:
                    size = 0
                    yield self._noted(taken(batch))
            rest = Record(taken(batch), self.metadata, self._run)
            rest = ending(rest) if ending else rest
            self.metadata = rest.metadata
            yield self._noted(rest.rows)

    def _noted(self, rows: pa.Table) -> pa.Table:
        if pc.any(is_saved := pc.equal(rows["kind"], "checkpoint")).as_py():
            self._saved.append(rows.filter(is_saved))
        return rows

    def _steps(self, failure: str | None) -> Iterator[list[Columns]]:
        metadata = self.metadata
        files = {rank: parts.entries(self._run, rank) for rank in parts.ranks_present(self._run)}
        headers = [header for file in files.values() if (header := next(file, None))]
        if headers:
            metadata = begun(metadata, headers[0])
        complete = len(headers) == metadata.ranks and list(files) == list(range(metadata.ranks))
        environments = {rank: header["environment"] for rank, header in enumerate(headers)}
        new_names = stage_names.by_rank(headers)
        step, finished, judged = metadata.first_step, False, None
        for entries in zip(*files.values(), strict=False) if complete else ():
            if len({entry.get("step") for entry in entries}) > 1:
                at = ", ".join(f"rank {rank}: {entry.get('step', 'the end')}" for rank, entry in enumerate(entries[:8]))
                failure = failure or f"the ranks recorded different steps after step {step} ({at})"
                break
            if finished := "end" in entries[0]:
                self._gaps = [gap for entry in entries for gap in entry.get("unseen", ())]
                if any(self._parts.glob(f"{parts.SAVED_ELSEWHERE}*")):
                    self._gaps.append({"kind": "saved", "reason": _SAVED_ELSEWHERE})
                metadata = replace(
                    metadata,
                    saved_as=[file for entry in entries for file in entry.get("saved_as", ())],
                    persistent=_of_any(entries, "persistent"),
                    was_stopped=any(entry.get("was_stopped") for entry in entries),
                    nondeterministic=_of_any(entries, "nondeterministic"),
                    seeded_by_kit=_of_any(entries, "seeded_by_kit") if "seeded_by_kit" in entries[0] else None,
                )
                break
            entries = tuple(map(stage_names.applied, entries, new_names))
            try:
                groups = self._reader.columns(entries)
            except RecordError as error:
                failure = failure or str(error)
                break
            if (step := entries[0]["step"]) != judged:  # or it only adds what followed that step
                judged = step
                self._judge.add(Step(step, by_kind(groups), entries, self._reader.latest))
            yield as_kept(groups, metadata, step)
            self._gaps = [gap for entry in entries for gap in entry.get("unseen", ())]
            metadata = continued(metadata, entries)
            environments |= {rank: entry["environment"] for rank, entry in enumerate(entries) if "environment" in entry}
        if unmatched := [key for key in metadata.capabilities if key.startswith(parts.UNMATCHED)]:
            failure = failure or f"{unmatched[0].removeprefix(parts.UNMATCHED)} matches nothing on any rank. Correct it"
        if headers and not complete:
            failure = failure or _missing(list(files), metadata.ranks)
        if not finished:
            cut = [f"rank {rank}" for rank in files if not parts.has_end(self._run, rank)]
            failure = failure or f"{listed(cut) or 'it'} did not finish: it was stopped, or is still running"
        if (self._parts / parts.SPREAD).exists():
            failure = failure or _mixed(environments)
        # One rank on torch's own kernels ties the whole run to its environment.
        environment = min(
            environments.values(), key=lambda own: own.get("key") in PORTABLE_NUMERICS, default=metadata.environment
        )
        self.metadata = replace(
            metadata, steps=step, finished=failure is None, failure=failure, environment=environment
        )


def begun(plan: Metadata, header: dict[str, Any]) -> Metadata:
    return replace(
        plan,
        ranks=header["ranks"],
        first_step=header["first_step"],
        adapter=header.get("adapter"),
        provenance=header["provenance"] | plan.provenance,
        profile=plan.profile | header["profile"],
    )


def continued(metadata: Metadata, entries: Sequence[dict[str, Any]]) -> Metadata:
    """With what the ranks' lines for one step say."""
    ties = dict.fromkeys(tuple(names) for entry in entries for names in entry["ties"])
    first, *others = (entry["capabilities"] for entry in entries)
    agreed = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
    return replace(metadata, capabilities=agreed, ties=list(map(list, ties)))


def by_kind(groups: list[Columns]) -> dict[str, Columns]:
    return {columns["kind"][0]: columns for columns in groups if columns["kind"]}


def as_kept(groups: list[Columns], metadata: Metadata, step: int) -> list[Columns]:
    return groups if token_steps.keeps(metadata, step) else list(map(_with_tokens_hashed, groups))


def _missing(present: list[int], ranks: int) -> str:
    found = f"only ranks {present[:16]} of {ranks} recorded anything"
    missing = [f"rank {rank}" for rank in sorted(set(range(min(ranks, limits.RANKS))) - set(present))]
    return f"{found}. Check that {listed(missing)} trained, on a host that sees this folder" if missing else found


def _mixed(environments: dict[int, dict[str, Any]]) -> str | None:
    """A record names one environment, and its baseline is kept under that. Portable ranks may run anywhere."""
    native = [(rank, own) for rank, own in environments.items() if own.get("key", "portable") not in PORTABLE_NUMERICS]
    for (rank, own), (next_rank, other) in itertools.pairwise(native):
        if own["key"] != other["key"]:
            keys = [key for key in own if key != "key" and own[key] != other.get(key)] or ["key"]
            facts = listed([f"{key} is {own[key]!r} and {other.get(key)!r}" for key in keys])
            return (
                f"ranks {rank} and {next_rank} ran in different environments ({facts}), and a record has only one. "
                'Use hosts that are alike, or numerics = "portable".'
            )
    return None


def _of_the_steps(rows: pa.Table) -> pa.Table:
    return rows.filter(~pc.field("kind").isin(["checkpoint", *AFTER_A_STEP]))


def _of_any(entries: Sequence[dict[str, Any]], key: str) -> list[str]:
    return sorted({item for entry in entries for item in entry.get(key, ())})


def _with_tokens_hashed(columns: Columns) -> Columns:
    """The digests were made of the values, so they are the same whichever steps keep those."""
    if "token_loss" not in columns["kind"][:1]:
        return columns
    return columns | {"values": [None] * len(columns["values"])}


def _unseen(gaps: Sequence[dict[str, Any]], scan: Scan) -> list[dict[str, str]]:
    """One entry of each kind. A tensor that seemed to be missing may be in the record after all, in some dtype."""
    sought = pa.array({bits for gap in gaps for bits in gap.get("unless_recorded", "").split()}, pa.string())
    recorded: set[str] = set()
    for rows in scan(["digest"]) if len(sought) else ():
        recorded.update(rows["digest"].filter(pc.is_in(rows["digest"], sought)).unique().to_pylist())
    reasons: dict[str, str] = {}
    for gap in gaps:
        if recorded.isdisjoint(gap.get("unless_recorded", "").split()):
            reasons.setdefault(gap["kind"], gap["reason"])
    return [{"kind": kind, "reason": reason} for kind, reason in reasons.items()]


def taken(batch: Columns) -> pa.Table:
    rows = pa.Table.from_batches([pa.RecordBatch.from_pydict(batch, SCHEMA)])
    batch.update({name: [] for name in batch})
    return rows


def finish(
    run: Path, failure: str | None = None, ending: Ending | None = None, *, judge: Callable[[], Judge]
) -> Record:
    """Write the merged record, and remove the parts if it holds all that they did. A large one is never held whole."""
    _finish(run, failure, ending, judge)
    return large.opened(run / store.FILE_NAME, is_trusted=True)


def _finish(run: Path, failure: str | None, ending: Ending | None, judge: Callable[[], Judge]) -> Metadata:
    merger = _Merger(run, failure, ending, judge())
    try:
        with gc_pause.paused(), store.drafting(run / store.FILE_NAME) as draft:
            for rows in merger.tables:
                draft.add(rows)
            metadata = merger.concluded(draft.scan)
            draft.seal(metadata)
    except OSError as error:
        for _ in merger.tables:  # to count the steps
            pass
        earlier = f"{failure}\n" if failure else ""
        raise RecordError(
            f"{earlier}cannot write {run / store.FILE_NAME}: {error.strerror}. Free some space. "
            f"The {merger.metadata.steps} finished steps stay readable in {run}."
        ) from None
    if metadata.finished:
        shutil.rmtree(run / parts.FOLDER, ignore_errors=True)
    return metadata


def finish_once(run: Path, failure: str | None = None, *, judge: Callable[[], Judge]) -> None:
    """For ranks that end at the same moment: only the first to claim the parts merges them."""
    try:
        (run / parts.FOLDER / "claimed").touch(exist_ok=False)
    except (FileExistsError, FileNotFoundError):
        return
    if not (run / store.FILE_NAME).exists():
        metadata = _finish(run, failure, None, judge)
        if failure is None and not metadata.finished:
            raise RecordError(f"{run} is unfinished: {metadata.failure}")
