"""accuracy-kit audit"""

from pathlib import Path
from typing import Annotated

import typer

from accuracy_kit.audit import report
from accuracy_kit.audit.verdict import Audit
from accuracy_kit.cli import options, output
from accuracy_kit.cli.options import Device, Format, FormatOption
from accuracy_kit.cli.suite import ReportFiles, run_suite
from accuracy_kit.errors import ProfileError
from accuracy_kit.reports import page
from accuracy_kit.reports.suite import Entry


def audit(
    context: typer.Context,
    profiles: options.ProfilesArgument = None,
    step: Annotated[int | None, options.number("The step to examine. The default is the third.", 1, "K")] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a page that draws what each token depends on.")
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="EXPERIMENT", help="Leave out an experiment, such as one that cannot run."),
    ] = None,
    out: options.OutOption = None,
    assignments: options.SetOption = None,
    device: options.DeviceOption = Device.cpu,
    inject: options.InjectOption = None,
    format: FormatOption = Format.text,
    runs_all: options.AllOption = False,
    junit: options.JunitOption = None,
    summary: options.SummaryOption = None,
) -> None:
    """Is the training right? Train to a step, and run experiments on its real model and batch. It needs no baseline.

    What the training writes, such as checkpoints, is discarded.

    Example: accuracy-kit audit -- python train.py

    Example: accuracy-kit audit train.toml --step 10 --html audit.html

    Example: accuracy-kit audit --all --junit junit.xml --summary summary.md
    """
    from accuracy_kit.audit import workflow
    from accuracy_kit.workflows.run import Request

    def audited(request: Request) -> Audit:
        found = workflow.audit(request, step, bool(html), skip or [], output.note, output.quote)
        if html:
            report.write_page(html, found)
        return found

    def entry_of(name: str, request: Request) -> Entry:
        return report.as_entry(name, audited(request))

    profile, overrides = options.first_of_suite(context, profiles, runs_all, None, assignments)
    request, are_several = Request(profile, overrides, out, device.value, inject), runs_all or len(profiles or ()) > 1
    if html and are_several:
        raise ProfileError("--html draws one profile, and this is a suite. Audit that profile by itself.")
    if html:  # this finds a bad path early, and leaves no older green page if we are killed
        page.write_no_verdict(html, "the audit did not finish")
    if are_several or junit or summary:
        chosen, files = None if runs_all else profiles or [], ReportFiles(junit, summary)
        raise typer.Exit(run_suite(request, chosen, entry_of, files, format, nothing=report.NOTHING))
    found = audited(request)
    colour = "red" if found.status else "green"
    output.report(report.title_of(found), report.sections_of(found), format, colour, report.as_json(found))
    raise typer.Exit(found.status)
