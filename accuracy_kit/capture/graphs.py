"""CUDA graphs. While one is captured nothing runs, and when it is replayed no hook does.

So the recorder's reads are captured with the training's work, and what it would have done with their results is kept
as the graph's tape, which is played after each replay.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Tape:
    actions: list[Callable[[], None]] = field(default_factory=list)
    begins_step: bool = False
    """Whether the graph has a forward or backward pass, or an update."""


class _State:
    capturing: Any = None  # for all threads, since the backward pass is captured on another


def is_capturing() -> bool:
    return _State.capturing is not None


def set_capturing(graph: Any) -> None:
    _State.capturing = graph


class Tapes(weakref.WeakKeyDictionary[Any, Tape]):
    """Those of one recording, by graph. One that was captured before the recording began has none."""

    @property
    def open(self) -> Tape | None:
        return None if _State.capturing is None else self.setdefault(_State.capturing, Tape())

    def when_run(self, action: Callable[[], None]) -> None:
        """Do it now or, if the work at hand is only being captured, after each replay."""
        if tape := self.open:
            tape.actions.append(action)
        else:
            action()


@contextmanager
def never_waiting() -> Iterator[None]:
    """Waiting for the GPU would spoil the script's capture. Here it raises before it does."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
