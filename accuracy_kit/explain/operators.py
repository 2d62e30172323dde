"""Find where two traces of one step part."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest
from operator import attrgetter
from typing import Literal, NamedTuple

from accuracy_kit.explain.traces import Event, Source, View

_WINDOW = 64
_call = attrgetter("operator", "inputs", "arguments")
_gist = attrgetter("operator", "inputs", "outputs")

How = Literal["output", "sequence", "view", "operand", "received", "input"]
"""Equal inputs gave another output, or other operators ran. Or the same operator was given another view, another
tensor, other values by a collective, or other values from where no trace sees."""


class Parting(NamedTuple):
    how: How
    run: int
    reference: int


class Origin(NamedTuple):
    """Why the same operator was given other values."""

    how: How
    run: Event | View | None = None
    reference: Event | View | None = None
    """The view that a side took, or what made its tensor."""


def first_parting(ours: Sequence[Event], theirs: Sequence[Event]) -> Parting | None:
    """Operators that only one side ran, such as a new line of logging, count only if a later input depends on them."""
    i = j = 0
    detours: list[tuple[Parting, set[str]]] = []
    while i < len(ours) and j < len(theirs):
        a, b = ours[i], theirs[j]
        if a.outputs == b.outputs:
            i, j = i + 1, j + 1
        elif skip := _back_in_step(ours[i : i + _WINDOW], theirs[j : j + _WINDOW]) or _past_module(ours, theirs, i, j):
            made = {output for event in (*ours[i : i + skip[0]], *theirs[j : j + skip[1]]) for output in event.outputs}
            detours.append((Parting("sequence", i, j), made))
            i, j = i + skip[0], j + skip[1]
        elif (a.operator, a.inputs) == (b.operator, b.inputs):
            return Parting("output", i, j)
        else:
            how: How = origin_of(ours, theirs, i, j).how if a.operator == b.operator else "sequence"
            plain = detours[-1][0] if detours and how == "input" else Parting(how, i, j)
            differing = _read(ours, i) ^ _read(theirs, j)
            return next((parting for parting, made in detours if made & differing), plain)
    if len(ours) - i != len(theirs) - j:
        return Parting("sequence", i, j)
    return detours[0][0] if detours else None


def parting_behind(ours: Sequence[Event], theirs: Sequence[Event], results: Sequence[Sequence[str]]) -> Parting | None:
    """The parting that has an effect. `results` are the two sides' digests of the recorded rows that differ, in order.

    Two releases of a library also part in many ways that come to nothing.
    """
    parting, sides = first_parting(ours, theirs), (ours, theirs)
    seen = _seen(ours), _seen(theirs)
    own = seen[0] - seen[1], seen[1] - seen[0]
    result = next((pair for pair in results if pair[0] in own[0] and pair[1] in own[1]), None)
    if result is None or not all(any(event.sources for event in side) for side in sides):
        return parting
    (our_path, our_all), (their_path, their_all) = map(_ancestry, sides, result, own)
    if parting:
        here, there = (our_path, their_path) if parting.how == "sequence" else (our_all, their_all)
        if parting.run in here or parting.reference in there:
            return parting
    i, j = our_path[-1], their_path[-1]
    if ours[i].operator != theirs[j].operator:
        if (twin := _twin_of_root(ours, our_path, theirs, j)) is not None:
            j = twin
        elif (twin := _twin_of_root(theirs, their_path, ours, i)) is not None:
            i = twin
    if ours[i].operator != theirs[j].operator:
        return Parting("sequence", i, j)
    return Parting("output" if ours[i].inputs == theirs[j].inputs else origin_of(ours, theirs, i, j).how, i, j)


def _seen(events: Sequence[Event]) -> set[str]:
    return {digest for event in events for digest in (*event.inputs, *event.outputs)}


def _ancestry(events: Sequence[Event], result: str, own: set[str]) -> tuple[list[int], set[int]]:
    """The events that lead to a result by values that only this side has: the longest chain of them, and all."""
    end = next(place for place, event in enumerate(events) if result in (*event.inputs, *event.outputs))
    parents, depths = list[list[int]](), list[int]()
    for place, event in enumerate(events[: end + 1]):
        wanted = {result} if place == end and result in event.inputs else own
        read = [source for digest, source in zip(event.inputs, event.sources, strict=False) if digest in wanted]
        writers = [source.writer for source in read if source.writer is not None]
        parents.append([writer for writer in writers if not own.isdisjoint(events[writer].outputs)])
        depths.append(1 + max((depths[parent] for parent in parents[-1]), default=0))
    chain, ancestors = [end], {end}
    while parents[chain[-1]]:
        chain.append(max(parents[chain[-1]], key=depths.__getitem__))
    for place in range(end, -1, -1):
        ancestors.update(parents[place] if place in ancestors else ())
    return chain, ancestors


def _twin_of_root(events: Sequence[Event], chain: list[int], others: Sequence[Event], root: int) -> int | None:
    """The other side's chain ends early at a value that this side has too, somewhere. Follow it on beside this one."""
    for start in (place for place, link in enumerate(chain) if events[link].operator == others[root].operator):
        twin = root
        for link, parent in pairwise(chain[start:]):
            sources = zip(events[link].sources, others[twin].sources, strict=False)
            writer = next((theirs.writer for ours, theirs in sources if ours.writer == parent), None)
            if writer is None or others[writer].operator != events[parent].operator:
                break
            twin = writer
        else:
            return twin
    return None


