"""Two runs that first part outside their steps: in an evaluation, a save, or the weights at exit."""

from collections.abc import Iterator

import pyarrow.compute as pc

from accuracy_kit.compare.causes.changed_weights import on_which_side
from accuracy_kit.compare.naming import ignore_flag
from accuracy_kit.compare.pairing import Difference, Differences, Row, rows_of
from accuracy_kit.compare.result import Finding
from accuracy_kit.records.kinds import OUTCOMES

_CODES = {"evaluation": "evaluation-differs", "saved": "saved-differs", "exit_weight": "weight-changed"}
_HELD = ("weight", "cast_weight", "buffer")
_TRAINED = (*_HELD, "optimizer")


def causes_after(differences: Differences, training: Differences | None) -> Iterator[Finding]:
    """`training` has the differences of the steps themselves. It is None where their bits need not agree."""
    first = differences[0].row
    step, kind = first["step"], first["kind"]
    if kind not in _CODES:
        return
    message = _what_differs(differences, differences[0], is_bitwise=training is not None)
    if training is not None and len(training):
        later = training[0].row["step"]
        message = f"{message}. The training itself parts at step {later}"
        if kind == "evaluation" and later == step + 1 and not all(differences[0]):
            message += ", perhaps because an evaluation draws random numbers or leaves the model in another mode"
    elif training is not None:
        is_whole = not len(differences.without(*OUTCOMES))
        message = f"training {'is identical' if is_whole else 'gives the same values'}, but {message}"
    yield Finding(_CODES[kind], message, step)
    at_exit = differences.first("exit_weight")
    if kind != "exit_weight" and training is not None and not len(training) and at_exit and all(at_exit):
        yield Finding("weight-changed", _at_exit(differences, at_exit), at_exit.row["step"])


def _what_differs(differences: Differences, first: Difference, is_bitwise: bool) -> str:
    (run, reference), step, kind, name = first, first.row["step"], first.row["kind"], first.row["name"]
    when, side = f"after step {step}" if step else "before the first step", "this run" if run else "the reference"
    if not run or not reference:
        other = rows_of(differences.reference if run else differences.run, step, kind)
        if name in other["name"].to_pylist():
            return f"the ranks of only one side hold {name} alike {when}"
        deeds = {
            "evaluation": f"has the output {name} of an evaluation {when}",
            "saved": f"saves {name} {when}",
            "exit_weight": f"has {name} at exit",
        }
        return f"only {side} {deeds[kind]}"
    if kind == "exit_weight":
        return _at_exit(differences, first) if is_bitwise else f"{name} differs at exit"
    if kind == "evaluation":
        hint = ". Its data, its mode or its weights may have been others than in the reference" * is_bitwise
        return f"what the model returns in an evaluation {when} differs, first in {name}{hint}"
    return f"what the script saves {when} differs, first in {name}{_as_saved(differences, run, reference) * is_bitwise}"


def _as_saved(differences: Differences, run: Row, reference: Row) -> str:
    if run["dtype"] != reference["dtype"]:
        return f", which is {run['dtype']}, and {reference['dtype']} in the reference"
    if not run["shape"]:
        return f". If that number is a setting, a time or an id, leave it out with {ignore_flag(run['name'])}"
    sides = (differences.run, run), (differences.reference, reference)
    if not all(len(rows_of(rows, run["step"], "weight")) for rows, _ in sides):
        return ""
    ours, theirs = (row["digest"] in rows_of(rows, row["step"], *_TRAINED)["digest"].to_pylist() for rows, row in sides)
    if ours != theirs:
        return f". Only in {'this run' if ours else 'the reference'} is that a tensor as the update left it"
    if ours:
        return ". The two sides save different tensors of the training under that name"
    return ". On neither side is that a tensor as the update left it, so it may be an average, a merge or a conversion"


def _at_exit(differences: Differences, found: Difference) -> str:
    name, step = found.row["name"], found.row["step"]
    sides = (rows_of(rows, step, *_HELD) for rows in differences.sides)
    last = [rows.filter(pc.field("name") == name)["digest"].to_pylist() for rows in sides]
    if not all(last):
        return f"{name} differs at exit, after step {step}"
    has_changed = (row["digest"] not in held for row, held in zip(found, last, strict=True) if row)
    return on_which_side(f"{name} changed between the last update, of step {step}, and the exit", *has_changed)
