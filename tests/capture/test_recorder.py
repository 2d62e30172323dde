"""The Recorder in one process."""

import copy
import gc
import pickle
import sys
import threading
import tracemalloc
from functools import partial
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from torch import nn

import loops
import oracles
from accuracy_kit import AccuracyKitError, Recorder, clip_grad_norm_
from accuracy_kit.checks import findings_of
from accuracy_kit.readers.runs import open_record
from accuracy_kit.verdicts import compare

INTEGRATIONS = {
    "plain": loops.plain,
    "accumulation": partial(loops.plain, micro_batches=3),
    "checkpointing": loops.checkpointed,
    "reentrant checkpointing": partial(loops.checkpointed, reentrant=True),
    "compile": loops.compiled,
    "amp": loops.scaled,
    "fused amp": partial(loops.scaled, fused=True),
    "two models and optimizers": loops.adversarial,
    "closure": loops.with_closure,
}
ON_A_GPU = pytest.param(partial(loops.scaled, fused=True, device="cuda"), id="amp on a gpu", marks=pytest.mark.gpu)


def table_of(folder):
    return pd.read_parquet(folder / "records.parquet")


def names(table, step, kind):
    return table[(table.step == step) & (table.kind == kind)].name.tolist()


def codes(record):
    return [finding.code for finding in findings_of(record)]


@pytest.mark.parametrize("loop", [*(pytest.param(loop, id=name) for name, loop in INTEGRATIONS.items()), ON_A_GPU])
def test_recording_changes_no_bit_and_sees_the_real_weights(loop, tmp_path):
    unrecorded = loop(None)
    assert loop(tmp_path / "a") == loop(tmp_path / "b") == unrecorded
    table = table_of(tmp_path / "a")
    last = table[table.step == table.step.max()]
    assert last[last.kind == "weight"].digest.tolist() == unrecorded
    assert {"input", "loss", "grad", "clipped_grad", "lr", "optimizer"} <= set(last.kind)
    assert compare(open_record(tmp_path / "a"), open_record(tmp_path / "b")).passed


def test_the_rows_hold_what_the_loop_really_used(tmp_path):
    model = loops.network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    inputs, labels = loops.batch()
    original = nn.Module.__call__
    with Recorder(model, optimizer, out=tmp_path) as recorder:
        logits = model(inputs)
        loss = nn.CrossEntropyLoss()(logits, labels)
        loss.backward()
        with torch.no_grad():
            model(inputs + 1)
        raw = model[0].weight.grad.clone()
        norm = clip_grad_norm_(model.parameters(), 0.125)
        recorder.record("logits", logits)
        optimizer.step()
    assert nn.Module.__call__ is original
    rows = table_of(tmp_path).query("step == 1").set_index(["kind", "name"]).sort_index()
    tensors = {("input", "args.0"): inputs, ("input", "target"): labels, ("activation", "logits"): logits}
    tensors |= {("grad", "0.weight"): raw, ("clipped_grad", "0.weight"): model[0].weight.grad}
    assert {key: rows.digest[key] for key in tensors} == {
        key: oracles.digest(tensor.detach()) for key, tensor in tensors.items()
    }
    assert len(rows.loc["input"]) == 2
    assert [rows.value[kind].item() for kind in ("loss", "grad_norm", "lr")] == [loss.item(), norm.item(), 0.25]
    assert (
        rows["values"]["token_loss"].item().tolist()
        == nn.functional.cross_entropy(logits, labels, reduction="none").tolist()
    )
    assert rows.loc["rng"].index.tolist() == ["torch"]
    capabilities = {"clips": True, "reproducible_norm": True, "norms_of_all": ["grad_norm"]}
    assert open_record(tmp_path).metadata.capabilities == capabilities


@pytest.mark.parametrize("threshold", [0, 1e39, float("inf")])
def test_clipping_that_is_off_records_the_norm_alone(tmp_path, threshold):
    model = loops.network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    inputs, labels = loops.batch()
    with Recorder(model, optimizer, out=tmp_path):
        nn.CrossEntropyLoss()(model(inputs), labels).backward()
        raw = model[0].weight.grad.clone()
        norm = clip_grad_norm_(model.parameters(), threshold)
        assert torch.equal(model[0].weight.grad, raw)
        optimizer.step()
    rows = table_of(tmp_path)
    assert rows.query("kind == 'grad_norm'").value.tolist() == [norm.item()]
    assert "clip_coef" not in set(rows.kind)
    assert not open_record(tmp_path).metadata.capabilities.get("clips")


def test_names_for_micro_batches_wrappers_and_several_models(tmp_path):
    loops.plain(tmp_path / "a", micro_batches=3)
    assert names(table_of(tmp_path / "a"), 1, "loss") == ["loss", "loss#2", "loss#3"]
    loops.compiled(tmp_path / "b")
    assert names(table_of(tmp_path / "b"), 1, "weight")[0] == "0.weight"
    loops.adversarial(tmp_path / "c")
    table = table_of(tmp_path / "c")
    assert (table.step.max(), names(table, 3, "lr")) == (3, ["group.0", "optimizer1.group.0"])
    assert names(table, 3, "grad")[::7] == ["critic.4.bias", "maker.weight"]
    loops.checkpointed(tmp_path / "d")
    assert names(table_of(tmp_path / "d"), 2, "activation") == ["2"]


