"""The few words that the ranks exchange during the experiments. The step itself gets no collective from us."""

import pickle
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from accuracy_kit.audit.tape.entries import Entry, Exchange
from accuracy_kit.errors import UnableError

_MOST_BYTES = 1 << 22
"""torchrun's store refuses a value of 8 MB."""


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def own() -> int:
    return dist.get_rank() if count() > 1 else 0


class _Talk:
    """It goes through the job's store, where a rank that gives up can say so, and leaves no other waiting."""

    topic, turn = "", 0
    is_replaying = False
    """Other ranks may be waiting in a collective of the tape."""


@contextmanager
def talking_of(topic: str) -> Iterator[None]:
    _Talk.topic, _Talk.turn = f"accuracy-kit/{topic}", 0
    try:
        yield
    finally:
        if count() > 1:
            _store().set(f"{_Talk.topic}/left/{own()}", "")


@contextmanager
def replaying(entries: list[Entry]) -> Iterator[None]:
    """After an error within, the process has to end, or the others would wait for it."""
    _Talk.is_replaying = bool(exchanges_in(entries))
    yield
    _Talk.is_replaying = False


def are_waiting() -> bool:
    return _Talk.is_replaying


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _heard(rank: int) -> Any:
    key, store = f"{_Talk.topic}/{_Talk.turn}/{rank}", _store()
    while not store.check([key]):
        if store.check([f"{_Talk.topic}/left/{rank}"]) and not store.check([key]):
            raise UnableError(f"rank {rank} could not take part")
        time.sleep(0.005)
    return pickle.loads(b"".join(store.get(f"{key}/{place}") for place in range(int(store.get(key)))))


def _exchange(item: Any, speakers: Sequence[int]) -> list[Any]:
    _Talk.turn += 1
    if own() in speakers:
        key, data = f"{_Talk.topic}/{_Talk.turn}/{own()}", pickle.dumps(item)
        starts = range(0, len(data), _MOST_BYTES)
        for place, start in enumerate(starts):
            _store().set(f"{key}/{place}", data[start : start + _MOST_BYTES])
        _store().set(key, str(len(starts)))
    return [item if rank == own() else _heard(rank) for rank in speakers]


def gathered(item: Any) -> list[Any]:
    return _exchange(item, range(count())) if count() > 1 else [item]


def told_by(rank: int, item: Any = None) -> Any:
    return _exchange(item, [rank])[0]


def exchanges_in(entries: list[Entry]) -> list[Exchange]:
    return [entry for entry in entries if isinstance(entry, Exchange) and entry.group.size() > 1]


def agree_on(entries: list[Entry] | None) -> bool:
    """Whether all ranks can replay their entries, and would call the same collectives. None is a rank that cannot."""
    calls: dict[tuple[int, ...], list[str]] = {}
    for entry in exchanges_in(entries or []):
        calls.setdefault(tuple(dist.get_process_group_ranks(entry.group)), []).append(entry.kind)
    everyone = gathered(None if entries is None else calls)
    if None in everyone:
        return False
    return all(everyone[rank].get(group) == kinds for own in everyone for group, kinds in own.items() for rank in group)
