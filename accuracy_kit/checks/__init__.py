"""The faults that one run shows by itself."""

from accuracy_kit.checks.one_run import findings_of, notes_on

__all__ = ["findings_of", "notes_on"]
