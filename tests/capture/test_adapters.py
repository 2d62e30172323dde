"""The adapter interface: a framework from a package of its own, loops with main copies, and the reference trainer."""

import copy
import math
import shutil
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import loops
import oracles
from accuracy_kit import Recorder, flat_shards
from accuracy_kit.checks import findings_of
from accuracy_kit.compare.unseen import unseen_in
from accuracy_kit.readers.runs import open_record
from program import ROOT, kit, report, sets
from ranks import on_ranks
from training import job_of, train

TOY = ROOT / "tests" / "toy_framework"


def digests(record, kind, step):
    return {row["name"]: row["digest"] for row in record.of_kind(kind).to_pylist() if row["step"] == step}


def codes(record):
    return [finding.code for finding in findings_of(record)]


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_a_flat_range_becomes_the_boxes_that_hold_it(shape, data):
    whole = torch.arange(math.prod(shape)).view(shape)
    start = data.draw(st.integers(0, whole.numel()))
    flat = whole.flatten()[start : data.draw(st.integers(start, whole.numel()))]
    shards = list(flat_shards(flat, shape, start))
    boxes = [
        whole[tuple(slice(low, low + size) for low, size in zip(at, local.shape, strict=True))]
        for local, _, at in shards
    ]
    assert [box.tolist() for box in boxes] == [shard.local.tolist() for shard in shards]
    assert [value for box in boxes for value in box.flatten().tolist()] == flat.tolist()


def _train_flatland(folder):
    sys.path.append(str(TOY))
    import flatland

    for name in ("right", "stale"):
        engine = flatland.Engine(flatland.network(), clip=0.1)
        if name == "stale":
            engine.refresh = lambda: None
        with Recorder(engine.model, engine, folder / name):
            flatland.train(engine)
        if name == "right":
            final = {key: oracles.digest(weight.detach()) for key, weight in engine.model.named_parameters()}
    return {key: oracles.digest(weight.detach()) for key, weight in flatland.network().named_parameters()}, final


def test_a_framework_with_flat_buffers_is_recorded_by_name(tmp_path):
    assert len((TOY / "flatland_adapter.py").read_text().splitlines()) < 100
    initial, final = on_ranks(3, _train_flatland, tmp_path)[0]
    record = open_record(tmp_path / "right")
    assert (digests(record, "weight", 0), digests(record, "cast_weight", 3)) == (initial, final)
    for kind in ("compute_weight", "grad", "clipped_grad"):
        assert digests(record, kind, 2).keys() == initial.keys()
    assert digests(record, "grad", 2) != digests(record, "clipped_grad", 2)
    assert {"0.bias.exp_avg", "2.weight.step"} < digests(record, "optimizer", 1).keys()
    assert (record.metadata.adapter, codes(record), unseen_in(record)) == ("flatland", [], [])
    assert codes(open_record(tmp_path / "stale")) == ["stale-weights"]


def test_an_unchanged_script_finds_the_adapter_and_without_it_says_what_is_unseen(tmp_path):
    command = ("--", sys.executable, "flatland.py")
    shutil.copy(TOY / "flatland.py", tmp_path)
    alone = report("run", *command, cwd=tmp_path)
    assert (alone["adapter"], [gap["kind"] for gap in alone["unseen"]]) == ("torch", ["names"])
    installed = {"cwd": tmp_path, "env": {"PYTHONPATH": str(TOY)}}
    assert report("run", "--strict", *command, **installed)["adapter"] == "flatland"
    refused = kit("run", *sets("accuracy_mode=true"), *command, **installed, expect=2)
    assert "reproducible norm" in refused.stderr


def test_a_broken_adapter_is_named(tmp_path, monkeypatch, capsys):
    (tmp_path / "broken-1.dist-info").mkdir()
    (tmp_path / "broken-1.dist-info" / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (tmp_path / "broken-1.dist-info" / "entry_points.txt").write_text("[accuracy_kit.adapters]\nmine = math:tau\n")
    monkeypatch.syspath_prepend(tmp_path)
    loops.plain(tmp_path / "run")
    assert "mine = math:tau cannot be loaded" in capsys.readouterr().err
    assert not (tmp_path / "run" / "records.parquet").exists()


def with_main_copies(
    out, refresh="after the step", holder="list", order=1, micro_batches=1, noise=0, rounded=None, lr=0.1
):
    wide = nn.Sequential(loops.network(), nn.Linear(2, 9), nn.LayerNorm(9), nn.Linear(9, 9), nn.LayerNorm(9))
    model = copy.deepcopy(wide).bfloat16()
    mains = list(wide.parameters())
    if holder == "list":
        mains = [weight.detach().float().requires_grad_() for weight in model.parameters()]
    optimizer = torch.optim.AdamW(mains[::order], lr=lr)

    def copy_back(when):
        for weight, main in zip(model.parameters(), mains, strict=True) if when == refresh else ():
            weight.data.copy_(rounded(main.detach(), weight.detach()) if rounded else main)

    model.register_forward_pre_hook(lambda *_: copy_back("in a hook"))
    with Recorder(model, optimizer, out):
        for _ in range(3):
            optimizer.zero_grad()
            for _ in range(micro_batches):
                inputs, labels = loops.batch()
                loss = nn.functional.cross_entropy(model(inputs.bfloat16()).float(), labels)
                copy_back("after the forward")
                loss.backward()
                for weight, main in zip(model.parameters(), mains, strict=True) if refresh != "no gradients" else ():
                    gradient = weight.grad.float() + noise * torch.randn_like(main)
                    main.grad, weight.grad = gradient if main.grad is None else main.grad + gradient, None
            optimizer.step()
            copy_back("after the step")
    names = [name for name, _ in model.named_parameters()]
    return dict(zip(names, (oracles.digest(main.detach()) for main in mains), strict=True))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, []),
        ({"refresh": "in a hook"}, []),
        ({"holder": "module"}, []),
        ({"order": -1}, []),
        ({"order": -1, "micro_batches": 2}, []),
        ({"refresh": "never"}, ["stale-weights"]),
        ({"refresh": "after the forward"}, ["stale-weights"]),
        ({"refresh": "never", "holder": "module"}, ["stale-weights"]),
        ({"refresh": "no gradients"}, ["stuck-weights"]),
    ],
)
def test_main_copies_take_the_model_s_names_and_stale_weights_are_found(options, expected, tmp_path):
    final = with_main_copies(tmp_path, **options)
    assert final == with_main_copies(None, **options)
    record = open_record(tmp_path)
    assert (digests(record, "weight", 3), codes(record)) == (final, expected)
    assert "names" not in dict(unseen_in(record))


