"""The faults that one run shows by itself. Each check is a file or a folder, and a line in the registry."""

from accuracy_kit.checks.base import Check, Finding
from accuracy_kit.checks.judging import Panel, findings_of, notes_on, observations_in, review_of
from accuracy_kit.checks.registry import require_known, watchers_for
from accuracy_kit.records.steps import Step

__all__ = [
    "Check",
    "Finding",
    "Panel",
    "Step",
    "findings_of",
    "notes_on",
    "observations_in",
    "require_known",
    "review_of",
    "watchers_for",
]
