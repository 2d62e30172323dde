"""Read a profile, apply overrides, and explain what is wrong with either."""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import webencodings
from pydantic import ValidationError

from accuracy_kit.errors import ProfileError, suggest
from accuracy_kit.profile.settings import CommandProfile, Profile, Table
from accuracy_kit.records import limits, secrets


def load(path: Path | None, overrides: Mapping[str, Any]) -> Any:
    """Return a Profile, or a CommandProfile if it has a command. Without a path, the overrides are all there is."""
    settings = _parse(path) if path else {}
    for key, value in overrides.items():
        *tables, leaf = key.split(".")
        table = settings
        for name in tables:
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                raise ProfileError(f"{name} in {path} is {table!r}, not a table. Write it as [{name}].")
        table[leaf] = value
    form = CommandProfile if "command" in settings else Profile
    try:
        return form.model_validate(settings)
    except ValidationError as error:
        problems = (_describe(problem, path, overrides, form) for problem in error.errors())
        raise ProfileError("\n".join(problems)) from None


def _parse(path: Path) -> dict[str, Any]:
    """Parse the file exactly as it is, because any cleaning could change a string in it."""
    limits.require_size(path, limits.PROFILE_BYTES, "a profile")
    try:
        content, _ = webencodings.decode(path.read_bytes(), "utf-8", "strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ProfileError(
            f"{path} is not TOML: line {line} has the stray byte {error.object[error.start]:#x}. Save it as UTF-8."
        ) from None
    try:
        return tomllib.loads(content)
    except (ValueError, RecursionError) as error:
        remedy = "Correct the file. If it was pasted from a log, remove the prefixes, timestamps and colour codes."
        if "\0" in content:
            remedy = "It has NUL bytes, as UTF-16 without a byte-order mark does. Save it as UTF-8."
        raise ProfileError(f"{path} is not valid TOML: {error}. {remedy}") from None


def parse_overrides(assignments: Sequence[str], flag: str = "--set") -> dict[str, Any]:
    """Parse KEY=VALUE arguments. A value is read as TOML; text needs no quotes."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise ProfileError(f"{flag} {assignment} has no value. Write KEY=VALUE, as in optimizer.lr=0.001.")
        if key not in _KEYS:
            raise ProfileError(_unknown(key, flag))
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except (tomllib.TOMLDecodeError, RecursionError):
            value = text
        overrides[key] = text if _KEYS[key] in (str, str | None) and not isinstance(value, str) else value
    return overrides


def _describe(problem: Any, path: Path | None, overrides: Mapping[str, Any], form: type[Table]) -> str:
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    source = "the command line" if any(f"{given}.".startswith(f"{key}.") for given in overrides) else str(path)
    if problem["type"] == "extra_forbidden":
        if any(f"{known}.".startswith(f"{key}.") for known in _KEYS):
            kind, has = ("the reference training", "has") if form is CommandProfile else ("commands", "has no")
            return f"{key} (from {source}) is a setting for {kind}, and this profile {has} `command`. Remove it."
        return _unknown(key, source)
    expected = problem["msg"].replace("Input should", "it must")
    if problem["type"] == "model_type":
        expected = f"it must be a table, written as [{key}]"
    given = problem["input"]
    if key.startswith(("command", "resume")) and form is CommandProfile:
        given = secrets.line_without_secrets(given if isinstance(given, str) else repr(given))
    return f"{key} = {given!r} (from {source}) is not valid: {expected}."


def _unknown(key: str, source: str) -> str:
    table, _, leaf = key.rpartition(".")
    elsewhere = [known for known in _KEYS if known.rpartition(".")[2] == leaf]
    if elsewhere:
        return f"unknown key {key} in {source}. Did you mean {elsewhere[0]}?"
    siblings = [known for known in _KEYS if table and known.startswith(f"{table}.")]
    return f"unknown key {key} in {source}. {suggest(key, siblings or _KEYS)}"


def _leaves(table: type[Table], prefix: str = "") -> dict[str, Any]:
    leaves = {}
    for name, field in table.model_fields.items():
        if isinstance(field.default, Table):
            leaves.update(_leaves(type(field.default), f"{prefix}{name}."))
        else:
            leaves[prefix + name] = field.annotation
    return leaves


_KEYS = _leaves(CommandProfile) | _leaves(Profile)
