"""Write to the terminal: results to stdout, everything else to stderr."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import typer

from accuracy_kit.cli.sections import Section, as_markdown, as_text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    """Names and reasons come from files, and must not steer the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def result(text: str, colour: str | None = None) -> None:
    """With a colour, the first word stands out."""
    word, space, rest = inert(text).partition(" ")
    typer.echo((typer.style(word, fg=colour, bold=True) if colour else word) + space + rest)


def report(title: str, sections: Iterable[Section], form: str, colour: str | None = None) -> None:
    title = title.replace("\n", "\\n")
    if form == "markdown":
        result(as_markdown(title, sections))
    else:
        result(as_text(title, sections), colour)


def note(text: str) -> None:
    typer.echo(inert(text), err=True)


def result_json(document: Any) -> None:
    typer.echo(json.dumps(strict(document), indent=2))


def strict(value: Any, replace: Callable[[float], Any] = str) -> Any:
    """JSON has no NaN or infinity, so they are replaced."""
    if isinstance(value, dict):
        return {key: strict(item, replace) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item, replace) for item in value]
    return replace(value) if isinstance(value, float) and not math.isfinite(value) else value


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
