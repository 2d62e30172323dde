"""What a comparison needs of this feature. pandas is slow to load, so the judging is imported only when asked for."""

from collections.abc import Sequence
from dataclasses import dataclass

from accuracy_kit.compare.alignment import Align, Aligned
from accuracy_kit.compare.compare import Judgement
from accuracy_kit.compare.coverage import Coverage
from accuracy_kit.compare.result import Finding, Tally
from accuracy_kit.compare.scope import Scope
from accuracy_kit.noise.regrouping import has_same_samples
from accuracy_kit.noise.report import NoiseReport
from accuracy_kit.records.schema import FORMAT_VERSION, Record

_SAME_SAMPLES = (
    "step {step} has the same samples in both runs, divided or padded otherwise, which changes the rounding. "
    "To see whether it changes more, use --noise"
)


@dataclass
class NoiseJudge:
    align: Align
    verdict: str = "within_noise"

    def require(self, run: Record, reference: Record) -> None:
        from accuracy_kit.noise import judging

        judging.require_floor(run, reference)

    def __call__(self, run: Record, reference: Record, scope: Scope, coverage: Coverage, tally: Tally) -> Judgement:
        from accuracy_kit.noise import judging

        noise = judging.judge(run, reference, scope, coverage, self.align)
        beyond = noise.differences
        tally = Tally(
            tally.steps,
            beyond.paired,
            len(beyond),
            beyond.lone[0],
            beyond.lone[1],
            len(noise.rows) - len(beyond),
            tally.left_out_of_run + sum(noise.left_out[0].values()),
            tally.left_out_of_reference + sum(noise.left_out[1].values()),
            tally.ignored,
        )
        return beyond, tally, NoiseReport(noise)


def same_samples(causes: Sequence[Finding], aligned: Aligned) -> str | None:
    """Where other inputs are blamed, they may hold the same samples."""
    steps = [cause.step for cause in causes if cause.code == "input-differs"]
    is_pooled_alike = all(side.metadata.made_in_format == FORMAT_VERSION for side in aligned.sides)
    if steps and is_pooled_alike and has_same_samples(*aligned.sides, steps[0]):
        return _SAME_SAMPLES.format(step=steps[0])
    return None
