"""Read text files as people save them, and as launchers print them. No byte of a value is ever dropped."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import webencodings

from accuracy_kit.errors import RecordError
from accuracy_kit.records import limits

STRAY = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\ufeff\ufffd]")
"""Control characters, and the mark that decoding leaves for an invalid byte."""
SAVE_AS_UTF8 = "If it is UTF-16 without a byte-order mark, or UTF-32, save it as UTF-8."

_CHUNK = 1 << 20
_COLOURS = re.compile(r"(?:\x1b\[[0-?]*[ -/]*[@-~])+")
_DIGIT_PAIR = re.compile(r"[0-9a-fA-F.]{2}")
_TIME = r"(?:\d{4}[-/]\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
# torchrun's [rank0]: and [default0]:, mpirun's [1,0]<stdout>:, srun's 0:, and timestamps.
_PREFIXES = re.compile(
    rf"^(?:\s*(?:\[[A-Za-z_ ]*\d+\]:|\[\d+\](?= )|\d+:(?= )|\[\d+,\d+\]<std\w+>:|\[{_TIME}\]:?|{_TIME}(?=\s)))+"
)


def start_of(path: Path, size: int = 16) -> bytes:
    """Return a file's first bytes, by which most formats are known. A folder has none."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(size)


def _opened(path: Path) -> TextIO:
    _, encoding = webencodings.decode(start_of(path), "utf-8")
    return path.open(encoding=encoding.codec_info.name, errors="replace")


def _chunks(path: Path) -> Iterator[str]:
    if path.is_file():
        with _opened(path) as file:
            yield from iter(partial(file.read, _CHUNK), "")


def is_binary(path: Path) -> bool:
    """Tell an archive or an event file from text, which has no NUL in its first line."""
    return "\0" in next(_chunks(path), "")[:12]


def contains(path: Path, word: str) -> bool:
    neighbours = itertools.pairwise(itertools.chain([""], _chunks(path)))
    return any(word in before[-len(word) :] + chunk for before, chunk in neighbours)


def lines(path: Path, having: str = "") -> Iterator[str]:
    """Yield a file's lines with their ends, less colour codes and launchers' prefixes. A folder has none."""
    return map(without_prefixes, prefixed_lines(path, having))


def without_prefixes(line: str) -> str:
    return _PREFIXES.sub("", line)


def prefixed_lines(path: Path, having: str = "") -> Iterator[str]:
    """Yield the lines with their prefixes. A file without the word `having` gives none, which is quick to find out."""
    if not path.is_file() or (having and not contains(path, having)):
        return
    with _opened(path) as file:
        for line in iter(partial(file.readline, limits.LINE_CHARACTERS), ""):
            if len(line) == limits.LINE_CHARACTERS:
                raise RecordError(
                    f"{path} has a line of {limits.LINE_CHARACTERS:,} characters or more, which is the limit. "
                    "Give a text file."
                )
            # Files that were joined have a byte-order mark where each began.
            yield (_COLOURS.sub(_unless_inside_number, line) if "\x1b" in line else line).removeprefix("\ufeff")


def _unless_inside_number(codes: re.Match[str]) -> str:
    line, (start, end) = codes.string, codes.span()
    neighbours = line[start - 1 : start] + line[end : end + 1]
    return codes[0] if _DIGIT_PAIR.fullmatch(neighbours) else ""


def stray_byte_error(path: Path, number: int, line: str) -> RecordError:
    shown = line.strip("\n")
    return RecordError(
        f"{path}, line {number}: {shown!a:.120} has an invalid or control byte, so its values cannot be trusted. "
        f"Copy the file again, or repair that line. {SAVE_AS_UTF8}"
    )


def broken_line_error(path: Path, number: int, line: str) -> RecordError:
    return RecordError(
        f"{path}, line {number}: {line.strip()!r:.100} is cut short, or other output broke into it. "
        "Give each rank a log of its own, or complete or remove that line."
    )


def is_json(path: Path) -> bool:
    """Tell whether a JSON object starts in the first lines, perhaps below a header."""
    return starts_json(path, r'\{\s*("|\}|$)')


def starts_json(path: Path, opening: str) -> bool:
    """The same for any regular expression."""
    filled = filter(None, (STRAY.sub("", line[:200]).strip() for line in lines(path)))
    return bool(re.search(f"^{opening}", "\n".join(itertools.islice(filled, 20)), re.MULTILINE))


def require_json_size(path: Path) -> None:
    """Refuse one JSON document that is too large before any reader goes through it. JSON lines may be any size."""
    start = next(_chunks(path), "")
    if re.match(r'\ufeff?\s*(\{\s*"|\[\s*[\[{])', start) and not re.search(r"\} *\n\s*\{", start):
        limits.require_size(path, limits.JSON_BYTES, "a JSON file")


def parse_json(path: Path, opening: str = "{") -> Any:
    """Parse the JSON object or array in a file, and pass over a header above it."""
    limits.require_size(path, limits.JSON_BYTES, "a JSON file")
    content = "".join(lines(path))
    if start := re.search(rf"^[ \t]*{re.escape(opening)}(?![A-Za-z])", content, re.MULTILINE):
        # Empty lines take the header's place, so that errors have the right line numbers.
        content = "\n" * content.count("\n", 0, start.start()) + content[start.start() :]
    if stray := STRAY.search(content):
        index = content.count("\n", 0, stray.start())
        raise stray_byte_error(path, index + 1, content.split("\n")[index])
    try:
        return json.loads(content, object_pairs_hook=with_unique_keys)
    except (ValueError, RecursionError) as error:
        raise RecordError(f"{path} is not valid JSON, or is cut short: {error}. Save it again, whole.") from None


def with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is there twice")
    return found
