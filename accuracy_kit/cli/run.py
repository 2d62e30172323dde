"""accuracy-kit run"""

import shlex
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from accuracy_kit.baselines.check import Check, require_all_seen
from accuracy_kit.checks import review_of
from accuracy_kit.cli import options, output
from accuracy_kit.cli.exits import NO_VERDICT
from accuracy_kit.cli.options import BaselinesOption, Device, Format, FormatOption
from accuracy_kit.cli.suite import ReportFiles, run_suite
from accuracy_kit.compare.scope import Scope
from accuracy_kit.compare.unseen import unseen_in
from accuracy_kit.errors import ProfileError
from accuracy_kit.logs import alignment_lines
from accuracy_kit.records.atomic import replacing
from accuracy_kit.records.schema import Record
from accuracy_kit.reports import record as records
from accuracy_kit.reports import suite as suites
from accuracy_kit.reports.comparison import place_of
from accuracy_kit.workflows import own_commands

if TYPE_CHECKING:
    from accuracy_kit.launch.hosts import Place
    from accuracy_kit.workflows.audience import Audience
    from accuracy_kit.workflows.run import CommandLaunch, HostLaunch, Launch

_NODE_TIMEOUT = 30.0


def run(
    context: typer.Context,
    profiles: options.ProfilesArgument = None,
    out: options.OutOption = None,
    steps: options.StepsOption = None,
    assignments: options.SetOption = None,
    device: options.DeviceOption = Device.cpu,
    inject: options.InjectOption = None,
    alignment_log: Annotated[
        bool, typer.Option("--alignment-log", help="Also write alignment.log, with an MD5 line for each loss.")
    ] = False,
    show_output: Annotated[
        bool, typer.Option("--show-output", help="Pass the training's own output to stderr, in place of the progress.")
    ] = False,
    check: Annotated[bool, typer.Option("--check", help="Then compare with the baseline.")] = False,
    baselines: BaselinesOption = None,
    strict: options.StrictOption = False,
    format: FormatOption = Format.text,
    nodes: Annotated[
        int | None, typer.Option(metavar="N", help="Make one record of a command from N hosts, which share --out.")
    ] = None,
    node_rank: Annotated[
        int | None, typer.Option(metavar="R", help="This host's number, from 0 to N - 1, if the command needs one.")
    ] = None,
    node_timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help=f"How long the hosts have to report a failure. The default is {_NODE_TIMEOUT:g}."
        ),
    ] = None,
    noise: options.NoiseOption = False,
    runs_all: options.AllOption = False,
    junit: options.JunitOption = None,
    summary: options.SummaryOption = None,
) -> None:
    """Train a profile on real ranks, or run your own script, and record every step.

    Example: accuracy-kit run smoke --set optimizer.clip_grad=0.25 --check

    Example: accuracy-kit run --steps 10 -- python train.py

    Example: accuracy-kit run --all --check --junit junit.xml --summary summary.md

    Example: accuracy-kit run train.toml --nodes 2 --node-rank 0 --out /shared/runs/a --check

    Example: git bisect run accuracy-kit run train.toml --check --baselines ../good --git-bisect
    """
    from accuracy_kit.workflows.audience import Audience
    from accuracy_kit.workflows.run import HostLaunch, Request, prepare

    profile, overrides = options.first_of_suite(context, profiles, runs_all, steps, assignments)
    for flag, is_given in {"--noise": noise, "--junit": junit, "--summary": summary}.items():
        if is_given and not check:
            raise ProfileError(f"{flag} applies to --check. Add that, or drop it.")
    folder = options.baselines_folder(baselines)
    place = _place(nodes, node_rank, node_timeout, out, {"--check": check, "--strict": strict, "--noise": noise})
    request = Request(profile, overrides, out, device.value, inject, place)
    gate = Check(folder, scope=Scope(noise=noise), strict=strict) if check else None
    audience = Audience(output.finding, output.echo if show_output else None)
    record = partial(_recorded, audience=audience, alignment_log=alignment_log, refuses_unseen=strict and not check)

    def entry_of(name: str, request: Request) -> suites.Entry:
        made = record(prepare(request))
        return suites.checked(name, gate(made)) if gate else suites.recorded(name, made, review_of(made))

    if runs_all or len(profiles or ()) > 1 or junit or summary:
        if place:
            raise ProfileError("--nodes takes one profile, and no --all, --junit or --summary. Run each by itself.")
        chosen = None if runs_all else profiles or []
        raise typer.Exit(run_suite(request, chosen, entry_of, ReportFiles(junit, summary), format, folder))
    launch = prepare(request)
    if isinstance(launch, HostLaunch):
        raise typer.Exit(_among_hosts(launch, audience, lambda: _report(record(launch), gate, format)))
    if launch.is_main:
        raise typer.Exit(_report(record(launch), gate, format))
    launch.run(lambda step, loss: None)


