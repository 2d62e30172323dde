"""Options that several commands share."""

import json
import math
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from accuracy_kit.baselines.find import DEFAULT_FOLDER
from accuracy_kit.cli import output
from accuracy_kit.compare.scope import Tolerance
from accuracy_kit.errors import IncomparableError, ProfileError
from accuracy_kit.launch.protocol import FAULTS
from accuracy_kit.logs import StepLoss
from accuracy_kit.profile import files
from accuracy_kit.records import redaction

if TYPE_CHECKING:
    from accuracy_kit.workflows.trials import Trial


class Format(StrEnum):
    text = "text"
    json = "json"
    markdown = "markdown"


class PlainFormat(StrEnum):
    text = "text"
    json = "json"


class Side(StrEnum):
    run = "run"
    reference = "reference"


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


FormatOption = Annotated[Format, typer.Option("--format", help="How to print the result.")]
PlainFormatOption = Annotated[PlainFormat, typer.Option("--format", help="How to print the result.")]
BaselinesOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The project's baselines, by default ./baselines. They hide bundled ones."),
]
StrictOption = Annotated[
    bool,
    typer.Option("--strict", help="Exit 2 on any part of the training that was not seen."),
]
NoiseOption = Annotated[
    bool, typer.Option("--noise", help="Admit what rounding explains, by the floor that `calibrate` measured.")
]
ProfileArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="PROFILE | -- COMMAND...", help="A TOML file or a name that `show` lists, or your own command."
    ),
]
OutOption = Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder. The default is under ./runs.")]
StepsOption = Annotated[int | None, typer.Option(min=1, metavar="N", help="Train N steps.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the profile.")
]
DeviceOption = Annotated[Device, typer.Option(help="Where the ranks compute.")]
InjectOption = Annotated[str | None, typer.Option(metavar="FAULT", help=f"Swap in a fault: {', '.join(FAULTS)}.")]
OnlyOption = Annotated[
    list[str] | None, typer.Option(metavar="KINDS", help="Compare these kinds alone, as in loss,grad.")
]
BuildOption = Annotated[
    str | None, typer.Option(metavar="COMMAND", help="A shell command to run first in each revision's checkout.")
]
MovedProfileOption = Annotated[str | None, typer.Option(metavar="FILE", help="RUN's profile, if it has moved.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Run the stored commands without asking.")]
HtmlOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the comparison as one HTML page.")]
NameOption = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="The baseline's name. A checkpoint or a log needs one.")
]
MicroBatchesOption = Annotated[
    int | None, typer.Option(min=1, max=10**9, metavar="N", help="How many of an alignment log's make a step.")
]
PatternOption = Annotated[
    str | None, typer.Option(metavar="REGEX", help="Read a log by this, with named groups such as step and loss.")
]
ShiftOption = Annotated[
    int | None,
    typer.Option(
        min=-(10**9), max=10**9, metavar="N", help="Add N to the steps of a log that does not say how it counts."
    ),
]
LogEveryOption = Annotated[
    int | None, typer.Option(min=1, max=10**9, metavar="N", help="A log has a line for every Nth step.")
]
AveragedOption = Annotated[bool, typer.Option("--averaged", help="A log's loss is the mean since its previous one.")]
NextRateOption = Annotated[
    Side | None, typer.Option(help="This side logs the next step's learning rate. A baseline is the reference.")
]
StepLossOption = Annotated[
    StepLoss | None, typer.Option(help="A log's loss is a step's sum, averaged over ranks; its total; or its last one.")
]
RtolOption = Annotated[
    float | None, typer.Option(metavar="X", help="Admit values this near, relative to the reference.")
]
AtolOption = Annotated[float | None, typer.Option(metavar="X", help="Admit values this near. It adds to --rtol.")]


def baselines_folder(given: Path | None) -> Path:
    if given is not None and not given.is_dir():
        raise IncomparableError(f"--baselines {given} is not a folder. Correct the path, or leave the flag out.")
    return given or DEFAULT_FOLDER


def items(flag: str, values: list[str] | None) -> list[str]:
    found = [item for value in values or () for item in value.replace(",", " ").split()]
    if values and not found:
        raise IncomparableError(f"{flag} is empty. Give it names, separated by commas, or leave it out.")
    return found


def overrides_of(
    context: typer.Context, profile: str | None, steps: int | None, assignments: list[str] | None
) -> dict[str, Any]:
    # Imported here, so that the other commands start without the profile's validation.
    from accuracy_kit.profile.loading import parse_overrides

    overrides = parse_overrides(assignments or []) | ({"steps": steps} if steps else {})
    if (profile is None) == (not context.obj):
        name = context.info_name
        raise ProfileError(
            f"give either a profile, as in `{name} smoke`, or a command, as in `{name} -- python train.py`."
        )
    return overrides | ({"command": context.obj} if context.obj else {})


def trial_of(
    context: typer.Context,
    profile: str | None,
    steps: int | None,
    assignments: list[str] | None,
    device: Device,
    inject: str | None,
) -> "Trial":
    from accuracy_kit.workflows.trials import Trial

    overrides = overrides_of(context, profile, steps, assignments)
    trial = Trial(None if profile is None else files.find(profile), overrides, device.value, inject)
    trial.checked()
    return trial


def tolerance_of(rtol: float | None, atol: float | None) -> Tolerance | None:
    for flag, value in (("--rtol", rtol), ("--atol", atol)):
        if value is not None and not 0 <= value < math.inf:
            raise IncomparableError(f"{flag} {value} is not a tolerance. Give a finite number from 0, such as 1e-5.")
    return None if rtol is None and atol is None else Tolerance(rtol or 0.0, atol or 0.0)


def ask_to_run(settings: dict[str, Any], yes: bool) -> None:
    output.note("To repeat the run, the kit will execute what its record stores:")
    for key, value in settings.items():
        shown = redaction.redacted_words(value) if key == "command" else value
        output.note(f"    {key} = {json.dumps(shown)}")
    if not yes:
        output.note("Run it? [y/N]")
        if (sys.stdin.readline() if sys.stdin else "").strip().lower() not in ("y", "yes"):
            raise ProfileError("the stored command was not run. If you trust it, answer y or pass --yes.")
