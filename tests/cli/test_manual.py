"""The manual's commands run as they are written, and print what it shows. One that should fail says so."""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import accuracy_kit
import sweeps
import warm
from program import ROOT, SMOKE_BASELINE
from project import NUDGED, Project

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
# These tests themselves, installing, GitHub's client, and the shell's own state.
NOT_RUN = ("pytest", "pip ", "gh ", "source ")
# The commands of the other pages are like these, or like those that other tests run.
ALWAYS_RUN = ("README.md", "tutorial.md", "checkpoints.md")
AUTHOR = {f"GIT_{role}_{key}": "test" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}


def blocks_of(page):
    """Each block's language, the file that it is to be saved as, and its content."""
    return re.findall(r"^```(\w*)(?: file=(\S+))?\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands_in(block):
    lines = (line.removeprefix("python3 bootstrap.py ") for line in block.splitlines())
    return [line for line in lines if not line.startswith(NOT_RUN)]


def commands_of(page):
    return [command for language, _, block in blocks_of(page) if language == "sh" for command in commands_in(block)]


def is_shown_in(block, printed):
    """Whether its lines come in that order. Spacing is free, and `...` stands for anything."""
    lines = iter(" ".join(line.split()) for line in printed.splitlines())
    patterns = [".*".join(map(re.escape, " ".join(line.split()).split("..."))) for line in block.splitlines() if line]
    return all(any(re.fullmatch(pattern, line) for line in lines) for pattern in patterns)


def output_of(command, folder, env):
    result = subprocess.run(command, shell=True, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    stated = re.search(r"# exits (\d)", command)
    status = int(stated[1] if stated else "diverges" in command)
    assert result.returncode == status, f"{command}\n{result.stdout}{result.stderr}"
    assert "error: unexpected" not in result.stderr
    if step := re.search(r"diverges at (step \d+)", command):
        assert re.search(f"First +{step[1]},", result.stdout)
    return result.stdout


def environment_in(folder):
    paths = {"PATH": str(Path(sys.executable).parent), "PYTHONPATH": str(folder / "src")}
    joined = {name: os.pathsep.join(filter(None, [path, os.environ.get(name)])) for name, path in paths.items()}
    return warm.environment(joined) | AUTHOR


def folder_for(page, folder):
    """With the files that the page speaks of."""
    if page.name in ("finding-a-cause.md", "agents.md"):
        project = Project(folder, sys.executable)
        (project.root / "build.sh").touch(0o755)
        project.git("tag", "v1.2", project.commit("A build script"))
        if page.name == "agents.md":
            for command in ("run train.toml --out runs/good", "bless runs/good --reason Good"):
                output_of(f"accuracy-kit {command}", project.root, environment_in(project.root))
        project.commit("The culprit", NUDGED)
        project.commit("Harmless")
        return project.root
    if page.name == "tutorial.md":
        return folder
    shutil.copytree(ROOT / "examples", folder / "examples")
    if page.name == "README.md":
        for command in ("git init", "git add .", "git commit -m Clone"):
            output_of(command, folder, os.environ | AUTHOR)
        return folder
    if page.name == "ci.md":
        (folder / "profiles").mkdir()
        for name in ("invariant", "smoke"):
            shutil.copy(ROOT / "profiles" / f"{name}.toml", folder / "profiles")
    shutil.copytree(ROOT / "tests" / "checks", folder / "tests" / "checks")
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
    folder, printed = folder_for(page, tmp_path), []
    env = environment_in(folder)
    for language, file, block in blocks_of(page):
        if file:
            (folder / file).write_text(block)
        elif language == "sh":
            printed.append("".join(output_of(command, folder, env) for command in commands_in(block)))
        elif language == "text":
            assert is_shown_in(block, printed[-1]), f"{block}\nis not in\n\n{printed[-1]}"
    if page.name == "finding-a-cause.md":
        named = r"FOUND  \w{40} The culprit|is the first .?bad.? commit(?s:.*)The culprit"
        assert len(re.findall(named, "".join(printed))) == 2
    if page.name == "agents.md":
        assert_the_keys_lead_to_the_cause(folder, *map(json.loads, printed))


def assert_the_keys_lead_to_the_cause(folder, red, explained, bisected):
    good, culprit = output_of("git rev-parse v1.2 main~", folder, None).split()
    assert (red["passed"], red["findings"], red["first"]["step"]) == (False, [], 1)
    assert (explained["passed"], explained["cause"], explained["good_commit"]) == (False, "code", good)
    site = explained["culprit"]["run"]
    assert "* SCALE" in (folder / site["file"]).read_text().splitlines()[site["line"] - 1]
    assert (bisected["first_bad_commit"], bisected["uncommitted"]) == (culprit, False)


def test_output_that_the_manual_shows_must_be_there_and_in_order():
    printed = "DIVERGED  a\n\n  First   step 2, loss\n  Next    show\n"
    assert is_shown_in("DIVERGED a\n  First step ..., loss\n", printed)
    assert not any(is_shown_in(block, printed) for block in ("First step 3, ...", "First", "Next show\nDIVERGED a"))


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text().partition("## Documentation")[2])
    assert sorted(listed) == sorted(page.name for page in (ROOT / "docs").glob("*.md"))


def test_the_python_reference_has_every_public_name_and_argument():
    reference = (ROOT / "docs" / "python.md").read_text()
    methods = {name: getattr(accuracy_kit.Recorder, name) for name in vars(accuracy_kit.Recorder) if name[0] != "_"}
    for name, value in ({name: getattr(accuracy_kit, name) for name in accuracy_kit.__all__} | methods).items():
        assert re.search(rf"`{name}\b", reference), name
        if inspect.isfunction(value) or value is accuracy_kit.Recorder:
            (shown,) = set(re.findall(rf"`{name}\((.*?)\)`", reference))
            arguments = [word for word in inspect.signature(value).parameters if word != "self"]
            assert re.findall(r"(?:^|, )(\w+)", shown) == arguments, name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
