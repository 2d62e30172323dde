"""Read the settings that are saved with weights: configs, a Trainer's files and Lightning's hyperparameters."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from accuracy_kit.errors import RecordError
from accuracy_kit.readers.checkpoints.pickles import Foreign, PickledArray
from accuracy_kit.readers.checkpoints.stored import Text, leaves
from accuracy_kit.records import entry_names, limits
from accuracy_kit.records.tensor_data import History

_PLACE_KEY = re.compile(r"(^|_)(path|dir|file)$")
_DATA_MAP = re.compile(r"(_pattern|2id|_map)\.$")  # its keys are names of modules or labels, and none is private
_LOADING_KEYS = ("is_local", "local_files_only")
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


def of_config(settings: dict[str, Any], uncounted: dict[str, str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Leave out what differs between equal saves: the order of sets, and versions and paths, which `uncounted` gets."""
    for key, value in settings.items():
        if key.startswith("_") and _DATA_MAP.search(prefix):
            yield key, Text(json.dumps(value))
            continue
        if key.startswith("_") or (isinstance(value, str) and (_is_version(key, value) or _is_place(key, value))):
            uncounted[prefix + key] = value if isinstance(value, str) else json.dumps(value)
            continue
        if value is None or key in _LOADING_KEYS:
            continue
        if isinstance(value, str) and _PLACE_KEY.search(key):  # a choice, such as scan_dir = "forward"
            value = Text(value)
        elif isinstance(value, dict):
            value = dict(of_config(value, uncounted, f"{prefix}{key}."))
        elif isinstance(value, list) and key.endswith("_modules"):  # PEFT keeps them in sets
            value = sorted(value, key=repr)
        elif isinstance(value, float) and value.is_integer():
            value = int(value)
        yield key, value


def _is_version(key: str, value: str) -> bool:
    return key.endswith("_version") and bool(re.match(r"\d+\.\d+\.", value))


def _is_place(key: str, value: str) -> bool:
    is_known = re.fullmatch(rf"{entry_names.OUTPUT_KEYS}|cache_dir|\w*name_or_path", key)
    return bool(_PLACE_KEY.search(key) and (is_known or not re.fullmatch(r"[\w-]+|[-+.\de]*\d", value)))


def of_trainer_state(state: dict[str, Any]) -> list[tuple[str, Any]]:
    """Each metric of the log is one entry, since a long training logs more values than a baseline should have rows."""
    logged = defaultdict(list)
    for line in state.pop("log_history", ()):
        for metric in line.keys() - {"step"}:
            logged[metric].append((line.get("step"), line[metric]))
    histories = [(f"log_history.{metric}", History(tuple(logged[metric]))) for metric in sorted(logged)]
    return [*_without_nulls(state), *histories]


def of_arguments(arguments: Any) -> list[tuple[str, Any]]:
    """Return the entries of a pickled TrainingArguments, less the private attributes that cache its devices."""
    return [entry for entry in _without_nulls(_unwrapped(arguments, set())) if not entry[0].startswith("_")]


def _without_nulls(settings: Any) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in leaves("", settings, {}) if value is not None]


def text_of_hyperparameters(checkpoint: Any, seen: set[int]) -> list[tuple[str, Text]]:
    """Return it also where objects hold it, such as OmegaConf's and enumerations. `seen` gets the ids of those."""
    saved = {key: checkpoint[key] for key in _HYPERPARAMETERS if isinstance(checkpoint, dict) and key in checkpoint}
    return [(name, Text(value)) for name, value in leaves("", _unwrapped(saved, seen), {}) if isinstance(value, str)]


def _unwrapped(value: Any, seen: set[int], depth: int = 0) -> Any:
    """Replace the stand-ins for objects by the plain data that they were given."""
    if depth > limits.NESTING:
        raise RecordError(f"the settings are nested more than {limits.NESTING} deep. Flatten them.")
    if isinstance(value, Mapping):
        return {key: _unwrapped(item, seen, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_unwrapped(item, seen, depth + 1) for item in value]
    if not isinstance(value, Foreign) or isinstance(value, PickledArray):
        return value
    is_repeated = id(value) in seen
    seen.add(id(value))
    if value.state is None and not value.contents and value.arguments:
        if value.origin.startswith("pathlib."):
            return str(PurePosixPath(*map(str, value.arguments)))
        return _unwrapped(value.arguments[0] if len(value.arguments) == 1 else value.arguments, seen, depth + 1)
    if is_repeated:  # objects often point back at their owners
        return None
    return _unwrapped(_data_of(value), seen, depth + 1)


def _data_of(value: Foreign) -> Any:
    attributes = value.state if isinstance(value.state, dict) else {"__state__": value.state}
    if not value.origin.startswith("omegaconf."):
        return {"__class__": Text(value.origin), "__arguments__": value.arguments, **attributes, **value.contents}
    content = attributes.get("_content", attributes.get("_val"))
    # A part of a config is pickled with the whole, from which it may take values by interpolation.
    return {**content, "_parent": attributes.get("_parent")} if isinstance(content, dict) else content