def _place(
    nodes: int | None, rank: int | None, patience: float | None, out: Path | None, flags: Mapping[str, object]
) -> "Place | None":
    if nodes is None and rank is None and patience is None:
        return None
    if nodes is None or out is None:
        missing = " and ".join(flag for flag, value in (("--nodes", nodes), ("--out", out)) if value is None)
        raise ProfileError(
            f"a run on several hosts also needs {missing}. Give each host --nodes N --out SHARED, "
            "where SHARED is a new folder that all of them see."
        )
    from accuracy_kit.launch.hosts import Place

    return Place(nodes, rank, out, _NODE_TIMEOUT if patience is None else patience, flags)


def _among_hosts(launch: "HostLaunch", audience: "Audience", record_and_report: Callable[[], int]) -> int:
    """Every launcher exits as node 0 does, so that a scheduler sees a red check whichever task it looks at."""
    launch.join()
    if not launch.is_main:
        output.note(launch.label)
        status = launch.follow(audience)
        output.note(f"recorded {launch.hosts.place.out}; node 0 has the report{', which is no pass' if status else ''}")
        return status
    try:
        status = record_and_report()
    except BaseException as error:
        launch.hosts.leave_verdict(NO_VERDICT, str(error) or "it was interrupted")
        raise
    launch.hosts.leave_verdict(status)
    return status


def _recorded(
    launch: "Launch | CommandLaunch", audience: "Audience", alignment_log: bool, refuses_unseen: bool
) -> Record:
    if audience.on_output:
        # The output may fill a pipe that nobody reads, and a line of progress would then hold up the launcher.
        output.note(launch.label)
        record = launch.run(lambda step, loss: None, audience)
    else:
        with output.progress(launch.label, launch.profile.steps) as on_step:
            record = launch.run(on_step, audience)
    assert record is not None
    own_commands.remember(record)
    if alignment_log:
        with replacing(record.path.with_name("alignment.log")) as file:
            file.writelines(line.encode() for line in alignment_lines(record))
    if refuses_unseen:
        require_all_seen(record, unseen_in(record))
    return record


def _report(record: Record, check: Check | None, format: Format) -> int:
    if check:
        output.note(f"recorded {place_of(record)}")
        output.print_comparison(comparison := check(record), format)
        return 0 if comparison.passed else 1
    review, run = review_of(record), shlex.quote(place_of(record))
    advice = [
        f"accuracy-kit compare {run}    against its baseline, or against a second run that you name",
        f'accuracy-kit bless {run} --reason "..."    if it is to be the first baseline',
    ]
    if fault := next((finding for finding in review.findings if not finding.allowed), None):
        advice = [
            f"accuracy-kit show {run} --step {fault.step}",
            "if the finding is intended, name it in allow_findings",
        ]
    if format == Format.json:
        output.result_json(records.as_json(record, review))
    else:
        sections = [*records.outcome(record, review), ("Next", advice)]
        output.report(records.title_of(record, fault is not None), sections, format, "red" if fault else None)
    return 1 if fault else 0
