"""Read torchtitan's loss files, which have a step and a loss on each line."""

import re
from collections.abc import Iterator
from pathlib import Path

from accuracy_kit import text
from accuracy_kit.errors import RecordError
from accuracy_kit.logs.metric_names import LOSS
from accuracy_kit.logs.precision import FP32, curve_of, places, single
from accuracy_kit.logs.source import scalar_record
from accuracy_kit.records.schema import Record

_LOSS_LINE = re.compile(r"(\d{1,9})[ \t]+([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?|nan|inf))", re.I | re.A)
_NEARLY_A_LOSS_LINE = re.compile(r"^\d+[\s,;]+[-+.\d]+\S*$|\s\d+\s+\d+\.\d{4,}$")


def read(path: Path) -> Record | None:
    texts: dict[int, str] = {}
    unended = None
    for number, step, value, is_ended in _loss_lines(path):
        if repr(float(texts.setdefault(step, value))) != repr(float(value)):
            raise RecordError(
                f"{path}, line {number}: step {step} has the loss {value}, and earlier {texts[step]}. "
                "Keep the lines of one rank and one run."
            )
        unended = None if is_ended else step
    if not texts:
        return None
    whole = [value for step, value in texts.items() if step != unended]
    if unended is not None and whole and _looks_cut(texts[unended], whole):
        raise RecordError(
            f"{path}: the last line, for step {unended}, is cut short at {texts[unended]}. Complete or remove it."
        )
    losses = curve_of(LOSS, texts, [FP32])
    decimals = int(losses.precision[1:-1]) if losses.precision and losses.precision.endswith("f") else None
    return scalar_record(
        path, [losses], form="losses", description="a file of losses", decimals=decimals, kinds=["loss"]
    )


def _loss_lines(path: Path) -> Iterator[tuple[int, int, str, bool]]:
    """Yield each line's number, its step, its loss as written, and whether the line is ended."""
    has_begun = False
    damage = None
    for number, whole in enumerate(text.lines(path), 1):
        line = whole.partition("#")[0].strip(" \t\n\xa0")
        is_ended = whole.endswith("\n")
        has_digits = re.search(r"\d", line)
        if found := _LOSS_LINE.fullmatch(line):
            has_begun = True
            yield number, int(found[1]), found[2], is_ended
        elif has_digits and text.STRAY.search(line):
            # Above the first loss, it may be a header or a file of another format.
            if has_begun or not re.search(r"[A-Za-z]{3}", line):
                damage = damage or text.stray_byte_error(path, number, line)
            if damage and _LOSS_LINE.fullmatch(text.STRAY.sub("", line)):
                raise damage
        elif has_digits and has_begun:
            cause = "is not a step and a loss" if is_ended else "is cut short"
            raise RecordError(f"{path}, line {number}: {line!r:.80} {cause}. Correct or remove that line.")
        elif _NEARLY_A_LOSS_LINE.search(line):
            raise RecordError(f"{path}, line {number}: {line!r:.80} is not a step and a loss. Write them as `1 8.05`.")
        if damage and has_begun:
            raise damage


def _looks_cut(last: str, others: list[str]) -> bool:
    *are_fp32, is_fp32 = (repr(float(single(written))) == repr(float(written)) for written in [*others, last])
    if all(are_fp32):
        return not is_fp32
    return len(others) > 1 and len(set(map(places, others))) == 1 and places(others[0]) - places(last) > 0
