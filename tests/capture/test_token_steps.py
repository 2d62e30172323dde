"""A record keeps tokens' losses at chosen steps and hashes at the others, and `bless` says when that is needed."""

import gc
import json
import re
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import xxhash
from torch import nn

from accuracy_kit import AccuracyKitError, Recorder
from accuracy_kit.logs.formats.alignment_log import lines_of
from accuracy_kit.noise.calibrate import with_floor
from accuracy_kit.profile import loading
from accuracy_kit.readers.registry import open_one
from accuracy_kit.records import store
from program import ROOT, SMOKE_BASELINE, answer, find, judge, kit, sets, status_of, variant


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """A Recorder looks through all of Python's objects for copies of the model, which would take most of the time."""
    gc.freeze()
    yield
    gc.unfreeze()


def losses_at(step, shape=(2, 8)):
    return torch.rand(shape, generator=torch.Generator().manual_seed(step)) + 1


def recorded(out, change=lambda step, losses: losses, shape=(2, 8), parts=1, noise=0.0, **options):
    """The tokens' losses do not feed the gradients, so nothing else shows a change in them."""
    torch.manual_seed(0)
    model = nn.Linear(16, 16)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Recorder(model, optimizer, out, **options) as recorder:
        for step in (1, 2, 3):
            loss = model(torch.ones(16)).square().sum() * (1 + noise)
            for part in (change(step, losses_at(step, shape)) * (1 + noise)).chunk(parts):
                recorder.record_values("token_loss", "tokens", part)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return out


def one_ulp_at(*steps):
    def change(step, losses):
        losses.view(torch.int32)[1, 5] += step in steps
        return losses

    return change


def text_of(capsys, *arguments, expect):
    assert status_of(*arguments) == expect
    printed = capsys.readouterr()
    return " ".join((printed.out + printed.err).split())


def test_only_the_values_of_other_steps_are_dropped(tmp_path, capsys):
    whole, hashed = recorded(tmp_path / "whole"), recorded(tmp_path / "hashed", token_steps=range(2, 99, 2))
    tables = [pq.read_table(run / store.FILE_NAME) for run in (whole, hashed)]
    assert tables[0].drop_columns("values").equals(tables[1].drop_columns("values"))
    rows = open_one(hashed).of_kind("token_loss")
    assert rows["values"].to_pylist() == [None, losses_at(2).flatten().tolist(), None]
    assert rows["digest"].to_pylist() == [
        xxhash.xxh3_128_hexdigest(losses_at(at).numpy().tobytes()) for at in (1, 2, 3)
    ]
    for pair in ((whole, hashed), (hashed, whole)):
        assert (judge(*pair)["verdict"], judge(*pair)["settings"]) == ("identical", [])
    assert "kept at step 2, and hashed at any other" in text_of(capsys, "show", hashed, expect=0)
    assert find(answer("show", hashed, "--step", 1), 1, "token_loss")["values"] is None


@pytest.mark.parametrize(
    ("ours", "theirs", "hashed_in"),
    [([1], "all", ["run"]), ("all", [], ["reference"]), ([1], [3], ["run", "reference"])],
)
def test_one_ulp_in_a_hashed_step_is_red_and_the_remedy_names_the_token(ours, theirs, hashed_in, tmp_path, capsys):
    run = recorded(tmp_path / "run", one_ulp_at(2), token_steps=ours)
    reference = recorded(tmp_path / "reference", token_steps=theirs)
    document = answer("compare", run, reference, expect=1)
    assert (document["differing"]["records"], document["first_token"]) == (1, None)
    assert document["unnamed_token"] == {"step": 2, "name": "tokens", "rank": None, "hashed_in": hashed_in}
    text = text_of(capsys, "compare", run, reference, "--only", "token_loss", "--rtol", 0.1, expect=1)
    assert "the token cannot be named" in text
    assert "no tolerance admits a hash" in text

    advised = json.loads(re.search(r"--set 'record.token_steps=(.*?)'", text)[1])
    run = recorded(tmp_path / "again", one_ulp_at(2), token_steps=advised) if "run" in hashed_in else run
    reference = recorded(tmp_path / "anew", token_steps=advised) if "reference" in hashed_in else reference
    document = judge(run, reference)
    assert (document["first_token"]["index"], document["first_token"]["ulps"]) == ([1, 5], 1)
    assert document["unnamed_token"] is None


