"""accuracy-kit parity"""

import re
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from accuracy_kit import text
from accuracy_kit.cli import options, output
from accuracy_kit.cli.options import Format, FormatOption
from accuracy_kit.errors import IncomparableError
from accuracy_kit.reports import page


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
    from accuracy_kit.parity import taps, verdict
    from accuracy_kit.parity.log_probs import judging
    from accuracy_kit.parity.log_probs.reading import read
    from accuracy_kit.parity.report import of_log_probs, of_taps

    for path in (run, reference):
        if not path.exists():
            raise IncomparableError(f"{path} does not exist. Give two taps, or two files of log-probabilities.")
    if run.is_dir() != reference.is_dir():
        raise IncomparableError(f"of {run} and {reference}, one is a folder and one a file. Give two of one sort.")
    if run.samefile(reference):
        raise IncomparableError(f"{run} is compared with itself, which proves nothing. Give the other side too.")
    if misplaced := (key and "--key") if run.is_dir() else (mapping and "--map") or (ignore and "--ignore"):
        raise IncomparableError(f"{misplaced} means nothing for {'taps' if run.is_dir() else 'files'}. Leave it out.")
    least = next((name for name in taps.PRECISIONS if name == precision), taps.PRECISIONS[0])
    if run.is_dir():
        rules = [rule for given in mapping or () for rule in _rules(given)]
        report = of_taps(verdict.parity(taps.read(run), taps.read(reference), rules, ignore or (), least))
    else:
        report = of_log_probs(judging.agreement(read(run, key), read(reference, key), least))
    passed = report.facts["passed"]
    if html:
        page.write_parity(html, report.title, passed, report.sections, report.errors)
    if format == Format.json:
        output.result_json(report.facts)
    else:
        output.report(report.title, report.sections, format, "green" if passed else "red")
    raise typer.Exit(0 if passed else 1)


def _rules(given: str) -> Iterator[tuple[str, str]]:
    if "=" in given:
        pattern, _, replacement = given.rpartition("=")
        yield pattern, replacement
        return
    names = text.parse_json(Path(given)) if Path(given).is_file() else None
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise IncomparableError(
            f'--map {given} is neither PATTERN=REPLACEMENT nor a JSON file like {{"a.name": "b.name"}}. Give one.'
        )
    yield from ((re.escape(ours), theirs.replace("\\", r"\\")) for ours, theirs in names.items())
