"""Operators that neither take nor return tensors need no rule, and open no way around the rules."""

import pytest
import torch

from accuracy_kit import portable
from accuracy_kit.errors import PortabilityError
from oracles import bits

LIBRARY = torch.library.Library("tensorless", "DEF")
STATE = {}


def define(schema, function, key="CompositeExplicitAutograd"):
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, function, key)
    return getattr(torch.ops.tensorless, name)


@pytest.mark.parametrize(
    ("schema", "arguments", "answer"),
    [
        ("cuda_version() -> int?", (), 12080),  # as torchaudio asks while it is imported
        ("is_available() -> bool", (), True),
        ("codecs(str kind, Device? device) -> (str[], SymInt)", ("audio", torch.device("cpu")), (["wav"], 1)),
        ("set_verbosity_(int level) -> ()", (2,), None),
    ],
)
def test_a_question_about_the_build_is_answered(schema, arguments, answer):
    operator = define(schema, lambda *_: answer)
    with portable():
        assert operator(*arguments) == answer


def test_so_is_one_that_chooses_its_kernel_by_a_device():
    @torch.library.custom_op("tensorless_by_device::warp_size", mutates_args=(), device_types="cpu")
    def warp_size(device: torch.device) -> int:
        return 1

    with portable():
        assert warp_size(torch.device("cpu")) == 1


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ("gives_float() -> float", ()),
        ("gives_floats(int count) -> (int, float[]?)", (1,)),
        ("gives_scalar() -> Scalar", ()),
        ("gives_complex() -> complex", ()),
        ("takes_float(float x) -> int", (0.5,)),
        ("gives_tensor(int count) -> Tensor", (1,)),
        ("gives_table() -> Dict(str, Tensor)", ()),
        ("takes_tensors(Tensor?[] tensors) -> int", ([None],)),
        ("takes_anything(Any thing) -> int", (1,)),
        ("takes_generator(Generator? generator) -> int", (None,)),
    ],
)
def test_one_that_could_carry_floats_or_tensors_is_refused(schema, arguments):
    operator = define(schema, lambda *_: pytest.fail("it ran"))
    with portable(), pytest.raises(PortabilityError, match=f"{operator}.default has no portable rule"):
        operator(*arguments)


def test_the_tensors_that_it_keeps_to_itself_still_follow_the_rules():
    draw = define("draw() -> ()", lambda: STATE.update(drawn=torch.randn(8)))
    transform = define("transform() -> int", lambda: torch.fft.rfft(torch.ones(2)).numel())
    with portable():
        torch.manual_seed(0)
        expected = torch.randn(8)
        torch.manual_seed(0)
        draw()
        with pytest.raises(PortabilityError, match=r"aten\._fft_r2c"):
            transform()
    assert bits(STATE["drawn"]) == bits(expected)
