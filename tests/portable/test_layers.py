"""The layers beyond transformers: their shapes at large, their pieces, ties, layouts, dtypes and refusals."""

import contextlib
import copy
import math
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import everywhere
from accuracy_kit import portable
from accuracy_kit.errors import PortabilityError
from accuracy_kit.portable.rules import planes
from cases import CASES, inputs, run_on_each
from layer_cases import LAYERS, muon
from oracles import bits
from samples import DEVICES, generator


def draw(dims, low, high, source):
    return [source.randint(low, high) for _ in range(dims)]


def any_convolution(source):
    dims, groups = source.randint(1, 3), source.randint(1, 3)
    pick = partial(draw, dims, source=source)
    first, second = draw(2, 1, 3, source)
    options = {"stride": pick(1, 3), "padding": pick(0, 2), "dilation": pick(1, 3), "groups": groups}
    name, channels = "conv", (second * groups, first * groups)
    if source.random() < 0.5:
        name, channels = "conv_transpose", channels[::-1]
        options["output_padding"] = pick(0, 1)
    shapes = [[2, channels[0], *pick(2, 7)], [first * groups, second, *pick(1, 3)], [channels[1]]]
    return partial(getattr(functional, f"{name}{dims}d"), **options), shapes


def any_pooling(source):
    dims, name = source.randint(1, 3), source.choice(["max", "avg", "adaptive_max", "adaptive_avg"])
    pick = partial(draw, dims, source=source)
    options = {"kernel_size": pick(1, 4), "stride": pick(1, 3), "padding": pick(0, 1)}
    options["ceil_mode"] = source.random() < 0.5
    options |= {"dilation": pick(1, 2)} if name == "max" else {"count_include_pad": source.random() < 0.5}
    options = {"output_size": pick(2, 9)} if name.startswith("adaptive") else options
    return partial(getattr(functional, f"{name}_pool{dims}d"), **options), [
        [*draw(source.randint(1, 2), 1, 3, source), *pick(4, 9)]
    ]


def any_interpolation(source):
    modes = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2, "nearest": 0, "nearest-exact": 0}
    mode = source.choice(list(modes))
    dims = modes[mode] or source.randint(1, 3)
    options = source.choice([{"size": draw(dims, 1, 12, source)}, {"scale_factor": source.choice([0.5, 1.5, 2, 2.7])}])
    if modes[mode]:
        options |= {"align_corners": source.random() < 0.5, "antialias": dims == 2 and source.random() < 0.5}
    size = draw(dims, 2, 9, source)
    if options.get("antialias") and (size[-1] < 4 or 1 in options.get("size", ())):
        del options["antialias"]  # torch's CPU kernel repeats the first row of a result that is one pixel wide
    return partial(functional.interpolate, mode=mode, **options), [[2, 2, *size]]


def any_padding(source):
    dims, mode = source.randint(1, 3), source.choice(["reflect", "replicate"])
    return partial(functional.pad, pad=draw(2 * dims, -1, 3, source), mode=mode), [[2, 2, *draw(dims, 3, 6, source)]]


def with_gradients(function, tensors, dtype, device="cpu"):
    leaves = [tensor.to(device, dtype).requires_grad_() for tensor in tensors]
    result = function(*leaves)
    upstream = (torch.arange(result.numel(), device=device) * 37 % 101 - 50).view(result.shape).to(dtype)
    return [item.detach().cpu() for item in (result, *torch.autograd.grad(result, leaves, upstream))]


def samples_of(family, count):
    """Yield calls that torch accepts, with its results and gradients in float64."""
    for seed in range(count):
        function, shapes = family(random.Random(seed))
        tensors = [torch.randn(shape, generator=generator(seed)) for shape in shapes]
        try:
            expected = with_gradients(function, tensors, torch.float64)
        except RuntimeError:
            continue
        yield function, tensors, expected


# What may come on top of the result's rounding, as a share of the largest result.
FURTHER_ERRORS = {any_convolution: 2**-17, any_pooling: 2**-38, any_interpolation: 2**-38, any_padding: 2**-38}


