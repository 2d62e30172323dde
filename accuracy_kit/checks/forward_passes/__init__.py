"""Notes on what the forward passes ran: a model that was left in evaluation mode, or a copy that is never synced."""

from collections import Counter
from collections.abc import Iterator, Mapping

from accuracy_kit.checks.base import Check, Finding
from accuracy_kit.records.steps import Merged, Step


class EvaluationMode(Check):
    watcher = f"{__name__}.watcher:Modes"
    sentences = {
        "note": "step {step} trains in evaluation mode, and the first did not. That is right only if dropout and batch "
        "statistics are meant to stop there"
    }

    def add(self, step: Step) -> Iterator[Finding]:
        return (Finding(None, step.number) for _ in step.on("evaluation mode"))


class UnmovedCopies(Check):
    watcher = f"{__name__}.watcher:CopyCalls"
    sentences = {
        "note": "a copy of the model ran in {steps:,} steps, and its {weight} never moved. That is right for a teacher "
        "or a reference model. If training samples from it, the new weights do not reach it"
    }

    def __init__(self) -> None:
        self._bits: dict[tuple[int, int, str], str | None] = {}
        """By rank, copy and the name of one weight. It is None once the weight has moved."""
        self._steps = Counter[tuple[int, int, str]]()

    def add(self, step: Step) -> None:
        ran = {(rank, number, name): bits for rank, (number, name, bits) in step.on("copy_ran")}
        self._steps.update(ran.keys())
        for key, bits in ran.items():
            self._bits[key] = bits if self._bits.get(key, bits) == bits else None

    def findings(self, run: Merged, earlier: Mapping[str, Check]) -> Iterator[Finding]:
        if key := next((key for key, bits in self._bits.items() if bits and self._steps[key] > 1), None):
            yield Finding(None, 0, steps=self._steps[key], weight=key[2])
