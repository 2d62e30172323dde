"""Say why two runs part, and put the difference that explains it first."""

from accuracy_kit.compare import seeding
from accuracy_kit.compare.findings.changed_weights import changed_weights
from accuracy_kit.compare.findings.two_runs import causes_of
from accuracy_kit.compare.pairing import Differences
from accuracy_kit.compare.result import Finding
from accuracy_kit.records.schema import Metadata

# The other causes rest on all that came before being bit for bit the same.
_AMID_NOISE = ("input-differs", "lr-differs", "gradient-scaled", "clipping-off")


def explained(
    differences: Differences, run: Metadata, reference: Metadata, is_narrowed: bool, is_amid_noise: bool
) -> tuple[list[Finding], list[str]]:
    """Causes and notes. A cause is read off the first difference, which a view that `is_narrowed` may hide."""
    causes, notes = list[Finding](), list[str]()
    if is_amid_noise and not is_narrowed:
        causes = [cause for cause in causes_of(differences, run) if cause.code in _AMID_NOISE]
    elif not is_narrowed and run.traits.is_training and reference.traits.is_training:
        changed = changed_weights(differences, run)
        differences.lead_with(changed.causes)
        causes, notes = [*changed.findings, *causes_of(differences, run)], list(changed.notes)
    if len(differences):
        notes += seeding.notes_on(differences[0].row, run, reference)
    return causes, notes
