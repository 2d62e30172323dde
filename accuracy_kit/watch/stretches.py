"""Record a few steps in full now and then, for the checks of one run. The launcher judges them."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from accuracy_kit import checks
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.recording import Recording
from accuracy_kit.records import parts
from accuracy_kit.records.atomic import replacing
from accuracy_kit.watch.diary import Diary
from accuracy_kit.watch.disk import PATIENCE
from accuracy_kit.watch.plan import OWN_CODES, Plan

_FIRST_LENGTH, _LENGTH = 8, 4
_SECOND, _EVERY = 32, 1024
"""They begin at the start, after 32, 64, 128 steps and so on, and then every 1,024."""
_MOST_UNJUDGED = 4
_FOR_A_VERDICT = 120.0


class Stretches(Listener):
    def __init__(self, recording: Recording, plan: Plan, diary: Diary, is_sound: Callable[[], bool]) -> None:
        """A stretch is dropped unless the training `is_sound`, since a NaN would set off other checks too."""
        super().__init__(recording)
        self._plan, self._diary, self._is_sound = plan, diary, is_sound
        self._start = self._step = recording.steps
        self._undo, self._end = ExitStack(), 0
        self._part: bytes | None = None
        self._awaits_verdicts = bool(set(plan.stop_on) - set(OWN_CODES))
        self._open(_FIRST_LENGTH)

    def before_pass(self) -> None:
        """The watchers come and go only here, since in an update torch is going through the optimizer's hooks."""
        if self.recording.is_asleep:
            self._undo.close()
            if self._is_due:
                self._open(_LENGTH)

    def after_update(self) -> None:
        if self._step == self.recording.steps:
            self._is_due = False
            return
        self._step, is_sound = self.recording.steps, self._is_sound()
        done = self._step - self._start
        self._is_due = is_sound and done >= _SECOND and (done % _EVERY == 0 or not done & (done - 1))
        if not self.recording.is_asleep and (self._step >= self._end or not is_sound):
            self._close(is_sound)

    def _open(self, length: int) -> None:
        recording, before = self.recording, self.recording.bus.listeners
        self._end, self._is_due = recording.steps + length, False
        recording.wake(partial(parts.HeldPart, self._hold))
        self._undo.enter_context(recording.heard_by(checks.watchers_for(recording)))
        self._watchers = recording.bus.listeners[len(before) :]
        recording.bus.remove(self)
        recording.bus.add(self)  # last, so that the watchers have heard of an update before their stretch ends
        recording.append_to_last_step(may_wait=True)

    def _hold(self, part: bytes) -> None:
        self._part = part

    def _close(self, is_wanted: bool, may_wait: bool = True) -> None:
        recording, first = self.recording, self.recording.first_step
        for watcher in self._watchers:
            recording.bus.remove(watcher)
        recording.sleep()
        part, self._part = self._part, None
        if not is_wanted or not part or recording.steps == first:
            return
        place = self._plan.folder.checks / f"{first}-{recording.ranks}"
        disk = self._diary.disk
        disk.do(partial(self._hand_over, place, part), PATIENCE * self._awaits_verdicts)
        if self._awaits_verdicts and may_wait:
            deadline = time.monotonic() + _FOR_A_VERDICT
            while disk.do(place.exists, PATIENCE) and self._awaits_verdicts:
                self._awaits_verdicts = time.monotonic() < deadline  # the launcher may be gone
                time.sleep(0.05)
            self._diary.stop_if_marked()

    def _hand_over(self, place: Path, part: bytes) -> None:
        folder = self._plan.folder
        if place.exists() or len(list(folder.checks.glob("*"))) < _MOST_UNJUDGED:
            path = parts.path_of(place, self.recording.rank)
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(part)

    def close(self) -> None:
        self._undo.close()
        if not self.recording.is_asleep and not self.recording.shield.failure:
            self._close(self._is_sound(), may_wait=False)
