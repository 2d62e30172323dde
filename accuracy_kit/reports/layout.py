"""Labelled lines and tables, laid out as text or as Markdown."""

import math
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

Section = tuple[str, Sequence[str]]
_WIDTH = 110


def inserted(
    sections: Mapping[str, Sequence[str]], after: str, added: Mapping[str, Sequence[str]]
) -> dict[str, Sequence[str]]:
    items, end = list(sections.items()), list(sections).index(after) + 1
    return dict([*items[:end], *added.items(), *items[end:]])


def as_text(title: str, sections: Iterable[Section]) -> str:
    sections = [(label, lines) for label, lines in sections if lines]
    margin = max((len(label) for label, _ in sections), default=0) + 4
    wrap = textwrap.TextWrapper(_WIDTH - margin, break_long_words=False, break_on_hyphens=False).wrap
    rows = []
    for label, lines in sections:
        # Commands stay on one line, so that they can be copied.
        wrapped = lines if label == "Next" else [part for line in lines for part in wrap(line) or [""]]
        rows += [f"  {label if index == 0 else '':<{margin - 2}}{line}" for index, line in enumerate(wrapped)]
    return "\n".join([title, "", *rows] if rows else [title])


def as_markdown(title: str, sections: Iterable[Section]) -> str:
    rows = [f"| **{label}** | {'<br>'.join(map(escaped, lines))} |" for label, lines in sections if lines]
    return "\n".join([f"### {escaped(title)}", "", "| | |", "|---|---|", *rows, ""])


def table_as_text(rows: Sequence[Sequence[str]]) -> str:
    rows = [[inert(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in rows)


def table_as_markdown(rows: Sequence[Sequence[str]]) -> str:
    header, *body = (f"| {' | '.join(map(escaped, row))} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body, ""])


def escaped(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def share(fraction: float) -> str:
    """As a percentage, unless that would be mostly zeros."""
    if fraction < 1e-3 or not math.isfinite(fraction):
        return f"{fraction:.1e}" if fraction else "0"
    if fraction >= 1e4:
        return f"{fraction * 100:.1e}%"
    return f"{fraction:,.0%}" if fraction >= 0.095 else f"{fraction * 100:.2g}%"


_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    """Names and reasons come from files, and must not steer the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def strict(value: Any, replace: Callable[[float], Any] = str) -> Any:
    """JSON has no NaN or infinity, so they are replaced."""
    if isinstance(value, dict):
        return {key: strict(item, replace) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item, replace) for item in value]
    return replace(value) if isinstance(value, float) and not math.isfinite(value) else value
