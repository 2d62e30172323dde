"""Logs as sources."""

import shlex
from dataclasses import dataclass
from typing import ClassVar

from accuracy_kit.errors import RecordError
from accuracy_kit.logs.traits import traits_of
from accuracy_kit.records.schema import Record


@dataclass(frozen=True)
class Log(Record):
    """What another tool wrote as it trained."""


class Curves(Log):
    """One decimal number for each step and metric, in place of bits."""

    @property
    def flags(self) -> str:
        log = traits_of(self).logging
        return f" --pattern {shlex.quote(log.pattern)}" if log and log.pattern else ""

    def require_blessable(self) -> None:
        for kind, name, first, last in traits_of(self).gaps or ():
            raise RecordError(
                f"{self.path} lacks {name or kind} from step {first} to {last}, where it could check no run. "
                "Bless a complete file."
            )


class TokenLog(Log):
    """Its lines have no step numbers, so their order and a count of micro-batches give the steps."""

    knows_its_steps: ClassVar[bool] = False

    @property
    def flags(self) -> str:
        return f" --micro-batches {self.metadata.micro_batches}" * (self.metadata.micro_batches > 1)
