"""What a replay gets in place of an object whose effects cannot be undone: a file, a queue or an iterator."""

import copy
import itertools
import threading
from typing import Any

from accuracy_kit.errors import UnableError

_OUTLETS = (
    *("_io", "_csv", "csv", "gzip", "codecs", "tempfile"),
    *("queue", "_queue", "multiprocessing", "concurrent", "socket", "sqlite3"),
)
_GIVING = ("put", "write", "send", "execute", "commit", "submit", "flush", "add_", "close", "truncate", "seek")
_TAKING = ("get", "read", "recv", "fetch")
_SPENT = "the forward pass takes from an iterator, a queue or a file, which cannot be rewound"


def needs_one(value: Any) -> bool:
    kind = type(value)
    if kind is StandIn:
        return False
    is_outlet = kind.__module__.partition(".")[0] in _OUTLETS or kind.__name__ == "SummaryWriter"
    return is_outlet or hasattr(kind, "__next__")


class StandIn:
    """What is given to it is dropped. To other threads it is the object itself."""

    def __init__(self, real: Any) -> None:
        self._real, self._thread = real, threading.get_ident()
        self._counter = copy.copy(real) if type(real) is itertools.count else None
        self.has_counted = False

    def __getattr__(self, name: str) -> Any:
        if threading.get_ident() == self._thread:
            if name.startswith(_GIVING):
                return lambda *_, **__: None
            if name.startswith(_TAKING):
                raise UnableError(_SPENT)
        return getattr(self._real, name)

    def __iter__(self) -> Any:
        return self if threading.get_ident() == self._thread else iter(self._real)

    def __next__(self) -> Any:
        if threading.get_ident() != self._thread:
            return next(self._real)
        if self._counter is None:
            raise UnableError(_SPENT)
        self.has_counted = True
        return next(self._counter)

    def __enter__(self) -> Any:
        return self if threading.get_ident() == self._thread else self._real.__enter__()

    def __exit__(self, *error: object) -> Any:
        return None if threading.get_ident() == self._thread else self._real.__exit__(*error)
