"""Two sides, ready to be paired."""

from collections.abc import Sequence
from typing import NamedTuple

from accuracy_kit.records.schema import Record


class Aligned(NamedTuple):
    run: Record
    reference: Record
    notes: Sequence[str] = ()
    approximations: Sequence[str] = ()
    """Why a match would not be bit for bit."""
    one_sided_steps: tuple[int, int] = (0, 0)
    ignored: int = 0
