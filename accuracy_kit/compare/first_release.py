"""Hold a run against a record of the first release as that release would have, so that its baselines stay good."""

import dataclasses
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.pairing import partners
from accuracy_kit.errors import IncomparableError
from accuracy_kit.records import digests, parts, store, token_steps
from accuracy_kit.records.schema import AMP_SCALE, FUSED_HEAD, SCHEMA, Metadata, Record

ADDED_SETTINGS: dict[str, Any] = {
    "allow_unseen": [],
    "require_kinds": [],
    "keep_plain_record": False,
    "components.norm": "native",
    "record.every": 1,
    "record.include": ["*"],
    "record.exclude": [],
    "record.per_rank": [],
    "record.activations": [],
}
"""What a profile that lacks these keys amounts to."""
_ADAPTERS = ("torch", "reference", "sharded state")
"""The adapters that name tensors as the first release did."""
_AS_SAVED = (
    "read a framework's checkpoints as they are saved, so padding and arguments, which can differ between equal runs, "
    "are compared too"
)
_BLESS_AGAIN = "If it is a baseline, bless a new run to compare all"


def is_first_release(metadata: Metadata) -> bool:
    return metadata.traits.is_training and metadata.adapter is None


def needs_plain_record(new: Metadata, old: Metadata) -> bool:
    has_other_names = new.adapter not in _ADAPTERS or new.traits.is_rearranged
    return is_first_release(old) and new.adapter is not None and has_other_names


def reconciled(run: Record, reference: Record) -> tuple[Record, Record, list[str]]:
    """Both sides, with the newer cut down to what the older could record, and notes on what that leaves out."""
    if is_first_release(reference.metadata) and run.metadata.adapter:
        ours, notes = _as_it_was(run, reference)
        return ours, reference, notes
    if is_first_release(run.metadata) and reference.metadata.adapter:
        theirs, notes = _as_it_was(reference, run)
        return run, theirs, notes
    if _was_read_otherwise(run, reference):
        return _as_saved(run, reference), reference, [_as_saved_note(reference)]
    if _was_read_otherwise(reference, run):
        return run, _as_saved(reference, run), [_as_saved_note(run)]
    return run, reference, []


def _was_read_otherwise(new: Record, old: Record) -> bool:
    return new.metadata.traits.is_rearranged and old.metadata.traits.may_lack_files and "checkpoint" in old.kinds


def _as_saved(new: Record, old: Record) -> Record:
    if new.as_saved:
        return new.as_saved()
    if new.metadata.traits.is_training:
        return _plain_record(new, old)
    raise IncomparableError(
        f"{old.path} is from a release that read this framework's checkpoints otherwise than {new.path} has them. "
        "Compare it with the checkpoint's own folder."
    )


def _as_saved_note(old: Record) -> str:
    return f"the release that made {old.path} {_AS_SAVED}. {_BLESS_AGAIN}"


def _as_it_was(new: Record, old: Record) -> tuple[Record, list[str]]:
    limits, rows = [], new.rows
    if needs_plain_record(new.metadata, old.metadata):
        plain = _plain_record(new, old)
        rows = plain.rows
        # DeepSpeed steps torch's optimizer once for each group, and each of those counted as a step.
        new = dataclasses.replace(new, metadata=dataclasses.replace(new.metadata, steps=plain.metadata.steps))
        if new.metadata.adapter not in _ADAPTERS:
            limits.append(f"had no adapter for {new.metadata.adapter}, so the rows are compared as it named them")
        if new.metadata.traits.is_rearranged:
            limits.append(_AS_SAVED)
            read = dataclasses.replace(new.metadata, companions=plain.metadata.companions, notes=plain.metadata.notes)
            new = dataclasses.replace(new, metadata=read)
    is_added = dataclasses.replace(new, rows=rows).is_of("compute_weight")
    if new.metadata.adapter != "reference" and is_added.any() and "compute_weight" not in old.kinds:
        rows = rows.filter(~is_added)
        limits.append("did not record compute weights, so they are not compared")
    is_fused = pc.and_(pc.equal(rows["kind"], "token_loss"), pc.starts_with(rows["name"], FUSED_HEAD))
    if pc.any(is_fused).as_py():
        rows = rows.filter(pc.invert(is_fused))
        limits.append("did not record the tokens' losses of a fused head, so they are not compared")
    if (scaled := _with_scaled_losses(rows, old.rows)) is not rows:
        rows = scaled
        limits.append("recorded losses with their loss scale, so they are compared and shown that way")
    _require_wide_tokens(dataclasses.replace(new, rows=rows), old)
    if (narrowed := _in_fp32(rows, old.rows)) is not rows:
        rows = narrowed
        limits.append("kept values in FP32, so their further bits are not compared")
    notes = [f"the release that made {old.path} {', and '.join(limits)}. {_BLESS_AGAIN}"] if limits else []
    return (dataclasses.replace(new, rows=rows) if limits else new), notes


