"""Record what a training leaves behind: what it saves, and the weights that it ends with."""

import contextlib
import threading
from collections.abc import Callable, Iterable

import torch

from accuracy_kit.capture import launcher, modules
from accuracy_kit.capture.adapters.base import Piece
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.journal import Entry
from accuracy_kit.capture.memory import Memory
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.saves import Save
from accuracy_kit.capture.tensors import held_in
from accuracy_kit.records import digests

_UNREADABLE = {
    "saved": "the script saved something that could not be read ({why}). Name that file as the profile's "
    '`checkpoint`, and set allow_unseen = ["saved"]',
    "exit_weight": "some weights could not be read at exit ({why}), so a change after the last step shows only in "
    "what the script saves",
}


class Aftermath(Listener):
    hears_captures = True

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._thread = threading.current_thread()
        self._from_other_threads: list[Entry] = []
        """They come at no particular step, so they all count as the last one's."""
        self._files: list[str] = []

    def after_update(self) -> None:
        self._thread = threading.current_thread()

    def on_save(self, save: Save) -> None:
        recording = self.recording
        if threading.current_thread() is self._thread:
            _add(recording, "saved", save.pieces)
            self._files.append(digests.of_bytes(save.file.encode(errors="replace"))[:8])
            return
        with recording.journal.held_back() as entries:
            _add(recording, "saved", save.pieces)
        self._from_other_threads += entries

    def at_the_end(self, recording: Recording, is_final: bool) -> None:
        recording.journal.add_held(self._from_other_threads)
        if recording.adapter.records_exit_weights:
            _add(recording, "exit_weight", lambda: _still_there(recording))
        recording.final_facts |= {"saved_as": self._files, "persistent": _persistent_buffers(recording)}


def note_unrecorded(save: Save) -> None:
    """A process that does not train has no rows to put a save in. What a data loader's worker saves is data."""
    if not torch.utils.data.get_worker_info() and launcher.has_training_begun():
        with contextlib.suppress(Exception):
            if next(save.pieces(), None) is None:
                return
        launcher.mark_saving()


def _persistent_buffers(recording: Recording) -> list[str]:
    """Those that a state_dict has."""
    kept = {
        id(buffer)
        for _, module in modules.modules_of(recording.adapter.models)
        for key, buffer in module._buffers.items()
        if key not in module._non_persistent_buffers_set
    }
    return [name for name, piece in recording.adapter.buffers() if id(held_in(piece)) in kept]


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
