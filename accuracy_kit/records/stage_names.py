"""Tell apart the weights of pipeline stages that use the same names, which no rank can know by itself."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

_WITH_NAMES = ("order", "use_order", "ties", "copies")


def in_stage(name: str, stage: int) -> str:
    return f"stage{stage}.{name}"


class StageNames:
    """Left as they are, such weights would pass for replicas that differ."""

    def __init__(self, headers: Sequence[Mapping[str, Any]]) -> None:
        held = [header.get("stages", {}) for header in headers]
        users = defaultdict(set)
        for stages in held:
            for name, stage in stages.items():
                users[name].add(stage)
        self._new = [
            {name: in_stage(name, stage) for name, stage in stages.items() if len(users[name]) > 1} for stages in held
        ]

    def applied(self, lines: tuple[dict[str, Any], ...]) -> tuple[dict[str, Any], ...]:
        """`lines` has one for each rank."""
        return tuple(_line(line, new) if new else line for line, new in zip(lines, self._new, strict=True))


def _line(line: dict[str, Any], new: Mapping[str, str]) -> dict[str, Any]:
    changed = {key: _renamed(line[key], new) for key in _WITH_NAMES if key in line}
    changed["layouts"] = {
        key: [[_box_name(name, new), *rest] for name, *rest in boxes] for key, boxes in line["layouts"].items()
    }
    if "evidence" in line:
        changed["evidence"] = {topic: _in_lists(entries, new) for topic, entries in line["evidence"].items()}
    return line | changed


def _box_name(name: str, new: Mapping[str, str]) -> str:
    """An optimizer's state is named after its weight, as in weight.exp_avg."""
    weight = name
    while weight and weight not in new:
        weight = weight.rpartition(".")[0]
    return new[weight] + name.removeprefix(weight) if weight else name


def _renamed(names: Any, new: Mapping[str, str]) -> Any:
    if isinstance(names, dict):
        return {new.get(name, name): _in_lists(value, new) for name, value in names.items()}
    return _in_lists(names, new)


def _in_lists(value: Any, new: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _in_lists(item, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_in_lists(item, new) for item in value]
    return new.get(value, value) if isinstance(value, str) else value
