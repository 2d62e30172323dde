"""The commands, and the one place that turns errors into exit codes."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from accuracy_kit import __version__
from accuracy_kit.audit.report import NOTHING
from accuracy_kit.cli import audit, bless, compare, doctor, output, parity, replays, run, show, verify, watch
from accuracy_kit.cli.exits import NO_VERDICT, reason_for
from accuracy_kit.cli.suite import ReportFiles
from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.reports import page
from accuracy_kit.reports.comparison import no_verdict_as_json

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        output.result(f"accuracy-kit {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Prove that a change left PyTorch training bit-for-bit the same.

    Exit status: 0 matched or done, 1 diverged or a fault was found, 2 no verdict. With --git-bisect, no verdict is 125.

    Example: accuracy-kit run smoke --check
    """


def _report_no_verdict(name: str, reason: str, options: Mapping[str, Any], results: Mapping[str, object] = {}) -> None:
    """A program or a CI summary that reads stdout or a report must learn of it too. `name` is the command's."""
    results = {**(NOTHING if name == "audit" else {}), **results}
    if (form := options.get("format")) in ("json", "markdown"):
        output.report("NO VERDICT", [("Reason", reason.splitlines())], form, facts=no_verdict_as_json(reason, results))
    if options.get("html"):
        with contextlib.suppress(AccuracyKitError, OSError):
            page.write_no_verdict(options["html"], reason)
    with contextlib.suppress(AccuracyKitError, OSError):
        ReportFiles(options.get("junit"), options.get("summary")).write_no_verdict(reason)


def _outputs_in(arguments: list[str]) -> dict[str, Any]:
    """Find where the answer was to go in arguments that the parser refused."""
    words = [word for given in arguments for word in (given.split("=", 1) if given[:2] == "--" else [given])]
    values = {flag: value for flag, value in itertools.pairwise(words) if not value.startswith("-")}
    paths = {name: Path(values[f"--{name}"]) for name in ("html", "junit", "summary") if f"--{name}" in values}
    return {**paths, "format": values.get("--format")}


def _failing_closed(command: Callable[..., None]) -> Callable[..., None]:
    """Whatever goes wrong, the status is 2: 0 and 1 are verdicts."""

    @functools.wraps(command)
    def guarded(**options: Any) -> None:
        try:
            return command(**options)
        except typer.Exit:
            raise
        except BrokenPipeError:
            os._exit(NO_VERDICT)
        except (Exception, KeyboardInterrupt) as error:
            reason, results = reason_for(error), error.results if isinstance(error, AccuracyKitError) else {}
            output.note(f"error: {reason}")
            output.quote(error)
        _report_no_verdict(command.__name__, reason, options, results)
        raise typer.Exit(NO_VERDICT)

    return guarded


for _command in (
    audit.audit,
    run.run,
    watch.watch,
    compare.compare,
    bless.bless,
    replays.calibrate,
    parity.tap,
    parity.parity,
    verify.verify,
    replays.explain,
    verify.bisect,
    show.show,
    doctor.doctor,
):
    app.command()(_failing_closed(_command))


def dispatch(arguments: list[str], command: list[str]) -> int:
    """Run one of the commands, and return the exit status. `command` is what followed `--`."""
    try:
        return app(arguments, prog_name="accuracy-kit", obj=command, standalone_mode=False) or 0
    except Exception as error:
        if not hasattr(error, "format_message"):  # the parser's errors have no public base in all versions
            raise
        error.show()  # type: ignore[attr-defined]
        _report_no_verdict(next(iter(arguments), ""), error.format_message(), _outputs_in(arguments))
        return NO_VERDICT
