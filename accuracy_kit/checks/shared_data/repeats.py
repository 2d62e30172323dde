"""Do readers, which are ranks or a loader's workers, repeat each other's samples more than chance explains?

Small sets, further epochs and sampling with replacement make a reader repeat its own samples as often as another's. So
the run's other repeats are the measure of chance, and nothing need be known of the data.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

Batch = tuple[int, ...]
Turns = Mapping[int, Sequence[int]]
"""One reader's samples, by the step or the turn in which it got them."""
_LEAST_SHARE = 0.1
_MOST_TWICE = 0.02
_LEAST_NEW = 0.25
# An epoch's end can move samples between readers, so repeats across turns need more proof.
_CHANCE_IN_A_TURN, _CHANCE_ACROSS_TURNS = 1e-3, 1e-5


class Overlap(NamedTuple):
    turn: int
    readers: tuple[int, int]
    shared: int
    among: int
    """Of the second reader's samples."""


def same_batches(ours: Turns, theirs: Turns) -> set[Batch]:
    """The distinct batches of the turns that both have, if they are the same in all of those, in any order."""
    turns = ours.keys() & theirs.keys()
    is_same = all(sorted(ours[turn]) == sorted(theirs[turn]) for turn in turns)
    return {tuple(sorted(ours[turn])) for turn in turns} if is_same else set()


def is_no_coincidence(batches: Collection[Batch], is_rich: bool, least: int) -> bool:
    """Whether two readers would hardly both draw these. So many rich samples, none of them twice, are enough."""
    counts = Counter(sample for batch in batches for sample in batch)
    if is_rich and len(counts) == counts.total() >= least:
        return True
    total, log_chance = counts.total(), 0.0
    for batch in batches:
        terms = (n * math.log(counts[sample] / total) - math.lgamma(n + 1) for sample, n in Counter(batch).items())
        log_chance += math.lgamma(len(batch) + 1) + sum(terms)
    return log_chance < math.log(_CHANCE_ACROSS_TURNS)


def overlap_among(readers: Mapping[int, Turns]) -> Overlap | None:
    """Where a reader's own batches hold samples twice, as GRPO's groups do, those of a turn are alike by design."""
    batches = [samples for turns in readers.values() for samples in turns.values()]
    if sum(len(samples) - len(set(samples)) for samples in batches) > _MOST_TWICE * sum(map(len, batches)):
        return None
    return _overlap(readers, in_a_turn=True) or _overlap(readers, in_a_turn=False)


def _overlap(readers: Mapping[int, Turns], in_a_turn: bool) -> Overlap | None:
    """A repeat is suspect if only other readers had the sample, and with `in_a_turn` only in this turn."""
    holders: dict[int, set[int]] = defaultdict(set)
    read, chances = Counter[int](), Counter[float]()
    suspects: dict[int, list[tuple[int, int]]] = defaultdict(list)
    """By reader, each with its turn and the reader that had it before."""
    for turn in sorted({turn for turns in readers.values() for turn in turns}):
        batches = {reader: turns[turn] for reader, turns in readers.items() if turn in turns}
        distinct = {sample for samples in batches.values() for sample in samples}
        new, before = distinct - holders.keys(), read.total()
        is_within_an_epoch = len(new) >= _LEAST_NEW * len(distinct)
        for reader, samples in batches.items():
            total = read.total()
            of_others = total - (before if in_a_turn else read[reader])
            for place, sample in enumerate(samples):
                if earlier := holders[sample]:
                    chances[round(of_others / (total + place) + 0.0005, 3)] += 1
                    if reader not in earlier and is_within_an_epoch and (sample in new or not in_a_turn):
                        suspects[reader].append((turn, min(earlier)))
                earlier.add(reader)
            read[reader] += len(samples)
        limit = _CHANCE_IN_A_TURN if in_a_turn else _CHANCE_ACROSS_TURNS
        if suspects and _chance_of(sum(map(len, suspects.values())), chances) < limit:
            reader, own = max(suspects.items(), key=lambda item: len(item[1]))
            # A sampler pads an epoch in one turn.
            if len(own) >= _LEAST_SHARE * read[reader] and own[0][0] != own[-1][0]:
                ((source, _),) = Counter(source for _, source in own).most_common(1)
                return Overlap(own[0][0], (source, reader), len(own), read[reader])
    return None


def _chance_of(count: int, chances: Mapping[float, int]) -> float:
    """Chernoff's bound on so many of the repeats being suspect, given how many had each chance to be."""
    odds, tilts = np.minimum(list(chances), 1), np.geomspace(0.01, 30, 40)
    logs = np.log1p(np.outer(np.expm1(tilts), odds)) @ np.array(list(chances.values())) - tilts * count
    return float(np.exp(min(logs.min(), 0)))
