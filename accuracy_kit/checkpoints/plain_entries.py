"""Give both values of a checkpoint's entries that are no tensors: its settings, counters and logs."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from accuracy_kit.checkpoints.source import Checkpoint, History
from accuracy_kit.compare.pairing import Differences, Row
from accuracy_kit.records import entry_names
from accuracy_kit.records.schema import PLAIN

NOT_KEPT, NULL = "<not kept>", "<null>"
_NUMBERS = {f"{PLAIN}{kind.__name__}": kind for kind in (bool, int, float)}


class PlainChange(NamedTuple):
    name: str
    label: str
    reference: Any
    run: Any


def changes(differences: Differences, run: Checkpoint, reference: Checkpoint) -> Iterator[PlainChange]:
    for index in _without_tensors(differences):
        ours, theirs = found = differences[index]
        name = found.row["name"]
        label, before, after = entry_names.shortened(name), _value(theirs, reference), _value(ours, run)
        if before is None and after is None:  # a missing key means the default, which need not be null
            before, after = (NULL if row else None for row in (theirs, ours))
        if isinstance(before, History) and isinstance(after, History):
            pairs = itertools.zip_longest(before.points, after.points, fillvalue=(None, None))
            # By repr, since a NaN does not equal itself.
            (step, before), (our_step, after) = next(pair for pair in pairs if repr(pair[0]) != repr(pair[1]))
            if step != our_step:  # the earlier one is logged on one side only
                is_theirs = our_step is None or (type(step) is type(our_step) is int and step < our_step)
                step, before, after = (step, before, None) if is_theirs else (our_step, None, after)
            label += f" at step {step}"
        yield PlainChange(name, label, _shown(name, before), _shown(name, after))


def _without_tensors(differences: Differences) -> np.ndarray:
    found = differences.indices("checkpoint")
    for table, places in zip((differences.run, differences.reference), differences.places, strict=True):
        is_plain = pc.starts_with(table["dtype"], PLAIN).fill_null(False).to_numpy()
        found = found[np.append(is_plain, True)[places[found]]]  # a side that lacks the row has the place -1
    return found


def _value(row: Row | None, record: Checkpoint) -> Any:
    if row is None or row["dtype"] == f"{PLAIN}NoneType":
        return None
    if row["value"] is not None:
        return _NUMBERS.get(row["dtype"], float)(row["value"])
    return record.plain.get(row["name"], record.metadata.texts.get(row["name"], NOT_KEPT))


def _shown(name: str, value: Any) -> Any:
    if value is None or value is NOT_KEPT or value is NULL or isinstance(value, int | float):
        return value
    if isinstance(value, History):
        return f"<a log up to step {value.points[-1][0]}>"
    return entry_names.without_secrets(name, value if isinstance(value, str) else repr(value))
