"""What to record."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from accuracy_kit.errors import RecordError


@dataclass(frozen=True)
class Options:
    """The patterns are globs over the names of parameters and buffers, and for `activations` of modules."""

    every: int = 1
    include: Sequence[str] = ("*",)
    exclude: Sequence[str] = ()
    per_rank: Sequence[str] = ()
    activations: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.every, int) or self.every < 1:
            raise RecordError(f"every = {self.every!r} is not a cadence. Give a whole number of steps, from 1.")
        for key in ("include", "exclude", "per_rank", "activations"):
            if isinstance(patterns := getattr(self, key), str):
                object.__setattr__(self, key, [patterns])


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
