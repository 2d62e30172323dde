"""Hold an engine's weights against the policy's, by content: which are there, from which step, and in which place."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch

from accuracy_kit.rollouts.lines import Edges
from accuracy_kit.rollouts.policy import CASTS, History, Weight

_NEARLY_ALL = 0.9
_LEAST_MOVED = 4

Places = dict[str, np.ndarray]
"""For each of the policy's weights, where its lines are among the engine's, or -1."""


@dataclass
class Sync:
    steps: dict[str, int] = field(default_factory=dict)
    """For each weight that was found, the latest step at which the policy had it so."""
    unmerged: list[str] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)
    spacing: float = 0.0
    """Of the narrowest format that a weight went through."""
    # An engine may rightly transform its weights, so these count only if the log-probabilities differ too.
    missing: list[str] = field(default_factory=list)
    misplaced: list[str] = field(default_factory=list)
    contradicted: list[str] = field(default_factory=list)
    """Those of the misplaced that the names rule out too, which is enough where the gap cannot be judged."""


class Engine:
    def __init__(self, edges: Edges) -> None:
        self.names, self.counts, self.sums = edges.names.tolist(), edges.counts, edges.sums
        self.starts = np.append(0, edges.counts.reshape(-1).cumsum())

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.sums, kind="stable")
        return self.sums[order], order

    def find(self, sums: np.ndarray) -> np.ndarray:
        """The first place of each among its lines, or -1."""
        values, order = self._sorted
        at = np.minimum(np.searchsorted(values, sums), len(values) - 1)
        return np.where(values[at] == sums, order[at], -1)

    def side_at(self, places: np.ndarray) -> np.ndarray:
        """Twice the number of the weight, and 1 more for its columns."""
        return np.searchsorted(self.starts, places, "right") - 1

    def namesakes(self, weights: dict[str, Weight]) -> dict[str, int]:
        """Those of the same shape whose name ends in the policy's, or the reverse. A name only says where to look."""
        whole, by_ending = defaultdict(list), defaultdict(list)
        for number, name in enumerate(self.names):
            whole[_endings(name)[0]].append(number)
            for ending in _endings(name):
                by_ending[ending].append(number)
        found = {}
        for name, weight in weights.items():
            endings = _endings(name)
            numbers = by_ending.get(endings[0]) or next((whole[own] for own in endings if own in whole), [])
            if len(numbers) == 1 and tuple(self.counts[numbers[0]]) == weight.counts:
                found[name] = numbers[0]
        claims = Counter(found.values())
        return {name: number for name, number in found.items() if claims[number] == 1}


def _endings(name: str) -> list[str]:
    words = [word for word in name.split(".") if word != "base_layer"]
    return [".".join(words[start:]) for start in range(len(words))]


