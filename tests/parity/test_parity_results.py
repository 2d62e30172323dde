"""No part of a model's result hides an error in another."""

import pytest
import torch
from torch import nn

import accuracy_kit
from program import status_of


class Box:
    def __init__(self, logits):
        self.logits = logits


@pytest.mark.parametrize(
    "result",
    [
        lambda y, sign: (y + sign * y.flip(1)).masked_fill(torch.arange(16) > 11, -1e9),
        lambda y, sign: (y, Box(y + sign * y.flip(1))),
    ],
    ids=["a mask", "an object"],
)
def test_a_wrong_result_is_no_pass(result, tmp_path):
    for name, sign in (("reference", 1), ("same", 1), ("wrong", -1)):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16))
        model.forward = lambda x, model=model, sign=sign: result(model[1](model[0](x)), sign)
        with accuracy_kit.tap(model, tmp_path / name):
            model(torch.randn(12, 8))
    assert [status_of("parity", tmp_path / name, tmp_path / "reference") for name in ("same", "wrong")] == [0, 1]
