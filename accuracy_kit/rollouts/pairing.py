"""Find each rollout in the trainer's batch by its tokens, however the batch is ordered, padded or packed."""

import difflib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from accuracy_kit.rollouts.calls import Text
from accuracy_kit.rollouts.mailbox import own_name
from accuracy_kit.rollouts.pool import Pool, Rollout, Session
from accuracy_kit.rollouts.scoring import Scores

_LEAST_LIKENESS, _LEAST_ALIKE, _MOST_COMPARED = 0.6, 4, 512
_SOME_ROWS = 16


@dataclass
class Sequence:
    """One text in the trainer's batch, without its padding."""

    scores: Scores
    sample: int
    row: int
    columns: np.ndarray

    def __post_init__(self) -> None:
        self.table = self.scores.table[self.row, self.columns]
        self.fed = self.scores.text.ids[self.row, self.columns]
        # The last token may be scored without being fed.
        self.tokens = np.append(self.fed, self.table["target"][-1])
        if (
            self.scores.text.ids[self.row, self.columns[-1] + 1 :][:1] != self.tokens[-1]
        ).any() and self.scores.raw_slope:
            self.table["raw"][-1] = self.table["actual"][-1] = np.nan  # they are of the padding that follows
        self.is_trained = np.append(False, self.table["weight"] != 0)
        self.is_paired = np.zeros(len(self.tokens), bool)


class Pair(NamedTuple):
    sequence: Sequence
    rollout: Rollout
    start: int
    """The place of the rollout's first token in the sequence."""
    length: int
    """How many tokens agree from there."""
    is_altered: bool = False
    """Whether the trainer goes on with other tokens, for what seems to be the same text."""

    @property
    def table(self) -> np.ndarray:
        """The scores of the positions that predict its tokens."""
        return self.sequence.table[self.start - 1 : self.start - 1 + self.length]

    @property
    def columns(self) -> np.ndarray:
        return self.sequence.columns[self.start - 1 : self.start - 1 + self.length]


def texts_in(text: Text) -> Iterator[tuple[int, np.ndarray]]:
    """Each with its row and its columns. In a packed row, the positions begin anew."""
    for row, kept in enumerate(text.kept):
        columns = np.flatnonzero(kept)
        positions = columns if text.positions is None else text.positions[row, columns]
        breaks = np.flatnonzero(np.diff(positions) < 0) + 1
        yield from ((row, part) for part in np.split(columns, breaks) if len(part))


def matches_in(text: Text, pool: Pool) -> Counter[Session]:
    """How many of some of the batch's tokens each session has sampled. It needs no gradient."""
    matches = Counter[Session]()
    for row, columns in islice(texts_in(text), _SOME_ROWS):
        tokens, longest = text.ids[row, columns], Counter[Session]()
        for start, rollouts in pool.with_prompts_in(tokens).items():
            for own in rollouts:
                longest[own.session] = max(longest[own.session], 1 + common_length(tokens[start:], own.tokens))
        matches.update(longest)
    return matches


def pairs_in(sequence: Sequence, pool: Pool) -> list[Pair]:
    """A conversation has several."""
    pairs: list[Pair] = []
    sequence.is_paired[:] = False

    def keep(pair: Pair | None) -> None:
        if pair and not sequence.is_paired[pair.start : pair.start + pair.length].any():
            pairs.append(pair)
            sequence.is_paired[pair.start : pair.start + pair.length] = True

    prompted = pool.with_prompts_in(sequence.fed)
    found = filter(None, (_best(sequence, start, rollouts) for start, rollouts in prompted.items()))
    for pair in sorted(found, key=lambda pair: (-pair.length, -pair.rollout.session.sampled_at)):
        keep(pair)
    # Where the contexts differ or are unknown, a completion is sought where the trainer's loss sets in.
    onsets = np.flatnonzero(sequence.is_trained[1:] & ~sequence.is_trained[:-1]) + 1
    for onset in onsets.tolist():
        for start in (onset, onset - 1, onset + 1):
            if 0 < start < len(sequence.tokens) and not sequence.is_paired[onset : onset + 2].any():
                rollouts = [own for own in pool.opening_with(sequence.tokens[start:]) if _fits(own, sequence, start)]
                best = _best(sequence, start, rollouts)
                keep(best if best and _is_no_accident(best, start == onsets[0]) else None)
    if not pairs and sequence.is_trained.any():
        keep(next(filter(None, (_altered(sequence, *item) for item in sorted(prompted.items())[::-1])), None))
    return sorted(pairs, key=lambda pair: pair.start)


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())


