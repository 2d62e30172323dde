"""What the journal puts off until a step is written, and devices that it cannot use as they are."""

import json
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import oracles
from accuracy_kit import digest
from accuracy_kit.capture import journal as journal_module
from accuracy_kit.capture.journal import Journal
from accuracy_kit.checks import Panel
from accuracy_kit.errors import RecordError
from accuracy_kit.records import merge, parts
from accuracy_kit_kernels import backends
from accuracy_kit_kernels.digest import Shard
from samples import DEVICES, spread_floats

HEADER = {"ranks": 1, "first_step": 0, "environment": {}, "provenance": {}, "profile": {}}
FACTS = {"capabilities": {}, "ties": []}


def end_step(journal, step):
    journal.settle()
    journal.write(step, FACTS)


def record_inputs(folder, device, sketches):
    """As a loader does, the loop writes the next batch over the last."""
    journal = Journal(folder, 0, HEADER, sketches)
    tokens = torch.arange(24, device=device).view(4, 6)
    for step in (1, 2):
        for _ in range(2):
            inputs = [tokens[:, 1:], tokens.T, tokens % 3 == 0, tokens[:0], tokens[0, 0]]
            journal.add_tensors(["input"], ["cut", "turned", "mask", "empty", "scalar"], inputs)
            journal.add_tensors(["input"], ["pixels"], [tokens / 7])
            journal.add_shards(["rng"], [("torch", Shard.whole(tokens.byte()))], per_rank=True)
            journal.add_values("token_loss", "loss", tokens.T)
            tokens += 5
        end_step(journal, step)
    journal.finish({})
    journal.close()
    return parts.path_of(folder, 0).read_text()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sketches", [False, True])
@pytest.mark.parametrize("limit", [600, 1 << 18])
def test_copied_inputs_give_the_lines_of_those_read_at_once(tmp_path, monkeypatch, device, sketches, limit):
    monkeypatch.setattr(journal_module, "_MOST_COPIED", limit)
    copied = record_inputs(tmp_path / "copied", device, sketches)
    monkeypatch.setattr(journal_module, "_MOST_COPIED", -1)
    assert copied == record_inputs(tmp_path / "at once", device, sketches)
    assert all(line == json.dumps(json.loads(line)) for line in copied.splitlines())
    rows = merge.merge(tmp_path / "copied", judge=Panel).of_kind("input").to_pylist()
    assert next(row["digest"] for row in rows if row["name"] == "cut") == digest(torch.arange(24).view(4, 6)[:, 1:])


def test_copies_are_digested_when_triton_was_chosen(tmp_path, monkeypatch):
    monkeypatch.setattr(backends, "_preferred", "triton")
    journal = Journal(tmp_path, 0, HEADER)
    journal.add_tensors(["input"], ["tokens"], [torch.arange(5)])
    end_step(journal, 1)
    journal.finish({})
    journal.close()
    assert merge.merge(tmp_path, judge=Panel).of_kind("input")["digest"].to_pylist() == [
        oracles.digest(torch.arange(5))
    ]


def test_one_thread_writes_a_gpu_s_step_if_the_next_never_ends(tmp_path, monkeypatch):
    event = SimpleNamespace(synchronize=lambda: None)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda device: SimpleNamespace(record_event=lambda: event))
    journal, before = Journal(tmp_path, 0, HEADER), set(threading.enumerate())
    journal._devices.add(torch.device("cuda", 0))

    monkeypatch.setattr(journal_module, "_PATIENCE", 0.01)
    for step in (1, 2):  # the thread ends when it has written, and the next step starts another
        end_step(journal, step)
        for thread in set(threading.enumerate()) - before:
            thread.join()
        assert parts.last_step(tmp_path) == step

    monkeypatch.setattr(journal_module, "_PATIENCE", 3600)
    for step in (3, 4, 5):
        end_step(journal, step)
        assert parts.last_step(tmp_path) == step - 1
    (thread,) = set(threading.enumerate()) - before
    written = threading.Event()
    journal._pending = lambda write=journal._pending: (write(), written.set())
    journal.write_meanwhile()
    assert written.wait(60)
    assert parts.last_step(tmp_path) == 5
    journal.finish({})
    journal.close()
    thread.join()
    assert [line["step"] for line in parts.entries(tmp_path, 0) if "step" in line] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("device", DEVICES)
def test_a_weight_is_read_as_it_is_now_whatever_became_of_it(tmp_path, device):
    journal, weight, expected = Journal(tmp_path, 0, HEADER, sketches=True), torch.ones(4, 6, device=device), []
    changes = [torch.clone, torch.neg, torch.t, torch.Tensor.contiguous, torch.flatten, torch.Tensor.half]
    for step, change in enumerate([*changes, lambda old: old.repeat(2), torch.Tensor.cpu, torch.neg], 1):
        weight = change(weight)
        weight[0] += 1
        journal.add_tensors(["weight"], ["w"], [weight])
        expected.append(oracles.digest(weight.cpu().clone()))
        end_step(journal, step)
    weight.untyped_storage().resize_(0)
    with pytest.raises(RecordError, match="the memory of w is freed"):
        journal.add_tensors(["weight"], ["w"], [weight])
    gone, weight = weakref.ref(weight), None
    assert gone() is None
    journal.finish({})
    journal.close()
    assert merge.merge(tmp_path, judge=Panel).of_kind("weight")["digest"].to_pylist() == expected


@pytest.mark.parametrize("name", ["plain", "\0array", "\\u0000array"])
def test_a_line_keeps_names_and_arrays_apart(tmp_path, name):
    writer = parts.PartWriter(tmp_path, 0, {name: [np.arange(4, dtype=">i2")[::2], name, np.zeros(0)]})
    writer.close()
    assert list(parts.entries(tmp_path, 0)) == [{name: ["00000200", name, ""]}]


class OnMps(torch.Tensor):
    """A stand-in for a tensor on Apple's GPU: it names that device, and refuses FP64 until it is moved."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function == torch.Tensor.device.__get__:
            return torch.device("mps", 0)
        if function is torch.Tensor.to and str(args[1]) == "cpu":
            return args[0].as_subclass(torch.Tensor).clone()
        result = super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
                raise TypeError("the MPS framework doesn't support float64")
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_a_device_without_float64_gives_the_same_rows(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(backends, "_preferred", "reference")
    tensor = spread_floats((300, 301), 0).clamp(-1e9, 1e9).to(dtype)
    assert digest(tensor.as_subclass(OnMps)) == digest(tensor)
    lines = []
    for kind in (torch.Tensor, OnMps):
        journal, held = Journal(tmp_path / kind.__name__, 0, HEADER, sketches=True), tensor.as_subclass(kind)
        journal.add_tensors(["weight"], ["whole", "turned"], [held, held.T])
        journal.add_tensors(["input"], ["data"], [held[:3]])
        journal.add_values("loss", "loss", held[0, 0].float())
        end_step(journal, 1)
        journal.finish({})
        journal.close()
        lines.append(list(parts.entries(tmp_path / kind.__name__, 0)))
    assert lines[0] == lines[1]
