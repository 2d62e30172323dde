"""One whole pass through a model: a rank's tensors, or those of a pipeline's stages in a row."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from accuracy_kit.compare.naming import is_ignored
from accuracy_kit.errors import listed
from accuracy_kit.parity import views
from accuracy_kit.parity.taps import Entry, Tap, digest_of

_LEAST_SIZE, _MOST_CACHED = 4, 1 << 12


class Tensor(Entry):
    """An entry with its values. Those of a side are ordered by their places in it."""

    side: "Side"
    place: int

    def __init__(self, tap: Tap, index: int, rank: int, ignore: Sequence[str]) -> None:
        super().__init__(**vars(tap.entries[index]))
        self._tap, self._index, self.rank = tap, index, rank
        self.size, self.is_gradient = math.prod(self.shape), self.kind == "grad"
        self.is_float = "float" in self.dtype or "complex" in self.dtype
        self.shown_name = name = self.name or tap.contents.model
        self.on_rank = f" on rank {rank}" if tap.contents.ranks > 1 else ""
        self.owner = rank, self.name.rpartition(".")[0] if self.is_gradient else self.name
        """Its module, with the rank, since each stage may count its layers from zero."""
        self.selectors = [name, f"rank:{rank}", *[f"grad:{name}"] * self.is_gradient]
        """What --ignore may call it."""
        self.is_ignored = is_named(self.selectors, ignore)
        self.names = self.also if self.kind == "input" else [self.name, *self.also]
        """What --map may call it."""
        self.addends: list[Tensor] = []
        """The gradients of its weight's copies on other stages."""
        self._small: np.ndarray | None = None

    def __lt__(self, other: "Tensor") -> bool:
        return self.place < other.place

    def values(self) -> np.ndarray:
        if (values := self._small) is None:
            values = sum((it.values() for it in self.addends), self._tap.values(self._index))
            self._small = values if self.size <= _MOST_CACHED else None
        return values

    def weight(self) -> np.ndarray | None:
        """What a gradient is the gradient of."""
        return self._tap.weight(self._index)

    @cached_property
    def samples(self) -> np.ndarray:
        return views.samples(self.values())

    def has_content(self) -> bool:
        """A constant is near any other of its value."""
        return self.size >= _LEAST_SIZE and bool(np.ptp(self.samples))

    @property
    def label(self) -> str:
        name = self.shown_name + self.on_rank
        if self.kind == "input":
            return f"{name} (what it gives to {self.read_by})" if self.read_by else f"the input of {name}"
        return f"the gradient of {name}" if self.is_gradient else name


class Side:
    def __init__(self, taps: dict[int, Tap], stages: Sequence[list[Tensor]], lanes: int) -> None:
        self.path = taps[0].path
        self.lanes = lanes
        """How many such passes the tap has side by side, as the ranks of a tensor-parallel model are."""
        ranks = [stage[0].rank for stage in stages]
        self.is_random = any(taps[rank].contents.is_random for rank in ranks)
        self.tensors = _joined(stages)
        for place, tensor in enumerate(self.tensors):
            tensor.side, tensor.place = self, place
            tensor.is_result &= tensor.rank == ranks[-1]
        self.rank = self.tensors[0].rank
        self.kept = [it for it in self.tensors if it.size]
        self.wanted = [it for it in self.kept if not it.is_ignored]
        self.outputs = [it for it in self.kept if not it.is_gradient]
        self.gradients = [it for it in self.kept if it.is_gradient]
        self.results = [it for it in self.outputs if it.is_result]
        self.landmarks = [it for it in self.outputs if it.leaves_weights] or self.results
        self.end = self.landmarks[-1].place if self.landmarks else len(self.tensors)
        """Where the outputs begin that no later weight could show to be out of order."""
        self.tokens = next((it for it in self.outputs if it.enters_weights), None)
        """The first tensor that weights were given."""
        self.between_stages = {it for it in self.gradients if it.owner[1] == "input" and it.rank != ranks[0]}
        """The gradients that one stage of a pipeline sends to another."""
        self.cuts = list(Counter(it.rank for it in self.landmarks).values())
        self.plan = [(it.kind, it.size, it.leaves_weights) for it in self.outputs]

    @cached_property
    def by_name(self) -> dict[str, list[Tensor]]:
        found = defaultdict(list)
        for tensor in self.wanted:
            for name in tensor.names:
                found[name].append(tensor)
        return found

    @cached_property
    def gradient_sizes(self) -> dict[Tensor, tuple[float, float]]:
        """The root mean square of each gradient, and the largest in its module.

        A bias may have a gradient that is nothing but rounding. Its module's weight says how large that can be.
        """
        own = {it: views.root_mean_square(it.values()) for it in self.gradients}
        largest = defaultdict[object, float](float)
        for it, size in own.items():
            if it.owner[1] and math.isfinite(size):
                largest[it.owner] = max(largest[it.owner], size)
        return {it: (size, largest[it.owner]) for it, size in own.items()}


