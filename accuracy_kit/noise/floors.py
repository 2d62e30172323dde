"""The floor of a row is how far rounding alone moves it. That of a weight's row is how far it moves the update.

A record keeps what was measured. A few reruns are a small sample, so each comparison widens that by what else it knows.
"""

import dataclasses
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa

from accuracy_kit.compare.pairing import keys_of, of_kinds, partners, shapes_of
from accuracy_kit.noise import derived
from accuracy_kit.noise.derived import LEFT_BEHIND, RESOLUTION, UPDATE
from accuracy_kit.noise.distances import LIMIT, are_floats, distances, element_counts, numbers, sizes, with_floors
from accuracy_kit.records.kinds import Is, kinds_that
from accuracy_kit.records.schema import Record

_HALF_PLACES = {"bfloat16": 2.0**-8, "float16": 2.0**-11}
_ALL_NOISE = 0.5
_ADAMS_EPSILON = 1e-8
_FEWEST_TIES = 0.1
_SUMMARIES = kinds_that(Is.summary)
_WEIGHTS = kinds_that(Is.weight)


def measured(run: Record, reruns: Iterable[Record]) -> Record:
    """The run, with each row's largest distance to the reruns. A rerun that lacks a row says nothing of it."""
    ours = derived.with_known_sketches(run.rows)
    our_updates, places = derived.updates(ours)
    floors, count = np.full(len(ours), np.nan), 0
    for rerun in reruns:
        theirs = derived.with_known_sketches(rerun.rows)
        found = _to_partners(ours, theirs)
        found[places] = _to_partners(our_updates, derived.updates(theirs)[0])
        floors, count = np.fmax(floors, found), count + 1
    floors[run.is_of("rng", "lr") | (run.is_of("input") & ~are_floats(ours))] = 0  # no rounding of a model moves them
    rows = with_floors(run.rows, floors)
    return dataclasses.replace(run, rows=rows, metadata=dataclasses.replace(run.metadata, reruns=count))


def _to_partners(ours: pa.Table, theirs: pa.Table) -> np.ndarray:
    found, partner = np.full(len(ours), np.nan), partners(ours, theirs)
    paired = np.flatnonzero(partner >= 0)
    found[paired] = distances(ours.take(paired), theirs.take(partner[paired]))
    return found


def with_updates(record: Record) -> Record:
    rows = derived.with_known_sketches(record.rows)
    return dataclasses.replace(record, rows=pa.concat_tables([rows, derived.updates(rows)[0]]))


@np.errstate(all="ignore")
def widened(record: Record) -> Record:
    """With rows for the updates, and with the floors that a comparison uses."""
    stored = derived.with_known_sketches(record.rows)
    updates, places = derived.updates(stored)
    table = pa.concat_tables([stored, updates])
    rows = table.select(["step", "kind", "name", "dtype"]).to_pandas()
    size, floor, counts = sizes(table), numbers(table["floor"]).copy(), element_counts(table)
    # A weight is off by no more than all its updates are.
    weights = np.flatnonzero(record.is_of("weight"))
    floor[weights] = pd.Series(floor[weights]).groupby(keys_of(["name", "rank"], stored)[weights]).cumsum()
    own = rows["share"] = np.where(size > 0, floor / size, np.nan)
    is_all_noise = own > _ALL_NOISE  # as the gradient of a key's bias is, which is zero but for rounding

    # A token that changes its expert moves only some tensors, and in another run it would be another token.
    rows["role"] = rows["name"].str.replace(r"#?\d+", "", regex=True).mask(rows["kind"] == "input", rows["name"])
    peers = rows.assign(share=np.where(is_all_noise, np.nan, own)).groupby(["step", "kind", "role"])["share"]
    share = np.fmax(own, peers.transform("max").to_numpy())

    # One number's distance may be small by chance in every rerun. So may that of two norms.
    typical = rows["step"].map(rows[rows["kind"] == "grad"].groupby("step")["share"].median()).to_numpy()
    has_only_norm = table["sketch"].is_null().to_numpy() & table["values"].is_null().to_numpy() & (counts > 1)
    is_result = of_kinds(table, "evaluation", "activation", "buffer", *LEFT_BEHIND) & (counts == 1) & (floor > 0)
    is_summary = of_kinds(table, *_SUMMARIES) | is_result | (has_only_norm & ~of_kinds(table, "input", "rng"))
    share = np.where(is_summary, np.fmax(share, typical), share * (1 + 8 / np.maximum(counts, 1)))

    least = rows["dtype"].map(_HALF_PLACES).fillna(RESOLUTION).to_numpy() * are_floats(table) * size
    least[len(stored) :] = RESOLUTION * size[places]
    # A schedule that nears 0 keeps the rounding of its peak.
    is_rate = of_kinds(table, "lr")
    least[is_rate] += 2.0**-50 * size[is_rate].max(initial=0)
    wide = np.fmax(np.fmax(floor, share * np.where(is_all_noise, 10, 1) * size), least)
    return dataclasses.replace(record, rows=with_floors(table, np.where(np.isnan(floor), np.nan, wide)))


