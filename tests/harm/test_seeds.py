"""The kit's seed hides no bug, and makes none."""

import json
import sys

import pytest

from accuracy_kit.readers.runs import open_record
from program import codes, judge, kit, report, variant
from sweeps import cases

SCRIPT = """
import json, multiprocessing, os, random, subprocess, sys, numpy.random, torch

def draw(label):
    with open(f"drawn-{label}.json", "w") as file:
        json.dump([random.random(), numpy.random.rand(), torch.rand(()).item()], file)

def train():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        random.random()
        model(torch.ones(2)).backward()
        optimizer.step()

def children(method):
    workers = [multiprocessing.get_context(method).Process(target=draw, args=(label,)) for label in "ab"]
    [worker.start() for worker in workers], [worker.join() for worker in workers]

def programs(**variables):
    launch = lambda label, rank: subprocess.Popen(
        [sys.executable, "train.py", f"draw('{label}')"], env=os.environ | dict.fromkeys(variables, str(rank))
    )
    [worker.wait() for worker in [launch("a", 0), launch("b", 1)]]

def as_rank(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    train()

if __name__ == "__main__":
    exec(sys.argv[1])
"""
PYTHON = f"{sys.executable} train.py"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path


def run(folder, out, code, **options):
    command = ["sh", "-c", code] if code.startswith(PYTHON) else [sys.executable, "train.py", code]
    kit("run", "--out", out, "--", *command, cwd=folder, **options)
    return folder / out


def drawn(folder):
    return [json.loads((folder / f"drawn-{label}.json").read_text()) for label in "ab"]


@pytest.mark.parametrize(
    "code",
    cases(
        ["programs(); train()", f"{PYTHON} \"draw('a')\" & {PYTHON} \"draw('b'); train()\"; wait"],
        [
            "children('spawn'); train()",
            "programs(SLURM_PROCID=1); train()",
            f"{PYTHON} \"draw('a')\"; {PYTHON} \"draw('b'); train()\"",
        ],
    ),
)
def test_each_process_has_its_own_seed_and_the_same_in_every_run(code, folder):
    run(folder, "first", code)
    first = drawn(folder)
    run(folder, "second", code)
    assert drawn(folder) == first
    assert len({*first[0], *first[1]}) == 6


def test_forks_share_what_they_would_share_without_the_kit(folder):
    run(folder, "first", "children('fork'); train()")
    one, other = first = drawn(folder)
    assert (one[0] != other[0], one[1:] == other[1:]) == (True, True)
    run(folder, "second", "children('fork'); train()")
    assert drawn(folder) == first


@pytest.mark.sweep
def test_spawned_ranks_that_never_agree_on_their_weights_are_found(folder):
    result = kit(
        "run",
        "--format",
        "json",
        "--",
        sys.executable,
        "train.py",
        "torch.multiprocessing.spawn(as_rank, nprocs=2)",
        cwd=folder,
        expect=1,
    )
    assert "replicas-differ" in codes(json.loads(result.stdout))


def test_a_lost_seed_is_a_difference_with_its_cause(folder):
    result = judge(run(folder, "lost", "train()"), run(folder, "seeded", "torch.manual_seed(0); train()"))
    assert (result["first"]["step"], result["first"]["kind"]) == (0, "weight")
    assert result["notes"] == ["this run draws from torch's generator without seeding it, which the reference does not"]


@pytest.mark.parametrize(
    ("code", "remedy"),
    [
        ("torch.manual_seed(0); train()", None),
        ("train()", "Seed Python's and torch's generators"),
        pytest.param(
            "torch.manual_seed(hash('x')); random.seed(0); train()", "order of a set", marks=pytest.mark.sweep
        ),
    ],
)
def test_verify_says_when_only_the_kits_seed_made_a_run_repeat(code, remedy, folder):
    notes = report("verify", "--", sys.executable, "train.py", code, cwd=folder)["notes"]
    assert [note.startswith("only the kit's seed") and remedy in note for note in notes] == [True] * bool(remedy)


def test_a_record_of_the_plain_seed_passes_if_its_script_seeds_itself_and_else_gets_the_upgrade_step(folder):
    old = open_record(run(folder, "as-it-was", "random.seed(0); torch.manual_seed(0); train()"))
    variant(old, folder / "old", seeded_by_kit=None)
    assert judge(run(folder, "seeded", "torch.manual_seed(0); train()"), folder / "old")["passed"]
    result = judge(run(folder, "unseeded", "train()"), folder / "old")
    assert not result["passed"]
    assert "call random.seed(0) and torch.manual_seed(0) at its start" in result["notes"][0]


RESUMING = """
import sys, torch
projection = torch.randn(2)
torch.manual_seed(0)
model, start = torch.nn.Linear(2, 1), 0
if "load" in sys.argv:
    start = 1
    model.load_state_dict(torch.load("last.pt"))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(start, 3):
    optimizer.zero_grad()
    model(projection).backward()
    optimizer.step()
    torch.save(model.state_dict(), "last.pt")
"""


@pytest.mark.sweep
@pytest.mark.parametrize("start", ["", "import torch; torch.manual_seed(1)"])
def test_a_resume_that_only_our_seed_would_repeat_is_told(start, tmp_path):
    (tmp_path / "train.py").write_text(start + RESUMING)
    flags = ("--resume", 1, "--set", 'resume.load=["{command}", "load"]')
    notes = report("verify", *flags, "--", sys.executable, "train.py", cwd=tmp_path)["notes"]
    assert any("only the kit's seed makes this run resume" in note for note in notes) == (not start)
