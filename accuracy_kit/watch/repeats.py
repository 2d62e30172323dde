"""Learn which results of a step repeat, and find the first that no longer does."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from accuracy_kit.watch.accounts import Origin
from accuracy_kit.watch.replay.flow import Operation, suspects
from accuracy_kit.watch.replay.passes import Replay
from accuracy_kit.watch.replay.probes import GRADIENT, LOSS, OUTPUT, SAVED, Key, is_confined
from accuracy_kit.watch.replay.tape import Pass

_Place = tuple[int, Key]
"""The number of a module's call within its pass, and a result of it."""
_Sums = dict[_Place, np.ndarray]
_LOSS, _WITNESS = "loss", "witness"
_CLOSE, _FAR = {_LOSS: 1e-3, _WITNESS: 0.05}, {_LOSS: 0.05, _WITNESS: 0.5}
_WITH_ATOMICS = (
    *("attention_backward", "convolution_backward", "index_add", "index_put", "index_copy", "index_reduce", "scatter"),
    *("put_", "pool2d_backward", "pool3d_backward", "pool2d_with_indices_backward", "pool3d_with_indices_backward"),
    *("upsample", "embedding_bag", "cumsum", "ctc_loss", "grid_sampler", "nll_loss2d", "bincount", "histc", "pad1d"),
    *("pad2d", "pad3d", "rnn", "Compiled"),
)
_MOST_NAMED, _MOST_FORMS, _MOST_KNOWN = 3, 32, 1 << 17


def _flat(sums: Sequence[dict[Key, np.ndarray]]) -> _Sums:
    return {(number, key): value for number, own in enumerate(sums) for key, value in own.items()}


class Comparison:
    """Of a real pass with its first replay."""

    def __init__(self, taped: Pass, replay: Replay, idle: Collection[Key]) -> None:
        self.taped, self.replay = taped, replay
        probes = [*(call.probes for call in taped.calls if call.is_module), taped.probes]
        self.real, again = _flat([item.on_host() if item else {} for item in probes]), _flat(replay.sums)
        # Where one side has further nodes of some name, the numbers of those do not correspond.
        ours, theirs = (Counter((at, key.kind, key.name) for at, key in side) for side in (self.real, again))
        self.odd = {name[1:] for name in ours.keys() | theirs.keys() if ours[name] != theirs[name]}
        self.unrepeated = [name[1:] for name in ours - theirs if name[1] == GRADIENT]
        self.shared = [place for place in self.real if place in again and place[1][:2] not in self.odd]
        self.differing = [place for place in self.shared if not np.array_equal(self.real[place], again[place])]
        self.leave_out(idle)
        self.gaps = {_LOSS: _gap(taped.loss, replay.loss), _WITNESS: _gap(taped.witness, replay.witness)}
        self.is_far = (self.gaps[_LOSS] or 0) > _FAR[_LOSS]

    def leave_out(self, keys: Collection[Key]) -> None:
        self.shared = [place for place in self.shared if place[1] not in keys]
        self.differing = [place for place in self.differing if place[1] not in keys]


def _gap(one: torch.Tensor | float | None, other: torch.Tensor | float | None) -> float | None:
    if one is None or other is None:
        return None
    one, other = float(one), float(other)
    if not (math.isfinite(one) and math.isfinite(other)):
        return float(math.isfinite(one) != math.isfinite(other))
    return abs(one - other) / (max(abs(one), abs(other)) or 1)


