"""The few words that the ranks exchange during the experiments. The step itself gets no collective from us."""

from typing import Any

import torch.distributed as dist

from accuracy_kit.audit.tape.entries import Entry, Exchange


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def own() -> int:
    return dist.get_rank() if count() > 1 else 0


def gathered(item: Any) -> list[Any]:
    items = [item] * count()
    if len(items) > 1:
        dist.all_gather_object(items, item)
    return items


def told_by(rank: int, item: Any = None) -> Any:
    dist.broadcast_object_list(box := [item], rank)
    return box[0]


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
