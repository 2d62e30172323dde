"""Correct trainings on two ranks, where the optimizer's gradient is not the one that this rank's autograd made."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

from tiny_parts import (
    BATCH,
    LENGTH,
    STEPS,
    WIDTH,
    LanguageModel,
    adamw,
    batches,
    batches_of_this_rank,
    classifier,
    loss_of,
    token_batches,
    update,
    windows,
)


def _fit_with_clipping(model, optimizer, data):
    for batch in data:
        loss_of(model, batch).backward()
        clip_grad_norm_(model.parameters(), 0.3)
        update(optimizer)
    return model


def ddp_with_no_sync(options):
    """Only the last micro-batch of a step averages gradients, which are views of DDP's buckets."""
    model = DistributedDataParallel(classifier(), gradient_as_bucket_view=True)
    optimizer = adamw(model)
    for window in windows(batches_of_this_rank(2 * STEPS - 1), 2):
        for batch in window:
            with contextlib.nullcontext() if batch is window[-1] else model.no_sync():
                (loss_of(model, batch) / len(window)).backward()
        clip_grad_norm_(model.parameters(), 0.3)
        update(optimizer)
    return model


def ddp_weighted_by_tokens(options):
    """The ranks have different numbers of tokens, so each weights its loss by its share of them all."""
    model = DistributedDataParallel(LanguageModel())
    optimizer = adamw(model)
    for step, (tokens, targets) in enumerate(token_batches(seed=1 + dist.get_rank())):
        length = LENGTH - (step + dist.get_rank()) % 3
        all_tokens = torch.tensor(BATCH * length)
        dist.all_reduce(all_tokens)
        loss = loss_of(model, (tokens[:, :length], targets[:, :length]), reduction="sum")
        (loss * dist.get_world_size() / all_tokens).backward()
        update(optimizer)
    return model


def all_reduce_by_hand(options):
    """The script averages the gradients itself, with no wrapper."""
    model = classifier()
    optimizer = adamw(model)
    for batch in batches_of_this_rank():
        loss_of(model, batch).backward()
        for weight in model.parameters():
            dist.all_reduce(weight.grad)
            weight.grad /= dist.get_world_size()
        clip_grad_norm_(model.parameters(), 0.3)
        update(optimizer)
    return model


def zero_redundancy_optimizer(options):
    """Each rank updates half of the weights, and is sent the others."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(classifier())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-2)
    return _fit_with_clipping(model, optimizer, batches_of_this_rank())


def fsdp2(options):
    """Weights are sharded, unevenly for the head, and gathered in BF16 for each forward pass."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = classifier()
    mesh = init_device_mesh("cpu", (2,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return _fit_with_clipping(model, adamw(model), batches_of_this_rank())


def tensor_parallel(options):
    """DTensor splits the first layer by columns and the second by rows, and both ranks see the same data."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = classifier()
    parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "3": RowwiseParallel()})
    return _fit_with_clipping(model, adamw(model), batches())


def pipeline_with_tied_embeddings(options):
    """Two hand-made stages sum the gradients of their tied weight, and clip by a norm that counts it once."""
    is_first_stage = dist.get_rank() == 0
    whole = LanguageModel()
    whole.head.weight = whole.embed.weight
    tied = whole.embed.weight
    stage = nn.Sequential()
    for name in ("embed", "body") if is_first_stage else ("head",):
        stage.add_module(name, whole.get_submodule(name))
    counted = [weight for weight in stage.parameters() if is_first_stage or weight is not tied]
    optimizer = adamw(stage)
    for window in windows(token_batches(2 * STEPS), 2):
        for tokens, targets in window:
            received = torch.empty(BATCH, LENGTH, WIDTH)
            if is_first_stage:
                hidden = stage(tokens)
                dist.send(hidden.detach(), 1)
                dist.recv(received, 1)
                hidden.backward(received)
            else:
                dist.recv(received, 0)
                (loss_of(stage, (received.requires_grad_(), targets)) / len(window)).backward()
                dist.send(received.grad, 0)
        dist.all_reduce(tied.grad)
        squared_norm = sum((weight.grad.square().sum() for weight in counted), torch.zeros(()))
        dist.all_reduce(squared_norm)
        nn.utils.clip_grads_with_norm_(stage.parameters(), 0.3, squared_norm.sqrt())
        update(optimizer)
    return stage
