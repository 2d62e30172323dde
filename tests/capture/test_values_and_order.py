"""Values keep all their bits, and "first" means first to run."""

import struct

import numpy as np
import pytest
import torch
import xxhash
from torch import nn

import loops
from accuracy_kit import AccuracyKitError, Recorder
from accuracy_kit.readers.runs import open_record
from accuracy_kit.verdicts import compare
from program import codes, judge


def recorded(out, action, dtype=torch.float32):
    model = loops.network().to(dtype)
    optimizer = torch.optim.SGD(model.parameters())
    with Recorder(model, optimizer, out) as recorder:
        action(recorder, model)
        optimizer.step()
    return out


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (1.0, 1.0 + 1e-9),
        (np.float64(1), np.float64(1 + 1e-9)),
        (2**24, 2**24 + 1),
        (2**60, 2**60 + 1),
        *(
            (torch.tensor(2**24, dtype=dtype), torch.tensor(2**24 + 1, dtype=dtype))
            for dtype in (torch.int32, torch.uint64)
        ),
        (torch.tensor([2**24, 0]), torch.tensor([2**24 + 1, 0])),
        (torch.tensor([1.0, 2.0], dtype=torch.float64), torch.tensor([1.0, 2.0 + 1e-12], dtype=torch.float64)),
        ([1.0, 2.0], [1.0, 2.0 + 1e-12]),
        (torch.tensor(1 + 1j), torch.tensor(1 + 2j)),
    ],
)
def test_no_value_is_narrowed(one, other, tmp_path):
    def action(value):
        if np.ndim(value) or np.iscomplexobj(np.asarray(value)):
            return lambda recorder, _: recorder.record_values("loss", "loss", value)
        return lambda recorder, _: recorder.record_loss(value)

    a, same, b = (recorded(tmp_path / str(index), action(value)) for index, value in enumerate((one, one, other)))
    assert (judge(a, same)["verdict"], judge(a, b)["verdict"]) == ("identical", "diverged")
    assert judge(a, b, atol=0)["verdict"] == "diverged"
    assert judge(a, b, rtol=1)["verdict"] == "within_tolerance"


def test_an_fp64_model_keeps_its_token_losses_and_text_is_refused(tmp_path):
    def action(recorder, model):
        inputs, labels = loops.batch()
        logits = model(inputs.double())
        losses.extend(nn.functional.cross_entropy(logits.detach(), labels, reduction="none").tolist())
        nn.functional.cross_entropy(logits, labels).backward()
        with pytest.raises(AccuracyKitError, match="cannot be recorded exactly"):
            recorder.record_loss("1.0")

    losses = []
    (row,) = open_record(recorded(tmp_path, action, torch.float64)).of_kind("token_loss").to_pylist()
    assert (row["dtype"], row["digest"]) == ("float64", xxhash.xxh3_128_hexdigest(struct.pack("<4d", *losses)))


class Backwards(nn.Module):
    """Its parts are made in another order than they run in."""

    def __init__(self, middle="gate", experts=False):
        super().__init__()
        torch.manual_seed(0)
        self.scale, self.head = nn.Parameter(torch.ones(())), nn.Linear(6, 2, bias=False)
        self.extra = nn.ParameterList([torch.ones(6)])
        self.add_module(middle, nn.Linear(6, 6, bias=False))
        self.add_module("experts" if experts else "up", nn.Linear(6, 6, bias=False))
        self.stem = nn.Linear(5, 6, bias=False)
        self.middle = middle

    def forward(self, x):
        x = self.stem(x)
        gate = self.get_submodule(self.middle)(x)
        x = (self.experts if hasattr(self, "experts") else self.up)(x) * gate
        return self.head(x * self.extra[0]) * self.scale


def test_rows_come_in_the_order_of_use(tmp_path):
    loops.plain(tmp_path / "a", Backwards(), activations=["head", "stem", "up"])
    record = open_record(tmp_path / "a")
    forward = ["stem.weight", "gate.weight", "up.weight", "extra.0", "head.weight", "scale"]
    for kind, names in (("compute_weight", forward), ("grad", forward[::-1]), ("activation", ["stem", "up", "head"])):
        assert record.of_kind(kind)["name"].to_pylist() == names * 3
    model = Backwards()
    model.head.register_forward_hook(lambda module, args, output: output.register_hook(lambda grad: grad + 1) and None)
    loops.plain(tmp_path / "b", model, activations=["head", "stem", "up"])
    assert compare(open_record(tmp_path / "b"), record).differences[0].row["name"] == "head.weight"


@pytest.mark.parametrize(
    ("name", "experts", "expected"), [("gate", False, []), ("router", False, []), ("gate", True, ["router-gradient"])]
)
def test_a_router_has_experts_beside_it(name, experts, expected, tmp_path):
    loops.plain(tmp_path / "a", Backwards(name, experts))
    model = Backwards(name, experts)
    model.get_submodule(name).weight.register_hook(lambda grad: grad + 1)
    loops.plain(tmp_path / "b", model)
    result = judge(tmp_path / "b", tmp_path / "a")
    assert (result["first"]["name"], codes(result)) == (f"{name}.weight", expected)