@pytest.mark.parametrize("fused", [False, True])
def test_skipped_steps_are_marked_and_are_no_fault(fused, tmp_path):
    loops.scaled(tmp_path, fused)
    table = table_of(tmp_path)
    assert table[table.name == "amp.skipped"].value.tolist() == [1, 0, 0, 0]
    assert table.query("step == 1 and kind == 'grad'").non_finite.sum() > 0
    assert codes(open_record(tmp_path)) == []


def test_copies_and_other_threads_add_no_rows(tmp_path):
    class Waiting(nn.Module):
        def forward(self):
            inside.set()
            done.wait()

    inside, done = threading.Event(), threading.Event()

    def start_a_thread(step, model):
        if step == 1:
            threading.Thread(target=Waiting(), daemon=True).start()
            inside.wait()
        pickle.loads(pickle.dumps(copy.deepcopy(model)))(loops.batch()[0])

    loops.plain(tmp_path, meddle=start_a_thread, activations=["2"])
    done.set()
    table = table_of(tmp_path)
    assert (names(table, 3, "activation"), names(table, 3, "input")) == (["2"], ["args.0", "target"])


def test_cadence_and_filters(tmp_path):
    final = loops.plain(tmp_path, every=2, include=["0.*", "2.*"], exclude="*.bias")
    table = table_of(tmp_path)
    assert table[table.kind == "loss"].step.tolist() == [1, 2, 3]
    assert table[table.kind == "grad"].step.tolist() == [2, 2]
    weights = table[table.kind == "weight"]
    assert (weights.step.unique().tolist(), weights.digest.tolist()[-2:]) == ([0, 2, 3], [final[0], final[2]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "not a cadence"),
        ({"include": ["9.*"]}, "matches nothing"),
        ({"activations": ["x"]}, "matches nothing"),
        ({"allow_findings": ["gradients-lost"]}, "Did you mean gradient-lost"),
    ],
)
def test_bad_options(options, message, tmp_path):
    with pytest.raises(AccuracyKitError, match=message):
        loops.plain(tmp_path, **options)


def test_a_crash_leaves_the_finished_steps_and_nothing_is_overwritten(tmp_path):
    with pytest.raises(ZeroDivisionError):
        loops.plain(tmp_path, meddle=lambda step, model: 1 / (step - 2))
    metadata = open_record(tmp_path).metadata
    assert (metadata.finished, metadata.steps) == (False, 2)
    with pytest.raises(AccuracyKitError, match="already holds a run"):
        loops.plain(tmp_path)


def test_memory_does_not_grow_with_the_steps(tmp_path):
    model = loops.network()
    optimizer, held = torch.optim.AdamW(model.parameters()), []
    with Recorder(model, optimizer, out=tmp_path):
        for step in range(301):
            model(loops.batch()[0]).sum().backward()
            optimizer.step()
            if step == 50:
                tracemalloc.start()
            if step in (100, 300):
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 20_000


def tied():
    model = loops.network()
    model[3] = nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7))
    model[3][1].weight = model[3][0].weight
    return model


def untie(step, model):
    if step == 1:
        model[3][1].weight = nn.Parameter(model[3][0].weight.detach().clone(), requires_grad=False)


def left_out(out):
    model = loops.network()
    loops.plain(out, model, trained=model[2:].parameters())


def probe(out):
    model = loops.network()
    loops.plain(out, model, trained=model[4].parameters())


def frozen_and_unused(out):
    model = loops.network()
    model[0].requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(3))
    model.register_buffer("mask", torch.tensor([-torch.inf]))
    loops.plain(out, model)


def tiny_updates(out):
    model = loops.network().bfloat16()
    loops.plain(out, model, lambda inputs: model(inputs.bfloat16()), lr=1e-7)


@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        (left_out, ["stuck-weights"]),
        (partial(loops.plain, lr=0.0), ["stuck-weights"]),
        (lambda out: loops.plain(out, tied(), meddle=untie), ["tied-weights-differ"]),
        (partial(loops.plain, scale=torch.inf), ["non-finite"]),
        (lambda out: loops.plain(out, tied()), []),
        (probe, []),
        (frozen_and_unused, []),
        (tiny_updates, ["updates-lost"]),
    ],
)
def test_findings_of_one_run(loop, expected, tmp_path):
    loop(tmp_path)
    assert codes(open_record(tmp_path)) == expected


@pytest.mark.parametrize(
    ("change", "code", "phrase"),
    [
        ({"scale": 3}, "gradient-scaled", "the accumulation count, 3"),
        ({"lr": 0.2}, "lr-differs", "0.2"),
        ({"data": 1}, "input-differs", "args.0"),
        ({"clip": None}, "clipping-off", "this run does not"),
    ],
)
def test_findings_between_two_runs(change, code, phrase, tmp_path):
    loops.plain(tmp_path / "reference", micro_batches=3)
    loops.plain(tmp_path / "run", micro_batches=3, **change)
    (finding,) = compare(open_record(tmp_path / "run"), open_record(tmp_path / "reference")).findings
    assert finding.code == code
    assert phrase in finding.message


def test_a_library_s_upgrade_is_listed_and_keeps_the_baseline(tmp_path, monkeypatch):
    records = []
    for version in ("0.1", "0.2"):
        monkeypatch.setitem(sys.modules, "trl", SimpleNamespace(__version__=version))
        model = loops.network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
        with Recorder(model, optimizer, out=tmp_path / version):
            model(loops.batch()[0]).sum().backward()
            optimizer.step()
        records.append(open_record(tmp_path / version))
    assert compare(*reversed(records)).environment == [("trl", "0.1", "0.2")]
    assert records[0].metadata.environment["key"] == records[1].metadata.environment["key"]
