"""The account that every verdict goes through: what either side has is judged, or left out on a stated ground.

Anything else stands between the comparison and a pass. A difference that was found is a verdict all the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from accuracy_kit.errors import IncomparableError
from accuracy_kit.records.schema import Record

SIDES = ("run", "reference")
_MOST_TOLD = 6
_SETTLE_THE_OTHERS = "Settle the other doubts"


class Ground(StrEnum):
    """Only the first three allow a pass. That a value is hard to judge, or probably harmless, is none of them."""

    asked = "asked"
    """The user left it out by name."""
    not_held = "not_held"
    """The other side's format, or the release that made it, cannot hold such a thing."""
    incidental = "incidental"
    """It is known to say where, when or how fast something was made, and nothing of the result."""
    unjudged = "unjudged"
    """It lies under doubts that did not count their own rows. It is reported among them, and never as left out."""


class Omission(NamedTuple):
    ground: Ground
    what: str


class Unjudged(NamedTuple):
    what: str
    remedy: str


def _count(counts: dict[Any, tuple[int, int]], key: Any, of_run: int, of_reference: int) -> None:
    ours, theirs = counts.get(key, (0, 0))
    counts[key] = ours + max(of_run, 0), theirs + max(of_reference, 0)


@dataclass
class Coverage:
    omitted: dict[Omission, tuple[int, int]] = field(default_factory=dict)
    """With how many rows of the run and of the reference."""
    unjudged: dict[Unjudged, tuple[int, int]] = field(default_factory=dict)
    """With how many rows of each were set aside for it."""

    def omit(self, ground: Ground, what: str, of_run: int, of_reference: int) -> None:
        if of_run <= 0 and of_reference <= 0:
            return
        if ground == Ground.unjudged:
            self.doubt(what, _SETTLE_THE_OTHERS, of_run, of_reference)
        else:
            _count(self.omitted, Omission(ground, what), of_run, of_reference)

    def omit_between(self, ground: Ground, what: str, before: Sequence[Record], after: Sequence[Record]) -> None:
        """The rows that a step of the alignment took from the run and the reference."""
        self.omit(ground, what, *(len(old.rows) - len(new.rows) for old, new in zip(before, after, strict=True)))

    def doubt(self, what: str, remedy: str, of_run: int = 0, of_reference: int = 0) -> None:
        """Something could not be judged."""
        _count(self.unjudged, Unjudged(what, remedy), of_run, of_reference)

    def balance(self, held: Sequence[int], judged: Sequence[int]) -> None:
        """Rows of the two sides that were neither judged, omitted nor doubted have been lost on the way."""
        booked = [*self.omitted.values(), *self.unjudged.values()]
        for place, side in enumerate(SIDES):
            if (lost := held[place] - judged[place] - sum(rows[place] for rows in booked)) > 0:
                self.doubt(f"{lost:,} rows of the {side} were left out on no ground", "This is a bug of accuracy-kit")

    def add(self, other: "Coverage") -> None:
        for omission, rows in other.omitted.items():
            self.omit(*omission, *rows)
        for gap, rows in other.unjudged.items():
            self.doubt(*gap, *rows)

    def require_proof(self, **results: object) -> None:
        """Call it when no difference was found. It raises IncomparableError unless that is a pass."""
        if gaps := [gap for gap in self.unjudged if gap.remedy != _SETTLE_THE_OTHERS] or list(self.unjudged):
            lines = [f"    {what}. {remedy}." for what, remedy in gaps[:_MOST_TOLD]]
            lines += [f"    and {len(gaps) - _MOST_TOLD:,} more."] * (len(gaps) > _MOST_TOLD)
            error = IncomparableError("\n".join(["no difference was found, but not all could be judged:", *lines]))
            error.results = {"coverage": self.as_json(), **results}
            raise error

    def as_json(self) -> dict[str, Any]:
        return {"left_out": _listed(self.omitted), "unjudged": _listed(self.unjudged)}


def _listed(counts: dict[Any, tuple[int, int]]) -> list[dict[str, Any]]:
    return [key._asdict() | dict(zip(SIDES, rows, strict=True)) for key, rows in counts.items()]
