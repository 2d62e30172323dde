"""accuracy-kit calibrate and explain, which run again what a record stores."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from accuracy_kit.baselines.find import nearest_baseline
from accuracy_kit.cli import options, output
from accuracy_kit.cli.options import BaselinesOption, Format, FormatOption
from accuracy_kit.errors import MissingBaselineError, ProfileError
from accuracy_kit.noise.report import sight_lines
from accuracy_kit.readers.registry import open_one
from accuracy_kit.records import redaction
from accuracy_kit.records.schema import Record
from accuracy_kit.reports.comparison import place_of
from accuracy_kit.reports.layout import count

MovedProfileOption = Annotated[str | None, typer.Option(metavar="FILE", help="RUN's profile, if it has moved.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Run the stored commands without asking.")]


def calibrate(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run that you trust.")],
    reruns: Annotated[int, typer.Option(min=2, max=64, metavar="N", help="How often to repeat it.")] = 4,
    profile: MovedProfileOption = None,
    yes: YesOption = False,
    format: FormatOption = Format.text,
) -> None:
    """Repeat a run with rounding-sized noise, and keep the floor with it for --noise. Call it where the run was made.

    What the reruns write, such as checkpoints, is discarded.

    Example: accuracy-kit calibrate runs/train-1
    """
    from accuracy_kit.noise import calibrate as workflow
    from accuracy_kit.noise import floors, sight

    record = workflow.calibrate(open_one(run), reruns, profile, lambda code: _ask_to_run(code, yes), output.note)
    widened = floors.widened(record)
    last = sight.last_narrow_step(widened)
    sights, wide, place = sight.sights(widened, 0, last), record.metadata.steps - last, place_of(record)
    facts = {"last_step": last, "steps_left_out": wide, "sights": [it._asdict() for it in sights]}
    quoted = shlex.quote(place)
    steps = f" --steps {last}" * bool(wide and last > record.metadata.first_step)
    advice = [f"accuracy-kit compare OTHER_RUN {quoted} --noise{steps}", f'accuracy-kit bless {quoted} --reason "..."']
    sections = [
        ("Can see", sight_lines(sights)),
        ("Too wide", [f"{count(wide, 'step')} after step {last}, of which --noise can prove nothing"] if wide else []),
        ("Next", advice),
    ]
    title = f"CALIBRATED  {place} ({count(reruns, 'rerun')})"
    output.report(title, sections, format, "green", {"run": place, "reruns": reruns, **facts})


def explain(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run that diverged, or has a NaN or a spike.")],
    reference: Annotated[
        Path | None, typer.Argument(metavar="[REFERENCE]", help="Another run. The default is RUN's baseline.")
    ] = None,
    profile: MovedProfileOption = None,
    build: options.BuildOption = None,
    yes: YesOption = False,
    baselines: BaselinesOption = None,
    format: FormatOption = Format.text,
) -> None:
    """Was it the code, the environment or nondeterminism, and which operator? Call it where the run was made.

    With no baseline, it explains the run's first NaN or spike.

    Example: accuracy-kit explain runs/train-2
    """
    from accuracy_kit.explain import explain as workflow
    from accuracy_kit.explain import report

    record = open_one(run)
    try:
        other = open_one(reference) if reference else nearest_baseline(record, options.baselines_folder(baselines))
    except MissingBaselineError as error:
        return _explain_alone(record, profile, yes, format, error)
    found = workflow.explain(record, other, profile, build, lambda code: _ask_to_run(code, yes), output.note)
    if format == Format.json:
        output.result_json(report.as_json(found))
    elif found.cause == "none":
        output.print_comparison(found.comparison, format)
    else:
        title = f"{found.cause.upper()}  {place_of(record)} against {place_of(other)}"
        output.report(title, report.sections_of(found), format, "yellow")
    raise typer.Exit({"unknown": 2, "none": 0 if found.comparison.passed else 1}.get(found.cause, 0))


def _explain_alone(record: Record, profile: str | None, yes: bool, form: Format, missing: MissingBaselineError) -> None:
    from accuracy_kit.watch import recorded

    if not (found := recorded.explain(record, profile, lambda code: _ask_to_run(code, yes), output.note)):
        raise MissingBaselineError(
            f"{place_of(record)} has no NaN and no spike to explain. {missing.problem}", missing.advice
        )
    incident, place = found
    title, kept = f"{incident.code.upper()}  {place_of(record)} at step {incident.step}", place and str(place)
    facts = {"run": place_of(record), "incident": incident.as_json(), "folder": kept}
    output.report(title, [*incident.sections(), ("Kept", [kept] if kept else [])], form, "yellow", facts)


def _ask_to_run(settings: dict[str, Any], yes: bool) -> None:
    output.note("To repeat the run, the kit will execute what its record stores:")
    for key, value in settings.items():
        shown = redaction.redacted_words(value) if key == "command" else value
        output.note(f"    {key} = {json.dumps(shown)}")
    if not yes:
        output.note("Run it? [y/N]")
        if (sys.stdin.readline() if sys.stdin else "").strip().lower() not in ("y", "yes"):
            raise ProfileError("the stored command was not run. If you trust it, answer y or pass --yes.")
