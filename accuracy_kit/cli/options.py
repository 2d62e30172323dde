"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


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
