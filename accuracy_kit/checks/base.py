"""What a check is, and what it finds."""

import math
import string
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from accuracy_kit.records.schema import Metadata, Record
from accuracy_kit.records.steps import Merged, Step

SAMPLES = 64
"""How many elements of a tensor a watcher follows."""


class Finding:
    """Without a code it is a note: what was seen can be intended."""

    def __init__(self, code: str | None, step: int, sign: str | None = None, **facts: Any) -> None:
        """The `sign` picks the check's sentence, and is the code unless it is given. The facts are JSON values."""
        self.code, self.step, self.sign, self.facts = code, step, sign or code or "note", facts


class Check:
    """A new one is made for each look at a run: as it goes on, as its parts are merged, and whenever it is reported."""

    codes: ClassVar[Collection[str]] = ()
    """Those of its findings, which `allow_findings` may then name."""
    sentences: ClassVar[Mapping[str, str]] = {}
    """By sign, for `str.format` with the facts and the `step`."""
    watcher: ClassVar[str | None] = None
    """A `Listener` for each rank, as `module:Class`. It has a module of its own, since only the ranks load torch."""

    # In the merge. What is found here is stored with the record.

    def add(self, step: Step) -> Iterable[Finding] | None:
        """Each step in turn, with the ranks' evidence. Of what it yields, the first of each code is kept."""
        return None

    def findings(self, run: Merged, earlier: Mapping[str, "Check"]) -> Iterable[Finding]:
        """After the last step. `earlier` has the checks before this one, by name."""
        return ()

    def amended(self, metadata: Metadata) -> Metadata:
        """With what it has learnt, for a later reading of the rows."""
        return metadata

    def unsettled(self) -> Collection[str]:
        """The codes that it may yet excuse by `amended`. They are not announced while the run goes on."""
        return ()

    def account(self) -> Mapping[str, Any] | None:
        """Its entry in the record's `checked`."""
        return None

    # In a report. What the rows show is not stored, so earlier records get these checks too.

    def read(self, window: Record) -> Iterable[Finding] | None:
        """The record in parts that each hold whole steps."""
        return None

    def findings_in_rows(self, metadata: Metadata) -> Iterable[Finding]:
        """After the last part."""
        return ()

    @classmethod
    def words(cls, finding: Finding) -> str:
        """A sentence may be missing, or ask for other facts, as when another release has stored the finding."""
        try:
            return _Wording().format(cls.sentences[finding.sign], step=finding.step, **finding.facts)
        except KeyError:
            return f"{finding.sign} at step {finding.step}, with the facts {finding.facts}"


class _Wording(string.Formatter):
    """`{fact:some}` is for what `some` gives, and `{fact:shares}` for a list of numbers."""

    def format_field(self, value: Any, format_spec: str) -> Any:
        if format_spec == "some":
            name, count = value
            return f"{name} (and {count - 1:,} more)" if count > 1 else name
        if format_spec == "shares":
            return " : ".join(f"{share:g}" for share in value)
        return super().format_field(value, format_spec)


def is_sampled(steps_done: int) -> bool:
    """Whether the open step is one that the costlier watchers look at: 1 to 4, 8, 16 and so on."""
    return steps_done < 3 or not steps_done & (steps_done + 1)


def some(names: Sequence[str]) -> tuple[str, int]:
    """The first, and how many there are."""
    return names[0], len(names)


def is_round(number: float, digits: int) -> bool:
    """Whether a person may have chosen it: it has no more than so many significant digits."""
    return math.isclose(number, float(f"{number:.{digits}g}"), rel_tol=2e-4)
