"""accuracy-kit show"""

from functools import cache
from pathlib import Path
from typing import Annotated, Any

import pyarrow.compute as pc
import typer

from accuracy_kit import logs
from accuracy_kit.baselines.find import available, of_name
from accuracy_kit.checks import review_of
from accuracy_kit.cli import options, output
from accuracy_kit.cli.options import BaselinesOption, PlainFormat, PlainFormatOption, baselines_folder
from accuracy_kit.errors import RecordError
from accuracy_kit.profile import files
from accuracy_kit.readers.registry import open_one
from accuracy_kit.records.schema import PORTABLE_NUMERICS, Record
from accuracy_kit.reports import page
from accuracy_kit.reports.comparison import place_of
from accuracy_kit.reports.layout import as_text
from accuracy_kit.reports.record import as_json, heading_of, sections_of
from accuracy_kit.watch import report as watched


def show(
    thing: Annotated[
        str | None, typer.Argument(metavar="[THING]", help="A run, a watched job, a checkpoint, a log or a baseline.")
    ] = None,
    step: Annotated[int | None, options.number("List the rows of step N.", 0)] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write it as one HTML page.")] = None,
    micro_batches: options.MicroBatchesOption = None,
    baselines: BaselinesOption = None,
    format: PlainFormatOption = PlainFormat.text,
    pattern: options.PatternOption = None,
    shift: options.ShiftOption = None,
    log_every: options.LogEveryOption = None,
    averaged: options.AveragedOption = False,
    next_rate: options.NextRateOption = None,
    step_loss: options.StepLossOption = None,
) -> None:
    """Print a run, a baseline, a checkpoint or a log. With no argument, list the profiles and baselines.

    Example: accuracy-kit show runs/smoke-1 --step 2

    Example: accuracy-kit show runs/smoke-1 --html run.html
    """
    folder = baselines_folder(baselines)
    if thing is None and html:
        raise RecordError(f"--html {html} draws one run, and none was named. Write accuracy-kit show RUN --html FILE.")
    if thing is None:
        return _list(folder, format)
    if watched.is_folder(Path(thing)):
        return _job(watched.Job(Path(thing)), step, html, format)
    told = logs.Options(pattern, shift, log_every, averaged, next_rate, step_loss, micro_batches)
    (record,) = logs.as_told([open_one(_find(thing, folder), pattern=pattern)], told)
    review = cache(lambda: review_of(record))  # a pass over all rows, which --step alone does not need
    if html:
        page.write_record(html, record, review())
    if step is not None:
        _rows(record, step, format)
    elif format == PlainFormat.json:
        output.result_json(as_json(record, review()))
    else:
        output.result(as_text(heading_of(record), sections_of(record, review())))
        if not record.has_steps:
            output.result("")
            _rows(record, 0, format)


def _job(job: watched.Job, step: int | None, html: Path | None, form: PlainFormat) -> None:
    if html:
        job.write_page(html)
    if step is None:
        return output.report(job.title, job.sections(), form, facts=job.as_json())
    if not (found := [pair for pair in job.incidents if pair[1].step == step]):
        raise RecordError(
            f"a watched job keeps only its incidents, and step {step} has none. Drop --step to list them."
        )
    if form == PlainFormat.json:
        return output.result_json([incident.as_json() for _, incident in found])
    output.result("\n\n".join(incident.as_text(place) for place, incident in found), "red")


def _find(thing: str, folder: Path) -> Path:
    path = Path(thing)
    if path.exists() and path.suffix != ".toml":
        return path
    name = path.stem if path.is_file() else thing
    if blessed := of_name(name, folder):
        return min(blessed, key=lambda baseline: baseline.stem not in PORTABLE_NUMERICS)
    if path.is_file() or name in files.available():
        raise RecordError(f"the profile {name} has no baseline to show. Run it, and bless the run.")
    return path


def _list(folder: Path, form: PlainFormat) -> None:
    profiles, baselines = files.available(), available(folder)
    paths = {name: str(path) for name, path in profiles.items()}
    sections = []
    for name in sorted({*profiles, *(path.parent.name for path in baselines)}):
        lines = [f"baseline  {path}" for path in baselines if path.parent.name == name] or ["no baseline"]
        sections.append((name, [f"profile   {profiles[name]}", *lines] if name in profiles else lines))
    facts = {"profiles": paths, "baselines": [str(path) for path in baselines]}
    output.report("Profiles and baselines", sections, form, facts=facts)


def _rows(record: Record, step: int, form: PlainFormat) -> None:
    rows = record.rows.filter(pc.field("step") == step).to_pylist()
    if not rows:
        steps = f"{record.metadata.first_step} to {record.metadata.steps}"
        raise RecordError(f"{place_of(record)} has no rows for step {step}. Its steps are {steps}.")
    if form == PlainFormat.json:
        output.result_json(rows)
        return
    table = [_cells(row) for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    output.result("\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table))


def _cells(row: dict[str, Any]) -> list[str]:
    size = ""
    if row["value"] is not None:
        size = repr(row["value"])
    elif row["norm"] is not None:
        size = f"norm {row['norm']:.7g}"
    name = row["name"] if row["rank"] is None else f"{row['name']} (rank {row['rank']})"
    return [row["kind"], name.replace("\n", "\\n"), row["digest"], f"{row['dtype']} {row['shape']}", size]
