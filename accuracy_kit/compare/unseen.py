"""What a training computed, or probably did, that its record lacks."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow.compute as pc

from accuracy_kit.errors import listed
from accuracy_kit.records.schema import Record

_MISSING = {
    "input": "no input was seen, as when the forward pass is compiled whole or calls no module. "
    'Record it with Recorder.record(name, tensor, kind="input")',
    "compute_weight": "the weights that the forward pass computed on were not seen, so stale ones would go unnamed. "
    "Have an accuracy_kit.Adapter give them",
    "loss": "backward was never called on a scalar, so no loss was seen. Record it with Recorder.record_loss",
    "grad": "no gradient was seen. Lower `record.every`, or have an accuracy_kit.Adapter give them",
}
_BEFORE_ADAPTERS = (
    "the release that recorded it did not look at the weights that the forward pass computed on. "
    "Make the run again and, for a baseline, bless it"
)

HIDING = ("copy", "evaluation", "framework", "saved")
"""A difference in one of these may show in no recorded row. One in any other part reaches the weights."""


class Unseen(NamedTuple):
    kind: str
    reason: str
    """The cause, and then the remedy."""


def unseen_in(record: Record) -> list[Unseen]:
    """Another tool's file claims no more than it holds, so only what its reader noted counts."""
    metadata = record.metadata
    reasons = {gap["kind"]: gap["reason"] for gap in metadata.unseen}
    if metadata.is_run and metadata.steps > metadata.first_step:
        usual = _MISSING if metadata.adapter else _MISSING | {"compute_weight": _BEFORE_ADAPTERS}
        reasons = {kind: reason for kind, reason in usual.items() if kind not in record.kinds} | reasons
    if metadata.is_run and not metadata.adapter and (nameless := _nameless(record)):
        reasons["names"] = f"the tensors {listed(nameless)} have no names. Make the run again with this release"
    return [Unseen(*item) for item in reasons.items()]


def unseen_between(run: Record, reference: Record) -> list[Unseen]:
    ours = unseen_in(run)
    theirs = (gap for gap in unseen_in(reference) if gap.kind not in {own.kind for own in ours})
    return [*ours, *(Unseen(kind, f"in the reference, {reason}") for kind, reason in theirs)]


def refused(gaps: Sequence[Unseen], run: Record, allowed: Sequence[str] = ()) -> list[Unseen]:
    return [gap for gap in gaps if gap.kind not in (*allowed, *run.metadata.profile.get("allow_unseen", ()))]


def _nameless(record: Record) -> list[str]:
    names = pc.unique(record.of_kind("weight", columns=["name"])["name"]).to_pylist()
    return [name for name in names if re.fullmatch(r"parameter\.\d+", name)]
