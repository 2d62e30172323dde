"""accuracy-kit bisect"""

from typing import Annotated

import typer

from accuracy_kit.cli import options, output
from accuracy_kit.cli.options import Device, Format, FormatOption
from accuracy_kit.compare.scope import Scope
from accuracy_kit.reports.comparison import as_json, describe
from accuracy_kit.reports.layout import Section, count


def bisect(
    context: typer.Context,
    good: Annotated[str, typer.Option(metavar="REV", help="A commit with the right bits.")],
    profile: options.ProfileArgument = None,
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

    trial = options.trial_of(context, profile, steps, assignments, device, None)
    scope = Scope(options.items("--only", only), tolerance=options.tolerance_of(rtol, atol))
    found = workflow.bisect(trial, good, bad, build, scope, output.note)
    (newest, subject), is_single = next(iter(found.suspects.items())), len(found.suspects) == 1
    is_uncommitted = is_single and newest == found.uncommitted
    if not is_single:
        title = f"RANGE  the first bad commit is one of {len(found.suspects)}, since those before the last cannot run"
    else:
        title = f"FOUND  {'the uncommitted changes' if is_uncommitted else f'{newest} {subject}'}"
    if format == Format.json:
        document = as_json(found.comparison) | {
            "first_bad_commit": newest if is_single and not is_uncommitted else None,
            "uncommitted": is_uncommitted,
            "candidates": [commit for commit in found.suspects if commit != found.uncommitted],
            "skipped": found.skipped,
            "tested": found.tested,
        }
        output.result_json(
            document | ({} if is_single else {"verdict": "incomparable", "reason": title.partition("  ")[2]})
        )
    else:
        sections: list[Section] = [
            ("Commits", [] if is_single else [f"{commit} {subject}" for commit, subject in found.suspects.items()]),
            *(section for section in describe(found.comparison) if section[0] != "Environment"),
            ("Tested", [count(found.tested, "revision")]),
            ("Skipped", [f"{commit[:10]}: {reason}" for commit, reason in found.skipped.items()]),
            ("Next", [f"git show {newest[:10]}" if not is_uncommitted else "git diff HEAD"] if is_single else []),
        ]
        output.report(title, sections, format, "yellow")
    raise typer.Exit(0 if is_single else 2)
