"""Read lines that name a step or an epoch and then their values, as verl, modded-nanogpt and llm.c print them."""

import itertools
import re
from pathlib import Path

from accuracy_kit import text
from accuracy_kit.logs import metric_names
from accuracy_kit.logs.entries import NUMBER, Entry, log_record
from accuracy_kit.logs.model import Writer
from accuracy_kit.records.schema import Record

_HEAD = re.compile(
    r"(?<![^\s\[|,:])(?:(?:global[_ ])?step|iter(?:ation)?|epoch|^s(?=:\d+ (?:trl|tel|eval):))\s*+([:=]?)\s*+\[?\s*+\d",
    re.IGNORECASE,
)
_WORD = r"""[a-z_][^\s:=,;|\[\]{}'"]{0,200}"""
_VALUE = rf"(?:\d{{1,3}}(?:,\d{{3}})+|{NUMBER.pattern})(?:\s*/\s*[\d.]+)?"
_UNIT = r"[mun]?s|sec(?:ond)?s?|min|h|[kmgt]i?b|\w+/(?:s|sec|it|step|batch)|% (?:\w+ )?mfu"
# A value with its name and unit, which may both be absent, or else any other word.
_PAIR = re.compile(
    rf"(?:({_WORD}(?: {_WORD}){{0,3}}?)(?:\s*+[:=]\s*+|\s++)\[?\s*+)?({_VALUE})(?: ?({_UNIT})(?![:=/])|%)?(?!\w|\.\d)"
    r"|(\w[^\s,;|]*)",
    re.IGNORECASE | re.ASCII,
)
# Progress bars, dates, clock times, lines of source code, llm.c's scores of how unusual a value is, and Ray's counts.
_NOISE = re.compile(
    r"\d{1,3}%\|[^\]]{0,999}\]|\b(?:\d{4}-\d\d-\d\d|\d\d?(?::\d\d)+(?:[.,]\d+)?)\b|\.py:\d+|\([-+][\w.]+z\)"
    r"|\[repeated \d+x across cluster\].*"
)
# JSON, whose texts may read like anything, W&B's closing summary, and a bar of Keras that is yet to be redrawn.
_OTHER_OUTPUT = re.compile(r'\s*(?:\{?"|(?:\([^()]*\) )?wandb: |(\d++)/(?!\1\b)\d+ (?:\[[=>.]+\]|━))')
_WRAPPED = re.compile(r"(?:tensor|np\.\w+)\(([^,()]*)[^()]*\)")
_RESULT = re.compile(
    r"loss|(?<![a-z])(acc(uracy)?|ppl|perplexity|score|rewards?|f1|auc|bleu|wer)(?![a-z])", re.IGNORECASE
)
_EVALUATION = re.compile(r"\b(val|valid\w*|eval\w*|test\w*)\W{1,4}$", re.IGNORECASE)
_NAMES = {"s": "step", "trl": "loss", "tel": "val_loss", "norm": "grad_norm", "took": "time"}
_OTHER_WORDS = "other words"


def read(path: Path) -> Record | None:
    entries: list[tuple[str, dict[str, str]]] = []
    above: dict[str, str] = {}
    for number, written in enumerate(() if text.is_binary(path) else text.lines(path), 1):
        line, place = text.STRAY.sub("", written.replace("\xa0", " ")), f"{path}, line {number}"
        if _OTHER_OUTPUT.match(line):
            continue
        if fields := _entry(line):
            if text.STRAY.search(written) and fields != _entry(written):
                raise text.stray_byte_error(path, number, written)
            entries += [(place, {"step": "0", **above})] * bool(above and metric_names.step_label(fields))
            entries.append((place, fields))
        # A result on a line of its own belongs to the step above it, or else to the state before the first.
        above = {} if fields or not _RESULT.search(line) else _results(re.sub("""['"]""", "", line))
        if entries and above:
            for label, value in above.items():
                _add(entries[-1][1], label, value)
            above = {}
    results = [[field[0] for field in fields.items() if _is_result(field)] for _, fields in entries]
    labels = set().union(*results)
    if len(labels) == sum(map(len, results)) and not any(map(_RESULT.search, labels)):
        return None
    found = list(itertools.starmap(Entry.of, itertools.compress(entries, results)))
    # An epoch's summary has the same labels as its steps.
    of_steps = {label for entry in found if entry.step for label in entry.fields if metric_names.is_result(label)}
    for index, (place, step, own) in enumerate(found):
        if step is None:
            found[index] = Entry(place, None, {"epoch_" * (key in of_steps) + key: own[key] for key in own})
    # An evaluation at step 0 comes before the first update.
    are_evaluations = found[0].step and all(metric_names.is_occasional(metric_names.plain(own)) for own in labels)
    writer = Writer(counts_from=1 if are_evaluations else None)
    return log_record(path, found, writer, form="pairs", description="a log of name:value pairs")


def _entry(line: str) -> dict[str, str]:
    """Return a line's fields if it has a step or an epoch, and either a result or nothing else."""
    if not (head := _HEAD.search(line)):
        return {}
    before, fields = line[: head.start()], _fields(line[head.start() :])
    for label, value in _results(before).items() if before else ():
        _add(fields, label, value)
    results = list(filter(_is_result, fields.items()))
    if not results:
        return fields if len(fields) == 1 and not before.strip() and _OTHER_WORDS not in fields else {}
    if not head[1] and not any(map(_is_telling, results)):
        return {}
    if before and _EVALUATION.search(before):
        return {"eval_" * metric_names.is_result(label) + label: value for label, value in fields.items()}
    return fields


def _fields(written: str) -> dict[str, str]:
    """What is no named number is kept as text, so that nothing on the line goes uncompared."""
    fields, rest = dict[str, str](), []
    written = _WRAPPED.sub(r"\1", written) if "(" in written else written
    for name, value, unit, word in _PAIR.findall(_NOISE.sub("|", written)):
        name = _NAMES.get(name, name)
        if name:
            _add(fields, f"{name} ({unit})" if unit else name, f"{value} {unit}" if unit else value)
        elif not unit:
            rest.append(word or value)
    return fields | {_OTHER_WORDS: f"[{' '.join(rest)}]"} if rest else fields


def _add(fields: dict[str, str], label: str, value: str) -> None:
    fields[f"{label}#{len(fields)}" if label in fields else label] = value


def _results(written: str) -> dict[str, str]:
    return dict(field for field in _fields(written).items() if _is_result(field) and _is_telling(field))


def _is_result(field: tuple[str, str]) -> bool:
    return metric_names.is_result(field[0]) and bool(NUMBER.fullmatch(field[1]))


def _is_telling(field: tuple[str, str]) -> bool:
    """In prose, a whole number is likelier a rank, a process or a count of files than a result."""
    return not field[1].isdigit() or bool(_RESULT.search(field[0]))
