"""Another package's check comes in by an entry point, with evidence from the ranks."""

import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from accuracy_kit import AccuracyKitError, Recorder
from accuracy_kit.baselines.bless import bless
from accuracy_kit.checks import findings_of, observations_in
from accuracy_kit.readers.runs import open_record
from accuracy_kit.records import parts, store
from accuracy_kit.workflows.run import Request, prepare
from program import ROOT, answer, codes, kit, sets, status_of, variant
from ranks import on_ranks
from tiny_parts import adamw, batches, classifier, fit

TOY = ROOT / "tests" / "toy_check"
FOUND = {"code": "same-batch", "message": "ranks [0, 1] got the same batch at step 1", "step": 1, "allowed": False}
BROKEN = """\
import sys
from accuracy_kit import AccuracyKitError, Check, Finding, Listener

class Watcher(Listener):
    {watcher}

class Broken(Check):
    watcher = "{module}:Watcher"
    {check}
"""


def _train_on_ranks(folder):
    sys.path.append(str(TOY))
    for name, allowed in {"same": (), "own": (), "allowed": ["same-batch"]}.items():
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(classifier())
        with Recorder(model, optimizer := adamw(model), folder / name, allow_findings=allowed):
            fit(model, optimizer, batches(1, seed=dist.get_rank() if name == "own" else 1))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    on_ranks(2, _train_on_ranks, folder := tmp_path_factory.mktemp("toy"))
    return folder


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.syspath_prepend(TOY)


def against_its_copy(run, folder, expect):
    variant(open_record(run), folder / "copy")
    return answer("compare", run, folder / "copy", expect=expect)["findings"]


@pytest.mark.parametrize(
    ("name", "status", "findings"), [("same", 1, [FOUND]), ("own", 0, []), ("allowed", 0, [FOUND | {"allowed": True}])]
)
def test_it_is_red_silent_or_allowed(name, status, findings, runs, installed, tmp_path):
    assert against_its_copy(runs / name, tmp_path, status) == findings


def test_facts_are_stored_and_stay_red_without_their_check(runs, tmp_path):
    stored = {"check": "same-batch", "code": "same-batch", "step": 1, "sign": "same-batch", "facts": {"ranks": [0, 1]}}
    assert open_record(runs / "same").metadata.observations == [stored]
    (finding,) = against_its_copy(runs / "same", tmp_path, 1)
    assert "the check same-batch, which is not installed here" in finding["message"]
    assert "[0, 1]" in finding["message"]


def test_a_profile_may_allow_its_code_and_a_typo_gets_a_suggestion(installed):
    def allowing(code):
        return prepare(Request("smoke", {"allow_findings": [code]})).profile.allow_findings

    assert allowing("same-batch") == ["same-batch"]
    with pytest.raises(AccuracyKitError, match=r"Did you mean same-batch\?"):
        allowing("same-batches")
    with pytest.raises(AccuracyKitError, match=r"no finding 'stale' .* stale-weights"):
        allowing("stale")


def test_the_judge_loads_without_torch():
    program = "import sys, toy_check; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], cwd=TOY, check=True)


def test_the_manual_shows_this_check():
    page = (ROOT / "docs" / "findings.md").read_text()
    for file in (TOY / "toy_check").glob("*.py"):
        assert "class " + file.read_text().partition("class ")[2] in page


def trained(out=None, **options):
    torch.manual_seed(0)
    model = classifier()
    with Recorder(model, optimizer := adamw(model), out, **options):
        return [weight.tolist() for weight in fit(model, optimizer, batches(3)).parameters()]


