"""Write to the terminal: results to stdout, everything else to stderr."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def inert(text: str) -> str:
    """Names and reasons come from files, and must not steer the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def result(text: str, colour: str | None = None) -> None:
    """With a colour, the first word stands out."""
    word, space, rest = inert(text).partition(" ")
    typer.echo((typer.style(word, fg=colour, bold=True) if colour else word) + space + rest)


def note(text: str) -> None:
    typer.echo(inert(text), err=True)


def result_json(document: Any) -> None:
    typer.echo(json.dumps(_strict(document), indent=2))


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become text."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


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
