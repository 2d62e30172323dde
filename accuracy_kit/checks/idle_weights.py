"""Weights that are trainable and that an optimizer holds, but to which no gradient ever comes."""

from collections.abc import Iterator, Mapping

from accuracy_kit.checks.base import Check, Finding, some
from accuracy_kit.records.steps import Merged, Step


class IdleWeights(Check):
    sentences = {
        "note": "{weights:some} is trainable, but got no gradient in any of {steps:,} steps. That is right for a part "
        "that the loss does not use. Otherwise the graph is cut before it"
    }

    def __init__(self) -> None:
        self._idle: dict[str, str] | None = None
        self._frozen: set[str] = set()
        self._steps = 0

    def add(self, step: Step) -> None:
        self._frozen.update(name for _, (names, _) in step.on("frozen") for name in names)
        if self._idle is None and (used := step.digests("compute_weight")):
            self._idle = {name: bits for name, bits in used.items() if name not in self._frozen}
        if self._idle and (reached := step.digests("grad")):
            self._steps += 1
            now = step.digests("compute_weight")
            self._idle = {
                name: bits for name, bits in self._idle.items() if name not in reached and now.get(name, bits) == bits
            }

    def findings(self, run: Merged, earlier: Mapping[str, Check]) -> Iterator[Finding]:
        if self._idle and self._steps > 1:
            yield Finding(None, 0, weights=some(list(self._idle)), steps=self._steps)
