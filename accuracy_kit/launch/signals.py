"""Hold back the signals that this process gets while it has a child, so that the child can have them first."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
NOTICES = (signal.SIGUSR1, signal.SIGUSR2)
"""A scheduler's warnings. A training may save and end on one, or save and go on."""

_BURST = 0.3  # `timeout` and `uv run` deliver one signal twice, and systemd sends SIGHUP right after SIGTERM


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


def tell(text: str) -> None:
    with contextlib.suppress(OSError):  # after SIGHUP there may be no terminal
        os.write(2, f"{text}\n".encode())
