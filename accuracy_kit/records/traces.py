"""The modules and operators of one step on one rank, in their order."""

import json
from pathlib import Path
from typing import NamedTuple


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


def trace_path(run: Path, rank: int) -> Path:
    return run / f"trace-{rank}.json"


def kept_path(run: Path, rank: int) -> Path:
    return run / f"output-{rank}.pt"


def read(run: Path, rank: int) -> list[Event] | None:
    path = trace_path(run, rank)
    return [Event(*event) for event in json.loads(path.read_bytes())] if path.exists() else None
