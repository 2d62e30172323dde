"""All that a rank keeps and says: its curves, its incidents, and the end that `--stop-on` asks for."""

import io
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.optim import Optimizer

from accuracy_kit.capture import modules
from accuracy_kit.capture.dtensors import local_or_itself
from accuracy_kit.capture.recording import Recording
from accuracy_kit.checks import GRADIENT_NORM, LOSS, is_sampled
from accuracy_kit.launch import signals
from accuracy_kit.watch import history, incidents
from accuracy_kit.watch.disk import PATIENCE, Disk, say
from accuracy_kit.watch.history import History
from accuracy_kit.watch.incidents import Incident
from accuracy_kit.watch.layers import Weights
from accuracy_kit.watch.plan import STOPPED, Plan
from accuracy_kit_kernels.dispatch import unintercepted

if TYPE_CHECKING:
    from accuracy_kit.watch.inquiry import Inquiry

_SAVED_EVERY = 5.0
_UPDATES_EVERY = 50
_EARLIER = 200
_SAVERS = ("torch.serialization", "safetensors", "torch.distributed.checkpoint")
_TO_SAVE = 600.0


def steps_done(optimizers: Sequence[Optimizer], plan: Plan) -> int:
    """Before this start: as the optimizer counts them or, if it keeps no count, as the folder does."""
    for optimizer in optimizers:
        tables = [*optimizer.param_groups, *optimizer.state.values()]
        counts = [table["step"] for table in tables if isinstance(table, dict) and "step" in table]
        if counts := [local_or_itself(count) for count in counts if isinstance(count, int | float | torch.Tensor)]:
            return max(map(int, counts))
        if any("betas" in group for group in optimizer.param_groups):
            return 0
    earlier = Disk(False).do(lambda: History.read(history.path_of(plan.folder, 0)), PATIENCE)
    return earlier.facts["step"] if earlier else 0


class Diary:
    def __init__(self, recording: Recording, plan: Plan) -> None:
        self._recording, self._plan, self._start = recording, plan, recording.steps
        self._is_speaker = recording.rank == 0 and not plan.explained_step
        self.disk = Disk(recording.rank == 0)
        self._path = history.path_of(plan.folder, recording.rank)
        self._history: History | None = None
        if history.is_kept_by(recording.rank, recording.ranks) and not plan.explained_step:
            self._history = self.disk.do(lambda: History.read(self._path), PATIENCE) or History()
            self._history.rewind(recording.steps)
        self._values: dict[str, float] = {}
        self._norm: torch.Tensor | None = None
        self._weights: Weights | None = None
        self._rate, self._saved_at = math.nan, -math.inf
        self._obstacle: str | None = None
        self._has_said_obstacle = False
        if plan.stop_on:
            self.stop_if_marked()  # torchrun starts a failed job again

    def earlier(self) -> Iterator[dict[str, float]]:
        """The steps just before this start, if the job is known to go on from them."""
        is_resumed = any(getattr(optimizer, "state", None) for optimizer in self._recording.optimizers)
        if self._history and is_resumed and self._recording.ranks == 1:
            steps, values, _ = self._history.curves.points()
            if len(steps) and steps[-1] == self._start:
                for step, (loss, norm, _) in zip(steps[-_EARLIER:], values[-_EARLIER:].tolist(), strict=True):
                    yield {LOSS: loss, GRADIENT_NORM: norm} if step > self._start - _EARLIER else {}

    # The curves.

    @unintercepted
    def before_update(self, step: int) -> None:
        if self._history and not self._values:
            self._rate = float(self._recording.optimizers[0].param_groups[0].get("lr") or 0)
            done = step - 1 - self._start
            if step % _UPDATES_EVERY == 0 or (done < _UPDATES_EVERY and is_sampled(done)):
                self._weights = Weights(self._recording)

    def note(self, values: dict[str, float], optimizer: int) -> None:
        self._values = self._values or values

    @unintercepted
    def note_norm(self, norm: torch.Tensor) -> None:
        """A rank may hold only a share of the gradients, and a framework's norm is of all."""
        if self._values and type(norm) is torch.Tensor and norm.numel() == 1:
            self._values[GRADIENT_NORM] = norm.item()

    def note_obstacle(self, obstacle: str | None) -> None:
        self._obstacle = obstacle
        if obstacle and self._is_speaker and not self._has_said_obstacle:
            self._has_said_obstacle = True
            say(f"{obstacle}. NaNs and spikes are still found, without their operator or samples")

    def end_step(self, step: int, inquiry: "Inquiry") -> None:
        values, weights, self._values, self._weights = self._values, self._weights, {}, None
        if not self._history:
            return
        self._history.curves.add(step, (values.get(LOSS, math.nan), values.get(GRADIENT_NORM, math.nan), self._rate))
        if weights:
            self._history.add_updates(step, Weights(self._recording).moved_since(weights))
        self._history.facts |= {"step": step, "rechecks": inquiry.rechecks, "repeating": inquiry.repeats.share}
        if time.monotonic() > self._saved_at + _SAVED_EVERY:
            self._save()

    def _save(self, has_ended: bool = False) -> None:
        if self._history:
            facts = {"ranks": self._recording.ranks, "obstacle": self._obstacle, "has_ended": has_ended}
            self._history.facts |= facts | {"failure": self._recording.shield.failure}
            self._saved_at = time.monotonic()
            self.disk.write(self._path, self._history.as_bytes())

    def close(self) -> None:
        self._save(has_ended=True)
        self.disk.close()

    # Incidents.

    def tell(self, incident: Incident, is_writer: bool, batch: bytes | None = None) -> None:
        if not is_writer:
            return
        incident.launch = f"{self._plan.launch}.{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        written = self.disk.do(lambda: [incidents.write(self._plan.folder, incident, batch)], PATIENCE)
        if written != [None]:
            signals.tell(incident.as_text(written[0] if written else None))

    def stops_for(self, incident: Incident) -> bool:
        return not {incident.code, incident.symptom}.isdisjoint(self._plan.stop_on)

    def stop_if_marked(self) -> None:
        if self.disk.do(self._plan.folder.stop_mark(self._plan.launch).exists, PATIENCE):
            self.stop()

    def stop(self) -> NoReturn:
        """No `finally` block and no exit handler runs, since those save. A save that is under way may end."""
        deadline = time.monotonic() + _TO_SAVE
        while _is_another_thread_saving() and time.monotonic() < deadline:
            time.sleep(0.1)
        for stream in [sys.stdout, sys.stderr, *modules.live_instances(io.TextIOWrapper | io.BufferedWriter, False)]:
            with suppress(Exception):
                stream.flush()
        self.disk.write(self._plan.folder.stop_mark(self._plan.launch), b"", PATIENCE)
        os._exit(STOPPED)


def _is_another_thread_saving() -> bool:
    others: list[Any] = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
    homes = (str(frame.f_globals.get("__name__")) for top in others for frame, _ in traceback.walk_stack(top))
    return any(home.startswith(_SAVERS) for home in homes)
