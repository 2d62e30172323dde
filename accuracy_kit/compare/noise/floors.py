"""The floor of a row is how far rounding alone moves it.

A record keeps what was measured. A few reruns are a small sample, so each comparison widens that by what else it knows.
"""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from accuracy_kit.compare.noise.distances import distances, element_counts, numbers, sizes
from accuracy_kit.compare.pairing import partners
from accuracy_kit.records.schema import SCHEMA, Record
from accuracy_kit.records.token_steps import are_hashed

LIMIT = 3.0
"""A distance of more floors than this is beyond noise."""
WIDEST = 0.75
"""A step says nothing once a typical gradient could be off by this share, and still be within the limit."""

# A sketch is stored in FP32, so that is the finest that a wider dtype is seen in.
_LAST_PLACES = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-22, "float64": 2.0**-22}
_ALL_NOISE = 0.5
_ADAMS_EPSILON = 1e-8
_FEWEST_TIES = 0.1
_EXACT = ("input", "rng", "lr", "checkpoint")


class Sight(NamedTuple):
    """The errors that would have been beyond noise at a step, as shares of the gradient."""

    step: int
    typical: float
    noisiest: float
    noisiest_name: str


def measured(run: Record, reruns: Iterable[Record]) -> Record:
    """The run, with each row's largest distance to the reruns. A rerun that lacks a row says nothing of it."""
    floors, count = np.full(len(run.rows), np.nan), 0
    for rerun in reruns:
        partner = partners(run.rows, rerun.rows)
        paired = np.flatnonzero((partner >= 0) & ~run.is_of(*_EXACT))
        floors[paired] = np.fmax(floors[paired], distances(run.rows.take(paired), rerun.rows.take(partner[paired])))
        count += 1
    rows = _with_floors(run.rows, floors)
    return dataclasses.replace(run, rows=rows, metadata=dataclasses.replace(run.metadata, reruns=count))


def _with_floors(rows: pa.Table, floors: np.ndarray) -> pa.Table:
    with np.errstate(over="ignore"):
        column = pa.array(floors.astype(np.float32), mask=np.isnan(floors))
    return rows.set_column(SCHEMA.get_field_index("floor"), SCHEMA.field("floor"), column)


@np.errstate(all="ignore")
def widened(record: Record) -> Record:
    """With the floors that a comparison uses."""
    rows = record.rows.select(["step", "kind", "name", "dtype"]).to_pandas()
    size, floor = sizes(record.rows), numbers(record.rows["floor"])
    own = rows["share"] = np.where(size > 0, floor / size, np.nan)
    is_all_noise = own > _ALL_NOISE  # as the gradient of a key's bias is, which is zero but for rounding

    # A token that changes its expert moves only some tensors, and in another run it would be another token.
    rows["role"] = rows["name"].str.replace(r"\d+", "", regex=True)
    peers = rows.assign(share=np.where(is_all_noise, np.nan, own)).groupby(["step", "kind", "role"])["share"]
    share = np.fmax(own, peers.transform("max").to_numpy())

    # One number's distance may be small by chance in every rerun.
    typical = rows["step"].map(rows[rows["kind"] == "grad"].groupby("step")["share"].median()).to_numpy()
    counts = element_counts(record.rows)
    is_summary = record.is_of("loss", "grad_norm", "clip_coef", "param_norm") | are_hashed(record.rows)
    share = np.where(is_summary, np.fmax(share, typical), share * (1 + 8 / np.maximum(counts, 1)))

    share = np.fmax(share * np.where(is_all_noise, 10, 1), rows["dtype"].map(_LAST_PLACES).fillna(0).to_numpy())
    wide = np.where(np.isnan(floor), np.nan, np.fmax(floor, share * size))
    return dataclasses.replace(record, rows=_with_floors(record.rows, wide))


@np.errstate(all="ignore")
def tipped_updates(record: Record) -> np.ndarray:
    """For each row of a weight, how far one element may be off. It is 0 for the other rows.

    Adam moves an element by the whole rate, and where the gradient is near zero, rounding chooses the direction. In a
    small tensor that is too rare for the reruns to meet it. A gradient that is unlikely to have such an element, as a
    small one in FP32, excuses nothing.
    """
    rows = record.rows.select(["step", "name"]).to_pandas()
    if not rows.loc[record.is_of("optimizer"), "name"].str.contains("exp_avg|square_avg").any():
        return np.zeros(len(rows))
    size, floor, counts = sizes(record.rows), numbers(record.rows["floor"]), element_counts(record.rows)
    expected_ties = counts * LIMIT * floor / size
    rows = rows.assign(rate=size, noise=np.where(expected_ties < _FEWEST_TIES, 0, floor / np.sqrt(counts)))
    rates = rows[record.is_of("lr")].groupby("step")["rate"].max()
    noise = rows[record.is_of("grad")].groupby(["step", "name"])["noise"].max()
    moves = np.minimum(LIMIT * noise / _ADAMS_EPSILON, 2).mul(rates, level="step").groupby("name").cumsum()
    found = moves.reindex(pd.MultiIndex.from_frame(rows[["step", "name"]])).fillna(0).to_numpy()
    return found * record.is_of("weight", "compute_weight", "cast_weight")


@np.errstate(all="ignore")
def _visible_errors(record: Record) -> pd.DataFrame:
    """For each `step` and `name` of a gradient, the `error` that would reach the limit, as a share of the gradient."""
    rows = record.of_kind("grad")
    found = rows.select(["step", "name"]).to_pandas().assign(error=LIMIT * numbers(rows["floor"]) / sizes(rows))
    is_skipped = found["step"].isin(record.skipped_steps.to_pylist())
    return found[(sizes(rows) > 0) & ~is_skipped].fillna({"error": np.inf})


def last_narrow_step(record: Record) -> int:
    """The last step before the floor is too wide. A floor that has once been so does not count again."""
    typical = _visible_errors(record).groupby("step")["error"].median()
    wide = typical.index[typical > WIDEST]
    return int(wide[0]) - 1 if len(wide) else record.metadata.steps


def sights(record: Record, last_step: int) -> list[Sight]:
    """Of the sharpest step, and of the bluntest if that is another."""
    visible = _visible_errors(record)
    typical = visible[visible["step"] <= last_step].groupby("step")["error"].median()
    found = []
    for step in dict.fromkeys([typical.idxmin(), typical.idxmax()]) if len(typical) else ():
        noisiest = visible.loc[visible.loc[visible["step"] == step, "error"].idxmax()]
        found.append(Sight(int(step), float(typical[step]), float(noisiest["error"]), noisiest["name"]))
    return found
