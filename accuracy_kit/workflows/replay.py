"""Turn a record's metadata back into a trial. A record may come from anywhere, so what it would run needs consent."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from accuracy_kit.errors import AccuracyKitError, ProfileError, RecordError
from accuracy_kit.launch import search_paths
from accuracy_kit.launch.provenance import SEARCH_PATHS, VARIABLES
from accuracy_kit.profile import files, loading
from accuracy_kit.records import local_commands, secrets
from accuracy_kit.records.schema import Record, flattened
from accuracy_kit.workflows import revisions
from accuracy_kit.workflows.own_commands import CODE_KEYS
from accuracy_kit.workflows.trials import Trial

_INTERPRETER = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed")
_SET_BY_LAUNCHER = ("PYTHONHASHSEED", "CUBLAS_WORKSPACE_CONFIG")


def profile_of(run: Record, given: str | None) -> Path | None:
    """The project's own file for the run. The record's word alone makes no file the project's."""
    if given:
        return files.find(given)
    stored = Path(str(run.metadata.provenance.get("profile_file")))
    if stored.suffix == ".toml" and stored.is_file() and (stored.parent == Path() or _is_tracked(stored)):
        return stored
    known = files.available().get(run.metadata.name)
    is_command = "command" in run.metadata.profile
    if known and is_command == hasattr(loading.load(known, {}), "command"):
        return known
    if is_command:
        return None
    raise ProfileError(f"the profile {run.metadata.name} of {run.path} is not here. Give its file with --profile.")


def _is_tracked(file: Path) -> bool:
    try:
        return bool(revisions.git(Path.cwd(), "--literal-pathspecs", "ls-files", "--", file))
    except AccuracyKitError:
        return False


def trial_of(record: Record, file: Path | None, other: Record) -> Trial:
    """With the settings, device, variables and interpreter that it had. `other` may have the words that it hides."""
    metadata = record.metadata
    if not metadata.was_launched:
        raise RecordError(
            f"{record.path} was not made by `accuracy-kit run`, so it cannot be run again. Give such a run."
        )
    if len(hosts := metadata.provenance.get("hosts", ())) > 1:
        raise RecordError(
            f"{record.path} was made on {len(hosts)} hosts, and trials run on one. Make the run again on one host."
        )
    is_command, local = "command" in metadata.profile, _settings(file)
    known = [*secrets.commands_of(local_commands.whole_profile(other)), local.get("command", [])]
    profile = secrets.with_commands(local_commands.whole_profile(record), lambda words: secrets.restored(words, *known))
    overrides = {
        key: value
        for key, value in flattened(profile).items()
        # A path in a profile starts at its folder, so it is not repeated on the command line.
        if value is not None and (value != local.get(key) or key not in ("data.path", "resume"))
    }
    device = "cpu" if is_command or metadata.environment.get("device") == "cpu" else "cuda"
    variables = {name: metadata.provenance.get(name) for name in VARIABLES}
    variables |= {name: str(metadata.provenance[name]) for name in _SET_BY_LAUNCHER if name in metadata.provenance}
    trial = Trial(file, overrides, device, metadata.injected, variables)
    if paths := search_paths.recall(metadata.provenance.get(SEARCH_PATHS)):
        return replace(trial, variables=variables | paths.variables, interpreter=paths.interpreter)
    return trial


def require_command(trial: Trial, record: Record) -> None:
    if not trial.has_its_command:
        raise RecordError(
            f"{record.path} hides words of its command, which might be secrets, and has no {local_commands.FILE_NAME} "
            "of its own beside it. Give a profile with that command as --profile, or make the run again here."
        )


def in_environment_of(trial: Trial, other: Trial) -> Trial:
    """The interpreter that a command names is part of its environment, as is all that leads up to it."""
    ours, theirs = (list(side.overrides.get("command", ())) for side in (trial, other))
    if (start := _past_interpreter(ours)) and (end := _past_interpreter(theirs)):
        is_alike = len({Path(word).name.rstrip("0123456789.") for word in (ours[start - 1], theirs[end - 1])}) == 1
        trial = trial.with_settings(command=[*theirs[:end], *ours[start:]]) if is_alike else trial
    return replace(trial, device=other.device, variables=other.variables, interpreter=other.interpreter)


def _past_interpreter(command: list[str]) -> int:
    """0 if it names none."""
    is_program = (not word.startswith("-") and _INTERPRETER.fullmatch(Path(word).name) for word in command)
    return next((place for place, found in enumerate(is_program, 1) if found), 0)


def foreign_code(trial: Trial) -> dict[str, Any]:
    """The commands and imports that the trial has from its record, and not from the project's profile."""
    local, given = _settings(trial.file), trial.overrides.items()
    return {key: value for key, value in given if key.startswith(CODE_KEYS) and value and value != local.get(key)}


def _settings(file: Path | None) -> dict[str, Any]:
    return flattened(loading.load(file, {}).model_dump()) if file else {}
