"""The entry point. Whatever goes wrong, even in an import, the status is never 0 or 1: those are verdicts."""

import os
import signal
import sys
import traceback

NO_VERDICT = 2
_GIT_BISECT, _SKIP, _ABORT = "--git-bisect", 125, 130
_TAKING_A_COMMAND = ("run", "verify", "bisect")


def main() -> None:
    # Stop as on Ctrl-C: end the ranks, and keep the finished steps.
    stops: list[int] = []

    def stop(number: int, _: object) -> None:
        stops.append(number)
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    # What follows `run ... --` is the user's command, which the parser would take for a profile.
    arguments = sys.argv[1:]
    end = arguments.index("--") if "--" in arguments and arguments[0] in _TAKING_A_COMMAND else len(arguments)
    status = _status([word for word in arguments[:end] if word != _GIT_BISECT], arguments[end + 1 :])
    if _GIT_BISECT in arguments[:end] and status == NO_VERDICT:
        status = _ABORT if stops else _SKIP
    sys.exit(status)


def _status(arguments: list[str], command: list[str]) -> int:
    try:
        from accuracy_kit.cli.app import dispatch

        return dispatch(arguments, command)
    except BaseException as error:
        print(f"error: {'interrupted' if isinstance(error, KeyboardInterrupt) else unexpected(error)}", file=sys.stderr)
        return NO_VERDICT


def unexpected(error: BaseException) -> str:
    if os.environ.get("ACCURACY_KIT_TRACEBACK"):
        traceback.print_exception(error)
    return f"unexpected {type(error).__name__}: {error}. This is a bug; ACCURACY_KIT_TRACEBACK=1 shows where."
