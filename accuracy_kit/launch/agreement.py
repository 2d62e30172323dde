"""What the hosts of one run must have in common, since its record describes them all as one."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from accuracy_kit.errors import listed
from accuracy_kit.launch.provenance import VOLATILE
from accuracy_kit.records import parts, redaction, secrets
from accuracy_kit.records.schema import Metadata, flattened

_FROM_GIT = ("commit", "dirty", "uncommitted")


def terms_of(plan: Metadata, flags: Mapping[str, object]) -> dict[str, Any]:
    facts = {key: value for key, value in plan.provenance.items() if key not in VOLATILE}
    return {**flags, **flattened(plan.profile), "the profile's name": plan.name, **facts}


def differences(first: Mapping[str, Any], own: Mapping[str, Any], node: int) -> list[str]:
    """Say how the terms of `node` differ from those of node 0."""
    # A host may have the code without its repository.
    unknown = () if first.get("commit") and own.get("commit") else _FROM_GIT
    found = []
    for key in {**first, **own}:
        if key == "command":
            found += _command_difference(first[key], own[key], node)
        elif key not in unknown and first.get(key) != own.get(key):
            found.append(f"{key} is {own.get(key)!r} there and {first.get(key)!r} on node 0")
    return found


def _command_difference(first: Sequence[str], own: Sequence[str], node: int) -> list[str]:
    """Each host may have a token of its own. What is said of a difference is shared."""
    pairs = itertools.zip_longest(*map(redaction.redacted_words, (first, own)))
    shared = itertools.zip_longest(*map(secrets.without_secrets, (own, first)))
    for index, ((expected, word), shown) in enumerate(zip(pairs, shared, strict=True), start=1):
        if expected is None or word is None or not _is_same_but_for_rank(expected, word, node):
            there, on_first = ("missing" if item is None else repr(item) for item in shown)
            return [f"word {index} of the command is {there} there and {on_first} on node 0"]
    return []


def _is_same_but_for_rank(first: str, own: str, node: int) -> bool:
    """A shell may have filled in the node's rank already, as in torchrun's --node-rank=$SLURM_NODEID."""
    pieces = itertools.zip_longest(re.split(r"(\d+)", first), re.split(r"(\d+)", own))
    return all(theirs == ours or (theirs, ours) == ("0", str(node)) for theirs, ours in pieces)


def mixed_environments(out: Path) -> str | None:
    """A record names one environment, and its baseline is kept under that. Portable ranks may run anywhere."""
    environments = {rank: parts.environment_of(out, rank) for rank in parts.ranks_present(out)}
    native = [(rank, own) for rank, own in environments.items() if own.get("key", "portable") != "portable"]
    for (rank, own), (next_rank, other) in itertools.pairwise(native):
        if own["key"] != other["key"]:
            keys = [key for key in own if key != "key" and own[key] != other.get(key)] or ["key"]
            facts = listed([f"{key} is {own[key]!r} and {other.get(key)!r}" for key in keys])
            return (
                f"ranks {rank} and {next_rank} ran in different environments ({facts}), and a record has only one. "
                'Use hosts that are alike, or numerics = "portable".'
            )
    return None
