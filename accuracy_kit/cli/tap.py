"""accuracy-kit tap"""

import typer

from accuracy_kit.cli import options, output
from accuracy_kit.cli.options import Format, FormatOption
from accuracy_kit.errors import ProfileError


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
    if format == Format.json:
        output.result_json(report.facts)
    else:
        output.report(report.title, report.sections, format, "green")
