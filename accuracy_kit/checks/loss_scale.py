"""A framework that divides the gradients by another loss scale than the losses carried. Its adapter says so."""

from collections.abc import Iterator

from accuracy_kit.checks.base import Check, Finding
from accuracy_kit.records.steps import Step

_TOLD = "DeepSpeed multiplied step {step}'s losses by {applied:g}, but divided their gradients by {removed:g}. "


class LossScale(Check):
    codes = ("loss-scale-wrong",)
    sentences = {
        "loss-scale-wrong": _TOLD + "This release does not apply its loss scale in this set-up. Use a ZeRO stage above "
        "0, or BF16",
        "note": _TOLD + "It raises its loss scale before it unscales, so this happens in every step that "
        "raises the scale",
    }

    def add(self, step: Step) -> Iterator[Finding]:
        for _, scales in step.on("loss scale"):
            yield Finding(None if scales["applied"] == scales["due"] else "loss-scale-wrong", step.number, **scales)
