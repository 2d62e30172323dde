"""Runs both forms with no tool watching, which shows that a case works and that its bug is silent."""

from launching import Launcher, Score

FAULTY = CORRECT = ("ran", "failed")


def score(launcher: Launcher) -> Score:
    forms = {"faulty": True, "correct": False}
    statuses = {name: launcher.run(name, launcher.case.command(bug)) for name, bug in forms.items()}
    faulty, correct = ("ran" if status == 0 else "failed" for status in statuses.values())
    return Score(faulty, correct, ", ".join(launcher.failure(*entry) for entry in statuses.items() if entry[1] != 0))
