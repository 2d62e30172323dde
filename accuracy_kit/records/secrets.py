"""Keep what may be a secret in a command out of reports and baselines.

A report hides what is marked as a secret, by its option's name or by its form. A baseline is committed, so it keeps
only the words that are plainly none. Any other becomes a mark of 16 bits, which shows a change and gives nothing away.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from accuracy_kit.records import digests

SECRET = "<secret>"
_HIDDEN = re.compile(rf"{SECRET}|<hidden:[0-9a-f]{{4}}>")
_NAME = r"[\w.-]{0,64}(?:token|secret|passw(?:or)?d|pass|passphrase|pwd|credentials?|auth|authorization|key|cookie)"
_IS_NAME = re.compile(_NAME, re.IGNORECASE)
_FORMS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"""(?<![\w-])-{_NAME}["',]*\s+["']*(?P<secret>[^\s"'-][^\s"']*)""",
        rf"""(?<![\w.-]){_NAME}["']*[=:] ?["']*(?:(?:bearer|basic) )?(?P<secret>[^\s"'&]+)""",
        r"://(?P<secret>[^\s/@]+)@",
        r"(?<![\w/-])(?P<secret>(?:hf_|gh[pousr]_)[a-z\d]{20,}|(?:sk-|glpat-|xox.-|github_pat_)[\w-]{16,}|AKIA\w{16})",
    )
]
_PLAIN = re.compile(
    r"--[A-Za-z][\w.-]*|-\w?|--"
    r"|[-+]?[\d.,]{1,12}(?:[eE][-+]?\d+)?|True|False|None"
    r"|[a-z][a-z_-]{0,15}|b?f(?:loat|p)?\d{1,2}|python[\d.]+"
    r"|[\w./-]+\.(?:py|sh|toml|ya?ml|json)|\{(?:command|checkpoint|step|node_rank|nodes)\}|<secret>|<hidden:[0-9a-f]{4}>|"
)
_SHORTEST_SOUGHT = 6


def text_without_secrets(text: str, command: Sequence[str] = ()) -> str:
    """The secrets of `command` and of the environment are also found where nothing marks them."""
    for secret in sorted(_known_secrets(command), key=len, reverse=True):
        text = text.replace(secret, SECRET)
    for form in _FORMS:
        text = form.sub(lambda found: found[0][: found.start("secret") - found.start()] + SECRET + _rest(found), text)
    return text


def _rest(found: re.Match[str]) -> str:
    return found.string[found.end("secret") : found.end()]


def _known_secrets(command: Sequence[str]) -> Iterator[str]:
    values = [value for name, value in os.environ.items() if _IS_NAME.fullmatch(name) and not name.endswith("PWD")]
    values += [word for index, word in enumerate(command) if _is_secret_value(command, index)]
    values += [found["secret"] for word in command for form in _FORMS for found in form.finditer(word)]
    return (value for value in values if len(value) >= _SHORTEST_SOUGHT and value != SECRET)


def _is_secret_value(command: Sequence[str], index: int) -> bool:
    option = command[index - 1] if index else ""
    return option.startswith("-") and bool(_IS_NAME.fullmatch(option)) and not command[index].startswith("--")


def without_secrets(command: Sequence[str]) -> list[str]:
    words = list(map(str, command))
    return [
        SECRET if _is_secret_value(words, index) else text_without_secrets(word) for index, word in enumerate(words)
    ]


def for_baseline(command: Sequence[str]) -> list[str]:
    return list(map(_plain_or_hidden, without_secrets(command)))


def _plain_or_hidden(word: str) -> str:
    assignment = re.fullmatch(r"([-+]*[A-Za-z_][\w.-]*=)([^=].*)", word)
    name, value = assignment.groups() if assignment else ("", word)
    if _PLAIN.fullmatch(value):
        return word
    return f"{name}<hidden:{digests.of_bytes(os.fsencode(value))[:4]}>"


def restored(stored: Sequence[str], *commands: Sequence[str]) -> list[str]:
    """A baseline's command, with its hidden words taken from other commands that have them."""
    known: dict[tuple[str, str], str] = {}
    for command in reversed(commands):
        known |= dict(zip(_keys(for_baseline(command)), command, strict=True))
    pairs = zip(_keys(stored), stored, strict=True)
    return [word if is_whole([word]) else known.get(key, word) for key, word in pairs]


def _keys(words: Sequence[str]) -> list[tuple[str, str]]:
    """A secret has no mark, so the option before it tells which it is."""
    return [(words[index - 1] if word == SECRET else "", str(word)) for index, word in enumerate(words)]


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
