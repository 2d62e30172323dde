"""Several profiles in one command, and the GitHub Action that runs it."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

import warm
from program import COMMAND, ROOT, answer, kit, report

HOSTILE = "<b>|`x` ]]> \x1b[31m\x01"


def write_profile(folder, name, *command):
    (folder / "profiles").mkdir(exist_ok=True)
    (folder / "profiles" / f"{name}.toml").write_text(f"command = {[sys.executable, *command]}\nsteps = 2\n")


def cases_in(path):
    return {case.get("name"): case[0] for case in ElementTree.parse(path).iter("testcase")}


def run_action(folder, **inputs):
    """The step that checks, as GitHub's runner starts it."""
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    values = {name: declared["default"] for name, declared in action["inputs"].items()} | inputs
    (step,) = (step for step in action["runs"]["steps"] if step.get("id") == "check")
    env = {name: values[re.fullmatch(r"\$\{\{ inputs\.(.*) }}", value)[1]] for name, value in step["env"].items()}
    env |= {"GITHUB_STEP_SUMMARY": str(folder / "step.md"), "GITHUB_RUN_ID": "7"}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shell = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
    return subprocess.run(shell, cwd=folder, env=warm.environment(env), capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def blessed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    for name in ("changed", "same"):
        shutil.copy(ROOT / "examples" / "plain_loop.py", folder / f"{name}.py")
        write_profile(folder, name, f"{name}.py")
    assert "RECORDED  2 profiles in runs/suite-1: 2 recorded" in kit("run", "--all", cwd=folder).stdout
    kit("bless", "runs/suite-1", "--reason", "The first", cwd=folder)
    return folder


@pytest.fixture
def project(blessed, tmp_path):
    return shutil.copytree(blessed, tmp_path / "project")


def change(project):
    script = project / "changed.py"
    script.write_text(script.read_text().replace("lr=1e-2", "lr=2e-2"))


def test_no_failure_stops_the_rest_and_every_report_tells_the_same(project):
    change(project)
    write_profile(project, "crashes", "crash.py")
    (project / "crash.py").write_text(f"raise SystemExit({HOSTILE!r})")
    (project / "profiles" / "BROKEN.TOML").write_text(f"{json.dumps(HOSTILE)} = 1")
    (project / "profiles" / "gpu").mkdir()
    (project / "profiles" / "gpu" / "large.toml").touch()
    shutil.copytree(project / "baselines" / "same", project / "baselines" / "forgotten")
    files = ("--junit", "reports/junit.xml", "--summary", "summary.md")
    printed = kit("run", "--all", "--check", *files, cwd=project, expect=2).stdout
    summary, cases = (project / "summary.md").read_text(), cases_in(project / "reports" / "junit.xml")

    results = {"BROKEN": "NO VERDICT", "changed": "DIVERGED", "crashes": "NO VERDICT", "same": "identical"}
    assert dict(re.findall(r"^  (\w+) +([A-Za-z ]+?) +\d+ s ", printed, re.MULTILINE)) == results
    assert dict(re.findall(r"^\| (\w+) \| ([A-Za-z ]+) \| \d+ s ", summary, re.MULTILINE)) == results
    assert [case.tag for case in cases.values()] == ["error", "failure", "error", "system-out"]
    totals = ElementTree.parse(project / "reports" / "junit.xml").getroot().attrib
    assert (totals["tests"], totals["failures"], totals["errors"]) == ("4", "1", "2")
    for text in (printed, summary, cases["changed"].text):
        assert "lr-differs" in text
        assert "accuracy-kit bless runs/suite-2/changed" in text
    for text in (printed, summary):
        assert "were not run: profiles/gpu/large.toml" in text
        assert "were not checked: forgotten" in text
        assert "\x1b" not in text
    assert "<b>|`x` ]]>" in cases["BROKEN"].text
    assert "<b>" not in cases["crashes"].text
    assert "<b>" not in summary


def test_profiles_by_name_give_the_worst_status(project):
    change(project)
    suite = report("run", "changed", "profiles/same.toml", "--check", cwd=project, expect=1)
    assert (suite["passed"], suite["status"], suite["runs"]) == (False, 1, "runs/suite-2")
    assert [(it["profile_name"], it["verdict"]) for it in suite["profiles"]] == [
        ("changed", "diverged"),
        ("same", "identical"),
    ]


def test_a_command_gets_a_report_too(project):
    kit("run", "--check", "--steps", "2", "--junit", "junit.xml", "--", sys.executable, "same.py", cwd=project)
    assert cases_in(project / "junit.xml")["same"].text.startswith("IDENTICAL")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--all same", "Drop it"),
        ("same profiles/same.toml", "would share the baseline same"),
        ("--all --junit junit.xml", "--junit applies to --check"),
        ("--all --check --summary same.py", "same.py exists, and is no such report"),
        ("--all --check --junit profiles", "profiles exists, and is no such report"),
        ("--all --out baselines", "not an empty folder"),
        ("--all --nodes 2 --node-rank 0 --out shared", "--nodes takes one profile"),
    ],
)
def test_a_wrong_request_is_refused_before_any_training(project, monkeypatch, arguments, message):
    monkeypatch.chdir(project)
    script = (project / "same.py").read_text()
    assert message in answer("run", *arguments.split(), expect=2)["reason"]
    assert (project / "same.py").read_text() == script
    assert not list(project.glob("runs/suite-2/*"))


