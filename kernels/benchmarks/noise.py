"""How often `compare --noise` is right: harmless changes and bugs, in three models and two dtypes, over ten seeds.

The thresholds were chosen on the seeds from 100 on. Runs that are already in --runs are not made again.
"""

import argparse
import gc
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np

from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError
from accuracy_kit.noise.calibrate import with_floor
from accuracy_kit.noise.report import noise_of
from accuracy_kit.readers.registry import open_one
from accuracy_kit.verdicts import weigh
from noise_trainings import ALL, BUGS, HARMLESS, STEPS, train

DTYPES = ("float32", "bfloat16")
RERUNS = [f"rerun {number}" for number in range(4)]
OTHER_CPU = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_CBWR": "COMPATIBLE"}
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]


class Case(NamedTuple):
    model: str
    dtype: str
    seed: int

    def folder(self, runs: Path, change: str) -> Path:
        return runs / "-".join(map(str, self)) / change


class Outcome(NamedTuple):
    is_red: bool
    worst_ratio: float
    is_loss_off: bool
    """By more than 1%, at any step."""
    smallest_error: float
    steps: int
    """With fewer than all there is no verdict. The report then advises --steps with this number."""


def changes_of(model: str, skipped: list[str]) -> list[str]:
    return [name for name, models in (HARMLESS | BUGS).items() if model in models and name not in skipped]


def launch_of(change: str) -> str:
    return "ranks" if "two ranks" in change else "other cpu" if change == "another instruction set" else "plain"


def record(cases: list[Case], launch: str, options: argparse.Namespace) -> None:
    import torch
    import torch.distributed as dist

    from accuracy_kit.noise.watcher import rounding_noise

    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # TF32 is another precision, and no other rounding of FP32
    if launch == "ranks":
        dist.init_process_group("gloo")
    for case in cases:
        if case.seed == options.first_seed:
            torch.compiler.reset()  # or the compiler would give up after a few models
        for change in ("reference", *RERUNS, *changes_of(case.model, options.skip)):
            out = case.folder(options.runs, change)
            if launch_of(change) == launch and not (out / "losses.json").exists():
                with rounding_noise(RERUNS.index(change)) if change in RERUNS else nullcontext():
                    losses = torch.tensor(train(*case, change, out))
                if launch == "ranks":
                    dist.all_reduce(losses)
                if launch != "ranks" or dist.get_rank() == 0:
                    (out / "losses.json").write_text(json.dumps(losses.tolist()))
                gc.collect()
                gc.freeze()  # the recorder searches all objects, and most are of the imports


def judge(case: Case, runs: Path, skipped: list[str]) -> dict[str, Outcome]:
    def losses(name: str) -> list[float]:
        return json.loads((case.folder(runs, name) / "losses.json").read_text())

    def is_loss_off(change: str) -> bool:
        return not np.allclose(losses(change), losses("reference"), rtol=0.01, atol=0)

    changes = changes_of(case.model, skipped)
    reference, *reruns = (open_one(case.folder(runs, name)) for name in ("reference", *RERUNS))
    try:
        reference, outcomes = with_floor(reference, reruns), {}
    except IncomparableError:
        return {change: Outcome(False, np.nan, is_loss_off(change), np.nan, 0) for change in changes}
    for change in changes:
        result = weigh(open_one(case.folder(runs, change)), reference, Scope(noise=True))
        noise, steps = noise_of(result), result.steps
        if not result.is_red and not result.passed:
            steps = noise.last_step if noise.wide_steps else 0
        outcomes[change] = Outcome(
            result.is_red,
            noise.worst["ratio"] if noise and noise.worst is not None else 0.0,
            is_loss_off(change),
            noise.sights[0].typical if noise and noise.sights else np.nan,
            steps,
        )
    return outcomes


def table(cases: list[Case], judged: list[dict[str, Outcome]]) -> Iterator[str]:
    found: dict[tuple[str, str], list[Outcome]] = defaultdict(list)
    for case, outcomes in zip(cases, judged, strict=True):
        for change, outcome in outcomes.items():
            for row in (change, "All harmless" if change in HARMLESS else "All bugs", case.model):
                found[row, case.dtype].append(outcome)
    for title, rows, pick in (("Harmless change", [*HARMLESS, "All harmless"], max), ("Bug", [*BUGS, "All bugs"], min)):
        floors = f"{'Most' if pick is max else 'Fewest'} floors"
        columns = [title, "Runs"]
        for dtype in ("FP32", "BF16"):
            columns += [f"{dtype}: red", "Passed", "No verdict", floors]
        columns += ["1% loss, FP32", "BF16"]
        yield f"\n| {' | '.join(columns)} |"
        yield "|---" * len(columns) + "|"
        for row in (row for row in rows if (row, DTYPES[0]) in found):
            sides = [found[row, dtype] for dtype in DTYPES]
            cells = [row, len(sides[0])]
            for side in sides:
                ratio = pick((item.worst_ratio for item in side if item.steps), default=np.nan)
                red, unjudged = sum(item.is_red for item in side), sum(item.steps < STEPS for item in side)
                cells += [red, len(side) - red - unjudged, unjudged, f"{ratio:.1f}" if ratio < 100 else f"{ratio:,.0f}"]
            cells += [sum(item.is_loss_off for item in side) for side in sides]
            yield f"| {' | '.join(map(str, cells))} |"
    yield ""
    for model, dtype in itertools.product(ALL, DTYPES):
        errors, steps = ([getattr(item, key) for item in found[model, dtype]] for key in ("smallest_error", "steps"))
        extent = (
            f"in {min(steps)} to {max(steps)} steps; no verdict in {len(steps) - steps.count(STEPS)} of {len(steps)}"
        )
        yield f"{model}, {dtype}: sees {np.nanmedian(errors):.2g} of a gradient, {extent}"


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--runs", type=Path, help="a folder to keep the runs in")
    parser.add_argument("--skip", action="append", default=[] if torch.cuda.is_available() else ["GPU"])
    parser.add_argument("--record", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    cases = [Case(*case) for case in itertools.product(ALL, DTYPES, seeds)]
    if options.record:
        launch, dtype = options.record
        record([case for case in cases if dtype in (case.dtype, "both")], launch, options)
        return
    with tempfile.TemporaryDirectory() as scratch:
        runs = options.runs or Path(scratch)
        again = [__file__, *sys.argv[1:], "--runs", str(runs), "--record"]
        for launch, variables in (("plain", {}), ("other cpu", OTHER_CPU)):
            workers = [
                subprocess.Popen([sys.executable, *again, launch, dtype], env=os.environ | variables)
                for dtype in DTYPES
            ]
            if any([worker.wait() for worker in workers]):  # noqa: C419 - all are awaited
                sys.exit("a training failed")
        subprocess.run([sys.executable, *TORCHRUN, *again, "ranks", "both"], check=True)
        with ProcessPoolExecutor(2) as pool:
            judged = list(pool.map(judge, cases, itertools.repeat(runs), itertools.repeat(options.skip)))
    print("\n".join(table(cases, judged)))


if __name__ == "__main__":
    main()
