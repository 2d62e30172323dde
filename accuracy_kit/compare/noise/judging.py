"""Hold each row's distance against its floor."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from accuracy_kit.compare.noise import floors
from accuracy_kit.compare.noise.distances import distances, numbers, sizes
from accuracy_kit.compare.noise.regrouping import regrouped
from accuracy_kit.compare.pairing import Differences
from accuracy_kit.errors import IncomparableError
from accuracy_kit.records.schema import Record

_EXACT = ("input", "lr")
_SUFFIX = r"#\d+$| \((?:mean|root mean square)\)$"
_EXPERT = re.compile(r"(?:^|[._])experts?(?:[._]|$)")


@dataclass(frozen=True)
class Noise:
    differences: Differences
    """The rows that are beyond noise."""
    rows: pd.DataFrame
    """Of those that differ in their bits: `step`, `kind`, `name`, `size`, `distance`, `floor`, `ratio`, `is_beyond`."""
    last_step: int
    """The last in which the floor means something."""
    wide_steps: int
    sights: list[floors.Sight]
    left_out: tuple[dict[str, int], dict[str, int]]
    """Of the run and of the reference, by kind: how many rows in the judged steps have no counterpart or no floor."""
    has_experts: bool
    other_draws: int | None
    """The first step after which a random generator is in another state."""
    limit: float = floors.LIMIT

    @property
    def worst(self) -> pd.Series | None:
        return self.rows.loc[self.rows["ratio"].idxmax()] if len(self.rows) else None

    @property
    def first(self) -> pd.Series | None:
        beyond = self.rows[self.rows["is_beyond"]]
        return beyond.iloc[0] if len(beyond) else None


def require_floor(run: Record, reference: Record) -> None:
    for side in (run, reference):
        if not side.metadata.traits.is_training:
            raise IncomparableError(
                f"--noise compares two runs, and {side.path} is {side.metadata.traits.description}. Use --rtol for it."
            )
    if not reference.metadata.reruns:
        remedy = "Run `accuracy-kit calibrate` on it."
        if reference.metadata.source == "baseline":
            remedy = "With the code that it was made by, make a run, `calibrate` it and `bless` it."
        remedy += f" Or exchange the two, since {run.path} has one." if run.metadata.reruns else ""
        raise IncomparableError(f"{reference.path} has no noise floor. {remedy}")
    require_sketches(run)


def require_sketches(run: Record) -> None:
    if not run.of_kind("grad", columns=["sketch"])["sketch"].is_valid().to_numpy().any():
        raise IncomparableError(
            f"{run.path} has no sketches of its gradients, so their distances are unknown. Make the run again with "
            "--set record.sketches=true, and with a `record.every` that is within its steps."
        )


def judge(run: Record, reference: Record, last_narrow_step: int) -> Noise:
    """The reference has the floors that are to be used, and both have only the rows that were asked for."""
    sights = floors.sights(reference, last_narrow_step)
    if not sights:
        raise IncomparableError(_nothing_to_judge(reference, last_narrow_step))
    ours, theirs = regrouped(run, reference)
    differences = Differences(ours.rows, theirs.rows)
    rows = _measured(differences, floors.tipped_updates(theirs))
    is_exact = rows["kind"].isin(_EXACT)
    is_narrow = rows["step"] <= last_narrow_step
    skipped = set(run.skipped_steps.to_pylist()) & set(reference.skipped_steps.to_pylist())
    has_overflowed = rows["step"].isin(skipped) & rows["kind"].isin(["grad", "grad_norm", "clip_coef", "clipped_grad"])
    is_judged = is_exact | (is_narrow & ~has_overflowed & rows["floor"].notna())
    rows["is_beyond"] = is_judged & (rows["ratio"] > floors.LIMIT)
    differences.drop(~rows["is_beyond"].to_numpy())

    steps, unjudged = run.rows["step"].to_numpy(), rows[is_narrow & ~is_judged]
    return Noise(
        differences,
        rows[is_judged],
        min(last_narrow_step, int(steps.max())),
        len(np.unique(steps[steps > last_narrow_step])),
        sights,
        (_left_out(run, ours, unjudged, last_narrow_step), _left_out(reference, theirs, unjudged, last_narrow_step)),
        any(map(_EXPERT.search, pc.unique(run.rows["name"]).to_pylist())),
        _other_draws(run, reference),
    )


def _nothing_to_judge(reference: Record, last_narrow_step: int) -> str:
    if not len(reference.of_kind("grad", columns=["step"])):
        return "--noise needs gradients, and the rows that were asked for have none. Widen --only or --steps."
    return (
        f"from step {last_narrow_step + 1} on, the floor of {reference.path} would admit an error of "
        f"{floors.WIDEST:.0%} in a typical gradient, so no step is left to judge. Compare earlier steps, or train in a "
        "wider dtype or on more data in each step."
    )


@np.errstate(all="ignore")
def _measured(differences: Differences, slack: np.ndarray) -> pd.DataFrame:
    in_run, in_reference = differences.places
    is_paired = (in_run >= 0) & (in_reference >= 0)
    ours, theirs = differences.run.take(in_run[is_paired]), differences.reference.take(in_reference[is_paired])
    keys = ["step", "kind", "name"]
    both = pd.concat([side.select(keys).to_pandas() for side in (differences.run, differences.reference)])
    rows = both.iloc[np.where(in_run >= 0, in_run, len(differences.run) + in_reference)].reset_index(drop=True)
    rows = rows.assign(size=np.nan, distance=np.inf, floor=0.0)
    measures = [sizes(theirs), distances(ours, theirs, slack[in_reference[is_paired]]), numbers(theirs["floor"])]
    rows.loc[is_paired, ["size", "distance", "floor"]] = np.column_stack(measures)
    rows.loc[rows["kind"].isin(_EXACT), "floor"] = 0.0
    # Integers that differ are never near, even if their sketches collide.
    is_whole = (
        ~pc.match_substring(theirs["dtype"], "float").to_numpy() & pc.equal(ours["dtype"], theirs["dtype"]).to_numpy()
    )
    rows.loc[np.flatnonzero(is_paired)[is_whole & (measures[1] == 0)], "distance"] = np.inf
    ratio = np.where(rows["distance"] == 0, 0, rows["distance"] / rows["floor"])
    return rows.assign(ratio=np.nan_to_num(ratio, nan=0, posinf=np.inf))


def _left_out(run: Record, kept: Record, unjudged: pd.DataFrame, last_step: int) -> dict[str, int]:
    """Inputs, rates and tokens' losses that were pooled count as compared."""
    before, after = (side.rows.select(["step", "kind", "name"]).to_pandas() for side in (run, kept))
    for rows in (before, after):
        rows["name"] = rows["name"].str.replace(_SUFFIX, "", regex=True).where(rows["kind"] != "lr", "")
    is_kept = pd.MultiIndex.from_frame(before).isin(pd.MultiIndex.from_frame(after))
    kinds = pd.concat([before.loc[~is_kept & (before["step"] <= last_step), "kind"], unjudged["kind"]])
    return {str(kind): int(count) for kind, count in kinds.value_counts(sort=False).items()}


def _other_draws(run: Record, reference: Record) -> int | None:
    ours, theirs = (side.of_kind("rng") for side in (run, reference))
    if run.metadata.ranks != reference.metadata.ranks:
        drawn = [*ours["step"].to_pylist(), *theirs["step"].to_pylist()]
        return min(drawn) if drawn and run.metadata.adapter != "reference" else None
    differences = Differences(ours, theirs)
    return int(differences.steps[0]) if len(differences) else None
