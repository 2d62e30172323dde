"""Hold each row's distance against its floor."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.alignment import Align, covered, narrowed
from accuracy_kit.compare.coverage import Coverage
from accuracy_kit.compare.pairing import Differences, partners
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError
from accuracy_kit.noise import floors, sight
from accuracy_kit.noise.derived import are_updates
from accuracy_kit.noise.distances import LIMIT, both_have, distances, element_counts, numbers, sizes
from accuracy_kit.noise.pooling import POOLED
from accuracy_kit.noise.regrouping import Regrouping
from accuracy_kit.records.kinds import AFTER_A_STEP, Is, kinds_that
from accuracy_kit.records.schema import Record

FAR = 10.0
"""Once rounding takes the gradients far away, runs part quickly, and it takes this many floors to be beyond noise."""
_FIRST_FORMAT = 3
_SKETCH_MARGIN = 3.0
"""By how much a sketch may fall short of a distance."""
_OUTPUTS = (*kinds_that(Is.by_sample), "token_loss")
_KEYS = ["step", "kind", "name"]
_EXPERT = re.compile(r"(?:^|[._])experts?(?:[._]|$)")
_LOWER_PRECISION = 2.0**-13, 2.0**-3
"""The shares by which TF32, FP16 and BF16 move a gradient."""
_SHARPER = "Train both runs in a wider dtype, or on more data in each step"


@dataclass(frozen=True)
class Noise:
    differences: Differences
    """The rows that are beyond noise."""
    rows: pd.DataFrame
    """Of those that differ in their bits: `step`, `kind`, `name`, `size`, `distance`, `floor`, `ratio`, `is_beyond`."""
    last_step: int
    """The last in which the floor can prove something."""
    wide_steps: int
    sights: list[sight.Sight]
    claims: dict[str, sight.Claim]
    left_out: tuple[dict[str, int], dict[str, int]]
    """Of the run and of the reference, by kind: how many rows are left out, on a ground that the coverage has."""
    has_experts: bool
    other_draws: int | None
    """The first step in which the runs may give other random numbers to their samples."""
    fits_lower_precision: bool

    @property
    def worst(self) -> pd.Series | None:
        return self.rows.loc[self.rows["ratio"].idxmax()] if len(self.rows) else None

    @property
    def first(self) -> pd.Series | None:
        beyond = self.rows[self.rows["is_beyond"]]
        return beyond.iloc[0] if len(beyond) else None


def require_floor(run: Record, reference: Record) -> None:
    for side in (run, reference):
        if not side.metadata.is_run:
            raise IncomparableError(
                f"--noise compares two runs, and {side.path} is {side.metadata.description}. Use --rtol for it."
            )
    is_baseline = reference.metadata.source == "baseline"
    steps = "`calibrate` it and `bless` it" if is_baseline else "and `calibrate` it"
    anew = f"With the code that it was made by, make a run, {steps}."
    if reference.metadata.made_in_format < _FIRST_FORMAT:
        raise IncomparableError(f"{reference.path} is from an earlier release, whose sketches are of no use. {anew}")
    if not reference.metadata.reruns:
        remedy = anew if is_baseline else "Run `accuracy-kit calibrate` on it."
        remedy += f" Or exchange the two, since {run.path} has one." if run.metadata.reruns else ""
        raise IncomparableError(f"{reference.path} has no noise floor. {remedy}")
    require_sketches(run)


def require_sketches(run: Record) -> None:
    if run.metadata.made_in_format < _FIRST_FORMAT:
        raise IncomparableError(
            f"{run.path} is from an earlier release, whose sketches are of no use. Make the run again with this one."
        )
    if not run.of_kind("grad", columns=["sketch"])["sketch"].is_valid().to_numpy().any():
        raise IncomparableError(
            f"{run.path} has no sketches of its gradients, so their distances are unknown. Make the run again with "
            "--set record.sketches=true, and with a `record.every` that is within its steps."
        )


def judge(run: Record, reference: Record, scope: Scope, coverage: Coverage, align: Align) -> Noise:
    """The floors rest on all rows, whatever the scope. `coverage` gets what the bitwise comparison has not told it."""
    whole = covered(run, reference, replace(scope, only=(), steps=None, from_step=None), Coverage(), align)
    run, reference = whole.sides
    wide = floors.widened(reference)
    ours, theirs = (narrowed(side, scope, whole) for side in (floors.with_updates(run), wide))
    last_narrow, steps = sight.last_narrow_step(wide), np.unique(theirs.rows["step"].to_numpy())
    pair = Regrouping(ours, theirs, coverage)
    differences = Differences(pair.run, pair.reference)
    slack = wide.rows.select(_KEYS).to_pandas().assign(slack=floors.slack(wide)).groupby(_KEYS)["slack"].max()
    paired = _measured(pair.run, pair.reference, slack)
    rows = _differing(differences, paired)

    is_output = rows["kind"].isin(_OUTPUTS) & (rows["count"] > 1)
    is_blurred = is_output & (LIMIT * rows["floor"] > sight.WIDEST * rows["size"])
    own_step = rows["step"].mask(rows["kind"].isin(["input", "lr"]), 0)  # these do not drift with the weights
    is_wide, is_unsteady = own_step > last_narrow, own_step > sight.last_steady_step(wide)
    rows["is_beyond"] = rows["ratio"] > np.where(is_unsteady | is_blurred, FAR, LIMIT)
    _doubt_time_major_inputs(rows, ours, theirs, coverage)
    differences.drop(~rows["is_beyond"].to_numpy())
    if is_wide.any():
        coverage.doubt(*_too_wide(last_narrow, steps[steps > reference.metadata.first_step]))
    _note_doubts(rows[~rows["is_beyond"] & ~is_wide], is_blurred, coverage)
    return Noise(
        differences,
        rows,
        min(last_narrow, int(steps.max())),
        int((steps > last_narrow).sum()),
        sight.sights(wide, int(steps.min()), min(last_narrow, int(steps.max()))),
        sight.claims(paired[~are_updates(pair.reference) & (paired["step"] <= last_narrow)]),
        (dict(pair.left_out[0]), dict(pair.left_out[1])),
        any(map(_EXPERT.search, pc.unique(run.rows["name"]).to_pylist())),
        _other_draws(run, reference, pair.rearranged),
        _fits_lower_precision(rows),
    )


@np.errstate(all="ignore")
def _measured(run: pa.Table, reference: pa.Table, slack: pd.Series) -> pd.DataFrame:
    """A line for each row of the reference."""
    rows, partner = reference.select(_KEYS).to_pandas(), partners(reference, run)
    excused = slack.reindex(pd.MultiIndex.from_frame(rows)).fillna(0).to_numpy()
    is_paired, floor = partner >= 0, numbers(reference["floor"])
    ours, theirs = run.take(partner[is_paired]), reference.filter(is_paired)
    distance, is_measurable, is_exact = np.full(len(rows), np.inf), np.ones(len(rows), bool), np.ones(len(rows), bool)
    distance[is_paired] = distances(ours, theirs, excused[is_paired])
    is_exact[is_paired] = both_have("value", ours, theirs) | both_have("values", ours, theirs)
    is_measurable[is_paired] = is_exact[is_paired] | both_have("sketch", ours, theirs)
    # The run's own rounding may point against an error, and a pooled row thins out one that lies in a single part.
    parts = np.where(rows["name"].str.endswith(POOLED), np.nan_to_num(numbers(reference["counted"]), nan=1), 1)
    sure = (LIMIT * floor + distance + 2.5 * excused) * np.where(is_exact, 1, _SKETCH_MARGIN) * np.sqrt(parts)
    return rows.assign(
        size=sizes(reference),
        count=np.fmax(parts, element_counts(reference)),
        distance=distance,
        floor=np.where(is_paired, floor, 0),
        is_measurable=is_measurable,
        is_finite=reference["non_finite"].fill_null(0).to_numpy() == 0,
        sure=np.where(is_measurable & np.isfinite(sure), sure, 0),  # any other row passes only with the same bits
    )


@np.errstate(all="ignore")
def _differing(differences: Differences, paired: pd.DataFrame) -> pd.DataFrame:
    in_run, in_reference = differences.places
    lone = differences.run.select(_KEYS).take(in_run[in_reference < 0]).to_pandas()
    lone = lone.assign(size=np.nan, count=1.0, distance=np.inf, floor=0.0, is_measurable=True, is_finite=True, sure=0.0)
    places = np.where(in_reference >= 0, in_reference, len(paired) + np.cumsum(in_reference < 0) - 1)
    rows = (pd.concat([paired, lone]) if len(lone) else paired).iloc[places].reset_index(drop=True)
    ratio = np.where(rows["distance"] == 0, 0, rows["distance"] / rows["floor"])
    return rows.assign(ratio=np.nan_to_num(ratio, nan=0, posinf=np.inf))


def _doubt_time_major_inputs(rows: pd.DataFrame, run: Record, reference: Record, coverage: Coverage) -> None:
    """Pooling takes the first dimension for the samples. Where that is time, a split batch has other samples."""
    beyond = rows[rows["is_beyond"]]
    if not ((beyond["kind"] == "input") & beyond["name"].str.endswith(POOLED)).all():
        return
    names = beyond["name"].str.removesuffix(POOLED).unique()
    if all(_is_split_along_second(name, run, reference) for name in names):
        rows.loc[beyond.index, ["is_beyond", "is_measurable"]] = False, True
        for name in names:
            coverage.doubt(
                f"The input {name} is divided along its second dimension, so its samples cannot be paired",
                f"All that follows from it agrees. Leave it out with --ignore '{name}*'",
            )


def _is_split_along_second(name: str, *sides: Record) -> bool:
    inputs = (side.of_kind("input", columns=["name", "shape"]).to_pylist() for side in sides)
    ours, theirs = ([row["shape"] for row in rows if row["name"].partition("#")[0] == name] for rows in inputs)
    if len(ours) == len(theirs) or any(len(shape) < 2 for shape in (*ours, *theirs)):
        return False
    return sum(shape[1] for shape in ours) == sum(shape[1] for shape in theirs)


def _too_wide(last_narrow: int, steps: np.ndarray) -> tuple[str, str]:
    what = f"From step {last_narrow + 1} on, the floor is too wide to show a gross error, such as a reversed update"
    if len(steps) and steps[0] <= last_narrow:
        return what, f"For a verdict on the steps before, give --steps {last_narrow}. For all: {_SHARPER.lower()}"
    return what, _SHARPER


def _note_doubts(rows: pd.DataFrame, is_blurred: pd.Series, coverage: Coverage) -> None:
    """Of rows that differ and are not beyond noise."""
    is_hashed = ~rows["is_measurable"] & (rows["kind"] == "token_loss")
    has_no_floor = ~np.isfinite(rows["floor"])
    for unjudged, why, remedy in (
        (is_hashed, "is only hashed", 'Record both runs with record.token_steps = "all"'),
        (
            ~rows["is_measurable"] & ~is_hashed & ~has_no_floor,
            "has no sketch to measure that by",
            "Compare it with --rtol",
        ),
        (has_no_floor, "has no floor, since the reruns lack it or have it in another form", "Make it repeatable"),
        (
            ~rows["is_finite"] & rows["kind"].isin(["buffer", "activation", "checkpoint", *AFTER_A_STEP]),
            "holds infinities, which a sketch cannot tell from NaN",
            "Mask with a finite value",
        ),
        (is_blurred[rows.index] & ~has_no_floor, "has a floor too wide to show a gross error", _SHARPER),
    ):
        names = rows.loc[unjudged, ["kind", "name"]].replace({"name": {r"#\d+$| \([a-z ]+\)$": ""}}, regex=True)
        for kind, name in names.drop_duplicates().itertuples(index=False):
            coverage.doubt(
                f"The {kind} {name} differs, and {why}", f"{remedy}, or leave it out with --ignore '{name}*'"
            )


def _other_draws(run: Record, reference: Record, rearranged: int | None) -> int | None:
    """Another layout may draw the very same numbers, and give them to other samples."""
    ours, theirs = (side.of_kind("rng") for side in (run, reference))
    has_dropout = any(side.metadata.profile.get("dropout", True) for side in (run, reference))
    if run.metadata.adapter == "reference" or not has_dropout:
        return None
    drawn = [*ours["step"].to_pylist(), *theirs["step"].to_pylist()]
    steps = [max(min(drawn), rearranged)] if drawn and rearranged is not None else []
    return min([*steps, *map(int, Differences(ours, theirs).steps[:1])], default=None)


@np.errstate(all="ignore")
def _fits_lower_precision(rows: pd.DataFrame) -> bool:
    """Whether nearly all of the first gradients are off, by as much as a narrower dtype would make them."""
    gradients = rows[(rows["kind"] == "grad") & (rows["step"] == rows.loc[rows["is_beyond"], "step"].min())]
    if not len(gradients) or gradients["is_beyond"].mean() < 0.75:
        return False
    apart, floor = ((gradients[key] / gradients["size"]).median() for key in ("distance", "floor"))
    return bool(_LOWER_PRECISION[0] < apart < _LOWER_PRECISION[1] and floor < _LOWER_PRECISION[0] * 8)