def is_named(selectors: Iterable[str], globs: Sequence[str]) -> bool:
    return any(is_ignored(name, globs) for name in selectors)


def roles(tensors: Iterable[Tensor]) -> str:
    """Their labels, with each that recurs in many layers once."""
    found = defaultdict(list)
    for tensor in tensors:
        found[re.sub(r"(?<![^. ])\d+(?![^. )])", "*", tensor.label)].append(tensor.label)
    return listed([role if len(set(labels)) > 1 else labels[0] for role, labels in found.items()])


def sides_of(tap: Tap, ignore: Sequence[str]) -> list[Side]:
    """A rank follows another in a pipeline if it was given what that one returned."""
    taps, following = {0: tap} | tap.later_ranks, dict[int, int]()
    ranks = {rank: [Tensor(own, at, rank, ignore) for at in range(len(own.entries))] for rank, own in taps.items()}
    given = {rank: {digest_of(it.values()) for it in ranks[rank] if _is_given(it)} for rank in taps if tap.later_ranks}
    for rank in given:
        returned = {digest_of(it.values()) for it in ranks[rank] if it.is_result and it.kind == "output"}
        earlier = {rank}
        while more := {one for one, other in following.items() if other in earlier} - earlier:
            earlier |= more
        free = (other for other in given if other not in earlier and other not in following.values())
        if (later := next((other for other in free if returned & given[other]), None)) is not None:
            following[rank] = later
    lanes = [[rank] for rank in ranks if rank not in following.values()]
    for lane in lanes:
        while lane[-1] in following:
            lane.append(following[lane[-1]])
    return [Side(taps, [ranks[rank] for rank in lane], len(lanes)) for lane in lanes]


def _is_given(entry: Entry) -> bool:
    return entry.kind == "input" and not entry.name and "float" in entry.dtype


def _joined(stages: Sequence[list[Tensor]]) -> list[Tensor]:
    """The tensors in the order in which one rank would have computed them."""
    outputs = [it for stage in stages for it in stage if not it.is_gradient]
    gradients = [it for stage in stages[::-1] for it in stage if it.is_gradient]
    if len(stages) > 1:
        # A head that is tied to the embedding is a copy of it, and the two stages add their gradients later.
        head, table = _gradients_at(stages[-1], outputs[::-1]), _gradients_at(stages[0], outputs)
        for one, other in itertools.product(head, table):
            if len(one.shape) == 2 and one.weight_digest and one.weight_digest == other.weight_digest:
                other.addends.append(one)
                gradients = [it for it in gradients if it is not one]
    return outputs + gradients


def _gradients_at(stage: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
    """Those of the first module with weights among the outputs."""
    name = next((it.name for it in outputs if it.leaves_weights), None)
    return [it for it in stage if it.is_gradient and it.owner[1] == name]
