"""Record what a training leaves behind: what it saves, and the weights that it ends with."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from accuracy_kit.capture import saves
from accuracy_kit.capture.adapters.base import Piece
from accuracy_kit.capture.journal import Entry
from accuracy_kit.capture.memory import Memory
from accuracy_kit.capture.recording import Recording

_UNREADABLE = {
    "saved": "the script saved something that could not be read ({why}). Name that file as the profile's "
    '`checkpoint`, and set allow_unseen = ["saved"]',
    "exit_weight": "some weights could not be read at exit ({why}), so a change after the last step shows only in "
    "what the script saves",
}


class Aftermath:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._thread = threading.current_thread()
        self._from_other_threads: list[Entry] = []
        """They come at no particular step, so they all count as the last one's."""

    def after_update(self) -> None:
        self._thread = threading.current_thread()

    def add_saved(self, saved: Any) -> None:
        recording = self._recording
        if threading.current_thread() is self._thread:
            _add(recording, "saved", lambda: saves.pieces_of(saved))
            return
        with recording.journal.held_back() as entries:
            _add(recording, "saved", lambda: saves.pieces_of(saved))
        self._from_other_threads += entries

    def at_the_end(self, recording: Recording) -> None:
        """`recording` may be a copy, which writes an end that is not yet final."""
        recording.journal.add_held(self._from_other_threads)
        if recording.adapter.records_exit_weights:
            _add(recording, "exit_weight", lambda: _still_there(recording))


def _still_there(recording: Recording) -> list[Piece]:
    """By now a framework may have given its memory back."""
    memory, pieces = Memory(), recording.chosen(recording.adapter.exit_weights(recording.optimizers))
    there = [piece for piece in pieces if memory.holds(piece[1])]
    if len(there) < len(pieces):
        recording.adapter.unseen["exit_weight"] = _UNREADABLE["exit_weight"].format(why="their memory is gone")
    return there


def _add(recording: Recording, kind: str, pieces: Callable[[], Iterable[Piece]]) -> None:
    """These may be any objects, in any state of teardown, and the recorded steps are good without them."""
    try:
        recording.add_tensors([kind], pieces())
    except Exception as error:
        recording.adapter.unseen[kind] = _UNREADABLE[kind].format(why=type(error).__name__)
