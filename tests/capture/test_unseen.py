"""What a record lacks is said in every command, and a complete record says nothing."""

import copy
import json

import pytest
import torch
from torch import nn

import loops
from accuracy_kit import Recorder
from accuracy_kit.capture import blind_spots
from accuracy_kit.compare.unseen import unseen_in
from accuracy_kit.readers.runs import open_record
from program import SMOKE_BASELINE, status_of, variant


def unseen(folder):
    return [gap.kind for gap in unseen_in(open_record(folder))]


def late_average(kept):
    def meddle(step, model):
        average = kept.setdefault("average", copy.deepcopy(model).requires_grad_(False))
        for slow, weight in zip(average.parameters(), model.parameters(), strict=True):
            slow.lerp_(weight.detach(), 0.1)

    return meddle


def average_in_a_dictionary(kept):
    def meddle(step, model):
        kept.update({name: kept.get(name, value) * 0.9 + value * 0.1 for name, value in model.state_dict().items()})

    return meddle


def flat_average(kept):
    def meddle(step, model):
        vector = nn.utils.parameters_to_vector(model.parameters()).detach()
        kept["average"] = kept.get("average", vector) * 0.9 + vector * 0.1

    return meddle


def snapshot(kept):
    return lambda step, model: kept.update(copy.deepcopy(model.state_dict()))


@pytest.mark.parametrize(
    ("meddler", "expected"),
    [
        (lambda kept: None, []),
        (snapshot, []),
        (late_average, ["copy"]),
        (average_in_a_dictionary, ["copy"]),
        (flat_average, ["copy"]),
    ],
)
def test_work_beside_the_training(meddler, expected, tmp_path):
    loops.plain(tmp_path, meddle=meddler({}))
    assert unseen(tmp_path) == expected


def test_the_search_for_copies_grows_rare(tmp_path, monkeypatch):
    model, searches = nn.Linear(2, 2), []
    optimizers = [torch.optim.SGD([weight]) for weight in model.parameters()]
    monkeypatch.setattr(blind_spots, "_live_tensors", lambda *_: searches.append(step) or ())
    step = 0
    with Recorder(model, optimizers, tmp_path):
        while (step := step + 1) <= 40:
            model(torch.ones(2)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    assert searches == [0, 2, 3, 4, 8, 16, 32, 41]


def test_checkpointing_the_whole_model_is_no_evaluation(tmp_path):
    model = loops.network()
    checkpoint = torch.utils.checkpoint.checkpoint
    loops.plain(tmp_path, model, lambda inputs: checkpoint(model, inputs.requires_grad_(), use_reentrant=True))
    assert "evaluation" not in open_record(tmp_path).kinds


def test_a_framework_that_no_adapter_knows_is_named(tmp_path):
    loops.plain(tmp_path, type("Engine", (nn.Sequential,), {"__module__": "colossalai.booster"})(*loops.network()))
    assert "Colossal-AI" in dict(unseen_in(open_record(tmp_path)))["framework"]


@pytest.fixture
def dark(tmp_path):
    """A training with no scalar loss, no norm and no module."""
    for name in "ab":
        weight = torch.ones(3, requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        with Recorder(nn.Module(), optimizer, tmp_path / name):
            (weight * 2).backward(torch.ones(3))
            optimizer.step()
    return tmp_path


def test_every_command_says_it_and_strict_refuses_it(dark, capsys, monkeypatch):
    monkeypatch.chdir(dark)
    for command in (["show", "a"], ["compare", "a", "b"], ["bless", "a", "--reason", "First"], ["compare", "a"]):
        assert status_of(*command) == 0
        text = " ".join(capsys.readouterr().out.split())
        assert all(phrase in text for phrase in ("Unseen input:", "Recorder.record_loss", "parameter.0"))
    for flags, status in (([], 0), (["--strict"], 2)):
        assert status_of("compare", "a", "b", "--format", "json", *flags) == status
        gaps = json.loads(capsys.readouterr().out)["unseen"]
        assert [gap["kind"] for gap in gaps] == ["input", "loss", "names"]
    accepted = variant(open_record(dark / "a"), dark / "c", profile={"allow_unseen": [gap["kind"] for gap in gaps]})
    assert status_of("compare", accepted.path, "b", "--strict") == 0


def test_what_only_the_reference_lacks_counts_too(baseline, tmp_path, capsys):
    other = variant(baseline, tmp_path / "other", unseen=[{"kind": "copy", "reason": "an average"}])
    assert status_of("compare", SMOKE_BASELINE, other.path) == 2
    assert "in the reference, an average" in capsys.readouterr().err


@pytest.mark.parametrize(("kinds", "status"), [(["weight", "grad"], 0), (["weight", "loss"], 2)])
def test_a_required_kind_must_be_there_for_a_verdict_or_a_blessing(dark, kinds, status, capsys):
    run = variant(open_record(dark / "a"), dark / "c", profile={"require_kinds": kinds})
    assert status_of("compare", run.path, dark / "b") == status_of("compare", dark / "b", run.path) == status
    assert status_of("bless", run.path, "--reason", "First", "--baselines", dark / "baselines") == status
    assert (capsys.readouterr().err.count("has no loss rows"), (dark / "baselines").exists()) == (
        1.5 * status,
        not status,
    )


def test_a_file_against_itself_and_a_missing_folder_give_no_verdict(baseline, tmp_path):
    run = variant(baseline, tmp_path / "run").path
    assert status_of("compare", run, "--strict") == 0
    for arguments in ([run, run.parent], [run, "--baselines", tmp_path / "missing"], [SMOKE_BASELINE]):
        assert status_of("compare", *arguments) == 2
    assert status_of("run", "smoke", "--check", "--baselines", tmp_path / "missing") == 2
    assert "--strict" in (SMOKE_BASELINE.parents[2] / ".ci" / "align").read_text()


def test_a_training_that_takes_no_norm_lacks_nothing(tmp_path):
    loops.plain(tmp_path, clip=None)
    assert unseen(tmp_path) == []
