"""`verify` finds what was always wrong, with no baseline."""

import sys

import pytest

from accuracy_kit.readers.runs import open_record
from accuracy_kit.verify.resuming import after_the_stop
from accuracy_kit.workflows.trials import Trial
from program import codes, kit, report, sets
from project import Project


def test_the_reference_training_repeats_resumes_and_holds_in_another_layout(tmp_path):
    small = sets("parallel.ranks=1", "model.layers=1", "steps=2")
    result = report("verify", "invariant", *small, "--resume", 1, "--vary", "parallel.ranks=2", cwd=tmp_path)
    assert [(check["check"], check["verdict"]) for check in result["checks"]] == [
        ("resume", "identical"),
        ("vary", "identical"),
    ]


@pytest.fixture(scope="module")
def forgetful(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("verify"), sys.executable)
    env = project.env | {"FORGET": "schedule"}
    return project, report(
        "verify", "train.toml", "--repeat", "--resume", 2, "--out", "v", cwd=project.root, env=env, expect=1
    )


def test_a_forgotten_scheduler_is_caught(forgetful):
    project, result = forgetful
    assert [check["passed"] for check in result["checks"]] == [True, False]
    assert (result["first"]["step"], result["first"]["kind"], codes(result)[0]) == (4, "lr", "not-restored")
    assert "learning rate" in result["findings"][0]["message"]
    assert project.git("status", "--porcelain") == ""


@pytest.mark.parametrize(
    ("part", "named"),
    [
        ("nothing", None),
        ("model", "restore the weights"),
        ("optimizer", "restore the optimizer's state"),
        ("generator", "restore a random generator"),
        ("position", "restore the data position"),
        ("own", "drift apart at step 3"),
    ],
)
@pytest.mark.usefixtures("warm_subprocesses")
def test_lost_state_is_told_from_a_drift(forgetful, part, named, monkeypatch):
    project, _ = forgetful
    monkeypatch.chdir(project.root)
    settings = {"command": [sys.executable, "train.py", "load", "v/checkpoint"], "first_step": 2}
    resumed = Trial(project.root / "train.toml", settings, variables=project.env | {"FORGET": part}).run(
        project.root / "v" / part
    )
    result = after_the_stop(resumed, *(open_record(project.root / "v" / name) for name in ("stopped", "straight")))
    messages = [finding.message for finding in result.findings if finding.code in ("not-restored", "resume-drift")]
    assert (result.passed, [named in message for message in messages]) == ((False, [True]) if named else (True, []))


def test_a_repeat_names_the_first_unstable_thing_and_a_variable_can_be_varied(project):
    result = kit(
        "verify",
        "--steps",
        1,
        "--",
        sys.executable,
        "train.py",
        cwd=project.root,
        env=project.env | {"UNSEEDED": "1"},
        expect=1,
    )
    assert "the first unstable thing is loss" in " ".join(result.stdout.split())
    # The revision cannot be built, which must not cost the check before it.
    failing = ("--against", "HEAD", "--build", "false")
    result = report("verify", "train.toml", "--vary", "UNSEEDED=1", *failing, **project.options, expect=2)
    assert (result["verdict"], [(check["check"], check["verdict"]) for check in result["checks"]]) == (
        "incomparable",
        [("vary", "diverged")],
    )
    assert "varied the environment variable UNSEEDED=1" in result["checks"][0]["notes"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["smoke", "--resume", 10], "leaves none"),
        (["smoke", "--vary", "parallel.ranks=4"], "changes nothing"),
        (["smoke", "--vary", "parallel.rank=2"], "Did you mean"),
        (["smoke", "--vary", "steps=2"], "different lengths"),
        (["--vary", "device=cuda", "--", "true"], "chooses its own"),
        (["smoke", "--rtol", 1], "apply to --vary"),
        (["smoke", "--against", "HEAD"], "no git repository"),
        (["--resume", 1, "--", "true"], "[resume] table"),
    ],
)
def test_bad_requests_run_nothing(arguments, cause, tmp_path):
    assert cause in kit("verify", *arguments, cwd=tmp_path, expect=2).stderr
    assert list(tmp_path.iterdir()) == []
