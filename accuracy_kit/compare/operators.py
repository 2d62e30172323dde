"""Find where two traces of one step part."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from accuracy_kit.records.traces import Event

_WINDOW = 64


class Parting(NamedTuple):
    how: Literal["output", "sequence", "input"]
    """Equal inputs gave another output; other operators ran; or an input came from where no trace sees."""
    run: int
    reference: int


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
        elif a.operator != b.operator:
            return _source({*a.inputs} ^ {*b.inputs}, detours) or Parting("sequence", i, j)
        elif a.inputs == b.inputs:
            return Parting("output", i, j)
        else:
            return _source({*a.inputs} ^ {*b.inputs}, detours) or (
                detours[-1][0] if detours else Parting("input", i, j)
            )
    if len(ours) - i != len(theirs) - j:
        return Parting("sequence", i, j)
    return detours[0][0] if detours else None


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


def _source(differing: set[str], detours: list[tuple[Parting, set[str]]]) -> Parting | None:
    return next((parting for parting, made in detours if made & differing), None)


def _back_in_step(ours: Sequence[Event], theirs: Sequence[Event]) -> tuple[int, int] | None:
    """How many events to pass over on one side, so that the other's next event has its twin."""
    if (ours[0].operator, ours[0].inputs, ours[0].arguments) == (
        theirs[0].operator,
        theirs[0].inputs,
        theirs[0].arguments,
    ):
        return None
    for distance in range(1, _WINDOW):
        for i, j in ((distance, 0), (0, distance)):
            if i < len(ours) and j < len(theirs) and _gist(ours[i]) == _gist(theirs[j]):
                return i, j
    return None


def _gist(event: Event) -> tuple[object, ...]:
    return event.operator, event.inputs, event.outputs
