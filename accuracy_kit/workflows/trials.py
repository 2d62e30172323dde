"""Run a profile in fresh processes: as it is, with other settings or variables, or at another revision.

A trial changes none of the user's files: what it writes outside its own folder goes to a layer that is discarded.
"""

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from accuracy_kit.errors import ProfileError, TrainingError, output_of
from accuracy_kit.launch import guard
from accuracy_kit.launch.processes import module_command, run_child
from accuracy_kit.launch.protocol import TREE_VARIABLE
from accuracy_kit.profile import files, loading
from accuracy_kit.profile.settings import CommandProfile, Profile
from accuracy_kit.records import secrets, store
from accuracy_kit.records.schema import Record
from accuracy_kit.workflows.leftovers import Leftovers
from accuracy_kit.workflows.revisions import LOCATING_VARIABLES, Tree
from accuracy_kit.workflows.run import Request, prepare

Say = Callable[[str], None]


@dataclass(frozen=True)
class Trial:
    file: Path | None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    device: str = "cpu"
    inject: str | None = None
    variables: Mapping[str, str | None] = field(default_factory=dict)
    tree: Tree | None = None
    layer: guard.Layer | None = None
    """Set for trials that must see each other's files. Any other has a layer of its own."""
    leftovers: Leftovers | None = field(default=None, compare=False)
    interpreter: str = sys.executable
    """The launcher's, which is also that of the reference training."""

    @property
    def has_its_command(self) -> bool:
        return secrets.is_whole(self.overrides.get("command", ()))

    def with_settings(self, **overrides: Any) -> "Trial":
        return replace(self, overrides={**self.overrides, **overrides})

    def until(self, step: int) -> "Trial":
        """A command that is stopped early has no checkpoint."""
        return self.with_settings(steps=step, **({"checkpoint": ""} if "command" in self.overrides else {}))

    def checked(self) -> tuple[str, Profile | CommandProfile]:
        """Its name and settings. Bad input shows here, before anything runs."""
        device: Any = self.device
        launch = prepare(Request(str(self.file) if self.file else None, self.overrides, None, device, self.inject))
        return launch.name, launch.profile

    def say_limits(self, say: Say) -> None:
        if (limits := guard.limits()) and isinstance(self.checked()[1], CommandProfile):
            say(limits)

    def varied(self, assignments: list[str]) -> "Trial":
        """By profile keys, `device`, and variables written as NAME or env.NAME."""
        trial = self
        for assignment in assignments:
            key, equals, value = assignment.partition("=")
            if equals and (name := re.fullmatch(r"env\.(\w+)|([A-Z_][A-Z\d_]*)", key)):
                trial = replace(trial, variables={**trial.variables, name[1] or name[2]: value})
            elif key == "device":
                if value not in ("cpu", "cuda"):
                    raise ProfileError(f"--vary {assignment}: there is no such device. Choose cpu or cuda.")
                trial = replace(trial, device=value)
            else:
                trial = trial.with_settings(**loading.parse_overrides([assignment], "--vary"))
        return trial

    def run(self, out: Path) -> Record:
        overrides, file, folder, variables = dict(self.overrides), self.file, Path.cwd(), dict(self.variables)
        paths = variables.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(files.STARTUP), paths]))
        if tree := self.tree:
            folder = tree.path / folder.resolve().relative_to(tree.repository)
            folder.mkdir(parents=True, exist_ok=True)
            file = file and tree.moved(file)
            if command := overrides.get("command") or (file and getattr(loading.load(file, {}), "command", None)):
                overrides["command"] = [tree.moved_word(word, index, folder) for index, word in enumerate(command)]
            variables |= dict.fromkeys(LOCATING_VARIABLES) | {"PWD": str(folder)}
            variables[TREE_VARIABLE] = json.dumps([str(tree.repository), str(tree.path)])
        last = [str(file.absolute())] if file else ["--", *overrides.pop("command")]
        flags = ["--out", str(out.absolute()), "--format", "json", "--device", self.device]
        flags += ["--inject", self.inject] if self.inject else []
        flags += [f"--set={key}={json.dumps(value, ensure_ascii=False)}" for key, value in overrides.items()]
        command = [self.interpreter, *module_command("accuracy_kit")[1:], "run", *flags, *last]
        # The launcher is in the layer too, so that it finds the checkpoint that the command saved.
        with contextlib.nullcontext(self.layer) if self.layer else guard.layer() as layer:
            out.mkdir(parents=True, exist_ok=True)
            command, plan = layer.around(command, out, self.leftovers.span if self.leftovers else None)
            status, printed, errors = run_child(command, folder, {**variables, **plan})
            if self.leftovers:
                self.leftovers.read += layer.files_read()
        with contextlib.suppress(OSError):
            out.rmdir()  # only if the run was refused
        has_finding = status == 1 and printed.startswith("{")  # the comparison will show it
        if status and not has_finding:
            raise _failure(status, printed, errors)
        return store.read(out / store.FILE_NAME)


def _failure(status: int, printed: str, errors: str) -> TrainingError:
    """A launcher gives its reason as JSON. On stderr, the script's output follows that reason."""
    try:
        reason = json.loads(printed)["reason"]
    except (ValueError, KeyError, TypeError):
        return TrainingError(f"{sys.executable} -m accuracy_kit exited with status {status}", output=errors[-1000:])
    said = f"\n{errors}".partition("\nerror: ")[2].rstrip().split("\n")
    return TrainingError(reason, output="\n".join(said[reason.count("\n") + 1 :]))


def last_words(error: Exception) -> str:
    """For the terminal alone: a failed command's own last line says the most."""
    return output_of(error).rpartition("\n")[2].strip() or gist(error)


def gist(error: Exception) -> str:
    return str(error).partition("\n")[0]
