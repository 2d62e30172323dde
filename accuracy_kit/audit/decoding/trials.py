"""Decode a text in one way, and hold each token's outputs against the full pass."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from accuracy_kit.audit.decoding.blame import Blame, Place, Tracing
from accuracy_kit.audit.decoding.driver import Driver, Text, gaps, padded
from accuracy_kit.audit.decoding.rounding import Rounding
from accuracy_kit.audit.decoding.subjects import ROWS
from accuracy_kit.audit.decoding.ways import Way
from accuracy_kit.audit.tape import ranks

_PREFILL, _CHUNK, _LAST = 3, 4, 8
_MOST_ALONE, _MOST_TOGETHER = 40, 12


class Trial(NamedTuple):
    pads: tuple[int, ...]
    ends: tuple[int, ...]
    """Of the pieces, the first of which is the prefill."""
    is_shifted: bool = False
    """Whether the full pass is padded too, with other tokens, so that its positions are shifted alike."""

    def unpadded(self) -> "Trial":
        return Trial((0,) * len(self.pads), self.ends)

    def start_of(self, end: int) -> int:
        return (0, *self.ends)[self.ends.index(end)]


class Gap(NamedTuple):
    """At the first token that differs."""

    column: int
    row: int
    end: int
    size: float
    trial: Trial


def single_tokens(length: int, windows: list[int], pads: tuple[int, ...]) -> Iterator[Trial]:
    """From a short prefill, across the edge of each window, and from a long prefill."""
    first = min(max(pads) + _PREFILL, length - 1)
    reached = min(length, first + (_MOST_ALONE if len(pads) == 1 else _MOST_TOGETHER))
    spans = [(first, reached), *((size - 2, size + 4) for size in windows if size + 4 > reached)]
    for start, end in dict.fromkeys([*spans, (length - min(_LAST, length // 4), length)]):
        yield Trial(pads, tuple(range(max(start, first), min(end, length) + 1)))


def chunks(length: int, pads: tuple[int, ...]) -> list[Trial]:
    """A token alone follows each chunk, and reads what that has cached."""
    first = min(max(pads) + _PREFILL, length - 2)
    ends = {first, first + _CHUNK, first + _CHUNK + 1, length - _CHUNK - 1, length - 1, length}
    return [Trial(pads, tuple(sorted(end for end in ends if first <= end <= length)))]


def left_pads(length: int) -> tuple[int, ...]:
    return (0,) * (ROWS - 1) + (min(5, length // 3),)


class Trials:
    def __init__(self, driver: Driver, rounding: Rounding, names: dict[nn.Module, str]) -> None:
        self._driver, self._rounding, self._names = driver, rounding, names
        self._tokens = driver.sample.tokens
        self._wholes: dict[object, torch.Tensor] = {}

    def _text(self, trial: Trial) -> Text:
        return Text(padded(self._tokens[: len(trial.pads)], trial.pads), trial.pads)

    def _whole(self, trial: Trial, way: Way | None, end: int | None = None) -> torch.Tensor:
        if not trial.is_shifted or way is None:
            return self._driver.whole(self._text(trial.unpadded()).until(end or self._tokens.shape[1]))
        text = self._text(trial)
        text = text._replace(tokens=torch.where(text.is_real, text.tokens, self._others(text.tokens)))
        return self._driver.whole(text.until(end or self._tokens.shape[1]), way.forms)

    def _others(self, tokens: torch.Tensor) -> torch.Tensor:
        """Real tokens, each unlike the given one."""
        return torch.where(tokens == self._tokens.min(), self._tokens.max(), self._tokens.min())

    def _expected(self, trial: Trial, way: Way | None, end: int | None = None) -> torch.Tensor:
        key = len(trial.pads), self._driver.dtype, end, way.forms if way and trial.is_shifted else None
        if key not in self._wholes:
            self._wholes[key] = self._whole(trial, way, end)
        return self._wholes[key]

    def gap(self, trial: Trial, way: Way | None, confirms: bool = True) -> Gap | None:
        """Without a way, each piece is a pass over all tokens so far, with no cache."""
        found = None
        for dtype in dict.fromkeys((self._rounding.quick, self._rounding.widest)):
            self._driver.dtype = dtype
            if not (found := self._gap(trial, way)) or not (confirms or found.size < 64 * self._rounding.tolerance):
                break
        return found

    def _gap(self, trial: Trial, way: Way | None) -> Gap | None:
        text, shifts = self._text(trial), (0,) * len(trial.pads) if trial.is_shifted else trial.pads
        whole = self._expected(trial, way)
        ends = trial.ends
        pieces = self._driver.pieces(text, ends, way) if way else ((end, self._whole(trial, way, end)) for end in ends)
        for end, outputs, *_ in pieces:
            if whole.shape[1] > 1:
                expected = padded(whole, shifts)[:, end - outputs.shape[1] : end]
            else:  # the model gives only its last token's outputs
                outputs = outputs[:, -1:]
                expected = torch.stack([self._expected(trial, way, end - own)[row] for row, own in enumerate(shifts)])
            start = end - outputs.shape[1]
            sizes = gaps(outputs, expected).masked_fill(~text.is_real[:, start:end], 0).T
            places = ((sizes > self._rounding.tolerance) & (sizes >= sizes.max() / 8)).nonzero()[:1].tolist()
            own = [Gap(start + column, row, end, float(sizes[column, row]), trial) for column, row in places]
            if everyone := [gap for some in ranks.gathered(own) for gap in some]:
                return min(everyone)
        return None

    def remembers(self, way: Way | None) -> bool:
        """Whether a token's outputs depend on those before it."""
        self._driver.dtype = self._rounding.quick
        text = self._text(Trial((0,), ()))
        other = text._replace(tokens=text.tokens.clone())
        other.tokens[:, :_PREFILL] = self._others(text.tokens[:, :_PREFILL])
        ends = _PREFILL, _PREFILL + 1
        one, another = (
            list(self._driver.pieces(own, ends, way))[-1].outputs if way else self._driver.whole(own.until(ends[1]))
            for own in (text, other)
        )
        return any(ranks.gathered(float(gaps(one[:, -1], another[:, -1])) > self._rounding.tolerance))

    def fills(self, way: Way) -> bool:
        """Whether a prefill returns a cache, or fills the one that it is given."""
        self._driver.dtype = self._rounding.quick
        piece = next(self._driver.pieces(self._text(Trial((0,), ())), (_PREFILL,), way))
        return any(ranks.gathered(piece.has_cache))

    def heeds_mask(self, trial: Trial, way: Way) -> bool:
        text = self._text(trial)
        forms = way.forms._replace(positions=self._driver.as_trained.positions)
        forms = forms._replace(positions=tuple(item for item in forms.positions if item[1] != "rows"))
        one, other = (self._driver.whole(own, forms) for own in (text, text._replace(pads=trial.unpadded().pads)))
        return any(ranks.gathered(float(gaps(one, other).max()) > self._rounding.tolerance))

    def blame(self, gap: Gap, way: Way | None) -> Blame:
        self._driver.dtype = self._rounding.widest
        trial, tracing = gap.trial, Tracing(self._names, self._rounding.tolerance / 4)
        rows, start = len(trial.pads), trial.start_of(gap.end) if way else 0
        if way:
            pieces = self._driver.pieces(self._text(trial), trial.ends, way)
            for _ in range(trial.ends.index(gap.end)):
                next(pieces)
        with tracing.keeping():
            next(pieces) if way else self._whole(trial, None, gap.end)
        column = gap.column - (0 if trial.is_shifted else trial.pads[gap.row])
        piece = Place(rows, gap.end - start, gap.row, gap.column - start)
        with tracing.comparing(piece, Place(rows, self._tokens.shape[1], gap.row, column)):
            self._whole(trial, way)
        return max(ranks.gathered(tracing.blame), key=lambda own: own.module is not None)
