"""The errors that accuracy-kit raises on purpose. Each message names the value, the cause and the remedy."""

import difflib
import traceback
from collections.abc import Iterable, Mapping, Sequence


class AccuracyKitError(Exception):
    """The root of them all. The command line prints the message and exits 2."""

    results: Mapping[str, object] = {}
    """What was found out before it, for the JSON."""

    def __init__(self, *message: object, output: str = "") -> None:
        super().__init__(*message)
        self.output = output
        """What the user's program printed. It may hold secrets, so it goes to the terminal and into no report."""


class ProfileError(AccuracyKitError):
    """A profile or an override is wrong."""


class RecordError(AccuracyKitError):
    """A record is missing, damaged or cannot be made."""


class UsageError(RecordError):
    """The recorder was asked for something that it cannot be given, such as a pattern that matches nothing."""


class IncomparableError(AccuracyKitError):
    """Two records cannot give a verdict."""


class MissingBaselineError(IncomparableError):
    """A run has no baseline. How to bless one depends on who asks, so the advice is kept apart."""

    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(f"{problem} {advice}")
        self.problem, self.advice = problem, advice


class CapabilityError(AccuracyKitError):
    """Something that the run demands is not here."""


class PortabilityError(AccuracyKitError):
    """An operation cannot be given the same bits on every machine."""


class CollectiveError(AccuracyKitError):
    """The ranks disagree on what to do together."""


class TrainingError(AccuracyKitError):
    """The training did not finish."""


class RevisionError(AccuracyKitError):
    """A revision cannot be found, checked out or bisected."""


class UnableError(AccuracyKitError):
    """An experiment on a step applies, and cannot run."""


def output_of(error: BaseException | None) -> str:
    """The output that came with an error, or with the one that it was raised for."""
    while error and not (isinstance(error, AccuracyKitError) and error.output):
        error = error.__context__
    return error.output if isinstance(error, AccuracyKitError) else ""


def failure_of(guest: str, error: BaseException) -> str:
    """For another package's code. It may be stored, so it leaves out that code's message, which may quote anything."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    cause = f"{type(error).__name__} in {frame.name}, line {frame.lineno}"
    told = str(error).rstrip(".") if isinstance(error, AccuracyKitError) else cause
    return f"{guest} failed: {told}. Mend or uninstall its package"


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """The remedy for a name that is not among `choices`."""
    choices = list(choices)
    close = difflib.get_close_matches(wrong, choices, n=1, cutoff=0.7)
    return f"{f'Did you mean {close[0]}? ' if close else ''}Choose from: {', '.join(choices)}."


def listed(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f", and {len(names) - most:,} more" if len(names) > most else "")


def gist(error: Exception) -> str:
    """Return the first sentence of a library's error."""
    message = str(error).strip() or type(error).__name__
    return message.split("\n")[0].split(". ")[0][:200]