class Comparison:
    """`known` has the places from earlier looks at this engine, which a merged LoRA no longer shows by itself."""

    def __init__(self, engine: Engine, history: History, known: Places) -> None:
        self._engine, self._history, self._known = engine, history, known
        self._now = history.states[max(history.states)]
        self._namesakes = engine.namesakes(self._now.weights)
        self._places: Places = {}
        self._sync = Sync()

    def result(self, order: Sequence[str]) -> Sync:
        """`order` has the policy's names in the model's order."""
        sync, loras = self._sync, self._now.loras
        places = {name: place for place, name in enumerate(order)}
        names = sorted(self._now.weights, key=lambda name: places.get(name, len(places)))
        for name in (name for name in names if name not in loras):
            self._judge(name)
        for name in (name for name in names if name in loras):
            if all(factor in self._places for factor in loras[name].factors):  # the engine applies them itself
                self._judge(name)
            else:
                self._judge_merged(name)
        self._known |= self._places
        self._note_order([name for name in names if name in self._places])
        return sync

    def _past(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps, and the sums by step, cast and line."""
        counts, states = self._now.weights[name].counts, sorted(self._history.states.items())
        alike = {step: own.sums for step, state in states if (own := state.weights.get(name)) and own.counts == counts}
        return np.array(list(alike)), np.stack(list(alike.values()))

    def _by_name(self, name: str) -> np.ndarray | None:
        weight, number = self._now.weights[name], self._namesakes.get(name)
        return None if number is None else self._engine.starts[2 * number + weight.axes] + weight.places

    @cached_property
    def _current(self) -> np.ndarray:
        return np.unique(np.concatenate([weight.sums.reshape(-1) for weight in self._now.weights.values()]))

    def _is_current(self, sums: np.ndarray) -> np.ndarray:
        return self._current[np.minimum(np.searchsorted(self._current, sums), len(self._current) - 1)] == sums

    def _search(self, sums: np.ndarray) -> np.ndarray:
        """The latest form of each line that the engine has. What is another weight's today is no old form of this."""
        found = self._engine.find(sums)
        found[:-1][self._is_current(sums[:-1]) & (sums[:-1] != sums[-1])] = -1
        found = found.reshape(-1, sums.shape[-1])[::-1]
        return found[(found >= 0).argmax(0), np.arange(found.shape[1])]

    def _judge(self, name: str) -> None:
        weight, (steps, sums) = self._now.weights[name], self._past(name)
        places = self._by_name(name)
        if places is None or (sums == self._engine.sums[places]).any((0, 1)).mean() < _NEARLY_ALL:
            places = self._search(sums)
        equal = (sums == self._engine.sums[places]) & (places >= 0)
        has = equal.any(1)
        sides = [weight.axes == axis for axis in np.unique(weight.axes)]
        if not (has.any(0) & (sums[-1, 0] != 0)).any() and not has.any(0).all():
            is_of_a_value_head = 1 in weight.counts
            self._sync.missing += [name] * (weight.has_corner and not is_of_a_value_head)
            return
        self._places[name] = places
        cast = CASTS[int(equal.any(0).sum(1).argmax())]
        self._sync.spacing = max(self._sync.spacing, torch.finfo(cast).eps)
        # An engine that rounds in its own way matches some lines of any step by chance.
        is_old = has.any(0) & ~has[-1]
        best = len(steps) - 1 - int(has[::-1, is_old].sum(1).argmax())
        is_sure = any(_is_a_stretch((has[best] | has[-1])[side]) and is_old[side].any() for side in sides)
        self._sync.steps[name] = int(steps[best if is_sure else -1])
        if name in self._namesakes and max(has.any(0)[side].mean() for side in sides) < _NEARLY_ALL:
            self._sync.missing.append(name)

    def _judge_merged(self, name: str) -> None:
        sync, lora, (steps, sums) = self._sync, self._now.loras[name], self._past(name)
        sync.missing = [other for other in sync.missing if other not in lora.factors]
        for factor in lora.factors:  # a factor that is still zero is found in any zeros
            sync.steps.pop(factor, None), self._places.pop(factor, None)
        places = self._known.get(name, self._by_name(name))
        if places is None and len(lora.updates):
            places = self._search(np.stack([sums[-1], lora.merged]))
        if places is None or not len(lora.updates) or (places >= 0).sum() < _LEAST_MOVED:
            sync.unjudged.append(name)
            return
        self._places[name], is_found = places, places >= 0
        added = self._engine.sums[places[is_found]] - sums[-1][:, is_found]
        cast = int(np.square(added).sum(1).argmin())
        past = [own if (own := self._history.states[step].loras.get(name)) else lora for step in steps.tolist()]
        if not added[cast].any():
            is_visible = [(own.merged[cast] != sums[-1, cast])[is_found].sum() >= _LEAST_MOVED for own in past]
            sync.unmerged += [name] * int(is_visible[-1])
            sync.steps[name] = int(max(steps[~np.array(is_visible)], default=steps[0] - 1))
            return
        left = np.array([_left_of(added[cast], own.updates[:, is_found], lora.scale) for own in past])
        is_best = left <= 4 * left.min()
        sync.steps[name] = int(steps[-1] if is_best[-1] else steps[left == left.min()][-1])
        if left.min() > np.square(added[cast]).sum() / 8 and left.min() > np.square(sums[-1, 0]).sum() * 2.0**-14:
            sync.missing.append(name)

    def _note_order(self, names: list[str]) -> None:
        engine, members = self._engine, defaultdict(list)
        for name in names:
            weight, places, by_name = self._now.weights[name], self._places[name], self._by_name(name)
            is_distinct = len(np.unique(weight.sums[-1])) > len(weight.axes) / 2
            if not is_distinct or (by_name is not None and (places == by_name).mean() >= _NEARLY_ALL):
                continue
            axis = int((places[weight.axes == 1] >= 0).sum() > 2 * (places[weight.axes == 0] >= 0).sum())
            found = places[(weight.axes == axis) & (places >= 0)]
            side = int(np.bincount(engine.side_at(found)).argmax())
            owners = list(dict.fromkeys(engine.side_at(found).tolist()))
            if name not in self._namesakes and len(owners) < 8 and owners != sorted(owners):
                parts = [engine.names[owner // 2] for owner in owners]
                self._misplace(f"the parts of {name} lie in the engine's {_briefly(parts)} in this order", name, parts)
            found, where = found[engine.side_at(found) == side], engine.names[side // 2]
            if self._namesakes.get(name, side // 2) != side // 2:
                self._sync.misplaced.append(f"{name} lies in the engine's {where}")
                self._sync.contradicted += self._sync.misplaced[-1:]
            elif name in self._namesakes and side % 2 != axis:
                self._sync.misplaced.append(f"{name} is transposed")
            elif (np.diff(found) < 0).any():
                self._sync.misplaced.append(f"the rows of {name} lie in another order in the engine's {where}")
            members[side].append((int(found.min()), int(found.max()), name))
        for side, held in members.items():
            laid, where = sorted(held), engine.names[side // 2]
            parts = [name for _, _, name in laid]
            if laid != held:
                self._misplace(f"the engine's {where} holds {_briefly(parts)} in this order", where, parts)
            elif any(one[1] > other[0] for one, other in pairwise(laid)):
                self._sync.misplaced.append(f"the engine's {where} interleaves {_briefly(parts)}")

    def _misplace(self, told: str, fused: str, parts: list[str]) -> None:
        letters = [re.search(r"(?:^|[._]w?)([qkv])(?:uery|ey|alue)?(?:_proj)?\.\w+$", name) for name in parts]
        order = "".join(letter[1] for letter in letters if letter)
        self._sync.misplaced.append(told)
        self._sync.contradicted += [told] * ("qkv" in fused.lower() and list(order) != sorted(order, key="qkv".index))


def _is_a_stretch(is_found: np.ndarray) -> bool:
    """Whether nearly all lines were found, of the whole weight or of a shard of it."""
    places = np.flatnonzero(is_found)
    return len(places) >= min(_LEAST_MOVED, len(is_found)) and len(places) >= _NEARLY_ALL * int(np.ptp(places) + 1)


def _left_of(added: np.ndarray, updates: np.ndarray, scale: float | None) -> float:
    """The squares that remain once the best of a LoRA's products is taken off."""
    scales = scale or updates @ added / np.maximum(np.square(updates).sum(1), 1e-300)
    return float(np.square(added - updates * np.reshape(scales, (-1, 1))).sum(1).min())


def _briefly(names: list[str]) -> str:
    return ", ".join(".".join(name.split(".")[-2:]) for name in names[:4])
