"""Readers of a made-up trainer's two formats, as a team would ship them in a package of its own."""

import json
from pathlib import Path

import numpy as np

from accuracy_kit.readers import Curve, Record, RecordError, lines, scalar_record, start_of, tensor_record


def read_losses(path: Path) -> Record | None:
    """The first line is `TOYLOG every=N`, and each other line is `STEP|LOSS`."""
    if not start_of(path).startswith(b"TOYLOG"):
        return None
    header, *rest = lines(path)
    losses = {}
    for number, line in enumerate(rest, 2):
        try:
            step, loss = line.split("|")
            losses[int(step)] = float(loss)
        except ValueError:
            raise RecordError(f"{path}, line {number}: {line!r} is not STEP|LOSS. Repair that line.") from None
    curve = Curve(losses, interval=int(header.partition("=")[2]))
    return scalar_record(path, [curve], form="toy-losses", description="a toy log", kinds=["loss"])


def read_weights(path: Path) -> Record | None:
    """A line `TOYBIN` and a line of shapes by name, in JSON, come before the FP32 values."""
    if not start_of(path).startswith(b"TOYBIN\n"):
        return None
    with path.open("rb") as file:
        file.readline()
        shapes = json.loads(file.readline())
        arrays = {name: np.fromfile(file, "<f4", np.prod(shape)).reshape(shape) for name, shape in shapes.items()}
    return tensor_record(path, arrays, form="toy-weights", description="a toy checkpoint")
