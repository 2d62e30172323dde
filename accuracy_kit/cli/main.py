"""The entry point. Whatever goes wrong, even in an import, the status is never 0 or 1: those are verdicts."""

import signal
import sys

from accuracy_kit.cli.exits import NO_VERDICT, stop_signals, unexpected

_GIT_BISECT = "--git-bisect"
# `git bisect run` skips a commit at the first status, and gives up at the second.
_SKIP, _ABORT = 125, 130
_TAKING_A_COMMAND = ("run", "audit", "verify", "bisect", "tap", "watch")


def main() -> None:
    if sys.argv[1:2] != ["watch"]:  # its job is to inherit what is ignored
        _stop_on_signals()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    arguments, command = _split(sys.argv[1:])
    status = _status([word for word in arguments if word != _GIT_BISECT], command)
    if _GIT_BISECT in arguments and status == NO_VERDICT:
        status = _ABORT if stop_signals else _SKIP
    sys.exit(status)


def _stop_on_signals() -> None:
    """Stop as on Ctrl-C, which keeps the finished steps. While a training runs, it has each signal first."""

    def stop(number: int, _: object) -> None:
        stop_signals.append(number)
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
        signal.signal(number, stop)
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # they mean something only to a training
        signal.signal(number, lambda *_: None)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup has asked us to carry on
        signal.signal(signal.SIGHUP, stop)


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Take the user's command off `run ... -- COMMAND`, since the parser would take it for a profile."""
    if "--" not in words or words[0] not in _TAKING_A_COMMAND:
        return words, []
    end = words.index("--")
    return words[:end], words[end + 1 :]


def _status(arguments: list[str], command: list[str]) -> int:
    try:
        from accuracy_kit.records import gc_pause

        with gc_pause.loading():
            from accuracy_kit.cli.app import dispatch

        return dispatch(arguments, command)
    except BaseException as error:
        print(f"error: {unexpected(error)}", file=sys.stderr)
        return NO_VERDICT
