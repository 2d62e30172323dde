"""accuracy-kit verify"""

from contextlib import closing
from typing import Annotated, Any

import typer

from accuracy_kit.cli import options, output
from accuracy_kit.cli.options import Device, Format, FormatOption
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.reports.comparison import as_json

_SEVERITY = ("identical", "within_tolerance", "within_noise", "diverged")


def verify(
    context: typer.Context,
    profile: options.ProfileArgument = None,
    repeat: Annotated[bool, typer.Option("--repeat", help="Run twice. This is the default check.")] = False,
    resume: Annotated[
        int | None, typer.Option(min=1, max=10**9, metavar="K", help="Stop after step K, and resume in a new process.")
    ] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Run a variant: a profile's key, device, or an environment VARIABLE."),
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="REV", help="Hold the working tree against a revision.")
    ] = None,
    build: options.BuildOption = None,
    only: options.OnlyOption = None,
    rtol: options.RtolOption = None,
    atol: options.AtolOption = None,
    out: options.OutOption = None,
    steps: options.StepsOption = None,
    assignments: options.SetOption = None,
    device: options.DeviceOption = Device.cpu,
    inject: options.InjectOption = None,
    noise: Annotated[
        bool, typer.Option("--noise", help="With --vary or --against: measure what rounding explains, and admit it.")
    ] = False,
    format: FormatOption = Format.text,
) -> None:
    """Check a profile against itself, with no baseline: is it repeatable, resumable, and the same in a variant?

    Example: accuracy-kit verify smoke --repeat --resume 5

    Example: accuracy-kit verify train.toml --against main

    Example: accuracy-kit verify train.toml --vary MICRO_BATCHES=4 --noise
    """
    from accuracy_kit.verify import verify as workflow

    trial = options.trial_of(context, profile, steps, assignments, device, inject)
    checks = workflow.Checks(
        repeat or not (resume or vary or against is not None), resume, tuple(vary or ()), against, build
    )
    scope = Scope(options.items("--only", only), tolerance=options.tolerance_of(rtol, atol), noise=noise)
    documents: list[dict[str, Any]] = []
    try:
        with closing(workflow.verify(trial, checks, scope, out, output.note)) as outcomes:
            for check, comparison in outcomes:
                if format != Format.json:
                    if documents:
                        output.result("")
                    output.print_comparison(comparison, format, f"{check}: ")
                documents.append({"check": check, **as_json(comparison)})
    except AccuracyKitError as error:
        error.results = {"checks": documents}
        raise
    worst = max(documents, key=lambda document: (not document["passed"], _SEVERITY.index(document["verdict"])))
    if format == Format.json:
        output.result_json(worst | {"checks": documents})
    raise typer.Exit(0 if worst["passed"] else 1)
