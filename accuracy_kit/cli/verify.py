"""accuracy-kit verify and bisect, which hold runs of one profile against each other."""

from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any

import typer

from accuracy_kit.cli import options, output
from accuracy_kit.cli.options import Device, Format, FormatOption
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.profile import files
from accuracy_kit.reports.comparison import as_json, describe
from accuracy_kit.reports.layout import Section, count

if TYPE_CHECKING:
    from accuracy_kit.workflows.trials import Trial

ProfileArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="PROFILE | -- COMMAND...", help="A TOML file or a name that `show` lists, or your own command."
    ),
]
_SEVERITY = ("identical", "within_tolerance", "within_noise", "diverged")


def verify(
    context: typer.Context,
    profile: ProfileArgument = None,
    repeat: Annotated[bool, typer.Option("--repeat", help="Run twice. This is the default check.")] = False,
    resume: Annotated[int | None, options.number("Stop after step K, and resume in a new process.", 1, "K")] = None,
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

    trial = _trial(profile, options.overrides_of(context, profile, steps, assignments), device, inject)
    checks = workflow.Checks(repeat or not (resume or vary or against is not None), resume, vary or [], against, build)
    scope = Scope(options.items("--only", only), tolerance=options.tolerance_of(rtol, atol, noise), noise=noise)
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


def bisect(
    context: typer.Context,
    good: Annotated[str, typer.Option(metavar="REV", help="A commit with the right bits.")],
    profile: ProfileArgument = None,
    bad: Annotated[
        str | None, typer.Option(metavar="REV", help="One with others. The default is the working tree, as it is.")
    ] = None,
    build: options.BuildOption = None,
    only: options.OnlyOption = None,
    rtol: options.RtolOption = None,
    atol: options.AtolOption = None,
    steps: options.StepsOption = None,
    assignments: options.SetOption = None,
    device: options.DeviceOption = Device.cpu,
    format: FormatOption = Format.text,
) -> None:
    """Find the first commit that changed the bits. Your tree, index and branch stay untouched.

    Example: accuracy-kit bisect train.toml --good v1.2 --build "make kernels"
    """
    from accuracy_kit.verify import bisect as workflow

    trial = _trial(profile, options.overrides_of(context, profile, steps, assignments), device)
    scope = Scope(options.items("--only", only), tolerance=options.tolerance_of(rtol, atol))
    found = workflow.bisect(trial, good, bad, build, scope, output.note)
    (newest, subject), is_single = next(iter(found.suspects.items())), len(found.suspects) == 1
    is_uncommitted = is_single and newest == found.uncommitted
    if not is_single:
        title = f"RANGE  the first bad commit is one of {len(found.suspects)}, since those before the last cannot run"
    else:
        title = f"FOUND  {'the uncommitted changes' if is_uncommitted else f'{newest} {subject}'}"
    facts = as_json(found.comparison) | {
        "first_bad_commit": newest if is_single and not is_uncommitted else None,
        "uncommitted": is_uncommitted,
        "candidates": [commit for commit in found.suspects if commit != found.uncommitted],
        "skipped": found.skipped,
        "tested": found.tested,
    }
    facts |= {} if is_single else {"verdict": "incomparable", "reason": title.partition("  ")[2]}
    sections: list[Section] = [
        ("Commits", [] if is_single else [f"{commit} {subject}" for commit, subject in found.suspects.items()]),
        *(section for section in describe(found.comparison) if section[0] != "Environment"),
        ("Tested", [count(found.tested, "revision")]),
        ("Skipped", [f"{commit[:10]}: {reason}" for commit, reason in found.skipped.items()]),
        ("Next", [f"git show {newest[:10]}" if not is_uncommitted else "git diff HEAD"] if is_single else []),
    ]
    output.report(title, sections, format, "yellow", facts)
    raise typer.Exit(0 if is_single else 2)


def _trial(profile: str | None, overrides: dict[str, Any], device: Device, inject: str | None = None) -> "Trial":
    from accuracy_kit.workflows.trials import Trial

    trial = Trial(None if profile is None else files.find(profile), overrides, device.value, inject)
    trial.checked()
    return trial
