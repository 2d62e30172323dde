"""Rows that no record holds, and that follow from those it does. A weight's own rounding would hide what they show."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.pairing import keys_of, of_kinds, partners
from accuracy_kit.noise.distances import sizes, sketches, with_columns, with_floors
from accuracy_kit.records.kinds import Is, kinds_that
from accuracy_kit.records.schema import SKETCH

UPDATE, AS_TRAINED = " (update)", " (against the trained weight)"
RESOLUTION = 2.0**-22
"""A sketch is stored in FP32, so this share of a tensor is the finest that is seen of it."""
LEFT_BEHIND = kinds_that(Is.left_behind)


def are_updates(rows: pa.Table) -> np.ndarray:
    return pc.ends_with(rows["name"], UPDATE).to_numpy() & of_kinds(rows, "weight")


def with_known_sketches(rows: pa.Table) -> pa.Table:
    """A checkpoint's tensor has the sketch of any row with its digest, such as the one of when it was saved."""
    is_lacking = of_kinds(rows, "checkpoint") & rows["sketch"].is_null().to_numpy()
    if not is_lacking.any():
        return rows
    known = np.flatnonzero(rows["sketch"].is_valid().to_numpy())
    source = pc.index_in(rows["digest"], rows["digest"].take(known).combine_chunks()).fill_null(-1).to_numpy()
    places = np.where(is_lacking & (source >= 0), np.append(known, 0)[source], np.arange(len(rows)))
    return with_columns(rows, sketch=rows["sketch"].take(places))


def updates(rows: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """Each weight's change since its row before, which sketches show since they are linear; and the weights' places."""
    places = np.flatnonzero(of_kinds(rows, "weight") & rows["sketch"].is_valid().to_numpy())
    series = keys_of(["name", "rank"], rows)[places]
    order = np.argsort(series, kind="stable")
    follows = series[order][1:] == series[order][:-1]
    earlier, later = places[order][:-1][follows], places[order][1:][follows]
    earlier, later = earlier[np.argsort(later)], np.sort(later)
    before, after = rows.take(earlier), rows.take(later)
    change = sketches(after["sketch"]) - sketches(before["sketch"])
    return with_columns(
        after,
        name=pc.binary_join_element_wise(after["name"], UPDATE, ""),
        digest=pc.binary_join_element_wise(before["digest"], after["digest"], ""),
        sketch=pa.FixedSizeListArray.from_arrays(change.astype(np.float32).ravel(), SKETCH),
        norm=pa.array(np.linalg.norm(change, axis=1)),
        max_abs=pa.nulls(len(later), pa.float64()),
        non_finite=pa.array(np.zeros(len(later), np.int64)),
    ), later


def copies(run: pa.Table, reference: pa.Table) -> tuple[pa.Table, pa.Table]:
    """What the reference leaves behind as it trained it, the run must too. Pairs of its copy and its own weight."""
    left, weights = (reference.filter(of_kinds(reference, *kinds)) for kinds in (LEFT_BEHIND, ["weight"]))
    weights = weights.filter(pc.is_in(weights["step"], pc.unique(left["step"])))
    by_content: dict[tuple[int, str], dict[str, int]] = {}
    for place, row in enumerate(weights.select(["step", "digest", "name"]).to_pylist()):
        by_content.setdefault((row["step"], row["digest"]), {})[row["name"]] = place
    pairs = []
    for place, row in enumerate(left.select(["step", "digest", "name"]).to_pylist()):
        twins = by_content.get((row["step"], row["digest"]), {})
        if row["name"] in twins or len(twins) == 1:
            pairs.append((place, twins.get(row["name"], next(iter(twins.values())))))
    of_left, of_weights = np.array(pairs, int).reshape(-1, 2).T
    in_run = np.stack([partners(left.take(of_left), run), partners(weights.take(of_weights), run)])
    ours, trained = (run.take(places) for places in in_run[:, (in_run >= 0).all(axis=0)])
    is_other = pc.and_(pc.not_equal(ours["digest"], trained["digest"]), pc.equal(ours["dtype"], trained["dtype"]))
    ours, trained = ours.filter(is_other), trained.filter(is_other)
    ours = with_columns(ours, name=pc.binary_join_element_wise(ours["name"], AS_TRAINED, ""))
    trained = with_columns(trained, **{key: ours[key] for key in ("kind", "name", "rank")})
    return ours, with_floors(trained, RESOLUTION * sizes(trained))
