"""Scores TrainCheck as its tutorial runs it: invariants from a correct run are checked on a full trace of another.

Its reference is the case's own correct form, which is the closest that a user could have.
"""

import json
import re
import shlex
import shutil
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

from launching import Launcher, Score

FAULTY = ("detected", "no verdict", "missed")
CORRECT = ("silent", "false alarm", "no verdict")
PACKAGES = (
    "astor==0.8.1",
    "orjson==3.13.0",
    "polars==2.2.0",
    "polars-runtime-32==2.2.0",
    "traincheck==0.2.0",
    "watchdog==7.1.1",
)
# Its default comes first. The others are for models that this one cannot wrap, and the last traces calls alone.
_TRACKERS = ("proxy", "subclass", "sampler", None)


class _StepError(Exception):
    """One of TrainCheck's commands failed."""


def score(launcher: Launcher) -> Score:
    try:
        launcher, tracker = _trace_reference(launcher)
        disabled = _infer(launcher)
        for run in ("correct", "faulty"):
            _trace(launcher, run, tracker)
        result = _check(launcher)
    except _StepError as error:
        return Score("no verdict", "no verdict", str(error))
    crashed = f"; crashed and left out: {', '.join(disabled)}" if disabled else ""
    return result._replace(detail=f"{result.detail}; tracker: {tracker}{crashed}")


def _trace_reference(launcher: Launcher) -> tuple[Launcher, str | None]:
    """With the first tracker that works, in a folder of its own."""
    for tracker in _TRACKERS:
        attempt = launcher._replace(folder=launcher.folder / str(tracker))
        attempt.folder.mkdir()
        with suppress(_StepError):
            _trace(attempt, "reference", tracker)
            return attempt, tracker
    raise _StepError("no tracker could trace the correct form")


def _trace(launcher: Launcher, run: str, tracker: str | None) -> None:
    # TrainCheck writes beside the script, so it gets a copy. It also replaces PYTHONPATH, so a shell script sets that.
    script = Path("train.py")
    shutil.copy(launcher.case.script, launcher.folder / script)
    command = shlex.join(launcher.case._replace(script=script).command(bug=run == "faulty"))
    (launcher.folder / f"{run}.sh").write_text(f"PYTHONPATH={shlex.quote(launcher.python_path(PACKAGES))} {command}\n")
    arguments = ["--pyscript", str(script), "--shscript", f"{run}.sh", "--output-dir", run]
    if tracker:
        arguments += ["--models-to-track", "model", "--model-tracker-style", tracker]
    if "torch.compile(" in launcher.case.script.read_text():
        arguments.append("--use-torch-compile")
    _call(launcher, run, "collect_trace", *arguments)


def _infer(launcher: Launcher) -> list[str]:
    """The relations that had to be left out. Some crash on a call that raised, as recomputation's early stop does."""
    disabled: list[str] = []
    while True:
        leaving_out = ["--disable-relation", *disabled] if disabled else []
        try:
            _call(launcher, "infer", "infer_engine", "-f", "reference", "-o", "invariants.json", *leaving_out)
            return disabled
        except _StepError:
            if not (crashed := _relations_in_traceback(launcher.folder / "infer.err") - set(disabled)):
                raise
            disabled += sorted(crashed)


def _relations_in_traceback(log: Path) -> set[str]:
    files = set(re.findall(r'File "(.*/traincheck/invariant/\w+\.py)"', log.read_text()))
    return {name for file in files for name in re.findall(r"^class (\w+)\(Relation\)", Path(file).read_text(), re.M)}


def _check(launcher: Launcher) -> Score:
    _call(launcher, "check", "checker", "-f", "correct", "faulty", "-i", "invariants.json", "-o", "results")
    faulty, correct = (_violated(launcher.folder / "results" / run / "failed.log") for run in ("faulty", "correct"))
    new = Counter(json.loads(invariant)["relation"] for invariant in faulty - correct)
    total = len((launcher.folder / "invariants.json").read_text().splitlines())
    kinds = "".join(f", {count} {relation}" for relation, count in new.most_common())
    detail = f"of {total} invariants, the correct form violates {len(correct)}, and only the faulty one {new.total()}"
    return Score("detected" if new else "missed", "false alarm" if correct else "silent", detail + kinds)


def _violated(log: Path) -> set[str]:
    """The log is a row of indented JSON objects."""
    results = json.loads("[" + log.read_text().replace("\n}\n{", "\n},\n{") + "]")
    return {json.dumps(result["invariant"], sort_keys=True) for result in results}


def _call(launcher: Launcher, name: str, module: str, *arguments: str) -> None:
    if (status := launcher.run(name, [sys.executable, "-m", f"traincheck.{module}", *arguments], PACKAGES)) != 0:
        raise _StepError(launcher.failure(name, status))
