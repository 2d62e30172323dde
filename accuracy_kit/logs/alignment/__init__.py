"""Hold a log against another, or against a run."""

import dataclasses

from accuracy_kit.compare import earlier_formats
from accuracy_kit.compare.accounts import Sides
from accuracy_kit.compare.alignment import Aligned, named
from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import listed
from accuracy_kit.logs.alignment import curves
from accuracy_kit.logs.formats import alignment_log
from accuracy_kit.logs.source import Curves
from accuracy_kit.records.migrate import Unread
from accuracy_kit.records.schema import Record
from accuracy_kit.records.timings import has_a_word_of_timing


def align(run: Record, reference: Record, scope: Scope, coverage: Coverage) -> Aligned:
    if isinstance(run, Curves) or isinstance(reference, Curves):
        chosen, notes = named(run, reference, scope, coverage), list[str]()
        aligned = curves.align(_as_read_by_both(chosen.sides, coverage, notes), scope, coverage)
        return dataclasses.replace(aligned, notes=[*notes, *aligned.notes, *chosen.notes], ignored=chosen.ignored)
    # A log's names come from its lines' positions, so they are settled first.
    logs = [alignment_log.of_run(side) if side.metadata.is_run else side for side in (run, reference)]
    micro_batches = max(log.metadata.micro_batches for log in logs)
    ours, theirs = (alignment_log.regrouped(log, micro_batches) for log in logs)
    coverage.omit_between(Ground.not_held, "a run's rows other than losses", (run, reference), (ours, theirs))
    chosen, has_run = named(ours, theirs, scope, coverage), run.metadata.is_run or reference.metadata.is_run
    notes = ["a log holds per-token and final losses, and nothing else of a run"] * has_run
    return dataclasses.replace(chosen, notes=[*notes, *chosen.notes])


def _as_read_by_both(sides: Sides, coverage: Coverage, notes: list[str]) -> Sides:
    """Against an earlier release's baseline, leave out the metrics that it did not read."""
    for place in (0, 1):
        new, old = sides[place], sides[1 - place]
        if not (
            isinstance(new, Curves) and isinstance(old, Curves) and (unread := earlier_formats.unread_by(old, new))
        ):
            continue
        if labels := sorted(new.book.texts):
            notes.append(f"not compared, since {old.path} was made without text: {listed(labels)}")
        added = [metric for metric, own in new.chart.curves.items() if own.values and metric not in old.chart.curves]
        names = [name for kind, name in added if _was_passed_over(kind, name, unread)]
        sides = earlier_formats.without_unread(sides, place, names, names, coverage, notes)
    return sides


def _was_passed_over(kind: str, name: str, unread: list[str]) -> bool:
    is_field = kind == "buffer" or name.startswith(("eval_", "test_"))
    return (Unread.metrics in unread and has_a_word_of_timing(name)) or (Unread.fields in unread and is_field)
