"""`bisect`, `verify --against` and `git bisect run`, in real repositories."""

import json
import os
import signal
import subprocess
import sys

import pytest

from accuracy_kit.profile import files
from accuracy_kit.workflows.revisions import Tree
from program import COMMAND, kit, report
from project import MODEL, NUDGED, SCRIPT

pytestmark = pytest.mark.sweep

ONE_STEP = ("train.toml", "--steps", 1)
CRASH = "raise RuntimeError('half finished')\n"


def test_thirty_commits_with_a_merge_two_crashes_and_a_dirty_tree(project):
    for number in range(9):
        project.commit(f"Main {number}")
    project.git("switch", "--create", "side")
    project.commit("Crash", CRASH)
    for number in range(4):
        project.commit(f"Side {number}", MODEL)
    culprit = project.commit("One ULP", NUDGED)
    for number in range(5):
        project.commit(f"Later {number}", CRASH if number == 1 else NUDGED)
    project.git("switch", "main")
    for number in range(6):
        project.commit(f"More {number}")
    project.git("merge", "--no-edit", "side")
    project.commit("Last but one")
    project.commit("Last")
    project.write(f"{NUDGED}# staged\n")
    project.git("add", "--all")
    (project.root / "notes.txt").write_text("untracked")
    before = project.state()
    result = report("bisect", *ONE_STEP, "--good", project.first, **project.options)
    assert project.git("rev-list", "--count", "HEAD") == "30"
    assert (result["first_bad_commit"], result["first"]["step"]) == (culprit, 1)
    assert project.state() == before


def test_commits_that_cannot_run_leave_a_range(project):
    crash, bad = project.commit("Crash", CRASH), project.commit("Fixed, and changed", NUDGED)
    ends = ("--good", project.first, "--bad", "HEAD")
    printed = kit("bisect", *ONE_STEP, *ends, "--format", "json", **project.options, expect=2)
    result = json.loads(printed.stdout)
    assert (result["first_bad_commit"], result["candidates"]) == (None, [bad, crash])
    assert result["skipped"][crash] == "the command exited with status 1."
    assert "half finished" in printed.stderr


def test_uncommitted_changes_a_build_and_a_tolerance(project):
    project.commit("Needs a build", f"{MODEL}from mymodel import built\n")
    project.write(f"{MODEL}from mymodel import built\nfrom mymodel.new import SCALE\n")
    (project.root / "src" / "mymodel" / "new.py").write_text("SCALE = 1.0001\n")
    build = ("--build", "touch src/mymodel/built.py")
    assert kit("bisect", *ONE_STEP, "--good", "HEAD", *build, **project.options).stdout.startswith(
        "FOUND  the uncommitted"
    )
    result = report("verify", *ONE_STEP, "--against", "HEAD", *build, "--rtol", 1e-3, **project.options)
    assert (result["verdict"], result["differing"]["within_tolerance"]) == ("within_tolerance", 1)
    failed = kit("bisect", *ONE_STEP, "--good", "HEAD", "--build", "echo broken; false", **project.options, expect=2)
    assert "status 1\nbroken" in failed.stderr


@pytest.mark.parametrize(
    ("launcher", "cause"),
    [
        ("cd {root}; {python} train.py; true", "changed into {root},"),
        pytest.param(
            "{python} {root}/train.py; true", "read {root}/train.py,", marks=[pytest.mark.cold, pytest.mark.sweep]
        ),
        ("{python} -c 'exec(open(\"link.py\").read())'", "read {root}/train.py through the link"),
    ],
)
def test_a_way_back_into_the_working_tree_gives_no_verdict(project, launcher, cause):
    places = {"root": project.root.resolve(), "python": sys.executable}
    (project.root / "launch.sh").write_text(launcher.format(**places))
    (project.root / "link.py").symlink_to(places["root"] / "train.py")
    project.commit("A launcher")
    (project.root / "train.py").write_text(SCRIPT.replace("0.1, momentum", "0.2, momentum"))
    result = report("verify", "--against", "HEAD", "--steps", 1, "--", "sh", "launch.sh", **project.options, expect=2)
    assert cause.format(**places) in result["reason"]


def test_an_unrepeatable_good_commit_blames_nobody(project):
    project.commit("Harmless")
    env = project.env | {"UNSEEDED": "1"}
    assert (
        "differs from itself" in kit("bisect", *ONE_STEP, "--good", "HEAD~", cwd=project.root, env=env, expect=2).stderr
    )
    assert "is no commit" in kit("bisect", *ONE_STEP, "--good", "nothing", **project.options, expect=2).stderr


def test_ctrl_c_leaves_nothing(project, tmp_path):
    project.write(NUDGED)
    before, scratch = project.state(), tmp_path / "scratch"
    scratch.mkdir()
    command = [
        *COMMAND,
        "bisect",
        "train.toml",
        "--good",
        "HEAD",
        "--git-bisect",
        "--build",
        "kill -INT $PPID; sleep 60",
    ]
    result = subprocess.run(
        command, cwd=project.root, env=os.environ | {"TMPDIR": str(scratch)}, timeout=50, check=False
    )
    assert (result.returncode, project.state(), list(scratch.iterdir())) == (128 + signal.SIGINT, before, [])


@pytest.mark.parametrize("arguments", [["run", "--check", "--", "false"], ["compare", "missing"], ["run", "--wrong"]])
def test_git_bisect_skips_where_there_is_no_verdict(arguments, tmp_path):
    kit(arguments[0], "--git-bisect", *arguments[1:], cwd=tmp_path, expect=125)


def test_absolute_paths_lead_into_the_checkout_also_through_a_link(tmp_path):
    for folder in ("repository", "tree"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.yaml").touch()
    (tmp_path / "link").symlink_to("repository")
    tree = Tree(tmp_path / "repository", tmp_path / "tree")
    for top in ("repository", "link"):
        for word in ("{}/a.yaml", "--config={}/a.yaml", "cd {} && go /tmp 1/2"):
            assert tree.moved_word(word.format(tmp_path / top), 1, tree.path) == word.format(tree.path)
        assert tree.moved_word(f"{tmp_path}/{top}/data", 1, tree.path) == f"{tmp_path}/{top}/data"


REDIRECTING = """
import importlib.util, sys
class Editable:
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {file!r}) if name == "mine" else None
sys.meta_path.append(Editable)
"""


@pytest.mark.parametrize("install", ["finder", "copy", "missing"])
def test_other_installs_are_never_imported_either(install, tmp_path):
    for place in ("repository/odd", "site-packages", "tree/src" if install == "copy" else "tree/odd"):
        (tmp_path / place / "mine").mkdir(parents=True)
        (tmp_path / place / "mine" / "__init__.py").write_text(f"print({place!r})")
    if install == "missing":
        (tmp_path / "tree/odd/mine/__init__.py").unlink()
    finder = REDIRECTING.format(file=str(tmp_path / "repository/odd/mine/__init__.py"))
    paths = [files.STARTUP, *[tmp_path / "site-packages"] * (install == "copy")]
    env = {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    env["ACCURACY_KIT_TREE"] = json.dumps([str(tmp_path / "repository"), str(tmp_path / "tree")])
    code = f"{finder if install != 'copy' else ''}\nimport mine"
    result = subprocess.run(
        [sys.executable, "-c", code], env=env, cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert result.stdout.strip() == {"finder": "tree/odd", "copy": "tree/src", "missing": ""}[install]
    assert ("in this revision" in result.stderr) == (install == "missing")
