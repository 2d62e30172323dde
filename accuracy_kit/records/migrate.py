"""Bring what an earlier release stored to today's form, as it is loaded. The file itself is never changed."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any

import pyarrow as pa

from accuracy_kit.records.kinds import KINDS

_OF_RECORDING = {"every": 1, "include": ["*"], "exclude": [], "per_rank": [], "activations": []}
_KINDS_OF_FORMAT_3 = ["evaluation", "saved", "exit_weight"]
_SCALARS = ["loss", "grad", "grad_norm", "lr", "buffer", "param_norm"]
_TRAITS_OF_FORMAT_1: dict[str, dict[str, Any]] = {
    "run": {},
    "checkpoint": {"description": "a checkpoint", "kinds": ["checkpoint"], "has_steps": False},
    "log": {"description": "an alignment log", "kinds": ["token_loss", "loss"], "counts_by_position": True},
    "golden": {"description": "a file of golden values", "kinds": _SCALARS, "is_printed": True, "declares_end": True},
    "losses": {"description": "a file of losses", "kinds": ["loss"], "is_printed": True},
}
METRICS_BY_FORM = {
    "losses": ["loss"],
    "nanogpt": ["loss", "eval_loss", "eval_train_loss"],
    "torchtitan": ["loss", "grad_norm", "eval_loss"],
    "megatron": ["*loss*", "grad_norm", "group.0"],
    # These hold the metrics that their author picked from a log, by name.
    "golden": ["loss"],
    "pattern": ["loss"],
}


class Unread(StrEnum):
    """The parts of checkpoints and logs that some release passed over."""

    subfolders = "subfolders, second copies and other libraries' files"
    trainer_files = "a Trainer's own files"
    roots = "the rest of a framework's root"
    documents = "text files, vocabularies and logs"
    settings = "paths, nulls, private keys and frameworks' settings"
    objects = "the text in pickled objects"
    metrics = "results that are named like timings"
    saves = "saved numbers, Megatron's sharded saves, and what compiled functions evaluate"
    fields = "Megatron's validations and unknown fields"


def metadata(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """A record that was blessed again by a later release still says which format its rows were made in."""
    if "holds" in stored:
        return stored
    stored = stored if "made_in_format" in stored else _in_format_3(stored)
    traits = stored["traits"]
    marks = {"is_printed": "curves", "counts_by_position": "token_losses", "kinds": "checkpoint"}
    holds = next((holds for mark, holds in marks.items() if traits.get(mark) not in (None, False)), "run")
    details = _logbook(traits, stored.get("form")) if holds == "curves" else traits
    stored = {**stored, "unread": [*stored.get("unread", ()), *[Unread.saves] * (holds == "run")]}
    return {**stored, "holds": holds, "description": traits.get("description", "a run"), "details": details}


def with_later_kinds(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    known = stored.get("known_kinds") or [kind for kind in KINDS if kind != "rollout"]
    later = [kind for kind in KINDS if kind not in known and stored["holds"] == "run"]
    return {**stored, "later_kinds": [*stored.get("later_kinds", ()), *later], "known_kinds": list(KINDS)}


def _logbook(traits: Mapping[str, Any], form: str | None) -> dict[str, Any]:
    """What its writer does and what its user said were kept together with a log's own steps."""
    log = traits.get("logging") or {}
    writer = {
        **{key: value for key, value in traits.items() if key in ("kinds", "metrics")},
        **log,
        "is_freeform": bool(log),
        "counts_from": 1 if log.get("has_known_origin", True) else None,
        "next_rate": form == "megatron" or "global_step/max_steps" in traits.get("counters", ()) or None,
    }
    spacing = "stated" if form == "megatron" else "even"
    return {"writer": writer, "options": {"pattern": log.get("pattern")}, "spacing": spacing, **traits, **log}


def _in_format_3(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    traits = stored.get("traits") or _TRAITS_OF_FORMAT_1[stored.get("form", "run")]
    origin = 1 if "traits" not in stored or traits.get("may_lack_files") else 2
    profile = {key: value for key, value in stored.get("profile", {}).items() if key != "keep_plain_record"}
    later_kinds = []
    if traits.get("kinds") is None:
        later_kinds = _KINDS_OF_FORMAT_3 + ["compute_weight"] * (origin == 1 and "parallel" not in profile)
        profile = _with_defaults(profile) if origin == 1 else profile
    traits = {**traits, "metrics": METRICS_BY_FORM.get(stored.get("form", "run"))}
    derived = {"made_in_format": origin, "later_kinds": later_kinds, "unread": _unread(stored, traits, origin)}
    return {**stored, **derived, "traits": traits, "profile": profile}


def _unread(stored: Mapping[str, Any], traits: Mapping[str, Any], origin: int) -> list[str]:
    if traits.get("is_printed"):
        return [Unread.metrics, *[Unread.fields] * (stored.get("form") == "megatron")]
    # Format 2 left a note wherever it met an object.
    had_objects = origin == 1 or any(note.startswith("the text in objects") for note in stored.get("notes", ()))
    return [
        *(Unread.roots, Unread.documents, Unread.settings),
        *[Unread.objects] * had_objects,
        *[Unread.trainer_files] * (not traits.get("has_all_settings")),
        *[Unread.subfolders] * (origin == 1),
    ]


def _with_defaults(profile: dict[str, Any]) -> dict[str, Any]:
    added: dict[str, Any] = {"allow_unseen": [], "require_kinds": []} if "seed" in profile else {}
    if "command" in profile:
        added["components"] = {"norm": "native"}
    return added | profile | {"record": _OF_RECORDING | profile.get("record", {})}


def rows(stored: pa.Table, schema: pa.Schema) -> pa.Table:
    """Later columns are empty."""
    for added in list(schema)[stored.num_columns :]:
        stored = stored.append_column(added, pa.nulls(len(stored), added.type))
    return stored
