"""What `run` shows while the training goes on."""

import json
import signal
import subprocess
import sys
import time

import pytest

import warm
from accuracy_kit.launch.echo import Echo
from accuracy_kit.workflows import audience
from program import COMMAND, ROOT, codes, kit

TOKEN = "correct-horse-battery"
SCRIPT = """\
import pathlib, sys, time, torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
print("given", sys.argv[-1])
for step in range(1, 7):
    optimizer.zero_grad()
    (model(torch.randn(2, 4)).sum() * float("nan" if step == 3 and "nan" in sys.argv else 1)).backward()
    optimizer.step()
    print("own step", step, file=sys.stderr)
if "flood" in sys.argv:
    print("some words\\n" * 100_000)
    time.sleep(1.5)
pathlib.Path("waiting").touch()
deadline = time.monotonic() + 60
while not pathlib.Path("go").exists():
    assert time.monotonic() < deadline
    time.sleep(0.02)
print("last words", end="")
"""


def started(folder, *flags, words=()):
    """The training waits for the file `go`, so what is read before that was printed while it ran."""
    (folder / "train.py").write_text(SCRIPT)
    training = [sys.executable, "train.py", *words, "--token", TOKEN]
    command = [*COMMAND, "run", "--out", "run", "--format", "json", *flags, "--", *training]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=folder, env=warm.environment(), **pipes)


def ended(process, folder):
    (folder / "go").touch()
    return process.stderr.read(), json.loads(process.stdout.read()), process.wait()


def test_a_finding_is_printed_once_while_the_training_runs(tmp_path):
    with started(tmp_path, words=["nan"]) as process:
        line = next(line for line in process.stderr if not line.startswith(("train", "step")))
        rest, report, status = ended(process, tmp_path)
    assert line == f"finding at step 3: non-finite: {report['findings'][0]['message']}\n"
    assert (status, codes(report), "finding" in rest, "own step" in rest) == (1, ["non-finite"], False, False)


def test_a_healthy_run_shows_its_output_and_no_finding(tmp_path):
    with started(tmp_path, "--show-output") as process:
        lines = list(iter(process.stderr.readline, "own step 6\n"))
        time.sleep(1)  # for the steps to be judged
        rest, report, status = ended(process, tmp_path)
    assert lines == ["train\n", "given <secret>\n", *(f"own step {step}\n" for step in range(1, 6))]
    assert (rest, status, codes(report)) == ("last words\n", 0, [])
    assert TOKEN in (tmp_path / "run" / "logs" / "command.log").read_text()


@pytest.mark.sweep
def test_a_reader_that_stalls_holds_up_neither_the_training_nor_a_signal(tmp_path):
    def wait_for(path):
        deadline = time.monotonic() + 60
        while not path.exists():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    with started(tmp_path, "--show-output", words=["flood"]) as process:
        wait_for(tmp_path / "waiting")
        process.send_signal(signal.SIGUSR1)  # which ends a script that does not handle it
        wait_for(tmp_path / "run" / "records.parquet")
        printed = process.stderr.read()
    assert (process.returncode, printed.count("some words\n")) == (2, 100_000)


@pytest.mark.sweep
@pytest.mark.long
def test_the_reference_training_has_its_findings_printed_too(tmp_path):
    profile = ROOT / "profiles" / "smoke.toml"
    result = kit("run", profile, "--steps", 25, "--inject", "stale-weights", "--show-output", cwd=tmp_path, expect=1)
    assert result.stderr.count("finding at step 2: stale-weights") == 1


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_no_secret_is_shown_however_the_output_arrives(tmp_path, monkeypatch, size):
    monkeypatch.setenv("SIGNING_KEY", "first-half\nsecond-half")
    printed = b"\x1b[1mpassword\x1b[0m=hunter22 \xc3\xa9\r['--api-key',\n 'abc123']\nfirst-half\nsecond-half\n\xff end"
    log, shown = tmp_path / "log", []
    echo = Echo(log, [], shown.append)
    for start in range(0, len(printed), size):
        echo.look()
        with log.open("ab") as file:
            file.write(printed[start : start + size])
    echo.finish()
    text = "".join(shown).replace("<secret>\n<secret>", "<secret>")
    assert text == "password=<secret> é\r['--api-key',\n '<secret>']\n<secret>\n\ufffd end\n"


def test_an_endless_line_is_cut(tmp_path):
    (log := tmp_path / "log").write_text("word " * 100_000 + "\nnext\n")
    shown = []
    Echo(log, [], shown.append).finish()
    first, second = "".join(shown).splitlines()
    assert (len(first) < 5_000, first.endswith("is in the log)"), second) == (True, True, "next")


def test_an_error_in_the_lookout_ends_only_the_looking(tmp_path, monkeypatch):
    looks = []
    monkeypatch.setattr(audience, "_FINDINGS_POLL", 0.001)
    monkeypatch.setattr(audience.Lookout, "look", lambda _: looks.append(1) or 1 / 0)
    with audience.Audience(print).told_of_findings(tmp_path):
        time.sleep(0.2)
    assert looks == [1]
