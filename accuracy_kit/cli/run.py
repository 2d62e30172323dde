"""accuracy-kit run"""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from accuracy_kit.cli import output, summaries
from accuracy_kit.cli.compare import baseline, conclude
from accuracy_kit.cli.options import DEFAULT_BASELINES, BaselinesOption, Format, FormatOption
from accuracy_kit.cli.reports import place_of
from accuracy_kit.cli.sections import as_markdown, as_text
from accuracy_kit.compare import verdict
from accuracy_kit.errors import ProfileError
from accuracy_kit.profile.faults import FAULTS
from accuracy_kit.records.atomic import replacing
from accuracy_kit.records.foreign import logs


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


def run(
    context: typer.Context,
    profile: Annotated[
        str | None,
        typer.Argument(
            metavar="PROFILE | -- COMMAND...", help="A TOML file or a name that `show` lists, or your own command."
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder. The default is under ./runs.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="Train N steps.")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the profile.")
    ] = None,
    device: Annotated[Device, typer.Option(help="Where the ranks compute.")] = Device.cpu,
    inject: Annotated[str | None, typer.Option(metavar="FAULT", help=f"Swap in a fault: {', '.join(FAULTS)}.")] = None,
    alignment_log: Annotated[
        bool, typer.Option("--alignment-log", help="Also write alignment.log, with an MD5 line for each loss.")
    ] = False,
    check: Annotated[bool, typer.Option("--check", help="Then compare with the baseline.")] = False,
    baselines: BaselinesOption = DEFAULT_BASELINES,
    format: FormatOption = Format.text,
) -> None:
    """Train a profile on real ranks, or run your own script, and record every step.

    Example: accuracy-kit run smoke --set optimizer.clip_grad=0.25 --check

    Example: accuracy-kit run --steps 10 -- python train.py
    """
    # Imported here, so that the other commands start without the profile's validation.
    from accuracy_kit.profile.loading import parse_overrides
    from accuracy_kit.workflows.launch import Request, prepare

    overrides = parse_overrides(assignments or []) | ({"steps": steps} if steps else {})
    if (profile is None) == (not context.obj):
        raise ProfileError("give either a profile, as in `run smoke`, or a command, as in `run -- python train.py`.")
    overrides |= {"command": context.obj} if context.obj else {}
    launch = prepare(Request(profile, overrides, out, device.value, inject))
    if not launch.is_main:
        launch.run(lambda step, loss: None)
        return
    with output.progress(launch.label, launch.profile.steps) as on_step:
        record = launch.run(on_step)
    assert record is not None
    if alignment_log:
        with replacing(record.path.with_name("alignment.log")) as file:
            file.writelines(line.encode() for line in logs.lines_of(record))
    if check:
        output.note(f"recorded {place_of(record)}")
        conclude(verdict.compare(record, baseline(record, baselines)), format)
    elif format == Format.json:
        output.result_json(summaries.as_json(record))
    else:
        sections = [*summaries.outcome(record), ("Next", [f"accuracy-kit compare {shlex.quote(place_of(record))}"])]
        output.result(
            (as_markdown if format == Format.markdown else as_text)(f"RECORDED  {place_of(record)}", sections)
        )
