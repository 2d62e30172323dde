"""One whole pass through a model: a rank's tensors, or those of a pipeline's stages in a row."""

import dataclasses
import fnmatch
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from accuracy_kit.errors import listed
from accuracy_kit.parity import views
from accuracy_kit.parity.taps import Entry, Tap, digest_of

_LEAST_SIZE, _MOST_CACHED = 4, 1 << 12


class Source(NamedTuple):
    rank: int
    tap: Tap
    place: int
    entry: Entry

    def values(self) -> np.ndarray:
        return self.tap.values(self.place)


class Side:
    def __init__(self, whole: Tap, stages: Sequence[tuple[int, Tap]], lanes: int, ignore: Sequence[str]) -> None:
        self.path, self.ranks = whole.path, whole.contents.ranks
        self.lanes = lanes
        """How many such passes the tap has side by side, as the ranks of a tensor-parallel model are."""
        self.is_random = any(tap.contents.is_random for _, tap in stages)
        self._sources = _joined(stages)
        self.entries = [
            dataclasses.replace(first.entry, is_result=first.entry.is_result and first.rank == stages[-1][0])
            for first, *_ in self._sources
        ]
        self.kept = [at for at in range(len(self.entries)) if self.size(at)]
        self.ignored = {at for at in self.kept if is_named(self.selectors(at), ignore)} if ignore else set()
        self.outputs = [at for at in self.kept if not self.is_gradient(at)]
        self.gradients = [at for at in self.kept if self.is_gradient(at)]
        self.results = [at for at in self.outputs if self.entries[at].is_result]
        self.landmarks = [at for at in self.outputs if self.entries[at].leaves_weights] or self.results
        self.end = self.landmarks[-1] if self.landmarks else len(self.entries)
        """Where the outputs begin that no later weight could show to be out of order."""
        self.tokens = next((at for at in self.outputs if self.entries[at].enters_weights), None)
        """The first tensor that weights were given."""
        of_inputs = (at for at in self.gradients if self.module_of(at)[1] == "input")
        self.between_stages = {at for at in of_inputs if self.rank_of(at) != stages[0][0]}
        """The gradients that one stage of a pipeline sends to another."""
        self.cuts = Counter(map(self.rank_of, self.landmarks))
        self._samples: dict[int, np.ndarray] = {}
        self._small: dict[int, np.ndarray] = {}

    def values(self, index: int) -> np.ndarray:
        if (values := self._small.get(index)) is None:
            first, *others = (source.values() for source in self._sources[index])
            values = sum(others, first)
            if values.size <= _MOST_CACHED:
                self._small[index] = values
        return values

    def weight(self, index: int) -> np.ndarray | None:
        """What a gradient is the gradient of."""
        source = self._sources[index][0]
        return source.tap.weight(source.place)

    def samples(self, index: int) -> np.ndarray:
        if index not in self._samples:
            self._samples[index] = views.samples(self.values(index))
        return self._samples[index]

    def size(self, index: int) -> int:
        return math.prod(self.entries[index].shape)

    def is_gradient(self, index: int) -> bool:
        return self.entries[index].kind == "grad"

    def is_float(self, index: int) -> bool:
        return "float" in self.entries[index].dtype or "complex" in self.entries[index].dtype

    def has_content(self, index: int) -> bool:
        """A constant is near any other of its value."""
        return self.size(index) >= _LEAST_SIZE and bool(np.ptp(self.samples(index)))

    def rank_of(self, index: int) -> int:
        return self._sources[index][0].rank

    def name_of(self, index: int) -> str:
        return self.entries[index].name or self._sources[index][0].tap.contents.model

    def module_of(self, index: int) -> tuple[int, str]:
        """Each stage may count its layers from zero."""
        entry = self.entries[index]
        return self.rank_of(index), entry.name.rpartition(".")[0] if entry.kind == "grad" else entry.name

    def selectors(self, index: int) -> list[str]:
        """What --ignore may call it."""
        name = self.name_of(index)
        return [name, f"rank:{self.rank_of(index)}", *[f"grad:{name}"] * self.is_gradient(index)]

    def on_rank(self, index: int) -> str:
        return f" on rank {self.rank_of(index)}" if self.ranks > 1 else ""

    def label(self, index: int) -> str:
        entry, name = self.entries[index], self.name_of(index) + self.on_rank(index)
        if entry.kind == "input":
            return f"{name} (what it gives to {entry.read_by})" if entry.read_by else f"the input of {name}"
        return f"the gradient of {name}" if entry.kind == "grad" else name

    @cached_property
    def plan(self) -> list[tuple[str, int, bool]]:
        return [(self.entries[at].kind, self.size(at), self.entries[at].leaves_weights) for at in self.outputs]

    def names(self) -> Iterator[tuple[str, int]]:
        """What --map may call each tensor."""
        for at in (at for at in self.kept if at not in self.ignored):
            entry = self.entries[at]
            yield from ((name, at) for name in (entry.also if entry.kind == "input" else [entry.name, *entry.also]))

    @cached_property
    def by_name(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for name, at in self.names():
            found[name].append(at)
        return found

    @cached_property
    def gradient_sizes(self) -> dict[int, tuple[float, float]]:
        """The root mean square of each gradient, and the largest in its module.

        A bias may have a gradient that is nothing but rounding. Its module's weight says how large that can be.
        """
        own = {at: views.root_mean_square(self.values(at)) for at in self.gradients}
        largest = defaultdict[object, float](float)
        for at, size in own.items():
            if (module := self.module_of(at))[1] and math.isfinite(size):
                largest[module] = max(largest[module], size)
        return {at: (size, largest[self.module_of(at)]) for at, size in own.items()}


def is_named(selectors: Iterable[str], globs: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for name in selectors for glob in globs)


def roles(tensors: Iterable[tuple[Side, int]]) -> str:
    """Their labels, with each that recurs in many layers once."""
    found = defaultdict(list)
    for side, at in tensors:
        found[re.sub(r"(?<![^. ])\d+(?![^. )])", "*", side.label(at))].append(side.label(at))
    return listed([role if len(set(labels)) > 1 else labels[0] for role, labels in found.items()])


def sides_of(tap: Tap, ignore: Sequence[str]) -> list[Side]:
    """A rank follows another in a pipeline if it was given what that one returned."""
    ranks = {0: tap} | tap.later_ranks
    following: dict[int, int] = {}
    sources = {rank: _sources(rank, part) for rank, part in ranks.items() if tap.later_ranks}
    given = {}
    for rank, own in sources.items():
        inputs = (it for it in own if it.entry.kind == "input" and not it.entry.name and "float" in it.entry.dtype)
        given[rank] = {digest_of(it.values()) for it in inputs}
    for rank, own in sources.items():
        returned = {digest_of(it.values()) for it in own if it.entry.is_result and it.entry.kind == "output"}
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
    return [Side(tap, [(rank, ranks[rank]) for rank in lane], len(lanes), ignore) for lane in lanes]


def _sources(rank: int, tap: Tap) -> list[Source]:
    return [Source(rank, tap, place, entry) for place, entry in enumerate(tap.entries)]


def _joined(stages: Sequence[tuple[int, Tap]]) -> list[list[Source]]:
    """The tensors in the order in which one rank would have computed them. Each is the sum of its sources."""
    every = [_sources(*stage) for stage in stages]
    outputs = [[source] for stage in every for source in stage if source.entry.kind != "grad"]
    gradients = [[source] for stage in every[::-1] for source in stage if source.entry.kind == "grad"]
    if len(stages) > 1:
        # A head that is tied to the embedding is a copy of it, and the two stages add their gradients later.
        head, table = (_gradients_at(gradients, stages[end][0], outputs[:: -1 if end else 1]) for end in (-1, 0))
        for one, other in itertools.product(head, table):
            entry = one[0].entry
            if len(entry.shape) == 2 and entry.weight_digest and entry.weight_digest == other[0].entry.weight_digest:
                other += one
                gradients = [it for it in gradients if it is not one]
    return outputs + gradients


def _gradients_at(gradients: list[list[Source]], rank: int, outputs: list[list[Source]]) -> list[list[Source]]:
    """Those of the first module with weights among the outputs."""
    name = next((source.entry.name for (source,) in outputs if source.entry.leaves_weights), None)
    return [it for it in gradients if it[0].rank == rank and it[0].entry.name.rpartition(".")[0] == name]