def test_a_hash_does_not_hide_another_shape_or_a_nan(tmp_path):
    reference = recorded(tmp_path / "reference", token_steps=[])
    reshaped = judge(recorded(tmp_path / "reshaped", lambda _, losses: losses.view(4, 4), token_steps=[]), reference)
    assert (reshaped["differing"]["records"], reshaped["unnamed_token"]) == (3, None)
    broken = recorded(tmp_path / "broken", lambda _, losses: losses * torch.nan, token_steps=[])
    assert judge(broken, broken)["findings"][0]["code"] == "non-finite"


def test_the_page_draws_the_steps_that_both_sides_keep(tmp_path, capsys):
    run = recorded(tmp_path / "run", one_ulp_at(1, 2, 3), token_steps=[2, 3])
    reference = recorded(tmp_path / "reference", token_steps=[1, 3])
    text_of(capsys, "compare", run, reference, "--html", tmp_path / "page.html", expect=1)
    page = (tmp_path / "page.html").read_text()
    assert re.findall(r'"(step \d)":{"rows"', page) == ["step 3"]
    assert "first at step 1, tokens; the token cannot be named" in page


def test_an_alignment_log_is_refused_for_a_hashed_step(tmp_path):
    (tmp_path / "log").write_text("".join(lines_of(open_one(recorded(tmp_path / "whole")))))
    assert judge(recorded(tmp_path / "listed", token_steps=[1, 2, 3]), tmp_path / "log")["passed"]
    reason = answer("compare", recorded(tmp_path / "hashed", token_steps=[1]), tmp_path / "log", expect=2)["reason"]
    assert "at step 2" in reason
    assert "record.token_steps=all" in reason


def test_a_first_release_baseline_is_refused_for_hashes_of_wide_losses(tmp_path):
    old = variant(open_one(recorded(tmp_path / "narrow")), tmp_path / "old", made_in_format=1).path
    assert judge(recorded(tmp_path / "hashed", token_steps=[]), old)["passed"]
    wide = recorded(tmp_path / "wide", lambda _, losses: losses.double(), token_steps=[])
    assert "kept wider values in FP32" in answer("compare", wide, old, expect=2)["reason"]


@pytest.mark.parametrize(
    ("ours", "theirs"), [([], "all"), ("all", []), pytest.param([], [], marks=[pytest.mark.sweep, pytest.mark.long])]
)
def test_under_noise_the_norm_of_hashed_steps_can_be_red_and_proves_nothing(ours, theirs, tmp_path):
    run, *reruns = (
        open_one(recorded(tmp_path / str(noise), noise=noise, token_steps=theirs)) for noise in (0, 2e-6, -2e-6)
    )
    reference = variant(with_floor(run, reruns), tmp_path / "calibrated").path
    for parts in (1, 2):
        options = {"parts": parts, "noise": 1e-6, "token_steps": ours}
        with pytest.raises(AccuracyKitError, match="only hashed"):
            judge(recorded(tmp_path / f"near {parts}", **options), reference, noise=True)
        far = recorded(tmp_path / f"far {parts}", lambda step, losses: losses + 1e-3 * (step == 2), **options)
        first = judge(far, reference, noise=True)["first"]
        assert (first["step"], first["kind"]) == (2, "token_loss")


