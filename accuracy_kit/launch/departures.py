"""Hear of the ways in which a worker leaves without running Python's exit handlers."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from accuracy_kit import patching

_leavers: list[tuple[Callable[[int], None], Callable[[], None]]] = []


@contextmanager
def heard_by(leave: Callable[[int], None], rest: Callable[[], None] = lambda: None) -> Iterator[None]:
    """`leave` gets the status that the process is about to end with.

    `rest` is called when it has finished a piece of work, and its owner may now kill it.
    """
    _leavers.append((leave, rest))
    try:
        with patching.wrapped(os, "_exit", _exit):
            yield
    finally:
        _leavers.remove((leave, rest))


def follow_workers() -> None:
    """From the start of the process, since a worker imports torch only once its work has begun."""
    patching.wrapped(os, "_exit", _exit)
    patching.wrap_on_import("multiprocessing.process:BaseProcess._bootstrap", _run_process)
    patching.wrap_on_import("multiprocessing.pool:worker", _work_for_pool)
    patching.wrap_on_import("ray._private.worker:Worker.record_task_log_end", _after_resting, is_optional=True)


def _leave(status: int) -> None:
    for leave, _ in _leavers[::-1]:
        leave(status)


def _exit(original: Callable[[int], None], status: int) -> None:
    try:
        _leave(status)
    finally:
        original(status)


def _run_process(original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    """A child's failure shows only in a status, which its parent may never look at."""
    status = original(*args, **kwargs)
    _leave(status)
    return status


def rest() -> None:
    for _, on_rest in _leavers:
        on_rest()


def _after_resting(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    rest()
    return original(*args, **kwargs)


def _work_for_pool(original: Callable[..., None], tasks: Any, results: Any, *args: Any, **kwargs: Any) -> None:
    """Leaving a `with Pool()` block kills the workers."""
    with patching.wrapped(results, "put", _after_resting):
        original(tasks, results, *args, **kwargs)
