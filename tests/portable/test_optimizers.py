"""Every form of an optimizer gives one result, which is torch's in float64 up to rounding."""

import contextlib

import pytest
import torch
from torch.optim import SGD, Adam, Adamax, AdamW, RMSprop

from accuracy_kit import portable
from oracles import bits
from samples import DEVICES, generator

FORMS = [{"foreach": False}, {"foreach": True}, {"fused": True}]


def train(kind, options, dtype, device="cpu", is_portable=True, scaler=None):
    source = generator(0)
    weights = [torch.randn(shape, generator=source).to(device, dtype).requires_grad_() for shape in ([5, 7], [3], [])]
    slopes = [[torch.randn(weight.shape, generator=source).to(weight) for weight in weights] for _ in range(5)]
    optimizer = kind(weights, lr=0.1, **options)
    with portable() if is_portable else contextlib.nullcontext():
        for step, gradients in enumerate(slopes):
            loss = sum((weight * gradient).sum() for weight, gradient in zip(weights, gradients, strict=True))
            if scaler:
                scaler.scale(loss * (torch.inf if step == 2 else 1)).backward()
                scaler.step(optimizer)
                scaler.update()
            else:
                loss.backward()
                torch.nn.utils.clip_grad_norm_(weights, 3.0, foreach=options.get("foreach"))
                optimizer.step()
            optimizer.zero_grad()
    state = [value for weight in weights for _, value in sorted(optimizer.state[weight].items())]
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in weights + state])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (SGD, {"weight_decay": 0.1}),
        (SGD, {"momentum": 0.9, "dampening": 0.25, "maximize": True}),
        (SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (Adam, {"weight_decay": 0.1, "maximize": True}),
        (Adam, {"amsgrad": True, "betas": (0.5, 0.6)}),
        (AdamW, {"weight_decay": 0.1}),
        (Adamax, {}),
        (RMSprop, {"momentum": 0.5}),
    ],
)
def test_all_forms_give_one_result(kind, options, device):
    forms = FORMS[:2] if kind in (Adamax, RMSprop) else FORMS
    for dtype in (torch.bfloat16, torch.float32):
        expected = train(kind, options | FORMS[0], dtype)
        assert [bits(train(kind, options | form, dtype, device)) for form in forms] == [bits(expected)] * len(forms)
    torch.testing.assert_close(expected, train(kind, options, torch.float64, is_portable=False), rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("device", DEVICES)
def test_they_skip_the_same_steps_under_a_scaler(device):
    results = [train(AdamW, form, torch.float32, device, scaler=torch.amp.GradScaler(device)) for form in FORMS]
    assert bits(results[0]) == bits(results[1]) == bits(results[2])
    native = train(AdamW, {}, torch.float32, is_portable=False, scaler=torch.amp.GradScaler("cpu"))
    torch.testing.assert_close(results[0], native, rtol=2e-6, atol=2e-6)


def test_autograd_hears_of_an_update():
    weight = torch.ones(3, requires_grad=True)
    with portable():
        stale, weight.grad = weight.square().sum(), torch.ones(3)
        SGD([weight]).step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
