"""The numbers behind a comparison's pictures. Their size is bounded, and where cells merge the worst one shows."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.distance import ordinals, step_losses
from accuracy_kit.compare.pairing import Differences, of_kinds, partners
from accuracy_kit.records.kinds import KINDS

_POINTS, _COLUMNS, _TOKEN_COLUMNS, _TOKEN_STEPS, _TOKEN_ROWS = 2000, 100, 512, 12, 256
_SPREAD_LEVELS = ["no row", "same", "norm off by < 1e-6", "< 1e-4", "< 1e-2", "< 1", "more", "on one side only"]
_TOKEN_LEVELS = ["no token", "same", "1", "≤ 16", "≤ 1,024", "≤ 2^20", "more"]


def curves(differences: Differences, are_runs: bool) -> list[dict[str, Any]]:
    found = []
    for kind in ("loss", "grad_norm", "param_norm"):
        sides = [_means(table, kind, are_runs) for table in differences.sides]
        if steps := sorted({*sides[0], *sides[1]}):
            run, reference = (np.array([side.get(step, np.nan) for step in steps]) for side in sides)
            with np.errstate(invalid="ignore"):
                gaps = run - reference
            groups = np.array_split(np.arange(len(steps)), min(len(steps), _POINTS))
            shown = [group[np.abs(gaps[group]).argmax()] for group in groups]
            series = {"steps": np.array(steps), "run": run, "reference": reference, "difference": gaps}
            found.append({"kind": kind, **{name: values[shown].tolist() for name, values in series.items()}})
    return found


def _means(table: pa.Table, kind: str, is_training: bool) -> dict[int, float]:
    """Over ranks, and but for a training's loss over micro-batches. Golden values also have other losses."""
    if kind == "loss" and is_training and (whole := step_losses(table)):
        return {step: loss.value for step, loss in whole.items()}
    rows = table.select(["step", "name", "value"]).filter(of_kinds(table, kind)).drop_null()
    main = rows.filter(pc.starts_with(rows["name"], kind))
    means = (main if len(main) else rows).group_by("step", use_threads=False).aggregate([("value", "mean")])
    return dict(zip(means["step"].to_pylist(), means["value_mean"].to_pylist(), strict=True))


def spread(differences: Differences) -> dict[str, Any]:
    """For each kind, a row of levels for each name, with a column for each step or run of steps."""
    in_run, in_reference = differences.places
    columns = ["step", "kind", "name", "rank"]
    lone = differences.reference.select(columns).take(in_reference[in_run < 0])
    rows = pa.concat_tables([differences.run.select(columns), lone])
    levels = np.concatenate([np.ones(len(differences.run), np.uint8), np.full(len(lone), 7, np.uint8)])
    paired = (in_run >= 0) & (in_reference >= 0)
    sides = zip(differences.sides, differences.places, strict=True)
    after, before = (pc.coalesce(side["value"], side["norm"], 1.0).to_numpy()[at[paired]] for side, at in sides)
    with np.errstate(all="ignore"):
        moved = np.where(after == before, 0, np.abs(after / before - 1))
    levels[in_run[in_run >= 0]] = 7
    levels[in_run[paired]] = 2 + np.searchsorted([1e-6, 1e-4, 1e-2, 1], moved, "right")
    steps, position = np.unique(rows["step"].to_numpy(), return_inverse=True)
    width, kinds = -(-len(steps) // _COLUMNS), {}
    for kind in KINDS:
        if len(chosen := np.flatnonzero(pc.equal(rows["kind"], kind).to_numpy())):
            named = rows.select(["name", "rank"]).take(chosen)
            labels = pc.binary_join_element_wise(
                named["name"], named["rank"].cast(pa.string()), ", rank ", null_handling="skip"
            )
            names = labels.combine_chunks().dictionary_encode()
            cells = np.zeros((len(names.dictionary), len(steps[::width])), np.uint8)
            np.maximum.at(cells, (names.indices.to_numpy(), position[chosen] // width), levels[chosen])
            kinds[kind] = list(zip(names.dictionary.to_pylist(), map(_digits, cells), strict=True))
    first = differences[0].row["kind"] if len(differences) else None
    if first not in kinds or len(kinds[first]) <= 16:
        first = max(kinds, key=lambda kind: (kind == "weight", len(kinds[kind])), default=None)
    return {"kinds": kinds, "first": first, "steps": steps[::width].tolist(), "levels": _SPREAD_LEVELS}


def _digits(levels: np.ndarray) -> str:
    return (levels.astype(np.uint8) + ord("0")).tobytes().decode()


def token_distances(differences: Differences) -> dict[str, Any] | None:
    """At the first steps whose tokens differ, among those at which both sides keep their values."""
    is_kept = (pc.field("kind") == "token_loss") & pc.field("values").is_valid()
    sides = [side.filter(is_kept) for side in differences.sides]
    differing = differences.steps[differences.indices("token_loss")]
    kept = np.intersect1d(*(side["step"].to_numpy() for side in sides))
    steps = {}
    for step in np.intersect1d(differing, kept)[:_TOKEN_STEPS]:
        ours, theirs = (side.filter(pc.field("step") == int(step)) for side in sides)
        lines = []
        for row, partner in zip(ours.to_pylist(), partners(ours, theirs), strict=True):
            if partner >= 0 and row["values"] and theirs["shape"][partner].as_py() == row["shape"]:
                apart = np.abs(ordinals(row["values"]) - ordinals(theirs["values"][partner].as_py()))
                levels = 1 + np.searchsorted([0, 1, 16, 1024, 2**20], apart).reshape(-1, row["shape"][-1])
                name = row["name"] if row["rank"] is None else f"{row['name']}, rank {row['rank']}"
                lines += [(f"{name} [{index}]" if len(levels) > 1 else name, line) for index, line in enumerate(levels)]
        if len(lines) > _TOKEN_ROWS:
            lines = sorted(lines, key=lambda line: -line[1].max())[:_TOKEN_ROWS]
        if lines:
            stride = -(-max(len(line) for _, line in lines) // _TOKEN_COLUMNS)
            rows = [(name, _digits(np.maximum.reduceat(line, range(0, len(line), stride)))) for name, line in lines]
            steps[f"step {step}"] = {"rows": rows, "stride": stride}
    return {"steps": steps, "levels": _TOKEN_LEVELS} if steps else None
