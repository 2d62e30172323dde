"""No secret of a command reaches a baseline or a report."""

import sys

import pyarrow.parquet as pq
import pytest

from accuracy_kit.records import secrets
from program import kit, report, status_of, variant

SECRET = "Tr0ub4dor"
MARKED = [
    ["--hf_token", SECRET],
    [f"--api-key={SECRET}"],
    ["--password", f"two words {SECRET}"],
    ["env", f"WANDB_API_KEY={SECRET}"],
    [f"logger.wandb.key={SECRET}"],
    [f"https://me:{SECRET}@example.com/data"],
    [f"https://example.com/data?access_token={SECRET}&page=1"],
    ["sh", "-c", f"python train.py --hub_token {SECRET} --lr 1"],
    ["--config", f'{{"client_secret": "{SECRET}"}}'],
    ["--header", f"Authorization: Bearer {SECRET}"],
    [f"hf_{SECRET * 4}"],
]
UNMARKED = [[SECRET], ["-p", SECRET], [f"-p{SECRET}"], [f"--login={SECRET}"]]
HARMLESS = [
    "python3",
    "train.py",
    "--lr",
    "1e-4",
    "--max_tokens",
    "512",
    "--tokenizer",
    "gpt",
    "--dtype=bf16",
    "--config",
    "conf/a.yaml",
]


def run_with(baseline, folder, words):
    command = ["python", "train.py", *words]
    profile = {"command": command, "seed": 0, "resume": {"save": command, "load": []}}
    return variant(
        baseline, folder, profile=profile, provenance={"command": f"accuracy-kit run -- {' '.join(command)}"}
    )


@pytest.mark.parametrize("words", MARKED + UNMARKED)
def test_it_is_in_no_baseline_and_if_it_is_marked_in_no_report(words, baseline, tmp_path, capsys):
    run, other = (run_with(baseline, tmp_path / name, given).path for name, given in (("a", words), ("b", [])))
    folder = ("--baselines", tmp_path / "baselines")
    assert status_of("bless", run, "--reason", "First", *folder) == 0
    blessed = tmp_path / "baselines" / "smoke" / "portable.parquet"
    assert SECRET not in str(pq.read_schema(blessed).metadata) + blessed.with_suffix(".txt").read_text()
    capsys.readouterr()
    assert (status_of("compare", run, *folder), "Settings" in capsys.readouterr().out) == (0, False)
    if words in MARKED:
        for form in ("text", "json"):
            assert status_of("show", run, "--format", form) == 0
            assert status_of("compare", run, other, "--format", form, "--html", tmp_path / "page.html") == 0
        printed = capsys.readouterr().out + (tmp_path / "page.html").read_text()
        assert (SECRET in printed, "train.py" in printed) == (False, True)


def test_ordinary_arguments_stay_and_a_changed_hidden_one_still_shows():
    assert secrets.for_baseline(HARMLESS) == HARMLESS
    stored = secrets.for_baseline(["--model", "Qwen/Qwen3", "--token", SECRET])
    assert secrets.restored(stored, ["--token", "new", "Qwen/Qwen3"]) == ["--model", "Qwen/Qwen3", "--token", "new"]
    assert not secrets.is_whole(secrets.restored(stored, ["--model", "Qwen/Qwen2", "--token", "new"]))


def test_a_failing_command_s_output_is_quoted_without_it(tmp_path):
    command = [sys.executable, "-c", "import os, sys; sys.exit(f'no {sys.argv[-1]} or {os.getenv(\"HF_TOKEN\")}')"]
    options = {"cwd": tmp_path, "env": {"HF_TOKEN": "from-the-shell"}, "expect": 2}
    assert "no <secret> or <secret>" in report("run", "--", *command, "--token", SECRET, **options)["reason"]


def test_a_reason_stays_text_in_the_review_file(baseline, tmp_path):
    kit("bless", variant(baseline, tmp_path / "run").path, "--reason", "Größe\x1b[2J\nrecords: 1", cwd=tmp_path)
    lines = (tmp_path / "baselines" / "smoke" / "portable.txt").read_text().splitlines()
    assert lines[2:4] == [r"reason: Größe\x1b[2J\nrecords: 1", f"records: {len(baseline.rows)}"]