def _plain_record(new: Record, old: Record) -> Record:
    path = new.path.parent / parts.PLAIN_FOLDER / store.FILE_NAME
    if not path.is_file():
        raise IncomparableError(
            f"{old.path} is from a release that names the tensors of this {new.metadata.adapter} run otherwise. "
            f"To check it as it was made, {path} is needed. Run again with --set keep_plain_record=true."
        )
    return store.read(path)


def _with_scaled_losses(rows: pa.Table, old: pa.Table) -> pa.Table:
    """Without the rows of the loss scale, and with it back in the losses that carried it."""
    is_scale = pc.and_(pc.equal(rows["kind"], "optimizer"), pc.starts_with(rows["name"], AMP_SCALE))
    if not pc.any(is_scale).as_py():
        return rows
    scales = defaultdict(list)
    for row in rows.filter(is_scale).to_pylist():
        scales[row["step"]].append(row["value"])
    rows = rows.filter(pc.invert(is_scale))
    places = np.flatnonzero(pc.equal(rows["kind"], "loss").to_numpy())
    losses, old = rows.take(places), old.filter(pc.field("kind") == "loss")
    before, scaled = old["value"].to_pylist(), []
    for row, partner in zip(losses.to_pylist(), partners(losses, old), strict=True):
        # A loss that the script recorded itself was never scaled, and is taken if it is the nearest.
        forms = [_rounded(row | {"value": row["value"] * scale}) for scale in (*scales[row["step"]], 1.0)]
        scaled.append(forms[0] if partner < 0 else min(forms, key=lambda form: abs(form["value"] - before[partner])))
    return _replaced(rows, places, scaled)


def _replaced(rows: pa.Table, places: np.ndarray, new: list[dict[str, Any]]) -> pa.Table:
    order = np.arange(len(rows))
    order[places] = len(rows) + np.arange(len(places))
    return pa.concat_tables([rows, pa.Table.from_pylist(new, SCHEMA)]).take(order)


def _require_wide_tokens(new: Record, old: Record) -> None:
    """A hash cannot be rounded to FP32 afterwards."""
    hashed = new.rows.filter(token_steps.are_hashed(new.rows))
    if set(pc.unique(hashed["dtype"]).to_pylist()) - {"float32"} and "token_loss" in old.kinds:
        raise IncomparableError(
            f"{old.path} is from a release that kept the tokens' losses in FP32, and {new.path} has only hashes of "
            f"wider ones. Make that run again with --set {token_steps.KEY}=all."
        )


def _in_fp32(rows: pa.Table, old: pa.Table) -> pa.Table:
    """With those exact values rounded which the old record has in FP32."""
    is_exact = rows["values"].is_valid().to_numpy() | rows["value"].is_valid().to_numpy()
    exact = np.flatnonzero(is_exact)
    wide = exact[rows["dtype"].take(exact).to_numpy() != "float32"]
    old = old.filter(old["values"].is_valid().to_numpy() | old["value"].is_valid().to_numpy())
    old = old.filter(old["dtype"].to_numpy() == "float32")
    places = wide[partners(rows.take(wide), old) >= 0]
    if not len(places):
        return rows
    return _replaced(rows, places, list(map(_rounded, rows.take(places).to_pylist())))


@np.errstate(over="ignore")
def _rounded(row: dict[str, Any]) -> dict[str, Any]:
    values = np.array(row["value"] if row["values"] is None else row["values"], "<f4")
    value = None if row["value"] is None else float(values)
    return row | {"dtype": "float32", "digest": digests.of_bytes(values.tobytes()), "value": value}
