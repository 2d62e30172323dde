"""`reproducible_norm`, `clip_grad_norm_` and `digest` on torch's own kinds of parallelism."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_reduce

import oracles
from accuracy_kit import AccuracyKitError, clip_grad_norm_, digest, reproducible_norm
from accuracy_kit.capture.adapters.base import Training
from accuracy_kit.capture.adapters.plain_torch import PlainTorch
from accuracy_kit_kernels.digest import Shard
from ranks import on_ranks
from samples import DEVICES, generator, spread_floats

PARALLELISMS = ["ddp", "fsdp2", "hsdp", "tp", "fsdp2 over tp", "several meshes"]


def network():
    torch.manual_seed(0)
    # The last layer has fewer rows than there are ranks, so some shards are empty.
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 7), nn.LayerNorm(7), nn.Linear(7, 1))


def spread(model, how):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    flat, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    if how in ("tp", "fsdp2 over tp", "several meshes"):
        parallelize_module(
            model, flat if how == "tp" else square["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
        )
    if how == "several meshes":
        fully_shard(model[4], mesh=flat)
    elif how != "tp":
        fully_shard(model, mesh={"fsdp2": flat, "hsdp": square, "fsdp2 over tp": square["dp"]}[how])
    return model


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def _delivered(model):
    """The boxes that autograd delivers to the adapter's sources, when each module is asked as it begins."""
    model[3].bias.requires_grad_(False)
    adapter = PlainTorch(Training([torch.optim.SGD(model.parameters())], {"": model}))
    pieces, hooks = [], []

    def ask(module, _):
        for source, cut in adapter.gradient_sources(module):
            hooks.append(source.register_hook(lambda gradient, cut=cut: pieces.extend(cut(gradient.clone()))))

    for module in model.modules():
        module.register_forward_pre_hook(ask)
    model(torch.randn(6, 5, generator=generator(0))).square().sum().backward()
    return [(name, piece if isinstance(piece, Shard) else Shard.whole(piece)) for name, piece in pieces]


def _clip_each():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial

    results = {}
    for how in PARALLELISMS:
        model = spread(network(), how)
        model(torch.randn(6, 5, generator=generator(0))).square().sum().backward()
        before = [whole(parameter.grad) for parameter in model.parameters()]
        norm = clip_grad_norm_(model.parameters(), 0.25)
        after = [whole(parameter.grad) for parameter in model.parameters()]
        results[how] = (norm, before, after, [digest(parameter) for parameter in model.parameters()])
    results["delivered"] = {how: _delivered(spread(network(), how)) for how in PARALLELISMS if how != "ddp"}
    rank = dist.get_rank()
    results["pipeline"] = reproducible_norm([torch.full((rank,), rank + 0.1)][:rank], group=dist.group.WORLD)
    partial = DTensor.from_local(torch.tensor([0.75, 1.0]), init_device_mesh("cpu", (4,)), [Partial()])
    results["partial"] = reproducible_norm(partial)
    results["pending"] = reproducible_norm(all_reduce(torch.tensor([0.75, 1.0]), "sum", dist.group.WORLD))
    with pytest.raises(AccuracyKitError, match="awaits a reduction"):
        digest(partial)
    return results


@pytest.fixture(scope="module")
def by_rank():
    return on_ranks(4, _clip_each)


def check_clipping(norm, before, after, threshold):
    assert (norm.dtype, norm.shape, type(norm)) == (torch.float32, (), torch.Tensor)
    assert norm.item() == oracles.norm([value for gradient in before for value in gradient.flatten().tolist()])
    coefficient = min(1, np.float32(threshold) / (np.float32(norm.item()) + np.float32(1e-6))) if threshold else 1
    for original, scaled in zip(before, after, strict=True):
        expected = torch.from_numpy(original.float().cpu().numpy() * np.float32(coefficient)).to(original.dtype)
        assert oracles.bits(scaled) == oracles.bits(expected)


@pytest.mark.parametrize("how", PARALLELISMS)
def test_norm_clipping_and_digests_match_the_unsharded_model(by_rank, how):
    for norm, before, after, digests in (results[how] for results in by_rank):
        assert norm > 0.25
        check_clipping(norm, before, after, 0.25)
        assert digests == [oracles.digest(parameter.detach()) for parameter in network().parameters()]


@pytest.mark.parametrize("how", [how for how in PARALLELISMS if how != "ddp"])
def test_the_gradient_sources_receive_the_gradients_of_the_unsharded_model(by_rank, how):
    model = network()
    model(torch.randn(6, 5, generator=generator(0))).square().sum().backward()
    expected = {name: weight.grad for name, weight in model.named_parameters() if name != "3.bias"}
    found = {name: torch.full_like(gradient, math.nan) for name, gradient in expected.items()}
    for name, (local, _, offset) in (piece for results in by_rank for piece in results["delivered"][how]):
        found[name][tuple(map(slice, offset, np.add(offset, local.shape)))] = local
    torch.testing.assert_close(found, expected)


def test_pipeline_stages_and_partial_gradients(by_rank):
    assert [results["pending"].item() for results in by_rank] == [5] * 4
    expected = oracles.norm([np.float32(rank + 0.1).item() for rank in range(4) for _ in range(rank)])
    assert [(results["pipeline"].item(), results["partial"].item()) for results in by_rank] == [(expected, 5.0)] * 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("threshold", [0, 0.3, 1e9])
def test_plain_tensors_of_mixed_dtypes(threshold, device):
    before = [
        spread_floats((41, 3), 1, -8, 2).to(device, dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)
    ]
    parameters = [nn.Parameter(torch.zeros_like(gradient)) for gradient in before]
    for parameter, gradient in zip(parameters, before, strict=True):
        parameter.grad = gradient.clone()
    norm = clip_grad_norm_(iter([*parameters, parameters[0], nn.Parameter(torch.ones(1))]), threshold)
    check_clipping(norm, before, [parameter.grad for parameter in parameters], threshold)


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_):
        return NotImplemented


def test_it_is_a_drop_in_for_torch():
    ours = network()
    theirs = copy.deepcopy(ours)
    for model in (ours, theirs):
        model(torch.ones(2, 5)).sum().backward()
    torch.testing.assert_close(
        clip_grad_norm_(ours.parameters(), 0.1), nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
    )
    torch.testing.assert_close(
        [weight.grad for weight in ours.parameters()], [weight.grad for weight in theirs.parameters()]
    )
    assert clip_grad_norm_([], 1.0).item() == 0
    assert clip_grad_norm_(ours.parameters(), 1e39) == reproducible_norm(weight.grad for weight in ours.parameters())
    for unreadable in (torch.ones(2, device="meta"), Wrapper._make_wrapper_subclass(Wrapper, (2,))):
        with pytest.raises(AccuracyKitError, match="plain memory"):
            reproducible_norm([unreadable])
    ours[0].bias.grad[0] = math.inf
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(ours[0].bias, 1.0, error_if_nonfinite=True)
    with pytest.raises(AccuracyKitError, match="only the 2-norm"):
        clip_grad_norm_(ours.parameters(), 1.0, norm_type="inf")
    with pytest.raises(AccuracyKitError, match="float64"):
        reproducible_norm([torch.ones(1).double()])
