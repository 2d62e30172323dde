"""Measure how far rounding alone moves each row of a run, and keep that with the run."""

import dataclasses
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from accuracy_kit import checkpoints
from accuracy_kit.compare import preconditions
from accuracy_kit.compare.coverage import Coverage
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError, RecordError, TrainingError
from accuracy_kit.launch.protocol import NOISE_VARIABLE
from accuracy_kit.noise import floors, judging, sight
from accuracy_kit.noise.distances import LIMIT
from accuracy_kit.records import local_commands, store, token_steps
from accuracy_kit.records.kinds import OUTCOMES
from accuracy_kit.records.schema import Record
from accuracy_kit.workflows import own_commands, replay
from accuracy_kit.workflows.leftovers import Leftovers
from accuracy_kit.workflows.trials import Say, Trial

_LATER_LIMIT = 10 * LIMIT
"""After the first step, a near tie may have sent the run another way than all of a few reruns."""
_LASTING = ("input", "lr", "grad", "weight", "buffer", *OUTCOMES)
RERUNS = 4


def calibrate(run: Record, count: int, profile: str | None, ask: Callable[[dict[str, Any]], None], say: Say) -> Record:
    """The run's file is replaced only once all reruns have gone well."""
    _require_run(run)
    trial = replay.trial_of(run, replay.profile_of(run, profile), run)
    replay.require_command(trial, run)
    if (foreign := replay.foreign_code(trial)) and not own_commands.is_own(run):
        ask(foreign)
    # A run from before this key would take it from today's profile, and floors need the values that the run has.
    trial = trial.with_settings(**{token_steps.KEY: token_steps.choice_of(run.metadata)})
    trial.say_limits(say)
    leftovers = Leftovers(run)
    with leftovers.blamed():
        calibrated = with_floor(run, [*noisy_reruns(run, dataclasses.replace(trial, leftovers=leftovers), count, say)])
    local_commands.move_out_of(run)
    store.write(calibrated)
    return calibrated


def noisy_reruns(run: Record, trial: Trial, count: int, say: Say) -> Iterator[Record]:
    """Each is made when it is asked for."""
    for number in range(count):
        say(f"rerun {number + 1} of {count}")
        noisy = dataclasses.replace(trial, variables={**trial.variables, NOISE_VARIABLE: str(number)})
        with tempfile.TemporaryDirectory(prefix="calibrate-", dir=run.path.parent) as folder:
            try:
                rerun = noisy.run(Path(folder, str(number)))
            except TrainingError as error:
                reason = str(error).partition(f"\n{Path(folder).absolute()}")[0]
                raise TrainingError(f"rerun {number + 1} failed, so {run.path} has no new floor: {reason}") from None
        yield rerun


def _require_run(run: Record) -> None:
    preconditions.require_whole(run)
    if run.metadata.source == "baseline":
        raise RecordError(f"{run.path} is a baseline, which only `bless` writes. Calibrate a run, and then bless that.")
    if run.metadata.is_run:
        if not run.path.is_file():
            raise RecordError(f"{run.path} is no file that could keep a floor. Unpack the run, or make it again.")
        judging.require_sketches(run)


def with_floor(run: Record, reruns: Sequence[Record]) -> Record:
    """A change since the run was made would pass for rounding. So the run must lie within the reruns' own spread."""
    spread = floors.measured(reruns[0], reruns[1:])
    gradients = spread.of_kind("grad", columns=["step", "floor"]).to_pandas()
    if not (gradients["floor"] > 0).any():
        raise IncomparableError(
            f"the noise moved no gradient of {run.path}. It enters at the outputs of modules that hold weights, and "
            "the training calls none. Compute through `torch.nn.Module`s, or compare with --rtol."
        )
    step = int(gradients["step"].min())
    calibrated = floors.measured(run, reruns)
    row = _first_unrepeated(run, spread, step)
    # Reruns with opposite noise are twice as far from each other as from the run, so their spread alone may be wide.
    is_too_wide, is_scattered = (sight.last_steady_step(floors.widened(side)) < step for side in (calibrated, spread))
    if is_too_wide and (is_scattered or row is None):
        raise IncomparableError(
            f"already at step {step}, the reruns of {run.path} are so far apart that their floor would admit a gross "
            "error. Check with `verify --repeat` that the training is seeded. If it is, train in a "
            "wider dtype or on more data in each step."
        )
    if row is not None:
        raise IncomparableError(
            f"the reruns do not repeat {run.path}: they are beyond their own noise at step {row['step']}, "
            f"{row['kind']}, {row['name']}. Calibrate with the code and data that the run was made with."
        )
    return calibrated


def _first_unrepeated(run: Record, spread: Record, first_step: int) -> pd.Series | None:
    scope = Scope(steps=min(run.metadata.steps, spread.metadata.steps))
    rows = judging.judge(run, spread, scope, Coverage(), checkpoints.align).rows
    # Opposite noise has the same square. Where a gradient is nothing else, two reruns agree in Adam's second moment.
    all_noise = rows.loc[(rows["kind"] == "grad") & (rows["floor"] > rows["size"]), "name"]
    is_moot = (rows["kind"] == "optimizer") & rows["name"].str.rsplit(".", n=1).str[0].isin(all_noise)
    is_early = (rows["step"] <= first_step) & (rows["ratio"] > LIMIT) & ~is_moot
    is_far = rows["kind"].isin(_LASTING) & rows["ratio"].between(_LATER_LIMIT, math.inf, inclusive="neither")
    found = rows[is_early | is_far]
    return found.iloc[0] if len(found) else None
