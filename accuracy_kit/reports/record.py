"""Describe one record."""

import dataclasses
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.distance import step_losses
from accuracy_kit.compare.result import Finding
from accuracy_kit.compare.unseen import unseen_in
from accuracy_kit.records import token_steps
from accuracy_kit.records.kinds import KINDS
from accuracy_kit.records.schema import Metadata, Record
from accuracy_kit.reports import rollouts
from accuracy_kit.reports.comparison import finding_lines, place_of, unseen_lines, unstable_lines
from accuracy_kit.reports.layout import Section, count


class Review(NamedTuple):
    """What the checks say of a record."""

    findings: list[Finding]
    observations: list[dict[str, Any]]
    """Those of its metadata, each with a `message`."""
    notes: list[str]


def as_json(record: Record, review: Review) -> dict[str, Any]:
    metadata = dataclasses.asdict(record.metadata)
    metadata["traits"] = metadata.pop("details")
    return {
        "run": place_of(record),
        **metadata,
        "unseen": [gap._asdict() for gap in unseen_in(record)],
        "notes": [*record.metadata.notes, *review.notes],
        "observations": review.observations,
        "records": _kinds(record),
        "findings": [dataclasses.asdict(finding) for finding in review.findings],
        "rollouts": rollouts.as_json(record.metadata),
    }


def title_of(record: Record, is_faulty: bool) -> str:
    return f"{'FAULTY' if is_faulty else 'RECORDED'}  {place_of(record)}"


def heading_of(record: Record) -> str:
    """What the record is, whatever was found in it."""
    return f"{record.metadata.source.upper() if record.metadata.finished else 'UNFINISHED'}  {place_of(record)}"


def sections_of(record: Record, review: Review) -> list[Section]:
    return [*outcome(record, review), *details(record)]


def outcome(record: Record, review: Review) -> list[Section]:
    metadata, rows = record.metadata, record.of_kind("loss", columns=["step", "kind", "name", "rank", "value"])
    losses = (rows.filter(pc.field("name") == "loss") if metadata.holds == "curves" else rows)["value"].drop_null()
    if metadata.is_run and (whole := step_losses(rows)):
        losses = pa.array([loss.value for loss in whole.values()])
    size = f"{count(metadata.steps - metadata.first_step, 'step')} on {count(metadata.ranks, 'rank')}"
    resumed = f", resumed after step {metadata.first_step}" if metadata.first_step else ""
    records = count(record.size, "record")
    if metadata.is_run:
        first = ("Profile", [f"{metadata.name}: {size}{resumed}, {records}"])
    else:
        extent = [count(metadata.steps, "step") if record.knows_its_steps else size] if record.has_steps else []
        rounding = [] if metadata.decimals is None else [f"rounded to {metadata.decimals} decimals"]
        told = [f"read with{record.flags}"] * bool(record.flags)
        first = ("Source", [", ".join([metadata.description, *extent, records, *rounding]), *told, *metadata.notes])
    return [
        first,
        ("Unfinished", (metadata.failure or "").splitlines()),
        ("Loss", [f"{losses[0].as_py():.6g} -> {losses[-1].as_py():.6g}"] if len(losses) else []),
        ("Injected", [metadata.injected] if metadata.injected else []),
        ("Findings", finding_lines(review.findings) or ["none"]),
        ("Rollouts", rollouts.lines(metadata)),
        ("Unstable", unstable_lines(metadata.nondeterministic)),
        ("Note", review.notes),
        ("Unseen", unseen_lines(unseen_in(record))),
    ]


def details(record: Record) -> list[Section]:
    metadata = record.metadata
    tables = {name: table for name, table in metadata.profile.items() if isinstance(table, dict)}
    top = {key: value for key, value in metadata.profile.items() if key not in tables}
    return [
        ("Reason", (metadata.reason or "").splitlines()),
        ("Adapter", [metadata.adapter] if metadata.adapter else []),
        ("Floor", [f"measured from {metadata.reruns} reruns"] if metadata.reruns else []),
        ("Tokens", _kept_tokens(metadata)),
        ("Records", _pairs(_kinds(record))),
        ("Settings", [*_pairs(top), *(f"[{name}] {line}" for name, table in tables.items() for line in _pairs(table))]),
        ("Environment", _pairs(metadata.environment) if metadata.is_run else []),
        ("Provenance", _pairs(metadata.provenance)),
        ("Capabilities", _pairs(metadata.capabilities)),
    ]


def _kept_tokens(metadata: Metadata) -> list[str]:
    choice = token_steps.choice_of(metadata)
    if choice == "all":
        return []
    kept = [str(step) for step in choice if metadata.first_step < int(step) <= metadata.steps]
    if not kept:
        return ["their losses are hashed at every step"]
    return [f"their losses are kept at step{'s' * (len(kept) > 1)} {', '.join(kept)}, and hashed at any other"]


def _kinds(record: Record) -> dict[str, int]:
    found = record.kind_counts
    return {kind: found[kind] for kind in dict.fromkeys([*KINDS, *found]) if found[kind]}


def _pairs(values: dict[str, Any]) -> list[str]:
    pairs = [f"{key}={value}" for key, value in values.items() if value not in (None, [])]
    return [", ".join(pairs)] if pairs else []
