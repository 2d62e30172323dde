"""What a replay gets in place of an object whose effects cannot be undone: a file, a queue or an iterator."""

import copy
import io
import itertools
import threading
from collections.abc import Callable
from types import BuiltinMethodType, MethodType, MethodWrapperType
from typing import Any

from accuracy_kit.errors import UnableError

_OUTLETS = (
    *("_io", "_csv", "csv", "gzip", "codecs", "tempfile"),
    *("queue", "_queue", "multiprocessing", "concurrent", "socket", "sqlite3"),
)
_GIVING = ("put", "write", "send", "execute", "commit", "submit", "flush", "add_", "close", "truncate", "seek")
_TAKING = ("get", "read", "recv", "fetch")
_SPENT = "the forward pass takes from an iterator, a queue or a file, which cannot be rewound"
_METHODS = (MethodType, BuiltinMethodType, MethodWrapperType)


def _owner_of(value: Any) -> Any:
    """A script may keep just a method, such as a file's `write`."""
    return value.__self__ if type(value) in _METHODS else value


def _is_outlet(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _OUTLETS or kind.__name__ == "SummaryWriter"


def needs_one(value: Any) -> bool:
    kind = type(_owner_of(value))
    return kind is not StandIn and (_is_outlet(kind) or hasattr(kind, "__next__"))


def needs_one_if_passed(value: Any) -> bool:
    """As a default is. Other iterators and files in memory are mostly the step's own."""
    kind = type(_owner_of(value))
    return kind is itertools.count or (_is_outlet(kind) and kind not in (io.StringIO, io.BytesIO))


class StandIns:
    """One for each object, from however many places that is reached."""

    def __init__(self) -> None:
        self._made: dict[int, StandIn] = {}

    def of(self, value: Any) -> Any:
        owner = _owner_of(value)
        twin = self._made.get(id(owner)) or self._made.setdefault(id(owner), StandIn(owner))
        return twin if owner is value else StandIn(value, lambda: getattr(twin, value.__name__))

    @property
    def have_counted(self) -> bool:
        return any(twin.has_counted for twin in self._made.values())


class StandIn:
    """What is given to it is dropped. To other threads it is the object itself."""

    def __init__(self, real: Any, method: Callable[[], Any] | None = None) -> None:
        self._real, self._method, self._thread = real, method, threading.get_ident()
        self._counter = copy.copy(real) if type(real) is itertools.count else None
        self.has_counted = False

    def __getattr__(self, name: str) -> Any:
        if threading.get_ident() == self._thread:
            if name.startswith(_GIVING):
                return lambda *_, **__: None
            if name.startswith(_TAKING):
                raise UnableError(_SPENT)
        return getattr(self._real, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._method() if self._method else self._real)(*args, **kwargs)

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
