"""Keep the recorder's work apart from the training: it stays out of the script's modes, and its errors stay here."""

import functools
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode, _push_mode

from accuracy_kit.capture import graphs, launcher, patches
from accuracy_kit.errors import AccuracyKitError, CapabilityError, PortabilityError, UsageError, failure_of


class Shield:
    """After the first error, the training goes on unrecorded, and the record gives no verdict."""

    demanded: tuple[type[Exception], ...] = (CapabilityError, PortabilityError, UsageError)
    """The user has asked for something that cannot be, so stopping at once is the service."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self.guests: dict[type, str] = {}
        """The listeners that other packages bring, and what to call each."""
        self._culprit: str | None = None

    def run(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return None if the work failed, or an earlier one did."""
        if self.failure:
            return None
        try:
            with torch._C.DisableTorchFunction():
                if not torch._C._len_torch_dispatch_stack() and not graphs.is_capturing():
                    return work(*args, **kwargs)
                with _outside_users_modes(), graphs.never_waiting() if graphs.is_capturing() else nullcontext():
                    return work(*args, **kwargs)
        except Exception as error:
            self._absorb(error)
            return None

    def guarded(self, hook: Callable[..., Any], owner: type | None = None) -> Callable[..., Any]:
        """For what the training is to call."""
        return patches.uncompiled(functools.partial(self.run, self.blaming(hook, owner)))

    def blaming(self, work: Callable[..., Any], owner: type | None) -> Callable[..., Any]:
        """The work of a guest in a form whose failure names it. It may neither stop the training nor end it."""
        if owner not in self.guests:
            return work

        def blamed(*args: Any, **kwargs: Any) -> Any:
            try:
                return work(*args, **kwargs)
            except (Exception, SystemExit) as error:
                if _is_from_a_signal(error):
                    raise
                self._culprit = failure_of(self.guests[owner], error)
                raise RuntimeError(self._culprit) from error

        return blamed

    def clean_up(self, work: Callable[[], None]) -> None:
        """Unlike other work, it is also done after a failure."""
        try:
            work()
        except Exception as error:
            self._absorb(error)

    def around(self, wrapper: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For a wrapper whose own work lies around the training's call, which happens once whatever goes wrong."""
        call = _Call(original)
        try:
            return wrapper(call, *args, **kwargs)
        except Exception as error:
            if error is call.error:
                raise
            self._absorb(error)
        if call.error:
            raise call.error
        return call.result if call.is_done else original(*args, **kwargs)

    def _absorb(self, error: Exception) -> None:
        if isinstance(error, self.demanded):
            raise error
        is_scripts = _is_from_a_signal(error)
        if not self.failure:
            cause = self._culprit or _cause_of(error, is_scripts)
            self.failure = f"the recorder failed, and the training went on without it: {cause}"
            launcher.mark_broken(self.failure)
            with suppress(OSError):  # its disk may be full
                print(f"accuracy-kit: {self.failure}", file=sys.stderr)
                if not isinstance(error, AccuracyKitError) and not is_scripts:
                    traceback.print_exception(error)
            self.on_failure()
        if is_scripts:
            raise error


class _Call:
    """The training's own function, and what became of it."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.__wrapped__, self.is_done = original, False
        self.result: Any = None
        self.error: Exception | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            self.result = self.__wrapped__(*args, **kwargs)
        except Exception as error:
            self.error = error
            raise
        self.is_done = True
        return self.result


def _cause_of(error: Exception, is_scripts: bool) -> str:
    """It is stored, so it has nothing of another's message, which may quote anything."""
    if isinstance(error, AccuracyKitError):
        return str(error).rstrip(".")
    if is_scripts:
        return f"a signal's handler raised {type(error).__name__} in the midst of its work. Make the run again"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {frame.name}. The training's output has the traceback, for a bug report"


def _is_from_a_signal(error: BaseException) -> bool:
    """A script's handler runs wherever the signal finds the process, and what it raises is meant for the script."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = set(map(_code_of, filter(callable, handlers)))
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _code_of(handler: Any) -> Any:
    if isinstance(handler, functools.partial):
        return _code_of(handler.func)
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


@contextmanager
def _outside_users_modes() -> Iterator[None]:
    """Such a mode may count operators, or cache their results by their order. Portable numerics stay."""
    theirs = []
    while (mode := _get_current_dispatch_mode()) and not type(mode).__module__.startswith("accuracy_kit.portable"):
        theirs.append(_pop_mode())
    try:
        yield
    finally:
        for mode in reversed(theirs):
            if not getattr(mode, "has_ended", False):  # a watcher's own mode ends within its work
                _push_mode(mode)
