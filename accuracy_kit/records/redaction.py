"""Recognize secrets by their names and forms, and take them out of free text, such as settings or a script's output.

This cannot find them all, so it never decides what may be stored. `secrets` does, and keeps only what `is_plain`.
"""

import os
import re
from collections.abc import Iterator, Sequence

PROGRAM = "-m"
"""The option that a command's first word counts as the value of, since that too names a program."""

_NAME = (
    r"[\w.-]{0,64}(?:token|secret|passw(?:or)?d|pass(?:phrase|code)?|pwd?|cred(?:ential)?|auth(?:orization)?|key|cookie"
    r"|jwt|psk|(?:(?<![a-z])|(?-i:(?=[A-Z][a-z])))(?:pin|t?otp|pat|dsn|bearer))"
    r"s?(?:[-_.]?(?:\d{1,2}|value|str|string|code|list|base|hex|b64|base64))?"
)
_SECRET_NAME = re.compile(_NAME, re.IGNORECASE)
# Language models have tokens and keys of their own.
_SETTING_NAME = re.compile(
    r"(?:.*[-_.])?(?:(?:max|min|num|n|total|train|warmup|decay|batch)[-_](?:(?:new|input|output|batch)[-_])?tokens?"
    r"|(?:per|eos|bos|eod|pad|unk|sep|cls|mask|stop|special)[-_]tokens?"
    r"|(?:json|input|text|label|column|sort|metric)[-_]keys?|num[-_]keys)",
    re.IGNORECASE,
)
_TRUTH = re.compile(r"true|false|none|null", re.IGNORECASE)
_SHORT_NUMBER = re.compile(r"[-+]?(?:\d{1,5}0{0,12}|(?=.*[.,])[\d.,]{1,12})(?:[eE][-+]?\d{1,3})?")
_QUANTITY = re.compile(
    r"(?:.*[-_.])?(?:samples|tokens|iters|iterations|steps|epochs|size|len|length|interval|seed|base|embeddings)",
    re.IGNORECASE,
)
_CHOICE = re.compile(
    r"(?:.*[-_.])?(?:d?type|impl|implementation|style|backend|mode|method|format|strategy|policy|granularity|precision"
    r"|device|optim|optimizer|schedule|scheduler|activation|normalization|arch|model|tokenizer|dataset|task)",
    re.IGNORECASE,
)
_STRUCTURE = re.compile(
    r"--[A-Za-z][\w.-]*|-\w?|--|[\w./-]+\.(?:py|sh|toml|ya?ml|json)|\{(?:command|checkpoint|step|node_rank|nodes)\}|"
)
_COMMON = re.compile(
    r"python[\d.]*|torchrun|accelerate|deepspeed|launch|run|env|uv|bash|sh|srun|mpirun|fit|train|eval|test"
    r"|b?f(?:loat|p)?\d{1,2}|cpu|cuda|gpu|gloo|nccl|ddp|fsdp|adamw?|sgd|cosine|linear|constant|relu|gelu|silu|swiglu"
    r"|auto|default|all|full|yes|no|on|off|mean|sum|steps|epoch|local|localhost"
)
SECRET = "<secret>"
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


def is_secret(name: str, value: str) -> bool:
    if not _SECRET_NAME.fullmatch(name) or _SETTING_NAME.fullmatch(name) or _TRUTH.fullmatch(value):
        return False
    return not (name.lower().endswith("tokens") and _SHORT_NUMBER.fullmatch(value))


def _is_name(value: str) -> bool:
    """As in GPT2BPETokenizer or llama3_8b. A generated token mixes its digits and letters more."""
    pieces = re.split(r"[-_]", value)
    is_worded = all(re.fullmatch(r"[A-Za-z]{0,24}(?:\d{1,4}[A-Za-z]{0,16})?", piece) for piece in pieces)
    return is_worded and len(value) <= 32 and value[0].isalpha()


def is_plain(name: str, value: str) -> bool:
    """Any word or long number could be a password, unless it is a common setting or its option says what it is."""
    if any(form.fullmatch(value) for form in (_STRUCTURE, _COMMON, _TRUTH, _SHORT_NUMBER)):
        return True
    if value.isdecimal():
        return len(value) <= 15 and bool(_QUANTITY.fullmatch(name))
    if name == PROGRAM:
        return bool(re.fullmatch(r"[a-z][a-z_.-]{0,31}", value))
    return bool(_CHOICE.fullmatch(name) and _is_name(value))


def redacted(text: str, command: Sequence[str] = ()) -> str:
    """The secrets of `command` and of the environment are also found where nothing marks them."""
    for secret in sorted(_known_secrets(command), key=len, reverse=True):
        text = text.replace(secret, SECRET)
    for form in _FORMS:
        text = form.sub(_without_its_secret, text)
    return text


def _without_its_secret(found: re.Match[str]) -> str:
    if "name" in found.groupdict() and not is_secret(found["name"], found["secret"]):
        return found[0]
    return found.string[found.start() : found.start("secret")] + SECRET


def _known_secrets(command: Sequence[str]) -> Iterator[str]:
    values = [value for name, value in os.environ.items() if is_secret(name, value) and not name.endswith("PWD")]
    values += [word for word, is_marked in zip(command, _marked(command), strict=True) if is_marked]
    # Output is quoted and shown line by line.
    values += [line.strip() for value in values for line in value.splitlines() if line != value]
    return (value for value in values if len(value) >= _SHORTEST_SOUGHT and value != SECRET)


def _marked(command: Sequence[str]) -> Iterator[bool]:
    """Yield for each word whether its option calls it a secret. An option in the plural may take several."""
    option, is_first = "", True
    for word in command:
        is_value = not word.startswith("--") if is_first else not word.startswith(("-", "{"))
        is_marked = is_value and is_secret(option, word)
        yield is_marked
        if is_marked:
            option, is_first = option if re.search(r"[^s]s$", option, re.IGNORECASE) else "", False
        else:
            option, is_first = word if word.startswith("-") else "", True


def redacted_words(command: Sequence[str]) -> list[str]:
    words = list(map(str, command))
    pairs = zip(words, _marked(words), strict=True)
    return [SECRET if is_marked else redacted(word) for word, is_marked in pairs]
