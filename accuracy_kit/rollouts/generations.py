"""One batch as it is being generated: which calls go on with it, and the events that tell of its draws."""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from accuracy_kit.rollouts import draws, temperatures
from accuracy_kit.rollouts.calls import Feed, alive
from accuracy_kit.rollouts.draws import Manner

_CURVED_ROWS, _CURVED_DRAWS = 4, 16
_MOST_WAITING = 96 << 20  # bytes


@dataclass
class Call:
    """One that may yet be drawn from. Only its last position is kept, since an evaluation's logits are large."""

    feed: Feed
    fed: torch.Tensor
    called: list[weakref.ref[nn.Module]]
    last: torch.Tensor
    whole: weakref.ref[torch.Tensor]
    routes: tuple[torch.Tensor | None, int]

    @property
    def modules(self) -> list[nn.Module]:
        return alive(self.called)


class _Draw(NamedTuple):
    logits: torch.Tensor
    chances: torch.Tensor | None
    picks: torch.Tensor
    fed: torch.Tensor
    positions: torch.Tensor | None
    routes: torch.Tensor | None


class Generation:
    def __init__(self, number: int, model: int, manner: Manner, positions_key: str | None, rows: int) -> None:
        self.number, self.manner, self._model, self._positions_key = number, manner, model, positions_key or ""
        self._rows, self._kept = rows, list[int]()
        self._length = self._width = self._count = self._described = self._choices = 0
        self._state: weakref.ref[Any] | None = None
        self._is_heard = False
        self._waiting: list[_Draw] = []
        self._last, self._is_live = draws.blank(rows), np.ones(rows, bool)

    def _is_cached(self, call: Call) -> bool:
        return call.feed.ids.shape[1] == 1 and (self._length == 1 or self._count == 1)

    def surely_goes_on(self, call: Call) -> bool:
        """Told without reading any value: the same cache or a longer mask, for draws that are heard."""
        feed = call.feed
        is_alike = id(call.modules[0]) == self._model and len(call.last) == self._rows and self._is_cached(call)
        has_same_state = feed.state is not None and self._state is not None and feed.state() is self._state()
        return is_alike and self._is_heard and (has_same_state or feed.width == self._width + 1)

    def goes_on(self, call: Call) -> bool:
        """No draw may be waiting."""
        length, last = call.feed.ids.shape[1], self._last
        is_uncached = length > 1 and length - self._length in (0, 1)
        if id(call.modules[0]) != self._model or not (is_uncached or self._is_cached(call)):
            return False
        fed = call.fed.cpu().numpy()
        if len(fed) < self._rows:
            return self._drop_the_finished(fed[:, -1])
        if len(fed) > self._rows or (is_uncached and (fed[:, -2] != last["fed"]).any()):
            return False
        follows = _follows(last, fed[:, -1])
        # A row that has ended is fed padding, just after its end token was drawn or fed.
        has_ended = self._is_live & ~follows
        is_new_end = has_ended & (last["fed"] != fed[:, -1])
        kinds_of_end = min(len(np.unique(last[name][is_new_end])) for name in ("token", "fed"))
        ends_alike = is_uncached or kinds_of_end < 2 + 2 * call.feed.has_state
        is_padded = bool(ends_alike and len(np.unique(fed[has_ended, -1])) < 2 and (self._is_live & follows).any())
        if not is_uncached and (told := call.feed.others.get(self._positions_key)) is not None:
            positions = told[..., -1].cpu().numpy()
            return bool((positions > last["position"]).any() or (is_padded and positions.any()))
        return is_padded or call.feed.width == self._width + 1

    def _drop_the_finished(self, fed: np.ndarray) -> bool:
        """Some samplers take the rows that have met their end token out of the batch."""
        for tokens in (self._last["token"], self._last["fed"]):
            for kept in (np.flatnonzero(tokens != end) for end in np.unique(tokens)):
                if np.array_equal(self._last["token"][kept], fed):
                    self._rows, self._kept = len(kept), kept.tolist()
                    self._last, self._is_live = self._last[kept], self._is_live[kept]
                    return True
        return False

    def add(self, call: Call, chances: torch.Tensor | None, picks: torch.Tensor) -> bool:
        """Return whether it may wait for more. Describing many at once spares the host its time for each token."""
        feed, routes = call.feed, call.routes[0]
        if chances is not None and self.manner.slope is None and self._count:
            self.manner = draws.manner_of(call.last, chances) or self.manner
        positions = feed.others.get(self._positions_key)
        copies = [item if item is None else item.clone() for item in (chances, positions)]
        self._waiting.append(_Draw(call.last, copies[0], picks.clone(), call.fed, copies[1], routes))
        self._length, self._width, self._state, self._choices = (
            feed.ids.shape[1],
            feed.width,
            feed.state,
            call.routes[1],
        )
        self._count, self._is_heard = self._count + 1, chances is not None
        has_room = (len(self._waiting) + 1) * call.last.numel() * (call.last.itemsize + 4) <= _MOST_WAITING
        return has_room and self._is_heard and self.manner.slope is not None and self._count > 1

    def events(self) -> list[dict[str, Any]]:
        """Of the draws that wait."""
        waiting, self._waiting, rows = self._waiting, [], self._rows
        if not waiting:
            return []
        logits = torch.cat([own.logits for own in waiting])
        chances = [own.chances for own in waiting if own.chances is not None]
        picks = torch.cat([own.picks for own in waiting])
        table, tokens = draws.described(logits, torch.cat(chances) if chances else None, picks, self.manner)
        for name, columns in (
            ("fed", [own.fed for own in waiting]),
            ("position", [own.positions for own in waiting]),
            ("route", [own.routes for own in waiting]),
        ):
            if len(known := [column[..., -1].expand(rows) for column in columns if column is not None]) == len(columns):
                table[name] = torch.cat(known).cpu().numpy()
        table = table.reshape(len(waiting), rows)
        curves: Any = ()
        if (curved := min(_CURVED_DRAWS - self._described, len(waiting))) > 0:
            most = _CURVED_ROWS if chances else 4 * _CURVED_ROWS  # they are all that tells of an unheard temperature
            some = (item.unflatten(0, (-1, rows))[:curved, :most].flatten(0, 1) for item in (logits, tokens))
            curves = temperatures.curves(*some).cpu().numpy().reshape(curved, -1)
        events = []
        for place, draw in enumerate(table):
            event = {"session": self.number, "draw": draw, "slope": self.manner.slope, "choices": self._choices}
            event |= {"rows": self._kept} if self._kept else {}
            events.append(event | ({"curve": curves[place]} if place < len(curves) else {}))
            self._is_live &= _follows(self._last, draw["fed"]) | (not self._described)
            self._last, self._kept, self._described = draw, [], self._described + 1
        return events


def _follows(draw: np.ndarray, fed: np.ndarray) -> np.ndarray:
    return (draw["token"] == fed) | (draw["token"] < 0)
