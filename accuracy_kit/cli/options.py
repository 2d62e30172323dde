"""Options that several commands share."""

import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from accuracy_kit.baselines.find import DEFAULT_FOLDER
from accuracy_kit.compare.scope import Tolerance
from accuracy_kit.errors import IncomparableError, ProfileError
from accuracy_kit.launch.protocol import FAULTS
from accuracy_kit.logs import StepLoss

Format = StrEnum("Format", "text json markdown")
PlainFormat = StrEnum("PlainFormat", "text json")
Side = StrEnum("Side", "run reference")


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


def number(help: str, least: int = 1, metavar: str = "N") -> Any:
    return typer.Option(min=least, max=10**9, metavar=metavar, help=help)


ProfilesArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="PROFILE... | -- COMMAND...", help="TOML files or names that `show` lists, or your own command."
    ),
]
AllOption = Annotated[bool, typer.Option("--all", help="Run every profile in ./profiles.")]
JunitOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the verdicts as JUnit XML.")]
SummaryOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write them as Markdown.")]
FormatOption = Annotated[Format, typer.Option("--format", help="How to print the result.")]
PlainFormatOption = Annotated[PlainFormat, typer.Option("--format", help="How to print the result.")]
BaselinesOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The project's baselines, by default ./baselines. They hide bundled ones."),
]
StrictOption = Annotated[bool, typer.Option("--strict", help="Exit 2 on any part of the training that was not seen.")]
NoiseOption = Annotated[
    bool, typer.Option("--noise", help="Admit what rounding explains, by the floor that `calibrate` measured.")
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
HtmlOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the comparison as one HTML page.")]
NameOption = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="The baseline's name. A checkpoint or a log needs one.")
]
MicroBatchesOption = Annotated[int | None, number("How many of an alignment log's make a step.")]
PatternOption = Annotated[
    str | None, typer.Option(metavar="REGEX", help="Read a log by this, with named groups such as step and loss.")
]
ShiftOption = Annotated[int | None, number("Add N to the steps of a log that does not say how it counts.", -(10**9))]
LogEveryOption = Annotated[int | None, number("A log has a line for every Nth step.")]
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


def first_of_suite(
    context: typer.Context, profiles: list[str] | None, runs_all: bool, steps: int | None, assignments: list[str] | None
) -> tuple[str | None, dict[str, Any]]:
    """The first profile that was named, and the overrides of them all."""
    if runs_all and (profiles or context.obj):
        raise ProfileError("--all runs every profile in ./profiles. Drop it, or else the profiles or the command.")
    profile = next(iter(profiles or ()), None)
    return profile, overrides_of(context, "--all" if runs_all else profile, steps, assignments)


def tolerance_of(rtol: float | None, atol: float | None, noise: bool = False) -> Tolerance | None:
    for flag, value in (("--rtol", rtol), ("--atol", atol)):
        if value is not None and not 0 <= value < math.inf:
            raise IncomparableError(f"{flag} {value} is not a tolerance. Give a finite number from 0, such as 1e-5.")
    if noise and (rtol, atol) != (None, None):
        raise IncomparableError("--noise measures what --rtol and --atol guess. Give one or the other.")
    return None if rtol is None and atol is None else Tolerance(rtol or 0.0, atol or 0.0)
