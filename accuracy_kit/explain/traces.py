"""The modules and operators of one step on one rank, in their order."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

DIGITS = 16
"""How much of a tensor's digest an event keeps."""


class View(NamedTuple):
    """An operator that only gives another look at a tensor's memory."""

    operator: str
    module: str
    place: str
    is_backward: bool
    arguments: str


class Source(NamedTuple):
    """Where a tensor that an operator was given comes from."""

    writer: int | None
    """The event that last wrote to its memory."""
    layout: str
    views: Sequence[View] = ()
    """How it was taken from that memory."""
    is_received: bool = False
    """Whether a collective has had the memory since."""


class Event(NamedTuple):
    operator: str
    module: str
    place: str
    """FILE:LINE. In torch's own backward, that of the forward's call."""
    is_backward: bool
    arguments: str
    """Those that are no tensors."""
    inputs: list[str]
    outputs: list[str]
    began: int | None = None
    """For a module's forward, how many events came before its call. The first release did not say."""
    sources: Sequence[Source] = ()
    """One for each input."""
    target: Source | None = None
    """What it wrote into, if it made no new tensor."""
    step: int | None = None


def trace_path(run: Path, rank: int) -> Path:
    return run / f"trace-{rank}.json"


def kept_path(run: Path, rank: int, suffix: str) -> Path:
    """The kept tensors are saved as "pt", and for a reader without torch as "npz"."""
    return run / f"output-{rank}.{suffix}"


def read(run: Path, rank: int) -> list[Event] | None:
    path = trace_path(run, rank)
    return [_typed(Event(*event)) for event in json.loads(path.read_bytes())] if path.exists() else None


def _typed(event: Event) -> Event:
    return event._replace(sources=list(map(_source, event.sources)), target=event.target and _source(event.target))


def _source(stored: Sequence[Any]) -> Source:
    writer, layout, views, is_received = stored
    return Source(writer, layout, [View(*view) for view in views], is_received)
