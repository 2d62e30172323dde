"""Every command in the README and the docs runs as it is written. One that should go red says "diverges"."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import sweeps
import warm
from program import ROOT, SMOKE_BASELINE
from project import NUDGED, Project

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These tests themselves, GitHub's client, and the shell's own state.
NOT_RUN = ("pytest", "gh ", "source ")
# The commands of the other pages are like the README's, or like those that other tests run.
ALWAYS_RUN = ("README.md", "ci.md", "finding-a-cause.md", "checkpoints.md", "own-components.md")


def commands_of(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    lines = (line.removeprefix("python3 bootstrap.py ") for block in blocks for line in block.splitlines())
    return [line for line in lines if not line.startswith(NOT_RUN)]


def folder_for(page, folder):
    """With the files that the page speaks of."""
    if page.name == "finding-a-cause.md":
        project = Project(folder, sys.executable)
        (project.root / "build.sh").touch(0o755)
        project.git("tag", "v1.2", project.commit("A build script"))
        project.commit("The culprit", NUDGED)
        project.commit("Harmless")
        return project.root
    shutil.copytree(ROOT / "examples", folder / "examples")
    shutil.copytree(ROOT / "tests" / "silent_bugs", folder / "tests" / "silent_bugs")
    shutil.copy(ROOT / "examples" / "own_kernel" / "my_combine.py", folder)
    shutil.copy(ROOT / "examples" / "plain_loop.py", folder / "train.py")
    (folder / "runs" / "ci" / "smoke").mkdir(parents=True)
    shutil.copy(SMOKE_BASELINE, folder / "runs" / "ci" / "smoke" / "records.parquet")
    (folder / "new").mkdir()
    save_file({"weight": torch.ones(2)}, folder / "new" / "model.safetensors")
    torch.save({"weight": torch.ones(2)}, folder / "old.pt")
    return folder


def pages_with_commands():
    pages = list(filter(commands_of, PAGES))
    default = [page for page in pages if page.name in ALWAYS_RUN]
    return sweeps.cases(default, [page for page in pages if page not in default])


@pytest.mark.parametrize("page", pages_with_commands(), ids=lambda page: page.name)
def test_the_commands_run(page, tmp_path):
    folder, printed = folder_for(page, tmp_path), ""
    paths = {"PATH": str(Path(sys.executable).parent), "PYTHONPATH": str(folder / "src")}
    env = warm.environment(
        {name: os.pathsep.join(filter(None, [path, os.environ.get(name)])) for name, path in paths.items()}
    )
    for command in commands_of(page):
        result = subprocess.run(command, shell=True, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
        assert result.returncode == ("diverges" in command), f"{command}\n{result.stdout}{result.stderr}"
        if step := re.search(r"diverges at (step \d+)", command):
            assert re.search(f"First +{step[1]},", result.stdout)
        printed += result.stdout
    for shown in re.findall(r"```\nDIVERGED.*?\n(.*?)```", page.read_text(), re.DOTALL):
        assert set(shown.split()) <= set(printed.split())
    if page.name == "finding-a-cause.md":
        assert len(re.findall(r"FOUND  \w{40} The culprit|is the first .?bad.? commit(?s:.*)The culprit", printed)) == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
