"""Ranks that save the same tensor share one row, which counts them. With as many ranks, that count must agree."""

import dataclasses

import numpy as np
import pyarrow as pa

from accuracy_kit.compare.pairing import partners
from accuracy_kit.records.schema import SCHEMA, Record


def told_apart(run: Record, reference: Record) -> Record:
    """The run, with other names for what other ranks save than in the reference."""
    if not run.metadata.ranks == reference.metadata.ranks > 1 or "saved" not in run.kinds & reference.kinds:
        return run
    ours, theirs = run.of_kind("saved"), reference.of_kind("saved")
    partner = partners(ours, theirs)
    counts, others = (side["counted"].fill_null(0).to_numpy() for side in (ours, theirs))
    is_odd = (partner >= 0) & (counts != others[partner])
    if not is_odd.any():
        return run
    names = run.rows["name"].to_pylist()
    for place, count in zip(np.flatnonzero(run.is_of("saved"))[is_odd], counts[is_odd], strict=True):
        names[place] += f" (by {count} of the ranks)"
    return dataclasses.replace(run, rows=run.rows.set_column(2, SCHEMA.field("name"), pa.array(names, pa.string())))