def _fits(rollout: Rollout, sequence: Sequence, start: int) -> bool:
    """Its prompt ends as the trainer's does, apart from a token or two that a second tokenisation may change."""
    ours, theirs = rollout.prompt[-6:].tolist(), sequence.tokens[:start][-6:].tolist()
    return not ours or ours[-1] == theirs[-1] or len(set(ours) & set(theirs)) >= 3


def _is_no_accident(pair: Pair, is_at_first_onset: bool) -> bool:
    draws = pair.rollout.draws[: pair.length]
    surprise = -np.nansum(np.where(np.isfinite(draws["drawn"]), draws["drawn"], draws["raw"]))
    covers_the_loss = not pair.sequence.is_trained[pair.start + pair.length :][:1].any()
    return bool(surprise > 14 or (is_at_first_onset and covers_the_loss and pair.rollout.session.is_handed))


def _best(sequence: Sequence, start: int, rollouts: list[Rollout]) -> Pair | None:
    """Among those that the trainer has whole, or for as far as it trains on them."""
    following, trained = sequence.tokens[start:], np.flatnonzero(sequence.is_trained[start:])
    needed = trained[-1] + 1 if len(trained) else len(following) - 1
    pairs = []
    for rollout in rollouts:
        count = common_length(following, rollout.tokens)
        # The token that was not fed is known only from a gradient, which another term of the loss can blur.
        if count and (count >= len(rollout.tokens) - rollout.is_open or count >= min(needed, len(following) - 1)):
            pairs.append(Pair(sequence, rollout, start, min(count, needed) if len(trained) else count))
    if not pairs:
        return None
    longest = max(pair.length for pair in pairs)
    best = min((pair for pair in pairs if pair.length == longest), key=_preference)
    best.rollout.was_used_whole = True
    return best


def _preference(pair: Pair) -> tuple[float, ...]:
    """The same tokens may have been sampled more than once."""
    session = pair.rollout.session
    context = common_length(pair.rollout.prompt[::-1], pair.sequence.tokens[: pair.start][::-1])
    gap = np.nansum(np.abs(pair.table["actual"] - pair.rollout.draws["drawn"][: pair.length]))
    is_observed_here = session.process == own_name() and not session.is_handed
    slopes = pair.sequence.scores.slope or pair.sequence.scores.raw_slope, session.slope
    misfit = round(abs(slopes[0] - slopes[1].value), 1) if slopes[0] and slopes[1] else 0
    return -session.sampled_at, not session.is_handed, -context, misfit, not is_observed_here, float(gap)


def _altered(sequence: Sequence, start: int, rollouts: list[Rollout]) -> Pair | None:
    theirs = sequence.tokens[start:][sequence.is_trained[start:]][:_MOST_COMPARED].tolist()
    newest = max(rollout.session.sampled_at for rollout in rollouts)
    best, likeness = None, _LEAST_LIKENESS
    for rollout in [own for own in rollouts if own.session.sampled_at == newest and not own.was_used_whole][:64]:
        ours = rollout.tokens[: min(len(theirs) + 4, _MOST_COMPARED)].tolist()
        matcher = difflib.SequenceMatcher(None, ours, theirs, autojunk=False)
        alike = sum(block.size for block in matcher.get_matching_blocks())
        if alike >= _LEAST_ALIKE and matcher.ratio() > likeness:
            best, likeness = rollout, matcher.ratio()
    return Pair(sequence, best, start, common_length(sequence.tokens[start:], best.tokens), True) if best else None
