"""Say how a run stands against a noise floor, and how sharp that test was."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from accuracy_kit.compare.result import Comparison, Detail, Sections
from accuracy_kit.noise.distances import LIMIT
from accuracy_kit.reports import distances
from accuracy_kit.reports.comparison import compare_command, compared_line, described
from accuracy_kit.reports.layout import inserted, share

if TYPE_CHECKING:
    from accuracy_kit.noise.judging import Noise
    from accuracy_kit.noise.sight import Claim, Sight

_MOST_POINTS = 3000
_BLUNT = 0.1
_ROUTING = (
    "rounding sends tokens that are near a tie to another expert. The floor includes the tokens that changed in the "
    "reruns, which is why the errors above are no smaller"
)
_MAYBE_ROUTING = (
    "the model has experts, and one token that rounding sends to another can do this, if none did in the reruns. "
    "If it is only a few floors, calibrate with more --reruns or on more tokens"
)
_DROPOUT = (
    "the runs draw random numbers, and from step {step} on they may give other ones to a sample. Another dropout mask "
    "is beyond noise and still no bug, so make both runs with --set dropout=false"
)
_PRECISION = (
    "the gradients are off by as much as a lower precision makes them, such as TF32, FP16 or BF16. If only this run "
    "uses one, calibrate it and exchange the two"
)


@dataclass
class NoiseReport(Detail):
    noise: "Noise | None"
    """None where the bits agree."""

    def amend(self, sections: Sections, comparison: Comparison) -> Sections:
        if not (noise := self.noise):
            return sections
        if "First" in sections:
            sections["First"] = [*sections["First"], *_of_first(noise)]
        tally = comparison.tally
        beyond = tally.differing - tally.only_in_run - tally.only_in_reference
        how = f"{tally.tolerated:,} differ within noise, and {beyond or 'none'} beyond it"
        sections["Compared"] = [compared_line(comparison, how)]
        sections["Left out"] = [
            f"{ours:,} records of the run and {theirs:,} of the reference: {what}"
            for (_, what), (ours, theirs) in comparison.coverage.omitted.items()
        ]
        return inserted(sections, "Unstable", _sections_of(noise))

    def as_json(self, comparison: Comparison) -> dict[str, Any]:
        reason = {} if len(comparison.differences) else {"reason": described(comparison)["Compared"][0]}
        return {"noise": _as_json(comparison.verdict, self.noise), **reason}

    def pictures(self) -> dict[str, Any]:
        """The differences are only those beyond noise, so the rest would be drawn as the same."""
        return {"noise": _points(self.noise), "spread": None} if self.noise else {}


@dataclass
class Opinion(Detail):
    """Beside a red bitwise result: what --noise gives, or why it gives no verdict."""

    by_noise: Comparison | str

    @property
    def _noise(self) -> "Noise | None":
        return None if isinstance(self.by_noise, str) else noise_of(self.by_noise)

    def amend(self, sections: Sections, comparison: Comparison) -> Sections:
        if commands := [*sections.get("Next", ())]:
            commands.insert(" explain " in commands[0], f"{compare_command(comparison)} --noise")
        return inserted(sections | {"Next": commands}, "Unstable", {"Noise": self.lines()})

    def as_json(self, comparison: Comparison) -> dict[str, Any]:
        judged = self.by_noise
        return {"noise": _as_json(judged.verdict, self._noise)} if self._noise and not isinstance(judged, str) else {}

    def pictures(self) -> dict[str, Any]:
        return {"noise": _points(self._noise)} if self._noise else {}

    def lines(self) -> list[str]:
        if isinstance(self.by_noise, str):
            return [f"no verdict: {self.by_noise}"]
        if not (noise := self._noise):
            return []
        if noise.first is not None:
            ratio = noise.first["ratio"]
            return [f"beyond noise from {_place(noise.first)}{f' ({_floors(ratio)})' if ratio < math.inf else ''}"]
        line = "within noise" if noise.worst is None else f"within noise (at most {_floors(noise.worst['ratio'])})"
        if noise.sights:
            line += f"; an error of {share(noise.sights[0].typical)} in a typical gradient would have shown"
        return [line if self.by_noise.passed else f"{line}, but a finding makes it red"]


def noise_of(comparison: Comparison) -> "Noise | None":
    return next((detail.noise for detail in comparison.details if isinstance(detail, NoiseReport)), None)


def _as_json(verdict: str, noise: "Noise | None") -> dict[str, Any]:
    """The place is that of the worst row."""
    if not noise:
        keys = "limit", "first", "smallest_visible_error", "sure_to_see", "sights", "last_step", "left_out"
        return {"verdict": verdict, "worst_ratio": 0.0, **_key(None), "steps_left_out": 0, **dict.fromkeys(keys)}
    return {
        "verdict": verdict,
        "worst_ratio": 0.0 if noise.worst is None else float(noise.worst["ratio"]),
        **_key(noise.worst),
        "limit": LIMIT,
        "first": None if noise.first is None else _key(noise.first) | {"ratio": float(noise.first["ratio"])},
        "smallest_visible_error": noise.sights[0].typical if noise.sights else None,
        "sure_to_see": {kind: claim._asdict() for kind, claim in noise.claims.items()},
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


def _of_first(noise: "Noise") -> list[str]:
    row = noise.first
    if row is None or not row["ratio"] < math.inf:
        run, reference = noise.differences[0]
        exact = row is not None and row["kind"] == "input" and bool(run and reference)
        if exact and run and run["norm"] is None and run["value"] is None:
            return ["the samples differ, whatever their order, their padding and their division into calls"]
        return [*distances.of_first(noise.differences), *["it must be exactly the same"] * exact]
    size = row["size"]
    apart, floor = (share(row[key] / size) if size else f"{row[key]:.2g}" for key in ("distance", "floor"))
    return [f"off by {apart}, where rounding moves it by {floor}: {_floors(row['ratio'])}"]


def _sections_of(noise: "Noise") -> Sections:
    worst, first, doubts = noise.worst, noise.first, []
    is_sized = first is not None and first["ratio"] < math.inf
    if is_sized and first is not None and noise.other_draws is not None and noise.other_draws <= first["step"]:
        doubts.append(_DROPOUT.format(step=noise.other_draws))
    if noise.fits_lower_precision:
        doubts.append(_PRECISION)
    if noise.has_experts and (first is None or is_sized):
        doubts.append(_ROUTING if first is None else _MAYBE_ROUTING)
    if first is None and noise.sights and noise.sights[0].typical > _BLUNT:
        doubts.append("the floor is wide, so this rules out only gross errors. Repeat both runs in FP32 if you can")
    lines = []
    if worst is not None and worst["ratio"] < math.inf:
        lines.append(f"{_place(worst)}: {_floors(worst['ratio'])}; the limit is {LIMIT:g}")
    sure = _claim_lines(noise.claims) if first is None else []
    return {"Worst": lines, "Could see": sight_lines(noise.sights), "Sure to see": sure, "Doubt": doubts}


def _claim_lines(claims: Mapping[str, "Claim"]) -> list[str]:
    shares = ", ".join(f"{kind} {share(claim.share)}" for kind, claim in claims.items() if claim.share)
    norms = ", ".join(f"{kind} {claim.norm:.2g}" for kind, claim in claims.items() if claim.norm)
    lines = [f"in any row at any step, an error above this share of it: {shares}"] if shares else []
    return lines + [f"in rows that are nothing but rounding, an error above this norm: {norms}"] * bool(norms)


def sight_lines(sights: Sequence["Sight"]) -> list[str]:
    return [
        f"at step {step}, an error of {share(typical)} in a typical gradient, and of {share(noisiest)} in the "
        f"noisiest ({name})"
        for step, typical, noisiest, name in sights
    ]


def _points(noise: "Noise") -> dict[str, Any] | None:
    """For the HTML page: each tensor's distance and floor, as shares of its norm, at its worst step."""
    rows = noise.rows.query("size > 0 and floor > 0 and 0 < distance < inf").sort_values("ratio", ascending=False)
    rows = rows.drop_duplicates(["kind", "name"]).head(_MOST_POINTS)
    found = [
        [row["floor"] / row["size"], row["distance"] / row["size"], f"{_place(row)}: {_floors(row['ratio'])}"]
        for row in rows.to_dict("records")
    ]
    return {"limit": LIMIT, "points": found} if found else None
