"""Hear of the ways in which a worker leaves without running Python's exit handlers."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

from accuracy_kit import patching


class _Leaver(NamedTuple):
    leave: Callable[[int], None]
    rest: Callable[[], None]


_leavers: list[_Leaver] = []


@contextmanager
def heard_by(leave: Callable[[int], None], rest: Callable[[], None] = lambda: None) -> Iterator[None]:
    """`leave` gets the status that the process is about to end with.

    `rest` is called when it has finished a piece of work, and its owner may now kill it.
    """
    _leavers.append(leaver := _Leaver(leave, rest))
    try:
        with patching.wrapped(os, "_exit", _exit):
            yield
    finally:
        _leavers.remove(leaver)


def follow_workers() -> None:
    """From the start of the process, since a worker imports torch only once its work has begun."""

    def follow_processes(module: ModuleType) -> None:
        patching.wrapped(module.BaseProcess, "_bootstrap", _run_process)

    def follow_pools(module: ModuleType) -> None:
        patching.wrapped(module, "worker", _work_for_pool)

    def follow_ray(module: ModuleType) -> None:
        if hasattr(module.Worker, "record_task_log_end"):
            patching.wrapped(module.Worker, "record_task_log_end", _after_resting)

    patching.wrapped(os, "_exit", _exit)
    patching.once_imported("multiprocessing.process", follow_processes)
    patching.once_imported("multiprocessing.pool", follow_pools)
    patching.once_imported("ray._private.worker", follow_ray)


def _leave(status: int) -> None:
    for leaver in _leavers[::-1]:
        leaver.leave(status)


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
    for leaver in _leavers:
        leaver.rest()


def _after_resting(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    rest()
    return original(*args, **kwargs)


def _work_for_pool(original: Callable[..., None], tasks: Any, results: Any, *args: Any, **kwargs: Any) -> None:
    """Leaving a `with Pool()` block kills the workers."""
    with patching.wrapped(results, "put", _after_resting):
        original(tasks, results, *args, **kwargs)
