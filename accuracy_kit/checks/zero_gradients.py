"""Gradients that arrive, and are all zero."""

import math
from collections.abc import Iterator, Mapping

from accuracy_kit.checks.base import Check, Finding, some
from accuracy_kit.records.steps import Merged, Step

_FROM_THE_START, _LATER = 2, 3
"""The steps in a row that it takes. One is usual behind a weight that starts at zero, or in an expert with no token."""


class ZeroGradients(Check):
    sentences = {
        "stay zero": "the gradient of {weights:some} is all zero from step {step} on. That is right for a part that "
        "the data does not reach. Otherwise a mask, a factor or a backward function wipes it out",
        "all zero": "every gradient is zero in step {step}, and so in {count:,} of {steps:,} steps. That is right "
        "for a batch with nothing to learn from",
    }

    def __init__(self) -> None:
        self._streaks: dict[str, tuple[int, int]] = {}
        """Of the weights whose latest gradient was zero: since which step, and in how many that had a rate."""
        self._has_lived: set[str] = set()
        self._blank: list[int] = []
        self._steps = 0

    def add(self, step: Step) -> None:
        columns = step.columns.get("grad")
        if not columns or not columns["name"]:
            return
        self._steps += 1
        if 0 not in columns["max_abs"] and not self._streaks:
            self._has_lived.update(columns["name"])
            return
        rows = zip(columns["name"], columns["max_abs"], columns["non_finite"], columns["shape"], strict=True)
        alive = {name for name, most, non_finite, shape in rows if most != 0 or non_finite or not math.prod(shape)}
        self._has_lived |= alive
        if not alive:
            self._blank.append(step.number)
        # Without a rate, a weight that starts at zero stays there for another step.
        counts = any(step.columns["lr"]["value"]) if "lr" in step.columns else True
        for name in dict.fromkeys(columns["name"]):
            since, length = self._streaks.pop(name, (step.number, 0))
            if name not in alive:
                self._streaks[name] = since, length + counts

    def findings(self, run: Merged, earlier: Mapping[str, Check]) -> Iterator[Finding]:
        if self._blank:
            yield Finding(None, self._blank[0], "all zero", count=len(self._blank), steps=self._steps)
        names = [
            name
            for name, (since, length) in self._streaks.items()
            if length >= (_LATER if name in self._has_lived else _FROM_THE_START)
            and length > sum(step >= since for step in self._blank)
        ]
        if names:
            yield Finding(None, self._streaks[names[0]][0], "stay zero", weights=some(names))
