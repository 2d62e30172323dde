"""accuracy-kit run"""

import shlex
from typing import Annotated

import typer

from accuracy_kit.cli import options, output
from accuracy_kit.cli.compare import conclude
from accuracy_kit.cli.options import BaselinesOption, Device, Format, FormatOption
from accuracy_kit.compare.unseen import unseen_in
from accuracy_kit.readers.alignment_log import lines_of
from accuracy_kit.records.atomic import replacing
from accuracy_kit.reports.comparison import place_of
from accuracy_kit.reports.record import as_json, outcome
from accuracy_kit.workflows.check import Check, require_all_seen


def run(
    context: typer.Context,
    profile: options.ProfileArgument = None,
    out: options.OutOption = None,
    steps: options.StepsOption = None,
    assignments: options.SetOption = None,
    device: options.DeviceOption = Device.cpu,
    inject: options.InjectOption = None,
    alignment_log: Annotated[
        bool, typer.Option("--alignment-log", help="Also write alignment.log, with an MD5 line for each loss.")
    ] = False,
    check: Annotated[bool, typer.Option("--check", help="Then compare with the baseline.")] = False,
    baselines: BaselinesOption = None,
    strict: options.StrictOption = False,
    format: FormatOption = Format.text,
) -> None:
    """Train a profile on real ranks, or run your own script, and record every step.

    Example: accuracy-kit run smoke --set optimizer.clip_grad=0.25 --check

    Example: accuracy-kit run --steps 10 -- python train.py

    Example: git bisect run accuracy-kit run train.toml --check --baselines ../good --git-bisect
    """
    from accuracy_kit.workflows.run import Request, prepare

    overrides = options.overrides_of(context, profile, steps, assignments)
    folder = options.baselines_folder(baselines, strict)
    launch = prepare(Request(profile, overrides, out, device.value, inject, folder))
    if not launch.is_main:
        launch.run(lambda step, loss: None)
        return
    with output.progress(launch.label, launch.profile.steps) as on_step:
        record = launch.run(on_step)
    assert record is not None
    if alignment_log:
        with replacing(record.path.with_name("alignment.log")) as file:
            file.writelines(line.encode() for line in lines_of(record))
    if check:
        output.note(f"recorded {place_of(record)}")
        conclude(Check(folder, strict=strict)(record), format)
    if strict:
        require_all_seen(record, unseen_in(record))
    if format == Format.json:
        output.result_json(as_json(record))
    else:
        sections = [*outcome(record), ("Next", [f"accuracy-kit compare {shlex.quote(place_of(record))}"])]
        output.report(f"RECORDED  {place_of(record)}", sections, format)
