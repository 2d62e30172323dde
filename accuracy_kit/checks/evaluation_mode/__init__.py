"""A training that goes on in evaluation mode, as after a validation that never switched back."""

from collections.abc import Iterator

from accuracy_kit.checks.base import Check, Finding
from accuracy_kit.records.steps import Step


class EvaluationMode(Check):
    watcher = f"{__name__}.watcher:Modes"
    sentences = {
        "note": "step {step} trains in evaluation mode, and the first did not. That is right only if dropout and batch "
        "statistics are meant to stop there"
    }

    def add(self, step: Step) -> Iterator[Finding]:
        return (Finding(None, step.number) for _ in step.on("evaluation mode"))