def test_a_project_without_profiles_is_not_green_and_loses_its_old_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for mistake, cause in ([], "found no profile"), (["--steps", 0], "--steps"), (["--stirct"], "--stirct"):
        (tmp_path / "junit.xml").write_text('<?xml version="1.0"?><testsuites name="accuracy-kit"/>')
        (tmp_path / "summary.md").write_text("## PASSED 1 profile")
        flags = "--junit", "junit.xml", "--summary=summary.md", *mistake
        assert cause in answer("run", "--all", "--check", *flags, expect=2)["reason"]
        assert {name: case.tag for name, case in cases_in(tmp_path / "junit.xml").items()} == {"suite": "error"}
        assert (tmp_path / "summary.md").read_text().startswith("## NO VERDICT")


def test_another_programs_xml_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    theirs = '<?xml version="1.0"?><testsuites name="pytest tests"/>'
    (tmp_path / "theirs.xml").write_text(theirs)
    assert "no such report" in answer("run", "smoke", "--check", "--junit", "theirs.xml", expect=2)["reason"]
    assert (tmp_path / "theirs.xml").read_text() == theirs


@pytest.mark.cold
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 2), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_stopped_suite_leaves_a_red_report(tmp_path, stop, status):
    (tmp_path / "wait.py").write_text("import time; open('started', 'a').write('x'); time.sleep(60)")
    for name in ("first", "second"):
        write_profile(tmp_path, name, "wait.py")
    with subprocess.Popen([*COMMAND, "run", "--all", "--check", "--junit", "junit.xml"], cwd=tmp_path) as suite:
        while not (tmp_path / "started").exists() and suite.poll() is None:
            time.sleep(0.02)
        suite.send_signal(stop)
    assert suite.returncode == status
    assert [case.tag for case in cases_in(tmp_path / "junit.xml").values()] == ["error", "error"]
    assert not (tmp_path / "runs" / "suite-1" / "second").exists()


def test_the_action_goes_red_and_what_it_uploads_can_be_blessed(project):
    change(project)
    assert run_action(project).returncode == 1
    summary = (project / "step.md").read_text()
    assert summary.startswith("## FAILED 2 profiles")
    assert "gh run download 7 --name accuracy-runs --dir runs/ci" in summary

    upload = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"][-1]["with"]["path"]
    for pattern in re.findall(r"runs/ci\S*", upload):
        for path in project.glob(pattern):
            downloaded = project / "download" / path.relative_to(project / "runs" / "ci")
            downloaded.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, downloaded)
    shutil.rmtree(project / "runs")
    kit("bless", "download", "--reason", "A higher rate", cwd=project)
    assert run_action(project, profiles="changed").returncode == 0
    assert list(cases_in(project / "runs" / "ci" / "junit.xml")) == ["changed"]