def truncated(main, weight, noise=0):
    return ((main.view(torch.int32) + noise) & -65536).view(torch.float32)


def stochastic(main, weight):
    return truncated(main, weight, torch.randint(1 << 16, main.shape, dtype=torch.int32))


def late(steps):
    history = {}

    def rounded(main, weight):
        mains = history.setdefault(weight.data_ptr(), [weight.float()] * steps)
        mains.append(main.clone())
        return mains.pop(0)

    return rounded


@pytest.mark.parametrize(
    ("rounded", "lr", "named"),
    [
        (stochastic, 0.1, None),
        (stochastic, 1e-4, None),
        (truncated, 0.1, "0.0.weight"),
        (late(1), 1e-4, "0.0.weight"),
        (lambda main, weight: weight if main.shape == (9, 9) else stochastic(main, weight), 0.1, "(3.weight)"),
    ],
)
def test_stochastic_rounding_is_told_from_stale_weights(rounded, lr, named, tmp_path):
    with_main_copies(tmp_path, rounded=rounded, lr=lr)
    found = [(finding.code, str(named) in finding.message) for finding in findings_of(open_record(tmp_path))]
    assert found == [("stale-weights", True)] * bool(named)


def test_a_pairing_in_doubt_gives_no_finding_and_is_said(tmp_path):
    with_main_copies(tmp_path, order=-1, noise=10)
    record = open_record(tmp_path)
    assert (codes(record), "started equal" in dict(unseen_in(record))["names"]) == ([], True)


TWO_MODULES = """
import torch
encoder, head = (torch.nn.Linear(size, 4).bfloat16() for size in (3, 4))
unrelated = torch.nn.LayerNorm(4).bfloat16()
for module in (encoder, head, unrelated):
    torch.nn.init.zeros_(module.bias)
weights = [*encoder.parameters(), *head.parameters()]
mains = [weight.detach().float().requires_grad_() for weight in weights]
optimizer = torch.optim.AdamW(mains, 0.1)
for step in range(3):
    head(encoder(torch.randn(5, 3).bfloat16())).square().sum().backward()
    for weight, main in zip(weights, mains):
        main.grad, weight.grad = weight.grad.float(), None
    optimizer.step()
    for weight, main in zip(weights, mains):
        if weight is not head.weight:
            weight.data.copy_(main)
"""


def test_main_copies_of_two_modules(tmp_path):
    (tmp_path / "train.py").write_text(TWO_MODULES)
    kit("run", "--out", "a", "--", sys.executable, "train.py", cwd=tmp_path, expect=1)
    record = open_record(tmp_path / "a")
    assert sorted(digests(record, "weight", 3)) == ["model0.bias", "model0.weight", "model1.bias", "model1.weight"]
    assert [(finding.code, "(model1.weight)" in str(finding)) for finding in findings_of(record)] == [
        ("stale-weights", True)
    ]


def test_the_options_hold_for_the_reference_training(tmp_path):
    options = ['record.include=["layers.0.*"]', 'record.exclude=["*.experts.*"]', 'record.per_rank=["*.router.*"]']
    options += ['record.activations=["layers.0.attention"]', "parallel.ranks=2", "steps=1"]
    record = train({"run": job_of(tmp_path, "invariant", *options)})["run"]
    for kind in ("compute_weight", "grad", "weight", "cast_weight", "optimizer"):
        rows = record.of_kind(kind).to_pylist()
        assert {row["name"].split(".")[2] for row in rows} == {"attention_norm", "attention", "expert_norm", "router"}
        assert {("router" in row["name"], row["rank"]) for row in rows} == {(False, None), (True, 0), (True, 1)}
    assert {name.partition("#")[0] for name in digests(record, "activation", 1)} == {"layers.0.attention"}
    assert codes(record) == []
