"""Say how a run stands against a noise floor, and how sharp that test was."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from accuracy_kit.compare.result import Comparison
from accuracy_kit.reports import distances
from accuracy_kit.reports.layout import Section, count, share

if TYPE_CHECKING:
    from accuracy_kit.compare.noise.floors import Sight

_MOST_POINTS = 3000
_BLUNT = 0.1
_ROUTING = (
    "rounding sends tokens that are near a tie to another expert. The floor includes the tokens that changed in the "
    "reruns, so it hides a routing bug that moves no more of them"
)
_MAYBE_ROUTING = (
    "the model has experts, and one token that rounding sends to another can do this, if none did in the reruns. "
    "If it is only a few floors, calibrate with more --reruns or on more tokens"
)


def _judged(comparison: Comparison) -> Comparison | None:
    found = comparison.by_noise if isinstance(comparison.by_noise, Comparison) else comparison
    return found if found.noise else None


def as_json(comparison: Comparison) -> dict[str, Any] | None:
    """The place is that of the worst row. A red bitwise result has this too, if there is a floor."""
    judged = _judged(comparison)
    if not judged or not (noise := judged.noise):
        unused = dict.fromkeys(("limit", "first", "smallest_visible_error", "sights", "last_step", "left_out"))
        same = {"verdict": comparison.verdict, "worst_ratio": 0.0, **_key(None), "steps_left_out": 0, **unused}
        return same if comparison.admits_noise else None
    return {
        "verdict": judged.verdict,
        "worst_ratio": 0.0 if noise.worst is None else float(noise.worst["ratio"]),
        **_key(noise.worst),
        "limit": noise.limit,
        "first": None if noise.first is None else _key(noise.first) | {"ratio": float(noise.first["ratio"])},
        "smallest_visible_error": noise.sights[0].typical,
        "sights": [sight._asdict() for sight in noise.sights],
        "last_step": noise.last_step,
        "steps_left_out": noise.wide_steps,
        "left_out": dict(zip(("run", "reference"), noise.left_out, strict=True)),
    }


def _key(row: Any) -> dict[str, Any]:
    if row is None:
        return dict.fromkeys(("step", "kind", "name"))
    return {"step": int(row["step"]), "kind": row["kind"], "name": row["name"]}


def _place(row: Any) -> str:
    return f"step {row['step']}, {row['kind']}, {row['name']}"


def _floors(ratio: float) -> str:
    return f"{ratio:,.0f} floors" if ratio >= 100 else f"{ratio:.2g} floors"


def opinion_lines(opinion: Comparison | str | None) -> list[str]:
    """One line beside a bitwise result."""
    if not isinstance(opinion, Comparison):
        return [f"no verdict: {opinion}"] if opinion else []
    noise = opinion.noise
    if not noise:
        return []
    if noise.first is not None:
        ratio = noise.first["ratio"]
        return [f"beyond noise from {_place(noise.first)}{f' ({_floors(ratio)})' if ratio < math.inf else ''}"]
    worst = "" if noise.worst is None else f" (at most {_floors(noise.worst['ratio'])})"
    extent = f" up to step {noise.last_step}" if noise.wide_steps else ""
    but = "" if opinion.passed else ", but a finding makes it red"
    return [f"within noise{extent}{worst}; an error of {share(noise.sights[0].typical)} would have shown{but}"]


def of_first(comparison: Comparison) -> list[str]:
    assert comparison.noise
    row = comparison.noise.first
    if row is None or not row["ratio"] < math.inf:
        exact = row is not None and row["kind"] in ("input", "lr")
        run, reference = comparison.differences[0]
        is_pooled = run and reference and run["norm"] is None and run["value"] is None
        pooled = ["pooled over all ranks and micro-batches"] if is_pooled else []
        return [*distances.of_first(comparison.differences), *pooled, *["it must be exactly the same"] * exact]
    size = row["size"]
    apart, floor = (share(row[key] / size) if size else f"{row[key]:.2g}" for key in ("distance", "floor"))
    return [f"off by {apart}, where rounding moves it by {floor}: {_floors(row['ratio'])}"]


def sections_of(comparison: Comparison) -> list[Section]:
    noise = comparison.noise
    if not noise:
        return []
    worst, first, doubts = noise.worst, noise.first, []
    is_sized = first is not None and first["ratio"] < math.inf
    if is_sized and first is not None and noise.other_draws is not None and noise.other_draws <= first["step"]:
        doubts.append(
            f"the runs draw other random numbers from step {noise.other_draws} on. Another dropout mask is beyond "
            "noise and still no bug, so compare them without dropout"
        )
    if noise.has_experts and (first is None or is_sized):
        doubts.append(_ROUTING if first is None else _MAYBE_ROUTING)
    if first is None and noise.sights[0].typical > _BLUNT:
        doubts.append("the floor is wide, so this rules out only gross errors. Repeat both runs in FP32 if you can")
    lines = []
    if worst is not None and worst["ratio"] < math.inf:
        lines.append(f"{_place(worst)}: {_floors(worst['ratio'])}; the limit is {noise.limit:g}")
    return [("Worst", lines), ("Could see", sight_lines(noise.sights)), ("Doubt", doubts)]


def sight_lines(sights: Sequence["Sight"]) -> list[str]:
    return [
        f"at step {step}, an error of {share(typical)} in a typical gradient, and of {share(noisiest)} in the "
        f"noisiest ({name})"
        for step, typical, noisiest, name in sights
    ]


def left_out(comparison: Comparison) -> list[str]:
    noise = comparison.noise
    assert noise
    lines = []
    if noise.wide_steps:
        lines.append(
            f"{count(noise.wide_steps, 'step')} after step {noise.last_step}, in which the floor is too wide. Their "
            "inputs and learning rates are still compared"
        )
    for side, kinds in zip(("run", "reference"), noise.left_out, strict=True):
        if kinds:
            listed = ", ".join(f"{number:,} {kind}" for kind, number in kinds.items())
            lines.append(f"records of the {side} with no counterpart or no floor: {listed}")
    if comparison.tally.ignored:
        lines.append(f"{count(comparison.tally.ignored, 'record')} by --ignore")
    return lines


def points(comparison: Comparison) -> dict[str, Any] | None:
    """For the HTML page: each tensor's distance and floor, as shares of its norm, at its worst step."""
    judged = _judged(comparison)
    if not judged or not (noise := judged.noise):
        return None
    rows = noise.rows.query("size > 0 and floor > 0 and 0 < distance < inf").sort_values("ratio", ascending=False)
    rows = rows.drop_duplicates(["kind", "name"]).head(_MOST_POINTS)
    found = [
        [row["floor"] / row["size"], row["distance"] / row["size"], f"{_place(row)}: {_floors(row['ratio'])}"]
        for row in rows.to_dict("records")
    ]
    return {"limit": noise.limit, "points": found} if found else None