def origin_of(ours: Sequence[Event], theirs: Sequence[Event], i: int, j: int) -> Origin:
    inputs = zip(ours[i].inputs, theirs[j].inputs, ours[i].sources, theirs[j].sources, strict=False)
    for our_digest, their_digest, our_source, their_source in inputs:
        if our_digest == their_digest:
            continue
        if our_source.is_received or their_source.is_received:
            return Origin("received")
        a, b = _writer(ours, our_source), _writer(theirs, their_source)
        if (a and a.outputs) != (b and b.outputs):
            return Origin("operand", a, b)
        if views := _other_views(ours, theirs, our_source, their_source):
            return views
        if our_digest in _seen(theirs) and their_digest in _seen(ours):
            return Origin("operand", a, b)
    return Origin("input" if len(ours[i].inputs) == len(theirs[j].inputs) else "operand")


def _writer(events: Sequence[Event], source: Source) -> Event | None:
    return None if source.writer is None else events[source.writer]


def _other_views(ours: Sequence[Event], theirs: Sequence[Event], a: Source | None, b: Source | None) -> Origin | None:
    """Those through which the sides read some memory, or else wrote to it."""
    while a and b:
        if a.layout != b.layout and (a.views or b.views):
            pairs = zip_longest(a.views, b.views)
            return Origin("view", *next((pair for pair in pairs if _look(pair[0]) != _look(pair[1])), (None, None)))
        a, b = (event.target if event else None for event in (_writer(ours, a), _writer(theirs, b)))
    return None


def _look(view: View | None) -> tuple[str, str] | None:
    return (view.operator, view.arguments) if view else None


def _read(events: Sequence[Event], place: int) -> set[str]:
    """An event's inputs, and the tensors that they are views of."""
    writers = (_writer(events, source) for source in events[place].sources if source.views)
    return {*events[place].inputs, *(output for writer in writers if writer for output in writer.outputs)}


def module_around(ours: Sequence[Event], theirs: Sequence[Event], i: int, j: int) -> tuple[int, int] | None:
    """Where the innermost module that is running at both places returns, on each side."""
    ends = dict(_open_calls(theirs, j))
    return next(((end, ends[call]) for call, end in _open_calls(ours, i) if call in ends), None)


def _open_calls(events: Sequence[Event], place: int) -> Iterator[tuple[tuple[str, int], int]]:
    """Innermost first: each call as its module and the number of that module's call, with where it returns."""
    calls: Counter[str] = Counter()
    for end, event in enumerate(events):
        if event.began is not None:
            calls[event.module] += 1
            if event.began <= place <= end:
                yield (event.module, calls[event.module]), end


def _past_module(ours: Sequence[Event], theirs: Sequence[Event], i: int, j: int) -> tuple[int, int] | None:
    """How many events to pass over, if a module comes to the same output by other operators."""
    if (ours[i].operator, ours[i].inputs) == (theirs[j].operator, theirs[j].inputs):
        return None
    ends = module_around(ours, theirs, i, j)
    return (ends[0] - i, ends[1] - j) if ends and ours[ends[0]].outputs == theirs[ends[1]].outputs else None


def _back_in_step(ours: Sequence[Event], theirs: Sequence[Event]) -> tuple[int, int] | None:
    """How many events to pass over on one side, so that the other's next event has its twin."""
    if _call(ours[0]) == _call(theirs[0]):
        return None
    for distance in range(1, _WINDOW):
        for i, j in ((distance, 0), (0, distance)):
            if i < len(ours) and j < len(theirs) and _gist(ours[i]) == _gist(theirs[j]):
                return i, j
    return None