@np.errstate(all="ignore")
def slack(record: Record) -> np.ndarray:
    """For each row of a widened record, how far two of its elements may be off beyond its floor.

    Such tips are too rare in a small tensor for the reruns to meet them. In half precision, an update that is near a
    tie moves its weight by a whole last place, or not at all.
    """
    table = record.rows
    rows = table.select(["step", "kind", "name", "dtype"]).to_pandas()
    is_update, is_weight = derived.are_updates(table), record.is_of(*_WEIGHTS)
    rows["name"] = rows["name"].str.removesuffix(UPDATE)
    place = 2 * rows["dtype"].map(_HALF_PLACES).fillna(0) * numbers(table["max_abs"])
    found = np.where(is_update, place.groupby([rows["step"], rows["kind"], rows["name"]]).transform("max"), 0)
    if not rows.loc[record.is_of("optimizer"), "name"].str.contains("exp_avg|square_avg").any():
        return found
    moves, keys = _tipped_by_adam(record, rows), pd.MultiIndex.from_frame(rows[["step", "name"]])
    latest, in_all = (series.reindex(keys).fillna(0).to_numpy() for series in (moves, moves.groupby("name").cumsum()))
    found += np.where(is_update, latest, in_all) * is_weight
    # What is saved, or kept as a moving average, has other names.
    of_like = (
        pd.Series(in_all * is_weight).groupby([rows["step"], shapes_of(table).to_pandas()]).transform("max").to_numpy()
    )
    is_untrained = is_weight & ~rows["name"].isin(rows.loc[record.is_of("grad"), "name"]).to_numpy()
    is_moved = numbers(table["floor"]) > 2 * RESOLUTION * sizes(table)
    # What has the bits of a recorded tensor, such as a moment or a buffer, has that tensor's excuse.
    bits, is_state = table["digest"].to_pandas(), record.is_of(*_WEIGHTS, "buffer", "optimizer") & ~is_update
    of_same = bits.map(pd.Series(found)[is_state].groupby(bits[is_state]).max()).to_numpy(float)
    is_left = record.is_of(*LEFT_BEHIND)
    of_like = np.where(is_left & ~np.isnan(of_same) & ~bits.isin(bits[is_untrained]), of_same, of_like)
    return np.where((is_left | (is_untrained & is_moved)) & are_floats(table), of_like, found)


def _tipped_by_adam(record: Record, rows: pd.DataFrame) -> pd.Series:
    """By step and name. Adam moves an element by the whole rate, and where the gradient is near zero, rounding chooses
    the direction. A gradient that is unlikely to have such an element, as a small one in FP32, excuses nothing.
    """
    size, floor, counts = sizes(record.rows), numbers(record.rows["floor"]), element_counts(record.rows)
    expected_ties = counts * LIMIT * floor / size
    rows = rows.assign(rate=size, noise=np.where(expected_ties < _FEWEST_TIES, 0, floor / np.sqrt(counts)))
    rates = rows[record.is_of("lr")].groupby("step")["rate"].max()
    noise = rows[record.is_of("grad")].groupby(["step", "name"])["noise"].max()
    return np.minimum(LIMIT * noise / _ADAMS_EPSILON, 2).groupby("name").cummax().mul(rates, level="step")
