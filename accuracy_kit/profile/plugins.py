"""Load the classes that other packages bring by an entry point."""

import functools
import importlib.metadata
import sys
from typing import Any, TypeVar

from accuracy_kit.errors import RecordError

_Base = TypeVar("_Base")


def installed(noun: str, base: type[_Base]) -> dict[str, type[_Base]]:
    """Those of the group `accuracy_kit.NOUNs`, by name."""
    found: dict[str, type[_Base]] = {}
    for entry in sorted(_entry_points(*sys.path).select(group=f"accuracy_kit.{noun}s"), key=lambda entry: entry.name):
        try:
            kind = entry.load()
            if not issubclass(kind, base):
                raise TypeError(f"it is no subclass of accuracy_kit.{base.__name__}")
            if found.setdefault(entry.name, kind) is not kind:
                raise ValueError("another has its name")
        except (Exception, SystemExit) as error:
            raise RecordError(
                f"the {noun} {entry.name} = {entry.value} cannot be loaded: {error!r}. Mend or uninstall its package."
            ) from error
    return found


@functools.cache
def _entry_points(*search_path: str) -> Any:
    """Finding them reads a file of every package."""
    return importlib.metadata.entry_points()