class Repeats:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._steady: set[Key | str] = set()
        self._loose: set[tuple[Any, ...]] = set()
        """Those that may differ between replays, as a sum by atomics does. They may also agree by chance."""
        self._stirred: set[Key] = set()
        self.idle: set[Key] = set()
        """What is saved, differs, and moves no output, as a batch norm's running statistics do."""
        self._forms: set[tuple[int, frozenset[tuple[str, str]]]] = set()
        self.share, self.backward_share = 0.0, 1.0
        """Of the results of the latest whole recheck, those that could be judged."""

    def is_suspicious(self, comparisons: Sequence[Comparison]) -> bool:
        """Only a pass's first difference counts, since the others may follow from it."""
        return any(self._is_steady(key) for item in comparisons for _, key in item.differing[:1])

    def _is_steady(self, key: Key) -> bool:
        return key in self._steady and _sort_of(key) not in self._loose

    def learn(self, comparisons: Sequence[Comparison]) -> None:
        """From a recheck that found no fault."""
        agreed: set[Key | str] = set()
        differed: set[Key | str] = set()
        judged: list[Key] = []
        for item in comparisons:
            if all(key.kind != OUTPUT for _, key in item.differing):
                self.idle.update(key for _, key in item.differing if key.kind == SAVED)
                item.leave_out(self.idle)
            keys, differing = [key for _, key in item.shared], {key for _, key in item.differing}
            sound = list(takewhile(lambda key: key not in differing, keys))  # noqa: B023
            agreed.update(sound)
            differed.update(differing)
            if item.replay.is_stateful:  # a state that has settled may stir again
                self._stirred.update(differing)
            judged += takewhile(lambda key: _sort_of(key) not in self._loose, sound)
            for name, gap in item.gaps.items():
                if gap is not None:
                    (agreed if gap <= _CLOSE[name] else differed).add(name)
            if len(self._forms) < _MOST_FORMS:
                self._forms.add((len(comparisons), frozenset(item.odd)))
        self._steady = (
            ((self._steady if len(self._steady) < _MOST_KNOWN else set()) | agreed) - differed - self._stirred
        )
        taken = Counter(key.kind for item in comparisons for _, key in item.real if key not in self.idle)
        if taken[GRADIENT] or not self.share:
            self.share = len(judged) / max(taken.total(), 1)
            self.backward_share = sum(key.kind == GRADIENT for key in judged) / max(taken[GRADIENT], 1)

    def fault_in(
        self, number: int, count: int, first: Comparison, others: Sequence[Replay], traced: Replay, is_alarmed: bool
    ) -> Origin | None:
        """In one of `count` micro-batches, given further replays of it."""
        runs = [first.real, *(_flat(replay.sums) for replay in (first.replay, *others))]
        is_gone = is_alarmed and any(
            name in self._steady and all(self._is_far(name, first.taped, item) for item in (first.replay, *others))
            for name in first.gaps
        )
        usual = {name for _, odd in self._forms for name in odd}
        further = [name for kind, name in first.unrepeated if (kind, name) not in usual and "Copy" not in name]
        if is_gone and further and first.replay.is_stateful:
            return _of_another_path(number, first, further)
        loners = {place: _loner([run.get(place) for run in runs]) for place in first.differing}
        order = {place: at for at, place in enumerate(first.shared)}
        is_timed = all(place in traced.writers for place in loners)
        place = min(loners, key=lambda at: (traced.writers[at][0] if is_timed else 0, order[at]), default=None)
        if place and loners[place] is None:
            self._loose |= {_sort_of(place[1]), _sort_of(first.differing[0][1])}
        elif place and self._is_steady(place[1]):
            key, operations = place[1], self._suspects(place, first, traced)
            is_unchanged = not first.replay.is_stateful and (count, frozenset(first.odd)) in self._forms
            is_local = is_confined(first.real[place], runs[1][place])
            # Memory that is never filled differs too, and goes nowhere.
            is_real = len(loners) > 1 or key.kind != SAVED or _is_filled(traced.writers.get(place, (0, None))[1])
            if not is_gone and self._may_vary(key, operations):
                self._loose |= {_sort_of(key), _sort_of(first.differing[0][1])}
            elif is_gone or (is_real and (is_local or is_unchanged)):
                return _origin(number, key, operations)
        return _origin(number, None, []) if is_gone else None

    @staticmethod
    def _is_far(name: str, taped: Pass, replay: Replay) -> bool:
        return (_gap(getattr(taped, name), getattr(replay, name)) or 0) > _FAR[name]

    @staticmethod
    def _suspects(place: _Place, first: Comparison, traced: Replay) -> list[Operation]:
        last = traced.writers.get(place, (0, None))[1]
        differing = set(first.differing)
        writers = (traced.writers.get(other, (0, None))[1] for other in first.shared if other not in differing)
        return suspects(last, set(filter(None, writers))) if last else []

    def _may_vary(self, key: Key, operations: Sequence[Operation]) -> bool:
        names = [operation.site.operator for operation in operations] or [key.name, "Compiled"]
        if torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled():
            return False
        known = (
            _WITH_ATOMICS if self._device.type != "cpu" else ("index_put", "Compiled") * (torch.get_num_threads() > 1)
        )
        is_compiled_forward = not operations and key.kind != GRADIENT
        return not is_compiled_forward and any(part in name for name in names for part in known)


def _sort_of(key: Key) -> tuple[Any, ...]:
    """What one backward function does in one layer, it does in all."""
    return key[:2] if key.kind == GRADIENT else key


def _is_filled(writer: Operation | None) -> bool:
    return writer is not None and not any(operation.is_unset for operation in (writer, *writer.sources))


def _loner(values: Sequence[np.ndarray | None]) -> int | None:
    """The one run that differs from all others, if there is just one."""
    forms = [None if value is None else value.tobytes() for value in values]
    usual, count = Counter(forms).most_common(1)[0]
    return next(at for at, form in enumerate(forms) if form != usual) if count == len(forms) - 1 else None


def _of_another_path(number: int, first: Comparison, nodes: Sequence[str]) -> Origin:
    """No device adds operators to a step, so the model's own state has led it elsewhere."""
    origin = _origin(number, next((key for _, key in first.differing if key.kind == OUTPUT), None), [])
    origin["how"], origin["in_backward"] = "path", None
    origin["operator"] = " or ".join(re.sub(r"Backward\d*$", "", name).lower() for name in nodes)
    return origin


def _origin(number: int, key: Key | None, operations: Sequence[Operation]) -> Origin:
    """Several operators are named where nothing between them was kept."""
    own = [operation for operation in operations if not operation.is_received]
    is_backward = bool(key and key.kind == GRADIENT)
    # The script's own kernels come first, and what a checkpoint has computed again comes last.
    own.sort(
        key=lambda item: (
            "aten." in item.site.operator and not item.site.is_in_a_function,
            item.site.is_backward != is_backward,
        )
    )
    names = list(dict.fromkeys(operation.site.operator for operation in own or operations))
    operator = " or ".join(names[:_MOST_NAMED]) + (f" or {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED))
    site = (own or operations)[0].site if operations else None
    return {
        "how": "computed" if len(own) == len(operations) else "received",
        "micro_batch": number,
        "time": operations[-1].time if operations else 0,
        "module": site.module if site else key.name if key and key.kind == OUTPUT and key.name != LOSS else None,
        "operator": operator or (key.name if key and key.kind != OUTPUT else None),
        "line": site and site.line,
        "forward_line": site and site.forward_line,
        "in_backward": key and is_backward,
        "samples": None,
    }
