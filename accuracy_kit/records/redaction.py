"""Take the secrets that can be recognized out of free text, such as a checkpoint's settings or a script's output.

This cannot find them all, so it never decides what may be stored. `secrets` does.
"""

import os
import re
from collections.abc import Iterator, Sequence

from accuracy_kit.records import command_words

SECRET = "<secret>"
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


def redacted(text: str, command: Sequence[str] = ()) -> str:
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


def redacted_words(command: Sequence[str]) -> list[str]:
    words = list(map(str, command))
    pairs = zip(words, _marked(words), strict=True)
    return [SECRET if is_marked else redacted(word) for word, is_marked in pairs]
