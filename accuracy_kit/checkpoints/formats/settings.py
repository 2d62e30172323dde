"""Read the settings that are saved with weights: configs, and a Trainer's own files."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from accuracy_kit.checkpoints.source import History
from accuracy_kit.checkpoints.stored import Entries, entries_of, unwrapped

_SETS = ("target_modules", "exclude_modules", "target_parameters")  # PEFT writes them in any order


def of_config(settings: dict[str, Any]) -> Entries:
    return list(_entries("", _steady(settings, "peft_type" in settings)))


def _steady(settings: dict[str, Any], is_peft: bool) -> dict[str, Any]:
    """Undo what differs between equal saves: the order of sets, and 8.0 for 8."""
    steady = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            value = _steady(value, is_peft)
        elif isinstance(value, list) and (key in _SETS or (is_peft and key.endswith("_modules"))):
            value = sorted(value, key=repr)
        elif isinstance(value, float) and value.is_integer():
            value = int(value)
        steady[key] = value
    return steady


def of_trainer_state(state: dict[str, Any]) -> Entries:
    """Each metric of the log is one entry, since a long training logs more values than a baseline should have rows."""
    logged = defaultdict(list)
    for line in state.pop("log_history", ()):
        for metric in line.keys() - {"step"}:
            logged[metric].append((line.get("step"), line[metric]))
    histories = [(f"log_history.{metric}", History(tuple(logged[metric]))) for metric in sorted(logged)]
    return [*_entries("", state), *histories]


def of_arguments(arguments: Any) -> Entries:
    """Return the entries of a pickled TrainingArguments."""
    return list(_entries("", unwrapped(arguments, set())))


def _entries(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A null or an empty list is a setting too, since a missing key means the default."""
    if not isinstance(value, Mapping | list):
        yield from entries_of(name, value)
    elif name and not value:
        yield name, value
    else:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _entries(f"{name}.{key}" if name else str(key), item)
