"""How many silent bugs from public trackers a tool finds, and how often it blames their correct forms."""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType

import score_audit
import score_plain
import score_traincheck
from launching import Launcher, Score

from catalogue import HERE, SETS, BenchmarkError, Case, cases, right_codes

TOOLS = {"audit": score_audit, "traincheck": score_traincheck, "plain": score_plain}


@contextmanager
def warm_starts() -> Iterator[None]:
    """Start programs as the tests do, with the variables that tests/conftest.py explains."""
    sys.path.append(str(HERE.parents[2] / "tests"))
    import warm

    os.environ.setdefault(
        "TORCHINDUCTOR_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"torchinductor_{os.getuid()}")
    )
    os.environ["ACCURACY_KIT_GUARD"] = "python"
    with warm.serving():
        os.environ.update(warm.environment())
        yield


def score_all(tool: ModuleType, chosen: list[Case], out: Path, jobs: int, seconds: float) -> dict[Case, Score]:
    def timed(case: Case) -> tuple[Score, float]:
        (out / case.name).mkdir()
        start = time.monotonic()
        return tool.score(Launcher(case, out / case.name, seconds)), time.monotonic() - start

    row = "{:30} {:5} {:21} {:11} {:>7}  {}".format
    print(row("Case", "Set", "With --bug", "Without", "Seconds", "Detail"), flush=True)
    scores = {}
    with ThreadPoolExecutor(jobs) as pool:
        for case, (score, took) in zip(chosen, pool.map(timed, chosen), strict=True):
            print(row(case.name, case.set, score.faulty, score.correct, round(took), score.detail), flush=True)
            scores[case] = score
    return scores


def print_totals(tool: ModuleType, scores: dict[Case, Score]) -> None:
    for name in SETS:
        if members := [score for case, score in scores.items() if case.set == name]:
            faulty, correct = Counter(score.faulty for score in members), Counter(score.correct for score in members)
            print(f"\n{name}: {len(members)} in all")
            print("  with --bug:", ", ".join(f"{result} {faulty[result]}" for result in tool.FAULTY))
            print("  without:   ", ", ".join(f"{result} {correct[result]}" for result in tool.CORRECT))


def benchmark(options: argparse.Namespace) -> None:
    chosen, tool = cases(options.cases), TOOLS[options.tool]
    if options.list:
        for case in chosen:
            print(f"{case.name} ({case.set}, {case.release or 'imitated'})\n  {case.cause}\n  {case.source}")
        return
    if tool is score_audit and (unlisted := {case.name for case in chosen} - right_codes().keys()):
        raise BenchmarkError(f"codes.toml lacks {', '.join(sorted(unlisted))}. Add the codes before seeing a result")
    if tool is score_traincheck and options.warm:
        raise BenchmarkError("TrainCheck has to start before torch is loaded. Leave out --warm")
    if options.jobs < 1:
        raise BenchmarkError(f"--jobs {options.jobs} would run nothing. Give 1 or more")
    out = Path(tempfile.mkdtemp(prefix=f"silent-bugs-{options.tool}-"))
    print(f"Reports and logs go to {out}\n")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every start would compile the pinned packages again
    with warm_starts() if options.warm else nullcontext():
        print_totals(tool, score_all(tool, chosen, out, options.jobs, options.timeout))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="names of cases, or the sets known and blind (default: all)")
    parser.add_argument("--tool", choices=TOOLS, default="audit", help="plain only runs the scripts")
    parser.add_argument("--jobs", type=int, default=1, help="how many cases run at once")
    parser.add_argument("--warm", action="store_true", help="fork programs from a server that has loaded torch")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for each command")
    parser.add_argument("--list", action="store_true", help="show the cases' causes and sources, and run nothing")
    try:
        benchmark(parser.parse_args())
    except BenchmarkError as error:
        parser.exit(2, f"error: {error}\n")
