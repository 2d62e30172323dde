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


class Ground(StrEnum):
    """There are no others. That a value is hard to judge, or probably harmless, is none."""

    asked = "asked"
    """The user left it out by name."""
    not_held = "not_held"
    """The other side's format, or the release that made it, cannot hold such a thing."""
    incidental = "incidental"
    """It is known to say where, when or how fast something was made, and nothing of the result."""


class Omission(NamedTuple):
    ground: Ground
    what: str


class Unjudged(NamedTuple):
    what: str
    remedy: str


@dataclass
class Coverage:
    omitted: dict[Omission, tuple[int, int]] = field(default_factory=dict)
    """With how many rows of the run and of the reference."""
    unjudged: list[Unjudged] = field(default_factory=list)

    def omit(self, ground: Ground, what: str, of_run: int, of_reference: int) -> None:
        if of_run > 0 or of_reference > 0:
            ours, theirs = self.omitted.get(key := Omission(ground, what), (0, 0))
            self.omitted[key] = ours + max(of_run, 0), theirs + max(of_reference, 0)

    def omit_between(self, ground: Ground, what: str, before: Sequence[Record], after: Sequence[Record]) -> None:
        """The rows that a step of the alignment took from the run and the reference."""
        self.omit(ground, what, *(len(old.rows) - len(new.rows) for old, new in zip(before, after, strict=True)))

    def doubt(self, what: str, remedy: str) -> None:
        """Something could not be judged."""
        if (gap := Unjudged(what, remedy)) not in self.unjudged:
            self.unjudged.append(gap)

    def balance(self, held: Sequence[int], judged: Sequence[int]) -> None:
        """Rows of the two sides that were neither judged nor omitted have been lost on the way."""
        for place, side in enumerate(SIDES):
            if (lost := held[place] - judged[place] - sum(rows[place] for rows in self.omitted.values())) > 0:
                self.doubt(f"{lost:,} rows of the {side} were left out on no ground", "This is a bug of accuracy-kit")

    def add(self, other: "Coverage") -> None:
        for omission, rows in other.omitted.items():
            self.omit(*omission, *rows)
        for gap in other.unjudged:
            self.doubt(*gap)

    def require_proof(self, **results: object) -> None:
        """Call it when no difference was found. It raises IncomparableError unless that is a pass."""
        if self.unjudged:
            lines = [f"    {what}. {remedy}." for what, remedy in self.unjudged[:_MOST_TOLD]]
            lines += [f"    and {len(self.unjudged) - _MOST_TOLD:,} more."] * (len(self.unjudged) > _MOST_TOLD)
            error = IncomparableError("\n".join(["no difference was found, but not all could be judged:", *lines]))
            error.results = {"coverage": self.as_json(), **results}
            raise error

    def as_json(self) -> dict[str, Any]:
        left_out = [key._asdict() | dict(zip(SIDES, rows, strict=True)) for key, rows in self.omitted.items()]
        return {"left_out": left_out, "unjudged": [gap._asdict() for gap in self.unjudged]}
