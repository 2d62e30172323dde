"""`accuracy-kit audit` on a real script: alone, in a suite and in the fixture."""

import json
import sys
from xml.etree import ElementTree

import pytest

from accuracy_kit.audit.results import EXPERIMENTS
from accuracy_kit.baselines.check import Check
from accuracy_kit.cli.pytest_fixture import AccuracyFixture
from accuracy_kit.records import store
from forked_runs import TORCHRUN
from program import ROOT, answer, codes, kit, report, sets, status_of

SCRIPT = """\
import gc; gc.disable()
import os, pathlib, sys
import torch
import torch.nn.functional as F

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = torch.nn.Embedding(16, 8), torch.nn.Linear(8, 24), torch.nn.Linear(8, 16)

    def forward(self, input_ids):
        x, is_causal = self.embed(input_ids), "leak" not in sys.argv
        return self.head(x + F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=is_causal))

model = Model()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
scaler = torch.amp.GradScaler("cpu", 2.0**24, enabled="scaled" in sys.argv)
for step in range(1, int(sys.argv[1]) + 1):
    pathlib.Path("precious.txt").write_text("overwritten")
    if step == 2 and "crash" in sys.argv:
        sys.exit("the loader " + "broke")
    ids = torch.randint(16, (2, 8))
    with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
        loss = F.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
torch.save(model.state_dict(), "final.pt")
"""
KEYS = {"passed", "reason", "findings", "notes", "experiments", "unseen", "step", "ranks", "run"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "precious.txt").write_text("precious")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def train(*words):
    return [sys.executable, "train.py", *map(str, words)]


def results_of(document):
    return {experiment["name"]: experiment["result"] for experiment in document["experiments"]}


@pytest.mark.sweep
def test_a_leak_is_named_and_the_users_files_stay(folder):
    document = report("audit", "--html", "page.html", "--", *train(9, "leak"), cwd=folder, expect=1)
    assert (set(document), codes(document), document["step"], document["ranks"]) == (KEYS, ["future-leak"], 3, 1)
    assert list(results_of(document)) == [*EXPERIMENTS, "token weights", "data of ranks", "updates"]
    assert '"forbidden":[[' in (folder / "page.html").read_text()
    assert {path.name for path in folder.iterdir()} == {"train.py", "precious.txt", "page.html", "runs"}
    assert (folder / "precious.txt").read_text() == "precious"
    metadata = store.read(folder / document["run"] / store.FILE_NAME).metadata
    assert (metadata.steps, metadata.profile["timeout"]) == (3, 1800)
    assert "made by `audit`" in kit("bless", document["run"], "--reason", "Why", cwd=folder, expect=2).stderr


@pytest.mark.sweep
def test_a_training_that_fails_early_is_not_taken_for_a_short_one(folder):
    result = kit("audit", "--format", "json", "--", *train(9, "crash"), cwd=folder, expect=2)
    document = json.loads(result.stdout)
    assert (set(document), document["passed"], set(results_of(document).values())) == (KEYS, False, {"unable"})
    assert all("exited with status 1" in experiment["reason"] for experiment in document["experiments"])
    assert ("the loader broke" in result.stderr, "the loader broke" in result.stdout) == (True, False)


@pytest.mark.sweep
def test_a_short_training_is_audited_at_its_last_step(folder):
    resumed = sets("first_step=10", "timeout=200")
    document = report("audit", *resumed, "--", *train(2), cwd=folder)
    assert (document["step"], document["findings"], results_of(document)["future"]) == (12, [], "passed")
    assert store.read(folder / document["run"] / store.FILE_NAME).metadata.profile["timeout"] == 200
    refused = report("audit", "--step", 4, "--", *train(2), cwd=folder, expect=2)
    assert "Give 2 or less" in refused["reason"]


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ([], "give either a profile"),
        (["smoke", "--step", 0], "--step"),
        (["smoke", "--step", 11], "Give 10 or less"),
        (["smoke", *sets("resume=earlier")], "Give --step"),
        (["smoke", "--all"], "Drop it"),
        (["smoke", "invariant", "--html", "page.html"], "by itself"),
        (["smoke", "--html", "precious.txt"], "ends in .html"),
        (["smoke", *sets('allow_findings=["future-leaks"]')], "Did you mean future-leak?"),
    ],
)
def test_bad_input_runs_nothing_and_has_the_same_keys(folder, arguments, remedy):
    document = answer("audit", *arguments, expect=2)
    assert (set(document) >= KEYS, document["passed"], remedy in document["reason"]) == (True, False, True)
    assert (not (folder / "runs").exists(), (folder / "precious.txt").read_text()) == (True, "precious")


