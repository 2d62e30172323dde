"""A user's repository: a package under src/, a script and a profile."""

import os
import subprocess

MODEL = """\
import torch

SCALE = 1.0


class Gate(torch.nn.Module):
    def forward(self, x):
        return x.sigmoid() * SCALE


def build():
    return torch.nn.Sequential(torch.nn.Linear(24, 200), Gate(), torch.nn.Dropout(0.1), torch.nn.Linear(200, 4))
"""
NUDGED = MODEL.replace("SCALE = 1.0", "SCALE = 1.0 + 2**-23")
# Without the collector, each cold launch takes a fifth less.
SCRIPT = """\
import gc; gc.disable()
import os
import sys

import torch
from mymodel import build

model = build()
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3)
data, position, own = torch.rand(8, 6, 24), 0, torch.Generator()
if os.environ.get("UNSEEDED"):
    own.seed()
if sys.argv[1:2] == ["load"]:
    saved = torch.load(sys.argv[2])
    restore = {
        "model": model.load_state_dict,
        "optimizer": lambda state: optimizer.state.update(zip(model.parameters(), state)),
        "schedule": schedule.load_state_dict,
        "generator": torch.set_rng_state,
        "own": own.set_state,
        "position": lambda state: globals().update(position=state),
    }
    optimizer.param_groups[0]["lr"] = saved["lr"]
    for part in restore.keys() - {os.environ.get("FORGET")}:
        restore[part](saved[part])
for position in range(position + 1, 8):
    loss = torch.nn.functional.cross_entropy(model(data[position]), torch.arange(6) % 4)
    (loss * torch.rand((), generator=own)).backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    if sys.argv[1:2] == ["save"]:
        state = {"model": model.state_dict(), "optimizer": list(optimizer.state.values()), "position": position}
        state |= {"schedule": schedule.state_dict(), "lr": optimizer.param_groups[0]["lr"], "own": own.get_state()}
        torch.save(state | {"generator": torch.get_rng_state()}, sys.argv[2])
"""
PROFILE = """\
command = ["{python}", "train.py"]
steps = 5

[resume]
save = ["{python}", "train.py", "save", "{{checkpoint}}"]
load = ["{python}", "train.py", "load", "{{checkpoint}}"]
"""


class Project:
    def __init__(self, folder, python):
        self.root = folder / "project"
        (self.root / "src" / "mymodel").mkdir(parents=True)
        self.git("init", "--initial-branch=main")
        (self.root / "train.py").write_text(SCRIPT)
        (self.root / "train.toml").write_text(PROFILE.format(python=python))
        (self.root / ".gitignore").write_text("__pycache__/\n")
        self.first = self.commit("The start", MODEL)

    def git(self, *arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=", *arguments]
        return subprocess.run(command, cwd=self.root, check=True, capture_output=True, text=True).stdout.strip()

    def write(self, model):
        (self.root / "src" / "mymodel" / "__init__.py").write_text(model)

    def commit(self, subject, model=None):
        if model:
            self.write(model)
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message", subject)
        return self.git("rev-parse", "HEAD")

    def state(self):
        listings = (["status", "--porcelain", "--branch"], ["worktree", "list"], ["for-each-ref"], ["diff", "--cached"])
        return [self.git(*listing) for listing in listings]

    @property
    def env(self):
        """The package is on the path, as with an editable install."""
        return {"PYTHONPATH": os.pathsep.join(filter(None, [str(self.root / "src"), os.environ.get("PYTHONPATH")]))}

    @property
    def options(self):
        return {"cwd": self.root, "env": self.env}
