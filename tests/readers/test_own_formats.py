"""A team's own formats, read through the entry points of its own package."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.readers import Curve, scalar_record, tensor_record
from program import ROOT, SMOKE_BASELINE, judge, status_of

PACKAGE = ROOT / "tests" / "toy_format"


@pytest.fixture
def installed(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(PACKAGE)
    monkeypatch.chdir(tmp_path)


def toy_log(path, losses, every=1):
    path.write_text(f"TOYLOG every={every}\n" + "".join(f"{step}|{loss}\n" for step, loss in losses.items()))
    return path


def toy_weights(path, last=5):
    path.write_bytes(b'TOYBIN\n{"w": [2, 3]}\n' + np.array([0, 1, 2, 3, 4, last], "<f4").tobytes())
    return path


def test_without_the_package_the_format_is_unknown(tmp_path):
    assert status_of("show", toy_weights(tmp_path / "a")) == 2


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize(
    ("write", "description"),
    [(lambda path, last: toy_log(path, {1: 9.0, 2: last}), "a toy log"), (toy_weights, "a toy checkpoint")],
)
def test_it_is_shown_blessed_and_compared(write, description, tmp_path, capsys):
    assert status_of("show", write(tmp_path / "a", 5)) == 0
    assert description in capsys.readouterr().out
    assert status_of("bless", "a", "--name", "toy", "--reason", "The first") == 0
    assert status_of("compare", write(tmp_path / "same", 5), "--name", "toy") == 0
    assert status_of("compare", write(tmp_path / "other", 6), "--name", "toy") == 1


@pytest.mark.usefixtures("installed")
def test_its_traits_line_it_up_with_other_sources(baseline, tmp_path):
    losses = dict(enumerate(baseline.of_kind("loss")["value"].to_pylist(), 1))
    assert judge(SMOKE_BASELINE, toy_log(tmp_path / "a", losses))["verdict"] == "identical"
    some = {step: losses[step] for step in (5, 10)}
    assert judge(SMOKE_BASELINE, toy_log(tmp_path / "b", some, every=5))["verdict"] == "within_tolerance"
    with pytest.raises(AccuracyKitError, match="no loss for steps 6 to 9"):
        judge(SMOKE_BASELINE, toy_log(tmp_path / "c", some))
    torch.save({"w": torch.arange(6.0).view(2, 3)}, tmp_path / "saved")
    assert judge(toy_weights(tmp_path / "d"), tmp_path / "saved")["verdict"] == "identical"
    assert judge(toy_weights(tmp_path / "e", 6), tmp_path / "saved")["tensors"][0]["first_index"] == [1, 2]
    with pytest.raises(AccuracyKitError, match=r"is a toy log, and .* is a toy checkpoint"):
        judge(tmp_path / "a", tmp_path / "d")


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("missing:read", "the reader bad (missing:read) failed"),
        ("math:sqrt", "the reader bad (math:sqrt) failed"),
        ("builtins:str", "it returned a str"),
        ("toy_files:read_losses", "Uninstall one reader"),
    ],
)
def test_a_broken_reader_is_named_and_does_not_stop_runs(target, cause, tmp_path, monkeypatch, capsys):
    info = tmp_path / "site" / "bad-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: bad\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[accuracy_kit.readers]\nbad = {target}\n")
    monkeypatch.syspath_prepend(info.parent)
    assert status_of("show", toy_log(tmp_path / "a", {1: 2.0})) == 2
    assert cause in " ".join(capsys.readouterr().err.split())
    assert status_of("show", SMOKE_BASELINE) == 0


def test_the_builders_refuse_what_they_could_not_compare(tmp_path):
    names = {"form": "toy", "description": "a toy"}
    for curve, cause in ((Curve({1: 1.0}, kind="los"), "Did you mean loss"), (Curve({-1: 1.0}), "the step -1")):
        with pytest.raises(AccuracyKitError, match=cause):
            scalar_record(tmp_path, [curve], **names)
    for entries, cause in (
        ({"a": object()}, "gave a object"),
        ({"a": np.array(["x"])}, "no digest"),
        ({}, "no tensor"),
    ):
        with pytest.raises(AccuracyKitError, match=cause):
            tensor_record(tmp_path, entries, **names)


def test_scalars_are_read_without_torch(tmp_path):
    code = "import sys, pathlib, toy_files; assert toy_files.read_losses(pathlib.Path(sys.argv[1]))"
    code += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, toy_log(tmp_path / "a", {1: 2.0})], cwd=PACKAGE, check=True)
