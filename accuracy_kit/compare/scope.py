from collections.abc import Sequence
from dataclasses import dataclass

from accuracy_kit.records.held import Tolerance


@dataclass(frozen=True)
class Scope:
    """Which rows to compare, and how. By default all, bit for bit."""

    only: Sequence[str] = ()
    steps: int | None = None
    from_step: int | None = None
    require_same: Sequence[str] = ()
    ignore: Sequence[str] = ()
    """Globs over names."""
    rename: Sequence[tuple[str, str]] = ()
    """Regular expressions and their replacements, applied in turn to the names on both sides."""
    tolerance: Tolerance | None = None
    micro_batches: int | None = None
