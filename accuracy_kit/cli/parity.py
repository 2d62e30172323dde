"""accuracy-kit tap and parity, which hold two implementations of a model against each other."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from accuracy_kit.cli import options, output
from accuracy_kit.cli.options import Format, FormatOption
from accuracy_kit.errors import ProfileError

Precision = StrEnum("Precision", "float32 tf32 float16 bfloat16")


def tap(context: typer.Context, out: options.OutOption = None, format: FormatOption = Format.text) -> None:
    """Keep each module's output of a command's first forward pass, and the gradients if a backward follows.

    A training is stopped at its first optimizer step.

    Example: accuracy-kit tap --out taps/ported -- python port.py
    """
    from accuracy_kit.parity.launching import tap_command
    from accuracy_kit.parity.report import of_tap

    if not context.obj:
        raise ProfileError("there is no command to tap. Give one after `--`, as in `tap --out DIR -- python model.py`.")
    report = of_tap(tap_command(context.obj, out))
    output.report(report.title, report.sections, format, "green", report.facts)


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
        list[str] | None,
        typer.Option(metavar="GLOB", help="Leave out these modules, `grad:NAME`, `rank:N` or `call:N`."),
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
    output.report(report.title, report.sections, format, "green" if report.passed else "red", report.facts)
    raise typer.Exit(0 if report.passed else 1)
