"""The operators that are let through lose nothing that float64 would keep, but for one correct rounding."""

import pytest
import torch

from accuracy_kit import portable
from accuracy_kit.errors import PortabilityError
from accuracy_kit.portable.rules.registry import operator_named
from cases import inputs, run
from samples import DEVICES
from unchanged_cases import LISTED, ON_A_GPU, UNCHANGED


def test_each_has_a_case():
    assert set(map(operator_named, UNCHANGED | ON_A_GPU)) == LISTED


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_they_are_exact(dtype, device):
    wrong = []
    for name, case in (UNCHANGED | (ON_A_GPU if device == "cuda" else {})).items():
        tensors = inputs(0, dtype, special=name != "nan_to_num")
        result = run(case, tensors, device)
        expected = case(*(tensor.to(device if name in ON_A_GPU else "cpu", torch.float64) for tensor in tensors))
        if name in ("reciprocal", "full", "new_full", "scalar_tensor") or name.endswith(("Scalar", ".value")):
            expected = expected.to(dtype).double()
        if not torch.equal(result.nan_to_num(7).view(torch.int64), expected.nan_to_num(7).view(torch.int64)):
            wrong.append(name)
    assert wrong == []


def test_those_for_integers_refuse_floats():
    with portable(), pytest.raises(PortabilityError, match=r"aten\.prod\.default on floats"):
        torch.ones(3).prod()
