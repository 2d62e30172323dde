"""Read text files as people save them, and as launchers print them."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from accuracy_kit.errors import RecordError
from accuracy_kit.records import limits

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_NOISE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f\ufeff]")
_TIME = r"(?:\d{4}[-/]\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
# torchrun's [rank0]: and [default0]:, mpirun's [1,0]<stdout>:, srun's 0:, and timestamps.
_PREFIXES = re.compile(
    rf"^(?:\s*(?:\[[A-Za-z_ ]*\d+\]:|\[\d+\](?= )|\d+:(?= )|\[\d+,\d+\]<std\w+>:|\[{_TIME}\]:?|{_TIME}(?=\s)))+"
)


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4)
    return next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8-sig")


def clean_lines(path: Path) -> Iterator[str]:
    """With their ends, and without colour codes and stray bytes."""
    with path.open(encoding=_encoding(path), errors="ignore") as file:
        while line := file.readline(limits.LINE_CHARACTERS):
            if len(line) == limits.LINE_CHARACTERS:
                raise RecordError(
                    f"{path} has a line of {len(line):,} characters or more, which is the limit. Give a text file."
                )
            yield _NOISE.sub("", line)


def without_prefixes(line: str) -> str:
    return _PREFIXES.sub("", line)
