"""Tell apart the weights of pipeline stages that use the same names, which no rank can know by itself."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

_WITH_NAMES = ("order", "use_order", "ties", "copies", "evidence")


def in_stage(name: str, stage: int) -> str:
    return f"stage{stage}.{name}"


def by_rank(headers: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """The new names. Left as they are, such weights would pass for replicas that differ."""
    held = [header.get("stages", {}) for header in headers]
    users = Counter(name for name, _ in {pair for stages in held for pair in stages.items()})
    return [{name: in_stage(name, stage) for name, stage in stages.items() if users[name] > 1} for stages in held]


def applied(line: dict[str, Any], new: Mapping[str, str]) -> dict[str, Any]:
    if not new:
        return line
    changed = {key: _renamed(line[key], new, with_keys=key != "evidence") for key in _WITH_NAMES if key in line}
    changed["layouts"] = {
        key: [[_box_name(name, new), *rest] for name, *rest in boxes] for key, boxes in line["layouts"].items()
    }
    return line | changed


def _box_name(name: str, new: Mapping[str, str]) -> str:
    """An optimizer's state is named after its weight, as in weight.exp_avg."""
    weight = name
    while weight and weight not in new:
        weight = weight.rpartition(".")[0]
    return new[weight] + name.removeprefix(weight) if weight else name


def _renamed(value: Any, new: Mapping[str, str], with_keys: bool = False) -> Any:
    if isinstance(value, dict):
        return {new.get(key, key) if with_keys else key: _renamed(item, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_renamed(item, new) for item in value]
    return new.get(value, value) if isinstance(value, str) else value
