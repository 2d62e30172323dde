"""What a record must be before it can give a verdict or become a baseline."""

from collections.abc import Sequence
from typing import Any

from accuracy_kit.errors import IncomparableError, suggest
from accuracy_kit.records.provenance import VOLATILE
from accuracy_kit.records.schema import Metadata, Record


def require_whole(record: Record) -> None:
    metadata = record.metadata
    if not metadata.finished and metadata.form == "log":
        raise IncomparableError(
            f"{record.path} is unfinished, with {metadata.steps} whole steps: {metadata.failure}. "
            f"Give a whole log, or compare the whole steps with --steps {max(metadata.steps, 1)}."
        )
    if not metadata.finished:
        raise IncomparableError(
            f"{record.path} is unfinished, with {metadata.steps} whole steps: {metadata.failure}\n"
            "Make the run again. `accuracy-kit show` prints what it holds."
        )
    if metadata.form != "run" and not len(record.rows):
        raise IncomparableError(
            f"{record.path} is empty: it holds no value, so there is nothing to compare. Check the file."
        )
    if not len(record.rows) or (metadata.steps <= metadata.first_step and metadata.form != "checkpoint"):
        raise IncomparableError(
            f"{record.path} is empty: it holds no training step, so there is nothing to compare. "
            "Record at least one optimizer step."
        )


def require_reproducible_norm(record: Record, other: Record | None = None) -> None:
    """In accuracy mode a float norm is refused even if it matched: the next layout would change it."""
    demanding = [side.path for side in (record, other) if side and side.metadata.profile.get("accuracy_mode")]
    metadata = record.metadata
    if (
        demanding
        and metadata.form == "run"
        and metadata.clips is not False
        and metadata.capabilities.get("reproducible_norm") is not True
    ):
        clips = "does not say whether it clips" if metadata.clips is None else "clips its gradients"
        raise IncomparableError(
            f"{record.path} {clips}, and has no proven reproducible norm, which the accuracy mode of {demanding[0]} "
            'demands. Make that run again without clipping, or with the exact norm: components.norm = "exact", or '
            "accuracy_kit.clip_grad_norm_ in your own script."
        )


def require_same(run: Record, reference: Record, keys: Sequence[str]) -> None:
    ours, theirs = circumstances(run.metadata), circumstances(reference.metadata)
    for key in keys:
        if key not in ours | theirs:
            raise IncomparableError(f"--require-same {key}: neither record has that key. {suggest(key, ours | theirs)}")
        if ours.get(key) is None or ours.get(key) != theirs.get(key):
            raise IncomparableError(
                f"{key} must be known and the same, but it is {ours.get(key)!r} in {run.path} and "
                f"{theirs.get(key)!r} in {reference.path}. Make both runs alike, or drop --require-same {key}."
            )
    if "commit" in keys and ours.get("uncommitted") != theirs.get("uncommitted"):
        raise IncomparableError(
            f"{run.path} and {reference.path} have the same commit, but different uncommitted changes. "
            "Make both runs from the same tree, or drop --require-same commit."
        )


def circumstances(metadata: Metadata) -> dict[str, Any]:
    """The environment and provenance, less what differs between any two runs."""
    return {key: value for key, value in (metadata.environment | metadata.provenance).items() if key not in VOLATILE}
