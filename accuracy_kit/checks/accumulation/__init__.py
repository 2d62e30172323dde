"""A window of accumulation whose losses are divided by another window's count of micro-batches."""

from collections.abc import Iterator

from accuracy_kit.checks.base import Check, Finding
from accuracy_kit.records.steps import Step

_TOLD = (
    ", but each loss is divided by {divisor}, the count of step {usual_step}. So they carry the total weight "
    "{weight:.3g} and not 1, unless the gradients are scaled later. Divide by the window's own count"
)


class Accumulation(Check):
    codes = ("step-weight-differs",)
    watcher = f"{__name__}.watcher:Windows"
    sentences = {
        "one": "step {odd_step} has 1 micro-batch" + _TOLD,
        "several": "step {odd_step} has {count} micro-batches" + _TOLD,
    }

    def add(self, step: Step) -> Iterator[Finding]:
        """If the gradients were changed by more than a factor, the script may have made up for it."""
        for _, (is_certain, facts) in step.on("windows"):
            code, sign = "step-weight-differs" if is_certain else None, "one" if facts["count"] == 1 else "several"
            yield Finding(code, step.number, sign, weight=facts["count"] / facts["divisor"], **facts)
