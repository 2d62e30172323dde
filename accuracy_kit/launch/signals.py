"""Hold back the signals that this process gets while it has a child, so that the child can have them first."""

import contextlib
import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator, Sequence

STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
NOTICES = (signal.SIGUSR1, signal.SIGUSR2)
"""A scheduler's warnings. A training may save and end on one, or save and go on."""

_BURST = 0.3  # `timeout` and `uv run` deliver one signal twice, and systemd sends SIGHUP right after SIGTERM
_RECENT = 2.0
_NAMES = " ".join(number.name.removeprefix("SIG") for number in STOPS + NOTICES)
# A shell, whose command line has nothing of ours, so that a signal to all processes of our name passes it by.
_GUARDIAN = f"""
trap '' PIPE
for name in {_NAMES}; do trap "heard=1; echo SIG$name" $name; done
told=
while heard=; read -r line || [ -n "$heard" ]; do told=${{line:-$told}}; done
trap '' {_NAMES}
eval "exec $LAST_DUTY $told"
"""


class Inbox:
    def __init__(self) -> None:
        self.stops: list[int] = []
        """All that have arrived."""
        self._unread: list[int] = []

    def receive(self, number: int, _: object) -> None:
        self._unread.append(number)
        if number in STOPS:
            self.stops.append(number)

    def take(self) -> list[int]:
        """The new signals. Those that come together count once."""
        if not self._unread:
            return []
        time.sleep(_BURST)
        burst, self._unread = dict.fromkeys(self._unread), []
        return [number for number in burst if number in NOTICES] + [number for number in burst if number in STOPS][:1]


@contextlib.contextmanager
def held_back() -> Iterator[Inbox]:
    """When the block ends, a signal to stop has the effect that it would have had at once."""
    inbox, is_main = Inbox(), threading.current_thread() is threading.main_thread()
    numbers = [number for number in STOPS + NOTICES if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, inbox.receive) for number in numbers if is_main}
    try:
        yield inbox
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if inbox.stops:
            signal.raise_signal(inbox.stops[0])


class Guardian:
    """A process beside each child, in a session of its own, that outlives a killed launcher.

    It is also a witness. No signal for the launcher or its group reaches it, so one that does was sent to every process
    of the job, as Slurm and systemd do, and the child has it already.
    """

    def __init__(self, last_duty: Sequence[str], is_apart: bool = True) -> None:
        """It runs `last_duty` if this process dies, and so closes the pipe to it.

        Unless it `is_apart`, it shares this process's group, and so also witnesses a signal to that.
        """
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _GUARDIAN],
            env=os.environ | {"LAST_DUTY": shlex.join(last_duty)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=is_apart,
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


def tell(text: str) -> None:
    with contextlib.suppress(OSError):  # after SIGHUP there may be no terminal
        os.write(2, f"{text}\n".encode())
