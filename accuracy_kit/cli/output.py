"""Write to the terminal: results to stdout, everything else to stderr."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import typer

from accuracy_kit.compare.result import Comparison, Finding
from accuracy_kit.errors import output_of
from accuracy_kit.reports.comparison import as_json, sections_of, title_of
from accuracy_kit.reports.layout import Section, as_markdown, as_text, inert, strict


def result(text: str, colour: str | None = None) -> None:
    """With a colour, the first word stands out."""
    word, space, rest = inert(text).partition(" ")
    typer.echo((typer.style(word, fg=colour, bold=True) if colour else word) + space + rest)


def report(title: str, sections: Iterable[Section], form: str, colour: str | None = None, facts: Any = None) -> None:
    title = title.replace("\n", "\\n")
    if form == "json":
        result_json(facts)
    elif form == "markdown":
        result(as_markdown(title, sections))
    else:
        result(as_text(title, sections), colour)


def note(text: str) -> None:
    typer.echo(inert(text), err=True)


def finding(found: Finding) -> None:
    note(f"finding at step {found.step}: {found.code}: {found.message}")


def echo(printed: str) -> None:
    """Show what the user's program prints. Its progress bars keep their carriage returns."""
    typer.echo("\r".join(map(inert, printed.split("\r"))), err=True, nl=False)


def quote(error: BaseException) -> None:
    """Show what the user's program printed before `error`."""
    if printed := output_of(error):
        note(printed)


def result_json(document: Any) -> None:
    typer.echo(json.dumps(strict(document), indent=2))


@contextmanager
def progress(label: str, steps: int | None) -> Iterator[Callable[[int, float | None], None]]:
    """A bar on a terminal, and elsewhere a few lines."""

    def status(loss: float | None) -> str:
        return "" if loss is None else f"  loss {loss:.5f}"

    if not sys.stderr.isatty():

        def print_line(step: int, loss: float | None) -> None:
            if step and step % (-(-steps // 10) if steps else 10 ** (len(str(step)) - 1)) == 0:
                note(f"step {step}{f'/{steps}' if steps else ''}{status(loss)}")

        note(label)
        yield print_line
        return
    from rich import console
    from rich import progress as bars

    columns = (bars.SpinnerColumn(), bars.TextColumn("{task.description}", markup=False), bars.BarColumn())
    counts = (bars.MofNCompleteColumn(), bars.TimeElapsedColumn())
    with bars.Progress(*columns, *counts, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(inert(label), total=steps)
        yield lambda step, loss: bar.update(task, completed=step, description=inert(label) + status(loss))


def print_comparison(comparison: Comparison, form: str, label: str = "") -> None:
    if form == "json":
        result_json(as_json(comparison))
    else:
        report(title_of(comparison, label), sections_of(comparison), form, "green" if comparison.passed else "red")
