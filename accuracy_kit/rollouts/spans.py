"""Does the loss cover the tokens that were sampled, each at the position that predicts it?"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from accuracy_kit.rollouts.pairing import Pair

_NEARLY_ALL = 0.9
_LEAST_ROWS, _LEAST_TOKENS = 3, 4
_CERTAIN = -1e-3
"""A token whose log-probability is above this may have no gradient, although the loss covers it."""


class Cause(NamedTuple):
    sign: str
    facts: dict[str, Any]


def _is_scored(pair: Pair, shift: int) -> tuple[bool, int]:
    """Whether its positions are scored on the tokens `shift` past the next, and how many of them are telling."""
    sequence = pair.sequence
    places = np.arange(pair.start - 1, min(pair.start + pair.length, len(sequence.fed)))
    places = places[sequence.is_trained[places + 1] & (places + 1 + shift < len(sequence.fed) + (not shift))]
    table = sequence.table[places]
    agree = table["target"] == sequence.tokens[places + 1 + shift]
    if shift:
        is_telling = table["target"] != sequence.tokens[places + 1]
    else:  # a distillation pulls at the likeliest token too
        is_telling = table["is_plain"] | ((table["raw"] < -1.2) & (places + 1 < len(sequence.fed)))
    return bool(len(places) and agree.mean() >= _NEARLY_ALL), int((agree & is_telling).sum())


def shift_in(pairs: Sequence[Pair]) -> int | None:
    """0 where the loss is made of the next tokens' log-probabilities. None where it is of another sort."""
    trained = [pair for pair in pairs if pair.table["weight"].any()]
    counts = {}
    for shift in (0, -1, 1):
        telling = [count for is_scored, count in (_is_scored(pair, shift) for pair in trained) if is_scored]
        counts[shift] = sum(telling) * (3 * len(telling) >= len(trained))
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] >= _LEAST_TOKENS else None


def has_advantages(pairs: Sequence[Pair]) -> bool:
    """Imitation gives all samples one weight, for each token or for each sequence."""
    # The gradient of a token that was nearly certain says little about its weight.
    told = [(pair, pair.table["weight"][~(np.fmax(pair.table["raw"], pair.table["actual"]) > -0.05)]) for pair in pairs]
    pairs, rows = [pair for pair, row in told if len(row)], [row for _, row in told if len(row)]
    typical = np.array([np.median(row[row != 0]) if row.any() else 0.0 for row in rows])
    if len(typical) < 2 or typical.min() < 0 < typical.max():
        return len(typical) > 1
    # A batch whose loss is one number for each sequence can be divided by its length, or not.
    sizes, counts = np.abs(typical), np.array([pair.length for pair in pairs])
    by_pass: dict[int, list[int]] = {}
    for place, pair in enumerate(pairs):
        by_pass.setdefault(id(pair.sequence.scores), []).append(place)
    return any(
        all(own.min() < 0.8 * own.max() for own in (sizes[places], (sizes * counts)[places]))
        for places in by_pass.values()
    )


def faults_in(pairs: Sequence[Pair], fresh: Sequence[Pair]) -> Iterator[Cause]:
    """`fresh` are those drawn with the trainer's own weights, where no clipping takes tokens out of the loss."""
    if altered := [pair for pair in pairs if pair.is_altered]:
        pair = altered[0]
        theirs, ours = pair.rollout.tokens[pair.length :], pair.sequence.tokens[pair.start + pair.length :]
        facts = {"rows": len(altered), "position": pair.length, "sample": pair.sequence.sample}
        yield Cause("tokenised", facts | {"sampled": theirs[:3].tolist(), "trained": ours[:3].tolist()})
    extras = np.concatenate([np.zeros(0, np.int64), *map(_trained_after, pairs)])
    if len(extras) > 1 and len(np.unique(extras)) == 1:
        yield Cause("unsampled", {"tokens": len(extras), "token": int(extras[0])})
    dense = [pair for pair in fresh if pair.length > 1 and (pair.table["weight"][1:] != 0).mean() >= _NEARLY_ALL]
    offsets = [offset for pair in dense if not pair.is_altered and (offset := _onset(pair)) is not None]
    if len(offsets) >= _LEAST_ROWS and len(set(offsets)) == 1 and offsets[0]:
        yield Cause("early" if offsets[0] < 0 else "late", {"rows": len(offsets)})
    elif cause := _end_token([pair for pair in dense if not pair.is_altered]):
        yield cause


def _trained_after(pair: Pair) -> np.ndarray:
    """The tokens in the loss that follow a whole rollout at once. An inferred one lacks its last token anyway."""
    sequence, rollout, end = pair.sequence, pair.rollout, pair.start + pair.length
    is_extra = (sequence.is_trained & ~sequence.is_paired)[end:]
    extras = sequence.tokens[end:][: int(np.append(~is_extra, True).argmax())]
    if end + len(extras) > len(sequence.fed) and not sequence.table["is_plain"][-1]:
        extras = extras[:-1]
    is_whole = pair.length >= len(rollout.tokens) - rollout.is_open and np.isfinite(rollout.draws["drawn"][-1])
    is_spare = len(extras) == 1 and rollout.spare in (-1, extras[0])
    return extras if is_whole and not is_spare else extras[:0]


def _onset(pair: Pair) -> int | None:
    """-1 if the loss sets in just one token before the completion, 1 if one token into it, and otherwise 0."""
    before = np.append([False, False], pair.sequence.is_trained)[pair.start : pair.start + 3].tolist()
    if not before[2]:
        return 1 if pair.rollout.draws["drawn"][0] < _CERTAIN else None
    if pair.start < 3 or pair.sequence.is_paired[pair.start - 1]:
        return None
    # The sampler may also have drawn a first token unheard, but then the loss does not end early.
    return -1 if before[:2] == [False, True] and pair.length < len(pair.rollout.tokens) else 0


def _end_token(pairs: Sequence[Pair]) -> Cause | None:
    """A loss that covers the end token stops after one and the same token. Otherwise it stops before it."""
    short = [pair for pair in pairs if pair.length < len(pair.rollout.tokens)]
    short = [pair for pair in short if pair.rollout.draws["drawn"][pair.length] < _CERTAIN]
    last, left_out = ({int(pair.rollout.tokens[pair.length + shift]) for pair in short} for shift in (-1, 0))
    if len(short) < _LEAST_ROWS or len(left_out) > 1 or len(last) < 2:
        return None
    (token,) = left_out
    is_trained = any(token in pair.rollout.tokens[: pair.length] for pair in pairs)
    return None if is_trained else Cause("end token", {"rows": len(short), "token": token})
