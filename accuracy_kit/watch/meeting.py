"""The ranks agree on what to do before an update. They use the job's store, where no wait is without an end."""

import itertools
import json
import os
import zlib
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_PATIENCE = timedelta(seconds=30)
_BITS = 15
"""For the count of ranks, and for that of each of up to three flags."""
_ALL_THERE, _MISSED, _LEFT = b"all there", b"missed", b"left"
_FIRST_PAUSE = 100
_BEGINNINGS = itertools.count()


class Meeting:
    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self._store: Any = None
        if ranks > 1 and dist.is_available() and dist.is_initialized():
            # A connection of our own, since a wait blocks it for NCCL's watchdog too.
            self._store = dist.distributed_c10d._get_default_store().clone()  # type: ignore[attr-defined]
        self._prefix = f"accuracy-kit/watch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{next(_BEGINNINGS)}"
        self._update = self._turn = self._paused_until = 0
        self._pause = _FIRST_PAUSE
        self._spent: deque[str] = deque()
        self._collectives = Counter[str]()
        """By group, since the latest meeting."""
        self._has_dropped_out = False

    def next_update(self) -> None:
        self._update, self._turn = self._update + 1, 0

    def _next_key(self) -> str:
        self._turn, self._has_dropped_out = self._turn + 1, False
        self._collectives.clear()
        return f"{self._prefix}/{self._update}/{self._turn}"

    def any_of(self, *flags: bool) -> list[bool] | None:
        """For each flag, whether any rank has it. It is None for all ranks or for none, if some rank did not come."""
        if self._ranks == 1:
            return list(flags)
        if self._store is None or self._update < self._paused_until:
            return None
        key, own = self._next_key(), sum(flag << _BITS * place for place, flag in enumerate((True, *flags)))
        try:
            total = self._store.add(f"{key}/count", own)
            is_last = total % (1 << _BITS) == self._ranks
            outcome = self._settled(f"{key}/outcome", str(total) if is_last else None)
            if outcome:
                self._forget(*[f"{key}/count", f"{key}/outcome"] * (self._rank == 0))
        except RuntimeError:  # the store has gone with its rank
            self._store = outcome = None
        return outcome and [
            bool(int(outcome) >> _BITS * place & (1 << _BITS) - 1) for place in range(1, len(flags) + 1)
        ]  # type: ignore[return-value]

    def _first_word(self, key: str, proposal: str | bytes | None) -> bytes:
        """Only that counts, so a rank that gives up and one that comes late never go different ways."""
        if proposal is None:
            with suppress(RuntimeError):
                self._store.wait([key], _PATIENCE)
        return self._store.compare_set(key, "", proposal or _MISSED)

    def _settled(self, key: str, proposal: str | None) -> bytes | None:
        outcome = self._first_word(key, proposal)
        if outcome == _LEFT:
            self._store = None
        elif outcome == _MISSED:
            self._paused_until, self._pause = self._update + self._pause, self._pause * 4
        return None if outcome in (_LEFT, _MISSED) else outcome

    def _forget(self, *keys: str) -> None:
        """All ranks have come here, and so have read the earlier keys."""
        while self._spent:
            self._store.delete_key(self._spent.popleft())
        self._spent += keys

    def decided(self, own: Any, decide: Callable[[Sequence[Any]], Any]) -> Any:
        """What rank 0 makes of all ranks' JSON values. If they cannot meet, each decides on its own."""
        if self._ranks > 1 and self._store is not None and self._update >= self._paused_until:
            key = self._next_key()
            keys = [f"{key}/{rank}" for rank in range(self._ranks)]
            self._store.set(keys[self._rank], json.dumps(own))
            if self.any_of() is not None:
                proposal = None
                if self._rank == 0:
                    proposal = json.dumps(decide(list(map(json.loads, self._store.multi_get(keys)))))
                    self._spent += [*keys, f"{key}/outcome"]
                if outcome := self._settled(f"{key}/outcome", proposal):
                    return json.loads(outcome)
        return decide([own])

    def may_begin(self, collective: str, group: Any) -> bool:
        """In a replay, whether all of the group have come to it. A collective itself would wait for good."""
        if self._store is None or self._has_dropped_out:
            return False
        key, own = self._key_of(group.group_name), 1 + (zlib.crc32(collective.encode()) << _BITS)
        self._collectives[group.group_name] += 1
        self._spent += [f"{key}/count", f"{key}/outcome"] * (group.rank() == 0)
        total, proposal = self._store.add(f"{key}/count", own), None
        if total % (1 << _BITS) == group.size():
            proposal = _ALL_THERE if total == own * group.size() else _MISSED
        return self._first_word(f"{key}/outcome", proposal) == _ALL_THERE

    def _key_of(self, group_name: str) -> str:
        return f"{self._prefix}/{self._update}/{self._turn}/{group_name}/{self._collectives[group_name]}"

    def drop_out(self) -> None:
        """Of all replays until the next meeting."""
        if self._store is not None and not self._has_dropped_out:
            self._has_dropped_out = True
            for name in dist.distributed_c10d._world.pg_names.values():
                self._spent.append(key := f"{self._key_of(name)}/outcome")
                self._first_word(key, _LEFT)

    def go_alone(self) -> None:
        self._store = None

    def leave(self) -> None:
        """So that the others need not wait for this rank even once."""
        self.drop_out()
        store, self._store = self._store, None
        for update, turn in ((self._update, self._turn + 1), (self._update + 1, 1)) if store else ():
            store.compare_set(f"{self._prefix}/{update}/{turn}/outcome", "", _LEFT)
