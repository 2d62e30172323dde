"""What a training computed, or probably did, that its record lacks."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow.compute as pc

from accuracy_kit.compare.coverage import Coverage
from accuracy_kit.compare.scope import Scope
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
    if metadata.is_run and not metadata.adapter:
        names = pc.unique(record.of_kind("weight", columns=["name"])["name"]).to_pylist()
        if nameless := [name for name in names if re.fullmatch(r"parameter\.\d+", name)]:
            reasons["names"] = f"the tensors {listed(nameless)} have no names. Make the run again with this release"
    return [Unseen(*item) for item in reasons.items()]


def unseen_between(run: Record, reference: Record, scope: Scope, coverage: Coverage) -> list[Unseen]:
    """Against another tool's file, or with --only, no more than certain rows is asked about."""
    unseen = unseen_in(run)
    own = {gap.kind for gap in unseen}
    unseen += [Unseen(kind, f"in the reference, {reason}") for kind, reason in unseen_in(reference) if kind not in own]
    at_stake = {*(scope.only or HIDING)} if run.metadata.is_run and reference.metadata.is_run else set()
    for kind, reason in refused(unseen, run, scope.allow_unseen):
        if kind in HIDING and kind in {"framework", *at_stake}:
            coverage.doubt(f"Unseen {kind}: {reason}", f"To go without it, give `compare` --allow-unseen {kind}")
    if "saved" in at_stake and _are_exchanged(run.metadata.saved_as, reference.metadata.saved_as):
        remedy = "Give `compare` the two folders of saved files, or leave the saves out with --only"
        coverage.doubt("the runs saved their tensors under one another's file names", remedy)
    return unseen


def _are_exchanged(ours: list[str], theirs: list[str]) -> bool:
    """A file's name may hold the time, so only those count that both runs have."""
    common = set(ours) & set(theirs)
    return len(ours) == len(theirs) and any(a != b and {a, b} <= common for a, b in zip(ours, theirs, strict=True))


def refused(gaps: Sequence[Unseen], run: Record, allowed: Sequence[str] = ()) -> list[Unseen]:
    return [gap for gap in gaps if gap.kind not in (*allowed, *run.metadata.profile.get("allow_unseen", ()))]
