"""Scores `audit`, which sees each form alone."""

import json
import sys

from launching import Launcher, Score

from catalogue import right_codes

FAULTY = ("named", "red for another cause", "no verdict", "missed")
CORRECT = ("silent", "false alarm", "no verdict")


def score(launcher: Launcher) -> Score:
    status, codes, on_faulty = _audit(launcher, bug=True)
    if status == 1 and codes & set(right_codes()[launcher.case.name]):
        faulty = "named"
    else:
        faulty = {0: "missed", 1: "red for another cause"}.get(status, "no verdict")
    status, _, on_correct = _audit(launcher, bug=False)
    correct = {0: "silent", 1: "false alarm"}.get(status, "no verdict")
    return Score(faulty, correct, on_faulty + (f" | correct form: {on_correct}" if on_correct else ""))


def _audit(launcher: Launcher, bug: bool) -> tuple[int, set[str], str]:
    """The exit status, the codes of the findings, and those and any failure in words."""
    name = "faulty" if bug else "correct"
    audit = [sys.executable, "-m", "accuracy_kit", "audit", "--format", "json", "--"]
    status = launcher.run(name, [*audit, *launcher.case.command(bug)])
    try:
        report = json.loads((launcher.folder / f"{name}.out").read_text())
        codes = {finding["code"] for finding in report["findings"]}
        unable = [entry["name"] for entry in report["experiments"] if entry["result"] == "unable"]
    except (ValueError, KeyError):  # a crash exits 1 too, and must not count as red
        return 2, set(), launcher.failure(name, status)
    words = ", ".join([*sorted(codes), *(f"unable: {experiment}" for experiment in unable)])
    return 2 if status is None else status, codes, words or (launcher.failure(name, status) if status != 0 else "")
