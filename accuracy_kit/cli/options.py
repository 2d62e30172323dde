"""Options that several commands share."""

import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from accuracy_kit.errors import IncomparableError
from accuracy_kit.records.held import Tolerance


class Format(StrEnum):
    text = "text"
    json = "json"
    markdown = "markdown"


class PlainFormat(StrEnum):
    text = "text"
    json = "json"


DEFAULT_BASELINES = Path("baselines")

FormatOption = Annotated[Format, typer.Option("--format", help="How to print the result.")]
PlainFormatOption = Annotated[PlainFormat, typer.Option("--format", help="How to print the result.")]
BaselinesOption = Annotated[
    Path, typer.Option("--baselines", metavar="DIR", help="The project's baselines. They come before the bundled ones.")
]
NameOption = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="The baseline's name. A checkpoint or a log needs one.")
]
MicroBatchesOption = Annotated[
    int | None, typer.Option(min=1, max=10**9, metavar="N", help="How many of an alignment log's make a step.")
]
RtolOption = Annotated[
    float | None, typer.Option(metavar="X", help="Admit values this near, relative to the reference.")
]
AtolOption = Annotated[float | None, typer.Option(metavar="X", help="Admit values this near. It adds to --rtol.")]


def tolerance_of(rtol: float | None, atol: float | None) -> Tolerance | None:
    for flag, value in (("--rtol", rtol), ("--atol", atol)):
        if value is not None and not 0 <= value < math.inf:
            raise IncomparableError(f"{flag} {value} is not a tolerance. Give a finite number from 0, such as 1e-5.")
    return None if rtol is None and atol is None else Tolerance(rtol or 0.0, atol or 0.0)
