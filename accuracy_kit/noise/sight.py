"""What a floor would have shown, and where it is too wide to prove anything."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from accuracy_kit.noise.derived import UPDATE, are_updates
from accuracy_kit.noise.distances import LIMIT, element_counts, numbers, sizes
from accuracy_kit.records.schema import Record

WIDEST = 0.75
"""A step proves nothing once a typical gradient could be off by this share, and still be within the limit."""
_WIDEST_UPDATE, _REVERSED = 1.5, 2.0
_NEGLIGIBLE, _FEW = 0.1, 32


class Sight(NamedTuple):
    """The errors that would have been beyond noise at a step, as shares of the gradient."""

    step: int
    typical: float
    noisiest: float
    noisiest_name: str


class Claim(NamedTuple):
    """An error in any row of a kind is beyond noise if its norm exceeds both `share` of the row's, and `norm`."""

    share: float
    norm: float
    """It is 0 unless some rows are nothing but rounding."""


@np.errstate(all="ignore")
def _visible_errors(record: Record, wanted: np.ndarray) -> pd.DataFrame:
    """For each `step` and `name`, the `error` that would reach the limit, as a share of the row."""
    rows = record.rows.filter(wanted)
    size, counts = sizes(rows), element_counts(rows)
    found = rows.select(["step", "name"]).to_pandas()
    found = found.assign(error=LIMIT * numbers(rows["floor"]) / size, count=counts, element=size / np.sqrt(counts))
    is_skipped = found["step"].isin(record.skipped_steps.to_pylist())
    return found[(size > 0) & ~is_skipped].fillna({"error": np.inf})


def last_steady_step(widened: Record) -> int:
    """The last step before rounding alone takes a typical gradient far away. Later ones do not count again."""
    typical = _visible_errors(widened, widened.is_of("grad")).groupby("step")["error"].median()
    wide = typical.index[typical > WIDEST]
    return int(wide[0]) - 1 if len(wide) else widened.metadata.steps


def last_narrow_step(widened: Record) -> int:
    """The last step before a gross error could pass: in a typical gradient, in most of the update, or a reversal."""
    gradients = _visible_errors(widened, widened.is_of("grad"))
    updates = _visible_errors(widened, are_updates(widened.rows))
    updates = updates[updates["name"].isin(gradients["name"] + UPDATE)]
    blind = (updates["count"] * (updates["error"] > _WIDEST_UPDATE)).groupby(updates["step"]).sum()
    wide = [last_steady_step(widened) + 1, *blind.index[blind > updates.groupby("step")["count"].sum() / 2]]
    # One that is zero but for rounding has no direction to reverse.
    matters = gradients["element"] > _NEGLIGIBLE * gradients.groupby("step")["element"].transform("median")
    wide += list(gradients.loc[matters & (gradients["count"] >= _FEW) & (gradients["error"] > _REVERSED), "step"])
    return int(min(wide)) - 1


def sights(widened: Record, first_step: int, last_step: int) -> list[Sight]:
    """Of the sharpest step, and of the bluntest if that is another."""
    visible = _visible_errors(widened, widened.is_of("grad"))
    typical = visible[visible["step"].between(first_step, last_step)].groupby("step")["error"].median()
    found = []
    for step in dict.fromkeys([typical.idxmin(), typical.idxmax()]) if len(typical) else ():
        noisiest = visible.loc[visible.loc[visible["step"] == step, "error"].idxmax()]
        found.append(Sight(int(step), float(typical[step]), float(noisiest["error"]), noisiest["name"]))
    return found


@np.errstate(all="ignore")
def claims(rows: pd.DataFrame) -> dict[str, Claim]:
    """By kind, from each row's `size`, and the norm of an error that is `sure` to show in it."""
    shares = rows["sure"] / rows["size"]
    is_rounding = ~(LIMIT * rows["floor"] < _REVERSED * rows["size"])
    both = pd.DataFrame({"share": shares.mask(is_rounding, 0), "norm": rows["sure"].where(is_rounding, 0)})
    worst = both.fillna(0).groupby(rows["kind"], sort=False).max()
    return {str(kind): Claim(float(share), float(norm)) for kind, share, norm in worst.itertuples()}
