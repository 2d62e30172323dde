"""Turn runs into baselines. Nothing else writes one."""

import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.compute as pc
from filelock import FileLock

from accuracy_kit.baselines import find
from accuracy_kit.checks import findings_of, observations_in
from accuracy_kit.compare import distance, preconditions
from accuracy_kit.compare.result import Comparison
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import AccuracyKitError, RecordError
from accuracy_kit.launch.provenance import AUDITED, FIRST_CHANGE, SEARCH_PATHS, VOLATILE
from accuracy_kit.noise import Opinion
from accuracy_kit.readers.runs import stored
from accuracy_kit.records import digests, store
from accuracy_kit.records.atomic import remove_leftovers, replacing
from accuracy_kit.records.schema import Record
from accuracy_kit.verdicts import opinion_by_noise, weigh

_DECIDING = ("steps", "unseen", "companions", "masks", "spares", "ties", "with_nan", "capabilities")
"""The metadata that a verdict or a finding rests on. With the same rows, a change in it still needs a new baseline."""
_OPTIONAL = ("values", "sketch")
"""The columns that a profile can leave empty. They change no digest, but a baseline's size and what it can tell."""


class Blessing(NamedTuple):
    baseline: Record
    change: Comparison | str
    """The run against the baseline that it replaces, or why there is no such comparison."""
    written: bool
    by_noise: Opinion | None = None
    """What --noise says of the run, if a baseline of its name has a floor."""


def bless(runs: Sequence[Record], reason: str, folder: Path) -> list[Blessing]:
    """All runs are checked before any baseline is written."""
    if not reason.strip():
        raise RecordError("the reason is empty. Say with --reason why the arithmetic is meant to be this way.")
    targets: dict[Path, Record] = {}
    for run in runs:
        _require_sound(run)
        target = folder / find.relative_path(run)
        if targets.setdefault(target, run) is not run:
            raise RecordError(f"{targets[target].path} and {run.path} would both become {target}. Bless one of them.")
    # Two blessings at once could leave one's record beside the other's text.
    with FileLock(Path(tempfile.gettempdir(), f"accuracy-kit-{digests.of_bytes(bytes(folder.resolve()))}.lock")):
        blessings = [
            _prepare(run, reason.strip(), target, folder)._replace(by_noise=_opinion(run, folder))
            for target, run in targets.items()
        ]
        for baseline in (blessing.baseline for blessing in blessings if blessing.written):
            baseline.path.parent.mkdir(parents=True, exist_ok=True)
            remove_leftovers(baseline.path.parent)
            with replacing(baseline.path.with_suffix(".txt")) as text:
                text.write(_review_text(baseline).encode())
                text.flush()
                store.write(baseline)
    return blessings


def _opinion(run: Record, folder: Path) -> Opinion | None:
    try:
        old = find.calibrated_baseline(run, folder)
    except RecordError:  # blessing is the way to replace a damaged baseline
        return None
    return opinion_by_noise(run, old, Scope(steps=min(run.metadata.steps, old.metadata.steps) or None)) if old else None


def _require_sound(run: Record) -> None:
    preconditions.require_whole(run)
    preconditions.require_reproducible_norm(run)
    preconditions.require_kinds(run)
    metadata = run.metadata
    if metadata.injected:
        raise RecordError(
            f"{run.path} was made with the injected fault {metadata.injected}. Bless a run without --inject."
        )
    if metadata.provenance.get(AUDITED):
        raise RecordError(
            f"{run.path} was made by `audit`, which stops the training early and runs a step uncompiled. "
            "Bless one that `run` made."
        )
    if metadata.first_step:
        raise RecordError(f"{run.path} was resumed after step {metadata.first_step}. Bless a run from the start.")
    run.require_blessable()
    for finding in findings_of(run):
        if finding.code == "non-finite":
            raise RecordError(f"{run.path} is non-finite: {finding.message}. Bless a run that stays finite.")
        if not finding.allowed:
            raise RecordError(
                f"{run.path} has the finding {finding.code}: {finding.message}. "
                "Fix the fault, or accept it with allow_findings in the profile, and run again."
            )


