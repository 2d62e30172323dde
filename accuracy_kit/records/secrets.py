"""The one rule for what is shared: of a command, only the words that are plainly harmless, and none of its output.

`Metadata` applies it to itself, so it holds for every record, baseline and report. `local_commands` has the rest.
"""

import functools
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from accuracy_kit.records import digests
from accuracy_kit.records.redaction import PROGRAM, SECRET, is_plain, redacted_words

# Eight bits show nearly every change, and thousands of PINs share each mark. Earlier releases kept sixteen.
_MARK_DIGITS = 2
_HIDDEN = re.compile(rf"{SECRET}|<hidden:(?P<mark>[0-9a-f]{{2,4}})>")
_ASSIGNMENT = re.compile(r"([-+]*[A-Za-z_][\w.-]*=)([^=].*)")
_TAKES_A_WORD = re.compile(r"--?[A-Za-z][\w.-]*")
_SETTING = re.compile(r"\+*(?:[a-z][a-z_]*\d{0,2}(?:[._-](?:[a-z][a-z_]*\d{0,2}|\d{1,2}))*|[A-Z][A-Z_]*)=")
_QUOTATION = re.compile(
    r"(\. The end of its output:|(?<=ended before they were done): ).*"
    r"|(?P<kept>^the training raised \w+(?=\()|^rank \d+ failed with \w+(?=: )).*",
    re.DOTALL,
)


def without_secrets(command: Sequence[str]) -> list[str]:
    """Any word that is not plainly harmless becomes a mark. Applied again, this changes nothing."""
    return list(_shared(tuple(map(str, command))))


@functools.lru_cache(maxsize=64)  # a merge copies the metadata at every step
def _shared(command: tuple[str, ...]) -> tuple[str, ...]:
    words = redacted_words(command)  # so that no mark tells anything of a known secret, or changes with it
    return tuple(map(_plain_or_hidden, [PROGRAM, *words], words))


def _plain_or_hidden(before: str, word: str) -> str:
    # After an option such as -u, the word may be a password that happens to hold an equals sign.
    is_value = _TAKES_A_WORD.fullmatch(before) and not word.startswith("-") and not _SETTING.match(word)
    assignment = None if is_value else _ASSIGNMENT.fullmatch(word)
    name, value = assignment.groups() if assignment else ("", word)
    option = name[:-1] or (before if before.startswith("-") and "=" not in before else "")
    if value == SECRET or is_plain(option, value):
        return word
    hidden = _HIDDEN.fullmatch(value)
    mark = hidden["mark"] if hidden else digests.of_bytes(os.fsencode(value))
    return f"{name}<hidden:{mark[:_MARK_DIGITS]}>"


@functools.lru_cache(maxsize=64)
def line_without_secrets(line: str) -> str:
    """The same for a command as a shell would take it."""
    try:
        return shlex.join(without_secrets(shlex.split(line)))
    except ValueError:
        return SECRET


def without_output(failure: str) -> str:
    """Earlier releases stored the end of a script's output, or its exception's text, in a run's failure."""
    return _QUOTATION.sub(r"\g<kept>", failure)


def restored(stored: Sequence[str], *commands: Sequence[str]) -> list[str]:
    """A stored command, with its hidden words taken from other commands that have them."""
    words, places = list(stored), _places(without_secrets(stored))
    for command in commands:
        known = dict(zip(_places(without_secrets(command)), command, strict=True))
        moved = [(place[1], word) for place, word in known.items() if place not in places and place[1] != SECRET]
        for index, place in enumerate(places):
            found = [known[place]] if place in known else [word for mark, word in moved if mark == place[1]]
            if len(found) == 1 and not is_whole([words[index]]):
                words[index] = found[0]
    return words


def _places(words: Sequence[str]) -> list[tuple[str, str, int]]:
    """Words may share a mark, so the option before each and a count tell which it is."""
    places, option, seen = [], "", Counter[tuple[str, str]]()
    for word in words:
        option = "" if word.startswith("-") else option
        seen[option, word] += 1
        places.append((option, word, seen[option, word]))
        option = word if word.startswith("-") and "=" not in word else option
    return places


def is_whole(command: Sequence[str]) -> bool:
    return not any(_HIDDEN.search(str(word)) for word in command)


def with_commands(profile: Mapping[str, Any], change: Callable[[Sequence[str]], list[str]]) -> dict[str, Any]:
    """A profile in which `change` was applied to each command."""
    changed = dict(profile)
    if isinstance(profile.get("command"), list):
        changed["command"] = change(profile["command"])
    if isinstance(profile.get("resume"), dict):
        changed["resume"] = {key: change(command) for key, command in profile["resume"].items()}
    return changed


def commands_of(profile: Mapping[str, Any]) -> list[Sequence[str]]:
    resume = profile.get("resume")
    return [profile.get("command") or [], *(resume.values() if isinstance(resume, dict) else ())]
