"""Say why two runs part, and put the difference that explains it first."""

from accuracy_kit.compare import effects, seeding
from accuracy_kit.compare.causes.aftermath import causes_after
from accuracy_kit.compare.causes.changed_weights import changed_weights
from accuracy_kit.compare.causes.two_runs import causes_of
from accuracy_kit.compare.pairing import Differences
from accuracy_kit.compare.result import Finding
from accuracy_kit.records.kinds import KINDS, OUTCOMES
from accuracy_kit.records.schema import Metadata

# The other causes rest on all that came before being bit for bit the same.
_AMID_NOISE = ("input-differs", "lr-differs", "gradient-scaled", "clipping-off")
_NO_EFFECT = "the rows that differ are on one side only or have another dtype. That has no effect on any other row"


def explained(
    differences: Differences, run: Metadata, reference: Metadata, is_narrowed: bool, is_amid_noise: bool
) -> tuple[list[Finding], list[str]]:
    """Causes and notes. A cause is read off the first difference, which a view that `is_narrowed` may hide."""
    causes, notes = list[Finding](), list[str]()
    if not len(differences):
        return causes, notes
    are_runs = run.is_run and reference.is_run
    if is_amid_noise and not is_narrowed:
        causes = [cause for cause in causes_of(differences, run) if cause.code in _AMID_NOISE]
        causes += causes_after(differences, None)
    elif not is_narrowed and are_runs:
        causes, notes = _bit_for_bit(differences, run)
    if are_runs and (renaming := effects.renaming(differences)):
        notes.append(_of_names(renaming))
    return causes, notes + seeding.notes_on(differences[0].row, run, reference)


def _bit_for_bit(differences: Differences, run: Metadata) -> tuple[list[Finding], list[str]]:
    lead = effects.lead_with_effect(differences)
    if not lead.has_effect:
        # Clipping that has had nothing to scale yet will have its effect in a longer run.
        return [cause for cause in causes_of(differences, run) if cause.code == "clipping-off"], [_NO_EFFECT]
    causes, training = list[Finding](), differences
    if differences[0].row["kind"] in OUTCOMES:
        training = differences.without(*OUTCOMES)
        if len(training) and not effects.lead_with_effect(training).has_effect:
            training = training.without(*KINDS)
        causes += causes_after(differences, training)
    changed, notes = changed_weights(training, run)
    if lead.doubtful:
        notes.append(f"the buffer {lead.doubtful['name']} may be the cause, if the model reads it")
    return [*causes, *changed, *causes_of(training, run)], notes


def _of_names(renaming: effects.Renaming) -> str:
    ours, theirs, pairs = renaming
    if pairs:
        example = f"{pairs[0][0]} is {pairs[0][1]} there, and {len(pairs):,} of them start with the same bits"
    else:
        example = f"it has {ours[0]}, and the reference has {theirs[0]}"
    return (
        f"names were changed: {len(ours):,} of this run's weights are not in the reference, and {len(theirs):,} of the "
        f"reference's are not in this run ({example}). Rows pair by name, and `parity` pairs modules under any names"
    )
