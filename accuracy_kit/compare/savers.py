"""What the rows of saved tensors do not tell by their names: which ranks saved them, and into which files."""

import dataclasses

import numpy as np
import pyarrow as pa

from accuracy_kit.compare.coverage import Coverage
from accuracy_kit.compare.pairing import partners
from accuracy_kit.records.schema import SCHEMA, Metadata, Record


def doubt_exchanged_files(run: Metadata, reference: Metadata, coverage: Coverage) -> None:
    """A file's name may hold the time, so only those count that both runs have."""
    common = set(run.saved_as) & set(reference.saved_as)
    pairs = zip(run.saved_as, reference.saved_as, strict=False)
    if len(run.saved_as) == len(reference.saved_as) and any(a != b and {a, b} <= common for a, b in pairs):
        remedy = "Give `compare` the two folders of saved files, or leave the saves out with --only"
        coverage.doubt("the runs saved their tensors under one another's file names", remedy)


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
