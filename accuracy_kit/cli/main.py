"""The commands, and the one place that turns errors into exit codes."""

import functools
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Annotated, Any

import typer

from accuracy_kit import __version__
from accuracy_kit.cli import bless, compare, doctor, output, reports, run, show
from accuracy_kit.errors import AccuracyKitError

NO_VERDICT = 2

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

    Exit status: 0 identical, 1 diverged or a fault was found, 2 no verdict.

    Example: accuracy-kit run smoke --check
    """


def _failing_closed(command: Callable[..., None]) -> Callable[..., None]:
    """Whatever goes wrong, the status is 2: 0 and 1 are verdicts."""

    @functools.wraps(command)
    def guarded(**options: Any) -> None:
        try:
            return command(**options)
        except typer.Exit:
            raise
        except AccuracyKitError as error:
            reason = str(error)
        except BrokenPipeError:
            os._exit(NO_VERDICT)
        except OSError as error:
            cause = f"{error.filename or 'a file'}: {error.strerror or error}"
            reason = f"{cause}. Check the path, its permissions and the free space."
        except KeyboardInterrupt:
            reason = "interrupted"
        except Exception as error:
            if os.environ.get("ACCURACY_KIT_TRACEBACK"):
                traceback.print_exc()
            reason = f"unexpected {type(error).__name__}: {error}. This is a bug; ACCURACY_KIT_TRACEBACK=1 shows where."
        output.note(f"error: {reason}")
        reports.print_no_verdict(reason, options.get("format"))
        raise typer.Exit(NO_VERDICT)

    return guarded


for _command in (run.run, compare.compare, bless.bless, show.show, doctor.doctor):
    app.command()(_failing_closed(_command))


def main() -> None:
    # Stop as on Ctrl-C: end the ranks, and keep the finished steps.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    # What follows `run ... --` is the user's command, which the parser would take for a profile.
    arguments = sys.argv[1:]
    end = arguments.index("--") if arguments[:1] == ["run"] and "--" in arguments else len(arguments)
    app(arguments[:end], prog_name="accuracy-kit", obj=arguments[end + 1 :])
