"""Give the rows of the smallest inputs their values. Their digests stay those of tensors."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

SMALL_INPUTS = "small_inputs"
"""The topic of the evidence that has them, each as a name, a shape and FP64 values."""


def with_values(columns: dict[str, list[Any]], lines: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """`columns` are a step's inputs, among which those of one name are numbered in the order of their use."""
    known = defaultdict[tuple[Any, ...], deque[str]](deque)
    for rank, line in enumerate(lines):
        for name, shape, text in line.get("evidence", {}).get(SMALL_INPUTS, ()):
            known[rank, name, *shape].append(text)
    filled = {key: list(columns[key]) for key in ("value", "values")}
    rows = zip(columns["rank"], columns["name"], columns["shape"], strict=True)
    for place, (rank, name, shape) in enumerate(rows if known else ()):
        if texts := known.get((rank or 0, name.partition("#")[0], *shape)):
            values = np.frombuffer(bytes.fromhex(texts.popleft()), "<f8")
            with np.errstate(over="ignore"):
                filled["values" if shape else "value"][place] = values.astype("f4") if shape else float(values[0])
    return columns | filled
