"""The slope of one backward pass's loss, by plain autograd on a replay of the tape.

The replay has no hook, checkpoint, cache or framework in it, and gradients pass through every collective.
"""

from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from accuracy_kit.audit.gradients.functions import Functions
from accuracy_kit.audit.gradients.passes import Pass, Passes, Sketches
from accuracy_kit.audit.tape import ranks
from accuracy_kit.audit.tape.copies import leaves_behind, sketch_of
from accuracy_kit.audit.tape.entries import Entry, Exchange, FunctionCall, Mark, Operation, Value
from accuracy_kit.audit.tape.replay import Replay, flattened, needed_for
from accuracy_kit.audit.tape.tape import Tape


class Slope(NamedTuple):
    weights: Sketches
    marks: dict[Mark, np.ndarray]
    results: list[np.ndarray]


class Reference:
    def __init__(self, tape: Tape, passes: Passes, functions: Functions, backward: Pass) -> None:
        self._passes, self.backward = passes, backward
        index = passes.all.index(backward)
        start = passes.all[index - 1].end if index else 0
        opened: list[FunctionCall] = []

        def opens(entry: FunctionCall) -> bool:
            opened.append(entry)
            return functions.opens(entry)

        earlier, own = (
            list(flattened(tape.entries[part], opens)) for part in (slice(start), slice(start, backward.end))
        )
        self.roots = [use.value for use in backward.roots]
        needed = needed_for(self.roots, earlier + own)
        values = {value for entry in needed for value in entry.outputs}
        leaves = [use.value for entry in needed for use in entry.uses if use.value.leaf is not None and not use.is_cut]
        self.beyond = [weight for value in _lost(needed, self.roots) for weight in leaves_behind(value.node)]
        """They get gradients by a way that the tape lacks, as through what was computed before the step."""
        self.coupling = {
            entry.function.__qualname__
            for entry in opened
            if functions.couples_ranks(entry) and not values.isdisjoint(entry.outputs)
        }
        self.is_coupled = ranks.count() > 1 and (
            bool(self.coupling)
            or any(not all(use.is_cut for use in entry.uses) for entry in ranks.exchanges_in(needed))
            or any(value.is_hidden for value in leaves)
        )
        """Whether a rank's gradient means anything only in the sum over ranks."""
        # Another rank may need a collective that this one does not.
        self.entries = needed_for(self.roots, earlier + own, {entry for entry in own if isinstance(entry, Exchange)})
        self.has_unseen_exchange = any(entry.is_unseen for entry in ranks.exchanges_in(needed))

    def slope(self, wide: torch.dtype | None) -> Slope:
        marks: dict[Mark, np.ndarray] = {}

        def hook(entry: Entry, values: dict[Value, torch.Tensor]) -> None:
            if entry in self.backward.marks and (tensor := values[entry.uses[0].value]).requires_grad:
                tensor.register_hook(partial(_keep, marks, entry))

        replay = Replay(self.entries, self.roots, wide).run(has_gradients=True, visit=hook)
        ends = [replay.values.get(value, value.data) for value in self.roots]
        roots, upstream = [replay.baton], [torch.ones_like(replay.baton)]
        for end, weight in zip(ends, self.backward.upstream, strict=True):
            if end is not None and end.requires_grad:
                roots.append(end)
                upstream.append(torch.ones_like(end) if weight is None else weight.to(end.dtype).expand_as(end).clone())
        with ranks.replaying(self.entries):
            torch.autograd.backward(roots, upstream)
        weights: dict[str, Any] = defaultdict(float)
        for value, tensor in replay.leaves.items():
            if value.leaf is not None and id(value.leaf) in self.backward.wanted and tensor.grad is not None:
                for name, sketch in self._passes.sketches_of(value.leaf, tensor.grad).items():
                    weights[name] += sketch
        return Slope(dict(weights), marks, [sketch_of(end) for end in ends if end is not None])


def _lost(entries: list[Entry], roots: list[Value]) -> set[Value]:
    """The values that have a history in the training, and none on the tape."""
    sloped: set[Value] = set()
    lost: set[Value] = set()

    def has_slope(value: Value) -> bool:
        if value in sloped or value.memory.is_written or (value.leaf is not None and value.leaf.is_leaf):
            return True
        lost.update([] if value.node is None else [value])
        return value.node is not None

    for entry in entries:
        slopes = [has_slope(use.value) for use in entry.uses if not use.is_cut]
        if any(slopes) or (isinstance(entry, Operation) and entry.name == "_restarted"):
            sloped.update(filter(None, entry.outputs))
    for root in roots:
        has_slope(root)
    return lost


def _keep(marks: dict[Mark, np.ndarray], mark: Any, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        marks[mark] = sketch_of(gradient)
