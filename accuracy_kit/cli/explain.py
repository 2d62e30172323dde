"""accuracy-kit explain"""

from pathlib import Path
from typing import Annotated

import typer

from accuracy_kit.baselines.find import nearest_baseline
from accuracy_kit.cli import options, output
from accuracy_kit.cli.options import BaselinesOption, Format, FormatOption
from accuracy_kit.readers.registry import open_one
from accuracy_kit.reports.comparison import place_of


def explain(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run that diverged.")],
    reference: Annotated[
        Path | None, typer.Argument(metavar="[REFERENCE]", help="Another run. The default is RUN's baseline.")
    ] = None,
    profile: options.MovedProfileOption = None,
    build: options.BuildOption = None,
    yes: options.YesOption = False,
    baselines: BaselinesOption = None,
    format: FormatOption = Format.text,
) -> None:
    """Was it the code, the environment or nondeterminism, and which operator? Call it where the run was made.

    Example: accuracy-kit explain runs/train-2
    """
    from accuracy_kit.explain import explain as workflow
    from accuracy_kit.explain import report

    record = open_one(run)
    other = open_one(reference) if reference else nearest_baseline(record, options.baselines_folder(baselines))
    found = workflow.explain(
        record, other, profile, build, lambda settings: options.ask_to_run(settings, yes), output.note
    )
    if format == Format.json:
        output.result_json(report.as_json(found))
    elif found.cause == "none":
        output.print_comparison(found.comparison, format)
    else:
        title = f"{found.cause.upper()}  {place_of(record)} against {place_of(other)}"
        output.report(title, report.sections_of(found), format, "yellow")
    raise typer.Exit({"unknown": 2, "none": 0 if found.comparison.passed else 1}.get(found.cause, 0))
