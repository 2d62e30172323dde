"""accuracy-kit bless"""

from pathlib import Path
from typing import Annotated

import typer

from accuracy_kit import logs
from accuracy_kit.baselines import bless as blessing
from accuracy_kit.baselines.find import DEFAULT_FOLDER
from accuracy_kit.baselines.size import warning_of
from accuracy_kit.cli import options, output
from accuracy_kit.compare.unseen import unseen_in
from accuracy_kit.readers.registry import open_all
from accuracy_kit.reports.comparison import describe, place_of, unseen_lines
from accuracy_kit.reports.layout import Section, as_text, count


def bless(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Runs, a folder or zip file of them, a checkpoint or a log.")
    ],
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why the arithmetic is meant to be this way.")],
    name: options.NameOption = None,
    micro_batches: options.MicroBatchesOption = None,
    baselines: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the baselines.")] = DEFAULT_FOLDER,
    pattern: options.PatternOption = None,
    shift: options.ShiftOption = None,
    log_every: options.LogEveryOption = None,
    averaged: options.AveragedOption = False,
    next_rate: options.NextRateOption = None,
    step_loss: options.StepLossOption = None,
) -> None:
    """Make runs the baselines of their profiles, and show what that changes.

    Example: accuracy-kit bless runs/smoke-1 --reason "Clip at 0.25"
    """
    told = logs.Options(pattern, shift, log_every, averaged, next_rate, step_loss, micro_batches)
    records = [logs.as_told([run], told)[0] for path in runs for run in open_all(path, name, pattern)]
    for baseline, change, written, by_noise in blessing.bless(records, reason, baselines):
        size = f"{count(baseline.metadata.steps, 'step')}, {count(len(baseline.rows), 'record')}"
        # What the replaced baseline lacked no longer matters.
        described = [("Change", [change])] if isinstance(change, str) else describe(change)
        sections: list[Section] = [section for section in described if section[0] != "Unseen"]
        sections += [("Unseen", unseen_lines(unseen_in(baseline))), ("Noise", by_noise.lines() if by_noise else [])]
        if written and by_noise and not baseline.metadata.reruns:
            sections += [("Floor", ["the new baseline has none. Calibrate the run and bless it again to give it one"])]
        if not isinstance(change, str) and change.reference.metadata.steps != baseline.metadata.steps:
            sections += [("Length", [f"{change.reference.metadata.steps} -> {baseline.metadata.steps} steps"])]
        sections += [("Warning", warning_of(baseline))]
        title = f"{'BLESSED' if written else 'UNCHANGED'}  {place_of(baseline)} ({size})"
        output.result(as_text(title, sections), "green")
