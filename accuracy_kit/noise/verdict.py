"""What a comparison needs of this feature. pandas is slow to load, so the judging is imported only when asked for."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from accuracy_kit.compare.alignment import Align, Aligned, covered, narrowed
from accuracy_kit.compare.compare import Judgement
from accuracy_kit.compare.coverage import Coverage
from accuracy_kit.compare.result import Finding, Tally
from accuracy_kit.compare.scope import Scope
from accuracy_kit.noise.regrouping import has_same_samples
from accuracy_kit.noise.report import NoiseReport
from accuracy_kit.records.schema import FORMAT_VERSION, Record

if TYPE_CHECKING:
    from accuracy_kit.noise.judging import Noise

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
        noise = self.measure(run, reference, scope, coverage)
        beyond = noise.differences
        tally = Tally(
            tally.steps,
            beyond.paired,
            len(beyond),
            beyond.only_in_run,
            beyond.only_in_reference,
            len(noise.rows) - len(beyond),
            tally.left_out_of_run + sum(noise.left_out[0].values()),
            tally.left_out_of_reference + sum(noise.left_out[1].values()),
            tally.ignored,
        )
        return Judgement(beyond, tally, NoiseReport(noise))

    def measure(self, run: Record, reference: Record, scope: Scope, coverage: Coverage) -> "Noise":
        """`coverage` gets what is left out, or in doubt, beyond what the bitwise comparison has told it."""
        from accuracy_kit.noise import judging

        unbounded = dataclasses.replace(scope, only=(), steps=None, from_step=None)
        whole = covered(run, reference, unbounded, Coverage(), self.align)
        return judging.judge(*whole.sides, coverage, lambda side: narrowed(side, scope, whole))


def same_samples(causes: Sequence[Finding], aligned: Aligned) -> str | None:
    """Where other inputs are blamed, they may hold the same samples."""
    steps = [cause.step for cause in causes if cause.code == "input-differs"]
    is_pooled_alike = all(side.metadata.made_in_format == FORMAT_VERSION for side in aligned.sides)
    if steps and is_pooled_alike and has_same_samples(*aligned.sides, steps[0]):
        return _SAME_SAMPLES.format(step=steps[0])
    return None