def _prepare(run: Record, reason: str, target: Path, folder: Path) -> Blessing:
    provenance = {
        key: value for key, value in run.metadata.provenance.items() if key not in VOLATILE or key == SEARCH_PATHS
    }
    metadata = replace(run.metadata, source="baseline", reason=reason, provenance=provenance)
    baseline = type(run)(run.rows, metadata, target)
    if (path := find.locate(run, folder)) is None:
        return Blessing(baseline, "a new baseline", written=True)
    try:
        old = stored(path).whole()
    except RecordError as error:
        return Blessing(baseline, f"it replaces a damaged baseline: {error}", written=True)
    preconditions.require_reproducible_norm(run, old)
    try:
        change = weigh(run, old, Scope(steps=min(run.metadata.steps, old.metadata.steps) or None))
    except AccuracyKitError as error:
        return Blessing(baseline, f"it replaces a baseline that gives no verdict: {error}", written=True)
    same = (
        not len(change.differences)
        and not any(change.one_sided_steps)
        and not change.settings
        and run.flags == old.flags
        and old.metadata.made_in_format == run.metadata.made_in_format
        and len(run.rows) == len(old.rows)
        and all(run.rows[column].is_valid().equals(old.rows[column].is_valid()) for column in _OPTIONAL)
        and (not run.metadata.reruns or run.rows["floor"].equals(old.rows["floor"]))
        and old.metadata.profile == store.Stream(path).stored_profile  # or its file has words that are now hidden
        and all(getattr(run.metadata, key) == getattr(old.metadata, key) for key in _DECIDING)
        and _observed(run) == _observed(old)
    )
    # A blessing that was killed between its two files left the old text.
    text = target.with_suffix(".txt")
    is_described = text.is_file() and _gist(text.read_bytes()) == _gist(_review_text(old).encode())
    kept = old.metadata.provenance.get(FIRST_CHANGE) if old.metadata.reason == reason else None
    if first := _first_change(change) or kept:
        baseline = replace(baseline, metadata=replace(metadata, provenance=provenance | {FIRST_CHANGE: first}))
    return Blessing(baseline, change, written=not (same and path == target and is_described))


def _observed(record: Record) -> set[tuple[Any, ...]]:
    """In words, since an earlier release stored those and not the facts."""
    return {(seen["code"], seen["step"], seen["message"]) for seen in observations_in(record.metadata)}


def _as_stored(seen: dict[str, Any]) -> str:
    if "message" in seen:
        return str(seen["message"])
    return f"step {seen['step']}, {seen['check']}, {seen['sign']} {json.dumps(seen['facts'])}"


def _first_change(change: Comparison) -> str | None:
    if not len(differences := change.differences):
        return None
    (run, reference), row = differences[0], differences[0].row
    words = [f"step {row['step']}"] * bool(change.steps) + list(dict.fromkeys([row["kind"], row["name"]]))
    words += [] if row["rank"] is None else [f"rank {row['rank']}"]
    words += [] if run and reference else ["which is new" if run else "which is gone"]
    others = len(differences.effective(row["kind"], row["step"])) - 1
    return ", ".join(words) + f" (and {others:,} more)" * (others > 0)


def _gist(text: bytes) -> bytes:
    """Without its line endings and losses. The digests tell which record it describes."""
    return re.sub(rb"(?m)^( *\d+)  \S* +(\w+)$", rb"\1 \2", text.replace(b"\r", b""))


def _review_text(baseline: Record) -> str:
    """What a reviewer sees of the binary file in a diff."""
    metadata = baseline.metadata
    first = metadata.provenance.get(FIRST_CHANGE)
    lines = [
        f"profile: {metadata.name}",
        f"environment: {metadata.environment['key']}",
        f"reason: {_printable(metadata.reason or '')}",
        f"records: {len(baseline.rows)}",
        *([f"first change: {_printable(str(first))}"] if first else []),
        *([f"noise floor: from {metadata.reruns} reruns"] if metadata.reruns else []),
        *(f"mask: {_printable(name)}" for name in metadata.masks),
        *(_printable(f"{seen['code'] or 'note'}: {_as_stored(seen)}") for seen in metadata.observations),
        "",
        f"{'step':>5}  {'loss':<12}  digest of the step's rows",
    ]
    if not baseline.has_steps:
        tensors = baseline.rows.select(["digest", "name"]).to_pylist()
        return "\n".join([*lines[:-1], *(f"{row['digest']}  {_printable(row['name'])}" for row in tensors)]) + "\n"
    losses = {row["step"]: f"{row['value']:.9g}" for row in baseline.of_kind("loss").to_pylist()}
    if metadata.is_run:
        losses |= {step: f"{loss.value:.9g}" for step, loss in distance.step_losses(baseline.rows).items()}
    steps = pc.run_end_encode(baseline.rows["step"].combine_chunks())
    start = 0
    for step, end in zip(steps.values.to_pylist(), steps.run_ends.to_pylist(), strict=True):
        digest = digests.of_bytes("".join(baseline.rows["digest"][start:end].to_pylist()).encode())
        lines.append(f"{step:>5}  {losses.get(step, ''):<12}  {digest}")
        start = end
    return "\n".join(lines) + "\n"


def _printable(text: str) -> str:
    """On one line, and with nothing that could steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
