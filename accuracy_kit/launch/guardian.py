"""A process beside each child, in a session of its own, that outlives a killed launcher.

It is also a witness. No signal for the launcher or its group reaches it, so one that does was sent to every process of
the job, as Slurm and systemd do, and the child has it already.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Iterable, Sequence

from accuracy_kit.launch.signals import NOTICES, STOPS

_RECENT = 2.0
_NAMES = " ".join(number.name.removeprefix("SIG") for number in STOPS + NOTICES)
# A shell, whose command line has nothing of ours, so that a signal to all processes of our name passes it by.
_SCRIPT = f"""
trap '' PIPE
for name in {_NAMES}; do trap "heard=1; echo SIG$name" $name; done
told=
while heard=; read -r line || [ -n "$heard" ]; do told=${{line:-$told}}; done
trap '' {_NAMES}
eval "exec $LAST_DUTY $told"
"""


class Guardian:
    def __init__(self, last_duty: Sequence[str]) -> None:
        """It runs `last_duty` if this process dies, and so closes the pipe to it."""
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT],
            env=os.environ | {"LAST_DUTY": shlex.join(last_duty)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdin
        assert self._process.stdout
        self._orders, self._reports = self._process.stdin, self._process.stdout
        os.set_blocking(self._reports.fileno(), False)
        self._heard: dict[str, float] = {}

    def listen(self) -> None:
        self._heard |= dict.fromkeys((self._reports.read(1024) or b"").decode().split(), time.monotonic())

    def also_got(self, number: int) -> bool:
        self.listen()
        heard_at = self._heard.pop(signal.Signals(number).name, None)
        return heard_at is not None and time.monotonic() - heard_at < _RECENT

    def note_saving(self, processes: Iterable[int]) -> None:
        with contextlib.suppress(OSError):
            self._orders.write(f"{' '.join(map(str, processes))}\n".encode())

    def dismiss(self) -> None:
        with self._process:
            self._process.kill()