@pytest.mark.parametrize("count", [60, pytest.param(600, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("family", FURTHER_ERRORS)
def test_any_shape_agrees_with_float64(family, count):
    samples = list(samples_of(family, count))
    assert len(samples) > count / 3
    with portable():
        results = [with_gradients(function, tensors, torch.float32) for function, tensors, _ in samples]
    for found, (function, tensors, expected) in zip(results, samples, strict=True):
        for ours, theirs in zip(found, expected, strict=True):
            bound = 2**-24 * theirs.abs() + FURTHER_ERRORS[family] * theirs.abs().max()
            assert ours.shape == theirs.shape, (function, tensors[0].shape)
            assert ((ours - theirs).abs() <= bound).all(), (function, tensors[0].shape)


@pytest.mark.parametrize("device", DEVICES)
def test_pieces_and_layouts_change_no_bit(device, monkeypatch):
    samples = [sample[:2] for family in FURTHER_ERRORS for sample in samples_of(family, 10)]
    with portable():
        whole = [with_gradients(function, tensors, torch.float32) for function, tensors in samples]
        monkeypatch.setitem(planes.PIECE_ELEMENTS, device, 150)
        for (function, tensors), expected in zip(samples, whole, strict=True):
            moved = [item.movedim(1, -1).contiguous().movedim(-1, 1) if item.ndim > 1 else item for item in tensors]
            found = with_gradients(function, moved, torch.float32, device)
            assert list(map(bits, found)) == list(map(bits, expected)), function


@pytest.mark.parametrize("device", DEVICES)
def test_a_weight_s_gradient_adds_more_positions_than_one_exact_product_can(device):
    tensors = [torch.randn(shape, generator=generator(0)) for shape in ([3, 2, 60, 60], [4, 1, 3, 3], [4])]
    convolve = partial(functional.conv2d, groups=2)
    with portable():
        here, there = (with_gradients(convolve, tensors, torch.float32, place) for place in ("cpu", device))
    assert all(map(torch.equal, here, there))
    for ours, theirs in zip(here, with_gradients(convolve, tensors, torch.float64), strict=True):
        assert (ours - theirs).abs().max() <= 2**-17 * theirs.abs().max()


@pytest.mark.parametrize("device", DEVICES)
def test_the_first_of_equal_maxima_wins_and_so_does_the_first_nan(device):
    rows = [[-math.inf, -math.inf, -0.0, 0.0, 1, 9], [-math.inf, -math.inf, 0.0, 0.0, math.nan, math.nan]]
    x = torch.tensor([rows], device=device, requires_grad=True)
    with portable():
        values, places = functional.max_pool2d(x, 2, return_indices=True)
        values.sum().backward()
        in_a_corner = functional.max_pool2d(x, 3, 2, 1, return_indices=True)[1][0, 0, 0]
        without_gradients = functional.max_pool1d(x.detach(), 2)[0, 0]
    assert places.flatten().tolist() == x.grad.flatten().nonzero().flatten().tolist() == [0, 2, 10]
    assert bits(values.detach().flatten()) == bits(torch.tensor([-math.inf, -0.0, math.nan]))
    assert bits(without_gradients) == bits(torch.tensor([-math.inf, -0.0, 9]))
    assert in_a_corner.item() == 0


def test_an_infinity_reaches_only_its_own_windows():
    x = torch.tensor([[[math.inf, 1, 2, 3, 4]]])
    with portable():
        results = [functional.avg_pool1d(x, 3, 2, 1), functional.adaptive_avg_pool1d(x, 3)]
    assert [result.flatten().tolist()[:2] for result in results] == [[math.inf, 2]] * 2


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_a_scale_factor_that_leaves_an_axis_its_size_picks_torch_s_neighbours(mode):
    x = torch.arange(28.0).view(1, 1, 4, 7)
    resize = partial(functional.interpolate, x, scale_factor=(2, 1.1), mode=mode)
    with portable():
        result = resize()
    assert result.tolist() == resize().tolist()


def image_layers():
    return [
        nn.Conv2d(4, 4, 3),
        nn.ConvTranspose2d(4, 4, 2),
        nn.BatchNorm2d(4),
        nn.MaxPool2d(2),
        nn.AvgPool2d(2),
        nn.ReflectionPad2d(1),
        nn.PixelUnshuffle(2),
        nn.Upsample(scale_factor=2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.InstanceNorm2d(4, affine=True),
        nn.GroupNorm(2, 4),
    ]


@pytest.mark.parametrize("device", DEVICES)
def test_layouts_and_autocast_s_dtypes_do_not_depend_on_the_device(device):
    x = torch.ones(2, 4, 4, 4, dtype=torch.bfloat16, device=device).contiguous(memory_format=torch.channels_last)
    with portable(), torch.autocast(device, torch.bfloat16):
        results = [layer.to(device)(x) for layer in image_layers()]
        lowered = [
            nn.Conv2d(4, 4, 1).to(device)(x.float()),
            *(kind(4, 2).to(device)(x[0].float())[0] for kind in (nn.LSTM, nn.GRU)),
        ]
    assert [result.is_contiguous(memory_format=torch.channels_last) for result in results] == [True] * 9 + [False] * 2
    assert [result.dtype == torch.float32 for result in results] == [False] * 7 + [True, True, False, True]
    assert {result.dtype for result in lowered} == {torch.bfloat16}


def test_an_empty_batch_passes():
    x = torch.ones(0, 4, 4, 4, requires_grad=True)
    for layer in image_layers():
        if isinstance(layer, nn.PixelUnshuffle | nn.InstanceNorm2d):
            continue  # torch's own give a wrong shape and an error
        with portable():
            result = layer(x)
            result.sum().backward()
        assert result.shape == layer(x).shape
        assert not any(weight.grad.any() for weight in layer.parameters())


@pytest.mark.parametrize("device", DEVICES)
def test_inference_and_deterministic_algorithms_change_no_bit(device):
    names = ["batch norm", "instance norm", "max pooling", "embedding bags", "recurrent: lstm, packed", "cumprod"]
    samples = [inputs(0, torch.float32, False)]
    expected = [run_on_each(LAYERS[name], samples) for name in names]
    with torch.inference_mode():
        found = [run_on_each(LAYERS[name], samples, device) for name in names]
    names = ["bilinear interpolation", "trilinear interpolation, aligned", "replication padding, backward"]
    expected += [run_on_each(CASES[name], samples) for name in names]
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True)  # the public call imports the compiler
    try:
        found += [run_on_each(CASES[name], samples, device) for name in names]
    finally:
        torch._C._set_deterministic_algorithms(before)
    assert [bits(result) for (result,) in found] == [bits(result) for (result,) in expected]


def test_a_gpu_s_deterministic_detours_lead_back_to_the_rules():
    x, detours = inputs(0, torch.float32, False)[0][None, None], torch._decomp.decompositions
    with portable():
        found = [detours._upsample_linear_vec(x, [5, 7], False, None), detours._replication_pad(x, (1, 2, 0, 1))]
        expected = [functional.interpolate(x, [5, 7], mode="bilinear"), functional.pad(x, (1, 2, 0, 1), "replicate")]
    assert list(map(bits, found)) == list(map(bits, expected))


def test_a_batch_norm_may_run_twice_before_its_backward_and_have_a_second_derivative():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, 2, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.GroupNorm(2, 4), nn.AvgPool2d(2)
    )
    wide, images = copy.deepcopy(model).double(), torch.randn(3, 2, 7, 7)
    for network, x, context in ((model, images, portable), (wide, images.double(), contextlib.nullcontext)):
        with context():
            x.requires_grad_()
            (slope,) = torch.autograd.grad((network(x) * network(x * x)).sum(), x, create_graph=True)
            slope.square().sum().backward()
    for ours, theirs in zip(model.state_dict().values(), wide.state_dict().values(), strict=True):
        torch.testing.assert_close(ours, theirs.to(ours.dtype))
    assert (model[0].weight.grad - wide[0].weight.grad).norm() < 1e-4 * wide[0].weight.grad.norm()


def test_muon_moves_the_weights_as_torch_s_does():
    """Its iteration is BF16 whatever the weights are."""
    x, y = inputs(0, torch.float32, False)
    start, expected = torch.cat([x[:, :5].flatten(), x[:5].flatten()]), muon(x.double(), y.double())
    (result,) = run_on_each(muon, [(x, y)])
    assert (result - expected).norm() < 2**-6 * (expected - start).norm()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: functional.conv2d(x, x[:, :3]),
        lambda x: functional.conv2d(x, x.bfloat16()),
        lambda x: functional.conv2d(x, x, x[0, 0, 0, :1]),
        lambda x: functional.conv2d(x, x, dilation=2),
        lambda x: functional.conv2d(x, x, stride=0),
        lambda x: functional.conv_transpose2d(x, x, output_padding=1),
        lambda x: functional.max_pool2d(x, 2, padding=2),
        lambda x: functional.avg_pool2d(x, 5),
        lambda x: functional.avg_pool2d(x, 2, divisor_override=0),
        lambda x: functional.batch_norm(x, None, None),
        lambda x: functional.batch_norm(x, None, None, x[0, 0, 0, :2], training=True),
        lambda x: functional.group_norm(x, 3),
        lambda x: functional.interpolate(x, [0, 2]),
        lambda x: functional.pad(x, [4, 0, 0, 0], "reflect"),
        lambda x: functional.fold(x[0], 5, 2),
        lambda x: functional.pixel_shuffle(x, 3),
        lambda x: functional.embedding_bag(x[0, 0, 0].long(), x[0, 0], torch.tensor([1, 2])),
        lambda x: nn.GRUCell(4, 4)(x[0, 0], x[0, 0, :1]),
        lambda x: nn.LSTMCell(4, 4)(x[0, 0].bfloat16()),
    ],
)
def test_what_torch_refuses_stays_refused(call):
    for context in (contextlib.nullcontext, portable):
        with context(), pytest.raises(RuntimeError):
            call(torch.ones(4, 4, 4, 4))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: functional.conv2d(x.double(), x.double()),
        lambda x: functional.conv2d(x.long(), x.long()),
        lambda x: functional.batch_norm(x.double(), None, None, training=True),
        lambda x: functional.interpolate(x.byte(), 3, mode="bilinear"),
        lambda x: functional.grid_sample(x, x[..., :2], align_corners=False),
        lambda x: functional.fractional_max_pool2d(x, 2, 2),
        lambda x: functional.max_unpool2d(x, x.long(), 2),
        lambda x: functional.max_pool1d(x[0, :, :, :2], 2, 1, 1, 3),
        lambda x: functional.embedding_bag(x[0, 0].long(), x[0, 0], max_norm=1),
        lambda x: nn.EmbeddingBag(4, 4, sparse=True)(x[0, 0].long()).sum().backward(),
        lambda x: nn.EmbeddingBag(4, 4, scale_grad_by_freq=True)(x[0, 0].long()).sum().backward(),
        lambda x: nn.LSTM(4, 4, dtype=torch.float64)(x[0].double()),
    ],
)
def test_what_has_no_rule_is_refused(call):
    with portable(), pytest.raises(PortabilityError):
        call(torch.ones(4, 4, 4, 4))


@pytest.mark.parametrize("name", everywhere.VISION["MODELS"])
def test_the_example_s_first_step_agrees_with_float64(name, monkeypatch):
    with portable():
        model, _ = everywhere.VISION["build"](name, "cpu")
        images, labels = everywhere.VISION["batch"](model.image_size, "cpu")
    # torch would draw other dropout masks, steps and noise.
    for layer in model.modules():
        layer.training = isinstance(layer, nn.BatchNorm2d)
    monkeypatch.setattr(torch, "randint", lambda *_, **__: labels * 300)
    monkeypatch.setattr(torch, "randn_like", lambda x: x.flip(0))
    wide = copy.deepcopy(model).double()
    with portable():
        loss = model(images, labels)
        loss.backward()
    expected = wide(images.double(), labels)
    expected.backward()
    ours, theirs = (torch.cat([weight.grad.flatten() for weight in each.parameters()]) for each in (model, wide))
    assert loss.item() == pytest.approx(expected.item(), rel=5e-6)
    assert (ours - theirs).norm() < 5e-5 * theirs.norm()
