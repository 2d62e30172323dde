"""accuracy-kit tap"""

import shlex
from collections import Counter

import typer

from accuracy_kit.cli import options, output
from accuracy_kit.cli.options import Format, FormatOption
from accuracy_kit.errors import ProfileError
from accuracy_kit.reports.layout import count


def tap(context: typer.Context, out: options.OutOption = None, format: FormatOption = Format.text) -> None:
    """Keep each module's output of a command's first forward pass, and the gradients if a backward follows.

    A training is stopped at its first optimizer step.

    Example: accuracy-kit tap --out taps/ported -- python port.py
    """
    from accuracy_kit.parity.launching import tap_command

    if not context.obj:
        raise ProfileError("there is no command to tap. Give one after `--`, as in `tap --out DIR -- python model.py`.")
    made = tap_command(context.obj, out)
    ranks = [made, *made.later_ranks.values()]
    kinds, model = Counter(entry.kind for rank in ranks for entry in rank.entries), made.contents.model
    if format == Format.json:
        counts = {"outputs": kinds["output"], "inputs": kinds["input"], "gradients": kinds["grad"]}
        output.result_json({"tap": str(made.path), "model": model, "ranks": len(ranks), **counts})
        return
    kept = (
        f"{count(kinds['output'], 'output')}, {count(kinds['input'], 'input')} and {count(kinds['grad'], 'gradient')}"
    )
    sections = [
        (
            "Kept",
            [f"{kept} of a {model}" + f", on {len(ranks)} of {made.contents.ranks} ranks" * (made.contents.ranks > 1)],
        ),
        ("Doubt", ["the pass drew random numbers, as dropout does. Call model.eval()"] * made.contents.is_random),
        ("Next", [f"accuracy-kit parity {shlex.quote(str(made.path))} OTHER_TAP"]),
    ]
    output.report(f"TAPPED  {made.path}", sections, format, "green")