def install(folder, watcher="pass", check="pass", target="Broken"):
    module = f"broken_{folder.name}"
    (folder / f"{module}.py").write_text(BROKEN.format(watcher=watcher, check=check, module=module))
    (info := folder / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[accuracy_kit.checks]\nmine = {module}:{target}\n")
    return folder


@pytest.mark.parametrize(
    "fault",
    [
        {"target": "Missing"},
        {"target": "Watcher"},
        {"check": "codes = 'one'"},
        {"check": "watcher = 'nowhere:Watcher'"},
        {"check": "watcher = 'builtins:dict'"},
        {"check": "def add(self, step): 1 / 0"},
        {"check": "def add(self, step): yield Finding('undeclared', 1)"},
        {"check": "def findings(self, *_): yield Finding(None, 1, fact=object())"},
        {"watcher": "def __init__(self, recording): 1 / 0"},
        {"watcher": "def before_update(self): pass"},
        {"watcher": "def after_update(self): sys.exit(0)"},
        {"watcher": "def on_inputs(self, inputs): self.recording.add_evidence('x', inputs['args'])"},
        {"watcher": "def on_backward(self, roots): roots[0].register_hook(self.guarded(lambda _: 1 / 0))"},
        {"watcher": "def close(self): 1 / 0"},
    ],
    ids=lambda fault: str(*fault.values()),
)
def test_a_broken_check_is_named_and_the_training_goes_on(fault, tmp_path_factory, monkeypatch, capsys):
    monkeypatch.syspath_prepend(folder := install(tmp_path_factory.mktemp("package"), **fault))
    assert trained(folder / "run", allow_findings=["non-finite"]) == trained()
    assert "the check mine " in capsys.readouterr().err
    assert status_of("bless", folder / "run", "--reason", "None", "--baselines", folder / "baselines") == 2


def test_one_that_fails_in_a_report_gives_no_verdict(tmp_path_factory, monkeypatch, capsys):
    monkeypatch.syspath_prepend(folder := install(tmp_path_factory.mktemp("package"), check="read = None"))
    trained(folder / "run")
    assert status_of("show", folder / "run") == 2
    assert "the check mine failed: TypeError" in capsys.readouterr().err


def test_a_check_must_be_installed_in_the_ranks_too(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(parts, "is_finished", lambda *_: False)  # as under a launcher, which merges by itself
        for rank in "01":
            patch.setenv("WORLD_SIZE", "2")
            patch.setenv("RANK", rank)
            trained(tmp_path)
    assert open_record(tmp_path).metadata.finished
    monkeypatch.syspath_prepend(TOY)
    with pytest.raises(AccuracyKitError, match="the check same-batch is installed either here or in the Python of"):
        open_record(tmp_path)


@pytest.mark.sweep
def test_an_unchanged_script_under_the_launcher(tmp_path, tmp_path_factory):
    script = ("--", sys.executable, ROOT / "tests" / "checks" / "train.py", "never_cleared")
    broken = {"PYTHONPATH": str(install(tmp_path_factory.mktemp("package"), watcher="def after_update(self): 1 / 0"))}
    result = kit("run", *script, cwd=tmp_path, env=broken, expect=2, quoting=True)
    assert "the check mine failed: ZeroDivisionError in after_update" in " ".join(result.stderr.split())

    (tmp_path / "train.py").write_text(
        "import torch\n"
        "torch.distributed.init_process_group('gloo')\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "model(torch.ones(2)).sum().backward()\n"
        "optimizer.step()\n"
    )
    ranks = ("--", sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "train.py")
    for status, flags in ((1, ()), (0, sets('allow_findings=["same-batch"]'))):
        result = kit(
            "run", "--format", "json", *flags, *ranks, cwd=tmp_path, env={"PYTHONPATH": str(TOY)}, expect=status
        )
        assert codes(json.loads(result.stdout)) == ["same-batch"]


def test_a_baseline_with_the_sentence_is_not_rewritten_for_its_facts(runs, installed, tmp_path):
    run = open_record(runs / "allowed")
    sentences = [{key: seen[key] for key in ("code", "message", "step")} for seen in observations_in(run.metadata)]
    (earlier,) = bless([variant(run, observations=sentences)], "Why", tmp_path / "earlier")
    assert findings_of(store.read(earlier.baseline.path)) == findings_of(run)
    assert not bless([run], "Why", tmp_path / "earlier")[0].written
    assert [bless([run], "Why", tmp_path / "new")[0].written for _ in range(2)] == [True, False]
    (text,) = (path.read_text() for path in (tmp_path / "new").rglob("*.txt"))
    assert '{"ranks": [0, 1]}' in text
    assert FOUND["message"] not in text
