"""No secret of a command reaches a baseline or a report."""

import sys
import tomllib

import pyarrow.parquet as pq
import pytest

from accuracy_kit.records import redaction, secrets
from program import ROOT, kit, status_of, variant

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
    ["--api_keys", "one", SECRET, "--lr", "1"],
    ["--config", f'{{"api_keys": ["one", "{SECRET}"]}}'],
    ["sh", "-c", f"python train.py --password 'two {SECRET}' --tokens one {SECRET}"],
]
UNMARKED = [[SECRET], ["-p", SECRET], [f"-p{SECRET}"], [f"--login={SECRET}"], ["--task", SECRET]]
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
def test_it_is_in_no_record_baseline_or_report(words, baseline, tmp_path, capsys):
    run, other = (run_with(baseline, tmp_path / name, given).path for name, given in (("a", words), ("b", [])))
    folder = ("--baselines", tmp_path / "baselines")
    assert status_of("bless", run, "--reason", "First", *folder) == 0
    blessed = tmp_path / "baselines" / "smoke" / "portable.parquet"
    assert SECRET not in str(pq.read_schema(run).metadata)
    assert SECRET not in str(pq.read_schema(blessed).metadata) + blessed.with_suffix(".txt").read_text()
    capsys.readouterr()
    assert (status_of("compare", run, *folder), "Settings" in capsys.readouterr().out) == (0, False)
    for form in ("text", "json"):
        assert status_of("show", run, "--format", form) == 0
        assert status_of("compare", run, other, "--format", form, "--html", tmp_path / "page.html") == 0
    printed = capsys.readouterr().out + (tmp_path / "page.html").read_text()
    assert (SECRET in printed, "train.py" in printed) == (False, True)


def test_ordinary_arguments_stay_and_a_changed_hidden_one_still_shows():
    assert secrets.without_secrets(HARMLESS) == HARMLESS
    stored = secrets.without_secrets(["--model", "Qwen/Qwen3", "--token", SECRET])
    assert secrets.restored(stored, ["--token", "new", "Qwen/Qwen3"]) == ["--model", "Qwen/Qwen3", "--token", "new"]
    assert not secrets.is_whole(secrets.restored(stored, ["--model", "Qwen/Qwen2", "--token", "new"]))


NAMES = "api_keys db-pw dbPw tokens pin simPin passwords passcode secret-value password2 creds otp hf-tokens max-key"


@pytest.mark.parametrize("name", NAMES.split())
@pytest.mark.parametrize("value", ["swordfish", "123456789", "adam"])
def test_a_secret_may_look_like_a_setting(name, value):
    for words in ([f"--{name}", value], [f"--{name}={value}"], [f"{name}={value}"]):
        texts = secrets.without_secrets(words)
        assert value not in " ".join([*texts, redaction.redacted(" ".join(words))])


@pytest.mark.parametrize("value", ["swordfish", "correct-horse", "123456789", "481516"])
def test_a_word_or_a_long_number_that_nothing_explains_is_in_no_baseline(value):
    for words in ([value], ["-p", value], [f"--login={value}"], ["--model-type", "gpt", value]):
        stored = secrets.without_secrets(["python", *words])
        assert value not in " ".join(stored)
        assert secrets.without_secrets(stored) == stored
        assert secrets.restored(stored, ["python", *words]) == ["python", *words]


def test_settings_that_are_named_like_secrets_stay_readable():
    megatron = tomllib.loads((ROOT / "examples" / "megatron" / "pretrain_gpt.toml").read_text())["command"]
    more = (
        "--max-tokens 512 --tokens 4096 --train-tokens 146484375 --pin-memory --dataloader-pin True --seed 20240817 "
        "--moe-token-dispatcher-type alltoall --eos-token-id 50256 --spin 3 --split 969,30,1 max_new_tokens=20"
    )
    command = [*megatron, *more.split()]
    assert secrets.without_secrets(command) == command
    for text in (" ".join(command), "Missing keys: w", "--json-keys text label"):
        assert redaction.redacted(text, command) == text


def test_several_secrets_of_one_option_are_restored_in_order():
    command = ["python", "--keys", "a", "b", "c", "--lr", "1"]
    assert secrets.restored(secrets.without_secrets(command), command) == command


def test_words_that_share_a_mark_are_restored_in_their_places():
    marks = {}
    first, second = next(
        (marks[mark], word)
        for word in (f"data/{number}" for number in range(300))
        if marks.setdefault(mark := secrets.without_secrets([word])[0], word) != word
    )
    command = ["python", first, second, "--data", second, "--out", first]
    assert secrets.restored(secrets.without_secrets(command), command) == command


def test_a_mark_does_not_give_a_pin_away():
    def stored(pin):
        return secrets.without_secrets(["python", "--door", str(pin)])

    assert sum(stored(pin) == stored(481516) for pin in range(481000, 482000)) > 1
    assert secrets.without_secrets(["--password", "4821"]) == ["--password", "<secret>"]


def test_a_failing_command_s_output_is_quoted_without_it(tmp_path):
    command = [sys.executable, "-c", "import os, sys; sys.exit(f'no {sys.argv[-1]} or {os.getenv(\"HF_TOKEN\")}')"]
    options = {"cwd": tmp_path, "env": {"HF_TOKEN": "from-the-shell"}, "expect": 2}
    assert "no <secret> or <secret>" in kit("run", "--", *command, "--token", SECRET, **options).stderr


def test_a_reason_stays_text_in_the_review_file(baseline, tmp_path):
    kit("bless", variant(baseline, tmp_path / "run").path, "--reason", "Größe\x1b[2J\nrecords: 1", cwd=tmp_path)
    lines = (tmp_path / "baselines" / "smoke" / "portable.txt").read_text().splitlines()
    assert lines[2:4] == [r"reason: Größe\x1b[2J\nrecords: 1", f"records: {len(baseline.rows)}"]


def test_a_password_with_an_equals_sign_is_no_assignment():
    shared = secrets.without_secrets(["python", "-u", "Zq7x=word", "--set", "model.layers=2"])
    assert ("Zq7x" in shared[2], shared[4], secrets.without_secrets(shared)) == (False, "model.layers=2", shared)
