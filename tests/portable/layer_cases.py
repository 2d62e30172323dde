"""Calls of the layers beyond transformers, as functions of two 12 x 12 tensors. `cases.py` takes them in.

Weights are cut from `x` as the input is, so that one gradient covers both.
"""

import math

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

SHAPES = {1: (2, 4, 18), 2: (2, 4, 3, 6), 3: (1, 2, 3, 4, 6)}


def cut(x, *shape, start=0):
    count = math.prod(shape)
    return x.flatten().repeat((start + count) // x.numel() + 1)[start : start + count].view(shape)


def planes(x, dims=2):
    return x.view(SHAPES[dims])


def channels_last(x):
    return planes(x).contiguous(memory_format=torch.channels_last)


def joined(*results):
    return torch.cat([result.flatten() for result in results])


def in_each_dimension(name, *arguments, **options):
    return lambda x, y: joined(
        *(getattr(functional, name.format(dims))(planes(x, dims), *arguments, **options) for dims in SHAPES)
    )


def convolved(function, images, x, shape, outputs, **options):
    return function(images, cut(x, *shape, start=31) / 8, cut(x, outputs, start=7), **options)


def normed(function, images, x, y, training):
    """Return the running statistics too."""
    mean, variance = y[0, :4].detach().clone(), y[1, :4].detach().abs() + 1
    result = function(images, mean, variance, x[2, :4], x[3, :4], training, 0.25, 1e-3)
    return joined(result, mean, variance)


def resized(mode, all_dims, **options):
    sizes = {1: [25], 2: [5, 4], 3: [2, 5, 3]}
    return lambda x, y: joined(
        *(functional.interpolate(planes(x, dims), sizes[dims], mode=mode, **options) for dims in all_dims),
        functional.interpolate(planes(x, all_dims[0]), scale_factor=1.75, mode=mode, **options),
    )


def padded(mode):
    margins = [2, 3, 1, 2, 0, 1]
    return lambda x, y: joined(*(functional.pad(planes(x, dims), margins[: 2 * dims], mode) for dims in SHAPES))


def bagged(x, mode, **options):
    indices = torch.tensor([4, 0, 4, 7, 7, 11, 0, 2, 2, 2, 9, 4], device=x.device)
    offsets = torch.tensor([0, 3, 3, 5, 12], device=x.device)
    return functional.embedding_bag(indices, x, offsets, mode=mode, **options)


def recurred(kind, x, *inputs, **options):
    layer = kind(4, 3, device="meta", **options)
    weights = {
        name: cut(x, *weight.shape, start=13 * number) / 8
        for number, (name, weight) in enumerate(layer.named_parameters())
    }
    results = torch.func.functional_call(layer, weights, inputs)
    results, state = (results, []) if isinstance(results, torch.Tensor) else results
    if isinstance(results, rnn.PackedSequence):
        results = rnn.pad_packed_sequence(results)[0]
    return joined(results, *state)


def sequences(x):
    return cut(x, 3, 3, 4, start=100) / 4


def packed(x):
    return rnn.pack_padded_sequence(sequences(x), [1, 3, 2], enforce_sorted=False)


def muon(x, y):
    weights = [nn.Parameter(x[:, :5].clone()), nn.Parameter(x[:5].clone())]
    optimizer = torch.optim.Muon(weights, lr=0.125, ns_steps=2)
    for gradient in (y, y.T):
        weights[0].grad, weights[1].grad = gradient[:, :5].clone(), gradient[:5].clone()
        optimizer.step()
    return joined(*weights)


# Each of these is also differentiated.
LAYERS = {
    "convolution: 1d": lambda x, y: convolved(
        functional.conv1d, planes(x, 1), x, (6, 2, 3), 6, stride=2, padding=3, dilation=2, groups=2
    ),
    "convolution: 2d": lambda x, y: convolved(
        functional.conv2d, planes(x), x, (3, 4, 3, 3), 3, stride=(1, 2), padding=1
    ),
    "convolution: 3d": lambda x, y: convolved(functional.conv3d, planes(x, 3), x, (3, 2, 2, 3, 2), 3, stride=(1, 1, 2)),
    "convolution: depthwise, channels last": lambda x, y: convolved(
        functional.conv2d, channels_last(x), x, (4, 1, 3, 3), 4, padding="same", groups=4
    ),
    "convolution: transposed": lambda x, y: convolved(
        functional.conv_transpose2d, planes(x), x, (4, 3, 3, 2), 6, stride=2, padding=1, output_padding=1, groups=2
    ),
    "max pooling": in_each_dimension("max_pool{}d", 3, 2, 1, ceil_mode=True),
    "max pooling with ties": lambda x, y: functional.max_pool2d(functional.hardtanh(channels_last(x)), 2, 1, 0, (1, 2)),
    "adaptive max pooling": in_each_dimension("adaptive_max_pool{}d", 4),
    "average pooling": in_each_dimension("avg_pool{}d", 3, 2, 1, ceil_mode=True),
    "average pooling by other counts": lambda x, y: joined(
        functional.avg_pool2d(channels_last(x), 3, 1, 1, count_include_pad=False),
        functional.avg_pool2d(planes(x), (2, 3), divisor_override=5),
    ),
    "adaptive average pooling": in_each_dimension("adaptive_avg_pool{}d", 4),
    "global average pooling": lambda x, y: functional.adaptive_avg_pool2d(channels_last(x), 1),
    "batch norm": lambda x, y: normed(functional.batch_norm, channels_last(x), x, y, True),
    "batch norm in evaluation": lambda x, y: normed(functional.batch_norm, planes(x), x, y, False),
    "plain batch norm": lambda x, y: functional.batch_norm(x, None, None, training=True),
    "instance norm": lambda x, y: normed(functional.instance_norm, planes(x, 1), x, y, True),
    "group norm": lambda x, y: functional.group_norm(channels_last(x), 2, x[2, :4], x[3, :4]),
    "plain group norm": lambda x, y: functional.group_norm(planes(x, 1), 1),
    "nearest interpolation": resized("nearest", (2, 1, 3)),
    "exact nearest interpolation": resized("nearest-exact", (2, 1, 3)),
    "linear interpolation": resized("linear", [1]),
    "bilinear interpolation": resized("bilinear", [2]),
    "trilinear interpolation, aligned": resized("trilinear", [3], align_corners=True),
    "bicubic interpolation": resized("bicubic", [2]),
    "bicubic interpolation, aligned": resized("bicubic", [2], align_corners=True),
    "antialiased interpolation": lambda x, y: joined(
        *(functional.interpolate(planes(x), (4, 2), mode=mode, antialias=True) for mode in ("bilinear", "bicubic"))
    ),
    "reflection padding": padded("reflect"),
    "replication padding": padded("replicate"),
    "circular padding": padded("circular"),
    "unfold": lambda x, y: joined(functional.unfold(planes(x), (2, 3), (2, 1), 1, (1, 2)), x.unfold(0, 5, 2)),
    "fold": lambda x, y: functional.fold(x, (4, 6), (2, 3)),
    "shuffles": lambda x, y: functional.pixel_unshuffle(
        functional.pixel_shuffle(functional.channel_shuffle(channels_last(x), 2), 2), 3
    ),
    "cumprod": lambda x, y: functional.hardtanh(x / 2).cumprod(1),
    "embedding bags": lambda x, y: joined(
        bagged(x, "sum", per_sample_weights=x[5] / 4, include_last_offset=True),
        bagged(x, "mean", padding_idx=7),
        bagged(x, "max"),
    ),
    "recurrent: lstm": lambda x, y: recurred(nn.LSTM, x, sequences(x), num_layers=2, batch_first=True),
    "recurrent: lstm, packed": lambda x, y: recurred(nn.LSTM, x, packed(x), proj_size=2, bidirectional=True),
    "recurrent: gru": lambda x, y: joined(
        recurred(nn.GRU, x, sequences(x)[:2], cut(x, 1, 3, 3) / 4), recurred(nn.GRU, x, packed(x), bias=False)
    ),
    "recurrent: plain": lambda x, y: joined(
        recurred(nn.RNN, x, sequences(x)), recurred(nn.RNN, x, packed(x), nonlinearity="relu")
    ),
    "recurrent: cells": lambda x, y: joined(
        recurred(nn.LSTMCell, x, x[:3, :4], (x[3:6, :3] / 4, x[6:9, :3] / 4)),
        *(recurred(kind, x, x[:3, :4], x[3:6, :3] / 4) for kind in (nn.GRUCell, nn.RNNCell)),
    ),
}
# float64 is no oracle for these.
RANDOM_LAYERS = {
    "channel dropout": lambda x, y: joined(
        *(getattr(functional, f"dropout{dims}d")(planes(x, dims), 0.25) for dims in SHAPES)
    ),
    "recurrent dropout": lambda x, y: recurred(nn.GRU, x, sequences(x), num_layers=2, dropout=0.5),
    "places of maxima": lambda x, y: joined(
        functional.max_pool2d(channels_last(x).round(), 3, 1, 1, return_indices=True)[1],
        functional.adaptive_max_pool3d(planes(x, 3).round(), 2, return_indices=True)[1],
    ).to(x.dtype),
    "muon": muon,
}
