"""accuracy-kit compare"""

from pathlib import Path
from typing import Annotated

import typer

from accuracy_kit.cli import output, reports
from accuracy_kit.cli.options import DEFAULT_BASELINES, BaselinesOption, Format, FormatOption
from accuracy_kit.compare import verdict
from accuracy_kit.compare.baselines import baseline_of
from accuracy_kit.errors import IncomparableError
from accuracy_kit.records.schema import Record
from accuracy_kit.records.sources import open_record


def compare(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder or record.")],
    reference: Annotated[
        Path | None, typer.Argument(metavar="[REFERENCE]", help="Another run. The default is RUN's baseline.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="KINDS", help="Compare these kinds alone, as in loss,grad.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, max=10**9, metavar="N", help="Compare up to step N, which both must have.")
    ] = None,
    from_step: Annotated[
        int | None, typer.Option(min=1, max=10**9, metavar="N", help="Compare from step N, as for a resumed run.")
    ] = None,
    require_same: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Exit 2 unless both have this commit, torch, data, ...")
    ] = None,
    baselines: BaselinesOption = DEFAULT_BASELINES,
    format: FormatOption = Format.text,
) -> None:
    """Compare a run, bit for bit, with its baseline or with another run.

    Example: accuracy-kit compare runs/smoke-1 --format json
    """
    scope = verdict.Scope(_items("--only", only), steps, from_step, _items("--require-same", require_same))
    record = open_record(run)
    conclude(
        verdict.compare(record, open_record(reference) if reference else baseline(record, baselines), scope), format
    )


def baseline(run: Record, folder: Path) -> Record:
    if folder != DEFAULT_BASELINES and not folder.is_dir():
        output.note(f"warning: --baselines {folder} is not a folder, so only the bundled baselines count")
    return baseline_of(run, folder)


def conclude(comparison: verdict.Comparison, form: Format) -> None:
    reports.print_comparison(comparison, form)
    raise typer.Exit(0 if comparison.passed else 1)


def _items(flag: str, values: list[str] | None) -> list[str]:
    items = [item for value in values or () for item in value.replace(",", " ").split()]
    if values and not items:
        raise IncomparableError(f"{flag} is empty. Give it names, separated by commas, or leave it out.")
    return items
