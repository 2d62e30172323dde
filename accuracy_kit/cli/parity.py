"""accuracy-kit parity"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from accuracy_kit.cli import options, output
from accuracy_kit.cli.options import Format, FormatOption


class Precision(StrEnum):
    float32 = "float32"
    tf32 = "tf32"
    float16 = "float16"
    bfloat16 = "bfloat16"


def parity(
    run: Annotated[Path, typer.Argument(metavar="A", help="A tap, or a file of per-token log-probabilities.")],
    reference: Annotated[Path, typer.Argument(metavar="B", help="Another of the same sort, as the reference.")],
    mapping: Annotated[
        list[str] | None,
        typer.Option(
            "--map", metavar="PATTERN=REPLACEMENT", help="Pair A's modules with B's. Or a JSON file of names."
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Leave out these modules, or `grad:NAME`, or `rank:N`.")
    ] = None,
    precision: Annotated[
        Precision | None, typer.Option(help="What a side computed in, if that is coarser than what it gave out.")
    ] = None,
    key: Annotated[str | None, typer.Option(metavar="NAME", help="The array to take, if a file has several.")] = None,
    html: options.HtmlOption = None,
    format: FormatOption = Format.text,
) -> None:
    """Compare two implementations of a model, and name the first module whose error rounding does not explain.

    Example: accuracy-kit parity taps/ported taps/original --html parity.html

    Example: accuracy-kit parity trainer.npy rollout.json --precision bfloat16
    """
    from accuracy_kit.parity.comparing import compare

    report = compare(run, reference, mapping or (), ignore or (), precision, key)
    if html:
        report.write_page(html)
    if format == Format.json:
        output.result_json(report.facts)
    else:
        output.report(report.title, report.sections, format, "green" if report.passed else "red")
    raise typer.Exit(0 if report.passed else 1)