@pytest.mark.parametrize("given", [5, "first", [0], [1.5], [True], ["all"], [10**10]])
def test_a_bad_choice_is_refused_once(given):
    with pytest.raises(AccuracyKitError) as refusal:
        loading.load(None, {"record.token_steps": given})
    assert str(refusal.value) == (
        f"record.token_steps = {given!r} (from the command line) is not valid: "
        'it must be "all" or a list of steps from 1, such as [1, 100].'
    )
    with pytest.raises(AccuracyKitError, match="list of steps"):
        Recorder(nn.Linear(1, 1), [], token_steps=given)


def kept_steps(run):
    rows = open_one(run).of_kind("token_loss").to_pylist()
    return sorted({row["step"] for row in rows if row["values"]})


def test_a_profile_reaches_a_script(tmp_path):
    script = ROOT / "examples" / "attention_swap.py"
    flags = ("--out", "run", "--alignment-log", *sets("record.token_steps=[3]"))
    refusal = kit("run", *flags, "--", sys.executable, script, cwd=tmp_path, expect=2).stderr
    assert "record.token_steps=all" in refusal
    assert kept_steps(tmp_path / "run") == [3]


OWN_RECORDER = """
import torch, accuracy_kit
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
with accuracy_kit.Recorder(model, optimizer, token_steps=[1]):
    for _ in range(3):
        torch.nn.functional.cross_entropy(model(torch.ones(2, 2)), torch.arange(2)).backward()
        optimizer.step()
"""


@pytest.mark.sweep
@pytest.mark.long
def test_a_profile_adds_to_a_recorder_and_reaches_the_reference_training(tmp_path):
    choice = sets("record.token_steps=[3]")
    kit("run", "--out", "own", *choice, "--", sys.executable, "-c", OWN_RECORDER, cwd=tmp_path)
    assert kept_steps(tmp_path / "own") == [1, 3]
    kit("run", "smoke", "--out", "smoke", "--check", *choice, cwd=tmp_path)
    assert kept_steps(tmp_path / "smoke") == [3]


def blessed(capsys, run, folder):
    return text_of(capsys, "bless", run, "--name", "x", "--reason", "A test", "--baselines", folder, expect=0)


def test_bless_warns_of_tokens_and_takes_the_run_that_follows_its_advice(tmp_path, capsys):
    folder, shape = tmp_path / "baselines", (2, 1 << 16)
    text = blessed(capsys, recorded(tmp_path / "whole", shape=shape), folder)
    (path,) = folder.glob("*/*.parquet")
    assert f"the baseline has {path.stat().st_size / 1e6:.2f} MB" in text
    assert "set record.token_steps = [1]" in text
    assert "sketches" not in text
    assert "record.every" not in text

    run = recorded(tmp_path / "hashed", shape=shape, token_steps=[1])
    text = blessed(capsys, run, folder)
    assert (text.split()[0], "Warning" in text, path.stat().st_size < 1e6) == ("BLESSED", False, True)
    assert blessed(capsys, run, folder).startswith("UNCHANGED")
    plain = recorded(tmp_path / "plain", shape=shape, token_steps=[1], sketches=False)
    assert blessed(capsys, plain, folder).startswith("BLESSED")


@pytest.mark.parametrize(
    ("kind", "count", "column", "width", "remedy"),
    [
        ("optimizer", 1_000, "sketch", 400, "record.sketches = false"),
        ("optimizer", 10_000, "name", 40, "record.every"),
        ("input", 10_000, "name", 40, "most of them are inputs"),
        ("buffer", 10, "values", 40_000, "record.include"),
    ],
)
def test_bless_names_the_one_remedy_that_fits(kind, count, column, width, remedy, tmp_path, capsys):
    def grown(rows):
        like = find(rows, 10, "optimizer") | {"kind": kind}
        for number, noise in enumerate(np.random.default_rng(0).random((count, width), np.float32)):
            rows.append(like | {"name": str(number), column: noise.tobytes().hex() if column == "name" else noise})

    text = blessed(capsys, variant(store.read(SMOKE_BASELINE), tmp_path / "run", grown).path, tmp_path / "baselines")
    warning = text.partition("Warning")[2]
    assert (remedy in warning, warning.count(" take ")) == (True, 1)
