"""Keep what may be a secret in a command out of reports and baselines.

A report hides what is marked as a secret, by its option's name or by its form. A baseline is committed, so it keeps
only the words that are plainly none. Any other becomes a mark of 16 bits, which shows a change.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from accuracy_kit.records import command_words, digests

SECRET = "<secret>"
_HIDDEN = re.compile(rf"{SECRET}|<hidden:[0-9a-f]{{4}}>")
_NAME = command_words.SECRET_NAME
_WORD = r"""[^\s"'-][^\s"']*"""
_QUOTED = r"""(?<=")[^"\n]+(?=")|(?<=')[^'\n]+(?=')"""
_FORMS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"""(?<![\w-])(?P<name>-{_NAME})(?<=s)(?<!ss) +(?P<secret>{_WORD}(?: +{_WORD})+)""",
        rf"""(?<![\w-])(?P<name>-{_NAME})["',]*\s+["']*(?P<secret>(?!-)(?:{_QUOTED})|{_WORD})""",
        # Errors speak of missing keys and of tokens, in the plural.
        rf"""(?<![\w.-])(?!(?:keys|tokens): )(?P<name>{_NAME})["']*[=:] ?["']*(?:(?:bearer|basic) )?"""
        rf"""(?P<secret>\[[^]\n]*\]|{_QUOTED}|[^\s"'&]+)""",
        r"://(?P<secret>[^\s/@]+)@",
        r"(?<![\w/-])(?P<secret>(?:hf_|gh[pousr]_)[a-z\d]{20,}|(?:sk-|glpat-|xox.-|github_pat_)[\w-]{16,}|AKIA\w{16})",
    )
]
_SHORTEST_SOUGHT = 6


def text_without_secrets(text: str, command: Sequence[str] = ()) -> str:
    """The secrets of `command` and of the environment are also found where nothing marks them."""
    for secret in sorted(_known_secrets(command), key=len, reverse=True):
        text = text.replace(secret, SECRET)
    for form in _FORMS:
        text = form.sub(_without_its_secret, text)
    return text


def _is_secret(found: re.Match[str]) -> bool:
    return "name" not in found.groupdict() or command_words.is_secret(found["name"], found["secret"])


def _without_its_secret(found: re.Match[str]) -> str:
    if not _is_secret(found):
        return found[0]
    return found.string[found.start() : found.start("secret")] + SECRET


def _known_secrets(command: Sequence[str]) -> Iterator[str]:
    values = [
        value for name, value in os.environ.items() if command_words.is_secret(name, value) and not name.endswith("PWD")
    ]
    values += [word for word, is_marked in zip(command, _marked(command), strict=True) if is_marked]
    values += [
        found["secret"] for word in command for form in _FORMS for found in form.finditer(word) if _is_secret(found)
    ]
    return (value for value in values if len(value) >= _SHORTEST_SOUGHT and value != SECRET)


def _marked(command: Sequence[str]) -> Iterator[bool]:
    """Yield for each word whether its option calls it a secret. An option in the plural may take several."""
    option, is_first = "", True
    for word in command:
        is_value = not word.startswith("--") if is_first else not word.startswith(("-", "{"))
        is_marked = is_value and command_words.is_secret(option, word)
        yield is_marked
        if is_marked:
            option, is_first = option if re.search(r"[^s]s$", option, re.IGNORECASE) else "", False
        else:
            option, is_first = word if word.startswith("-") else "", True


def without_secrets(command: Sequence[str]) -> list[str]:
    words = list(map(str, command))
    pairs = zip(words, _marked(words), strict=True)
    return [SECRET if is_marked else text_without_secrets(word) for word, is_marked in pairs]


def for_baseline(command: Sequence[str]) -> list[str]:
    words = without_secrets(command)
    return list(map(_plain_or_hidden, [command_words.PROGRAM, *words], words))


def _plain_or_hidden(before: str, word: str) -> str:
    assignment = re.fullmatch(r"([-+]*[A-Za-z_][\w.-]*=)([^=].*)", word)
    name, value = assignment.groups() if assignment else ("", word)
    option = name[:-1] or (before if before.startswith("-") and "=" not in before else "")
    if _HIDDEN.fullmatch(value) or command_words.is_plain(option, value):
        return word
    return f"{name}<hidden:{digests.of_bytes(os.fsencode(value))[:4]}>"


def restored(stored: Sequence[str], *commands: Sequence[str]) -> list[str]:
    """A baseline's command, with its hidden words taken from other commands that have them."""
    known: dict[tuple[str, ...], str] = {}
    for command in reversed(commands):
        known |= dict(zip(_keys(for_baseline(command)), command, strict=True))
    pairs = zip(_keys(stored), stored, strict=True)
    return [word if is_whole([word]) else known.get(key, word) for key, word in pairs]


def _keys(words: Sequence[str]) -> list[tuple[str, ...]]:
    """A secret has no mark, so the option before it and its place after that tell which it is."""
    keys: list[tuple[str, ...]] = []
    for word in map(str, words):
        keys.append((*keys[-1], word) if word == SECRET and keys else (word,))
    return keys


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