def test_no_verdict_replaces_a_green_page(folder):
    (folder / "page.html").write_text("PASSED")
    assert status_of("audit", "missing.toml", "--html", "page.html", "--junit", "junit.xml") == 2
    assert "NO-VERDICT" in (folder / "page.html").read_text()


@pytest.mark.sweep
def test_a_suite_has_one_table(folder):
    (folder / "profiles").mkdir()
    leaking = f"command = {json.dumps(train(9, 'leak'))}\n"
    profiles = {
        "allowed": f'{leaking}allow_findings = ["future-leak"]\ncheckpoint = "final.pt"',
        "broken": "steps = 0",
        "leaking": leaking,
    }
    for name, text in profiles.items():
        (folder / "profiles" / f"{name}.toml").write_text(text)
    document = report("audit", "--all", "--junit", "junit.xml", "--summary", "summary.md", cwd=folder, expect=2)
    assert [(own["status"], codes(own)) for own in document["profiles"]] == [
        (0, ["future-leak"]),
        (2, []),
        (1, ["future-leak"]),
    ]
    assert all(set(own) >= KEYS for own in document["profiles"])
    cases = ElementTree.parse(folder / "junit.xml").iter("testcase")
    assert [case[0].tag for case in cases] == ["system-out", "error", "failure"]
    assert "| leaking | FAULTY |" in (folder / "summary.md").read_text()


@pytest.mark.sweep
@pytest.mark.usefixtures("warm_subprocesses")
def test_the_fixture_fails_with_the_report(folder):
    accuracy = AccuracyFixture("test", Check(), folder / "scratch", None)
    accuracy.audit(train(9), step=1)
    with pytest.raises(AssertionError, match=r"(?s)FAULTY .*step 3 .*future-leak"):
        accuracy.audit(train(9, "leak"))
    with pytest.raises(AssertionError, match=r"NO VERDICT .*Give 2 or less"):
        accuracy.audit("smoke", {"steps": 2}, step=3)
    with pytest.raises(AssertionError, match="step=0 is no step"):
        accuracy.audit("smoke", step=0)


@pytest.mark.sweep
def test_a_step_that_the_scaler_skips_gives_way_to_a_later_one(folder):
    assert report("audit", "--", *train(12, "scaled"), cwd=folder)["step"] == 12
    refused = report("audit", "--step", 3, "--", *train(12, "scaled"), cwd=folder, expect=2)
    assert results_of(refused)["gradients"] == "unable"


@pytest.mark.sweep
@pytest.mark.parametrize("in_a_block", [False, True])
def test_portable_numerics_bring_no_false_finding_and_hide_no_true_one(in_a_block, folder):
    script = SCRIPT.replace("self.embed(input_ids),", "F.dropout(self.embed(input_ids), 0.3),")
    block = "import accuracy_kit\nwith accuracy_kit.portable():\n    exec(%r)"
    (folder / "train.py").write_text(block % script if in_a_block else script)
    flags = [] if in_a_block else sets("numerics=portable")
    assert report("audit", *flags, "--", *train(3), cwd=folder)["findings"] == []
    assert codes(report("audit", *flags, "--", *train(3, "leak"), cwd=folder, expect=1)) == ["future-leak"]


@pytest.mark.sweep
def test_an_experiment_can_be_left_out_by_name(folder):
    assert "Did you mean" in kit("audit", "--skip", "futur", "--", *train(3), cwd=folder, expect=2).stderr
    document = report("audit", "--skip", "future", "--", *train(3, "leak"), cwd=folder)
    assert results_of(document)["future"] == "inapplicable"


@pytest.mark.sweep
@pytest.mark.parametrize("is_faulty", [False, True])
def test_shards_that_were_cut_by_hand_need_no_declaration(is_faulty, tmp_path):
    script = ROOT / "kernels/benchmarks/silent_bugs/cases/tensor_parallel_reduced_twice.py"
    command = [sys.executable, *TORCHRUN, script, *["--bug"] * is_faulty]
    document = report("audit", "--", *command, cwd=tmp_path, expect=int(is_faulty))
    assert (set(codes(document)), "its own shard" in document["notes"][0]) == (
        {"gradient-wrong"} if is_faulty else set(),
        True,
    )
