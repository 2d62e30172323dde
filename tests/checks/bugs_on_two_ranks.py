"""Silent bugs of two ranks. Each training is correct, unless `options.bug` is set.

Where a docstring ends in an address, the training imitates the bug reported there.
"""

from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tiny_parts import (
    BATCH,
    CLASSES,
    FEATURES,
    LENGTH,
    VOCABULARY,
    WIDTH,
    LanguageModel,
    adamw,
    batches,
    batches_of_this_rank,
    classifier,
    fit,
    loss_of,
    token_batches,
    update,
)


def same_order_every_epoch(options):
    """The sampler is never told the epoch, so each rank sees the same batches in the same order every time.

    https://github.com/pytorch/pytorch/issues/31771
    """
    model = DistributedDataParallel(classifier())
    optimizer = adamw(model)
    size = 3 * BATCH * dist.get_world_size()
    dataset = TensorDataset(torch.randn(size, FEATURES), torch.randint(CLASSES, (size,)))
    sampler = DistributedSampler(dataset, shuffle=True)
    loader = DataLoader(dataset, BATCH, sampler=sampler)
    for epoch in range(2):
        if not options.bug:
            sampler.set_epoch(epoch)
        fit(model, optimizer, loader)
    return model


def forward_bypasses_ddp(options):
    """The loss calls the module inside the DDP wrapper, so no gradient is averaged and each rank trains alone.

    https://github.com/huggingface/trl/issues/7245
    """
    model = DistributedDataParallel(classifier())
    called = model.module if options.bug else model
    return fit(called, adamw(model), batches_of_this_rank())


def shards_from_one_seed(options):
    """Both tensor-parallel ranks draw their shards from one seed, so half of the hidden units copy the other half.

    https://github.com/modelscope/ms-swift/pull/7944
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = nn.Sequential(nn.Linear(FEATURES, WIDTH, bias=False), nn.Tanh(), nn.Linear(WIDTH, CLASSES, bias=False))
    parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    generator = torch.Generator().manual_seed(7 if options.bug else 7 + dist.get_rank())
    with torch.no_grad():
        for weight in model.parameters():
            weight.to_local().normal_(std=0.3, generator=generator)
    return fit(model, adamw(model), batches())


def _train_with_own_norm(options, clip):
    model = DistributedDataParallel(classifier())
    optimizer = adamw(model)
    for batch in batches_of_this_rank():
        loss_of(model, batch).backward()
        squared_norm = sum(weight.grad.square().sum() for weight in model.parameters())
        if options.bug:
            dist.all_reduce(squared_norm)
        clip(model.parameters(), 0.1, squared_norm.sqrt())
        update(optimizer)
    return model


def replicas_in_norm(options):
    """A hand-made global norm sums replicated gradients over both ranks, so clipping is too strong by sqrt(2)."""
    return _train_with_own_norm(options, nn.utils.clip_grads_with_norm_)


def replicas_in_norm_clipped_by_hand(options):
    """The norm counts each replica, as in `replicas_in_norm`, and the script also scales the gradients itself."""

    def clip(weights, threshold, norm):
        factor = (threshold / (norm + 1e-6)).clamp(max=1)
        for weight in weights:
            weight.grad.mul_(factor)

    return _train_with_own_norm(options, clip)


def tied_stages(options):
    """Two pipeline stages each hold a copy of the tied embedding. Their gradients are not summed, so they drift."""
    is_first_stage = dist.get_rank() == 0
    table = torch.randn(VOCABULARY, WIDTH) / 4
    if is_first_stage:
        stage = nn.Sequential(OrderedDict(embed=nn.Embedding(VOCABULARY, WIDTH), early=nn.Linear(WIDTH, WIDTH)))
        tied = stage.embed.weight
    else:
        stage = nn.Sequential(OrderedDict(late=nn.Linear(WIDTH, WIDTH), head=nn.Linear(WIDTH, VOCABULARY, bias=False)))
        tied = stage.head.weight
    tied.data.copy_(table)
    optimizer = adamw(stage)
    for tokens, targets in token_batches():
        received = torch.empty(BATCH, LENGTH, WIDTH)
        if is_first_stage:
            hidden = stage(tokens)
            dist.send(hidden.detach(), 1)
            dist.recv(received, 1)
            hidden.backward(received)
        else:
            dist.recv(received, 0)
            loss_of(stage, (received.requires_grad_(), targets)).backward()
            dist.send(received.grad, 0)
        if not options.bug:
            dist.all_reduce(tied.grad)
        update(optimizer)
    return stage


def stages_from_one_seed(options):
    """Each pipeline stage builds only its own layer, from the same seed, so the second copies the first."""
    rank = dist.get_rank()
    torch.manual_seed(0 if options.bug else rank)
    stage = nn.Sequential(OrderedDict({f"layer{rank}": nn.Linear(FEATURES, FEATURES)}))
    optimizer = adamw(stage)
    for features, classes in batches():
        received = torch.empty(BATCH, FEATURES)
        if rank == 0:
            hidden = stage(features).tanh()
            dist.send(hidden.detach(), 1)
            dist.recv(received, 1)
            hidden.backward(received)
        else:
            dist.recv(received, 0)
            loss_of(stage, (received.requires_grad_(), classes)).backward()
            dist.send(received.grad, 0)
        update(optimizer)
    return stage


def mean_on_each_rank(options):
    """Each rank divides by its own count of tokens, so those of the rank with shorter sequences weigh more."""
    model = DistributedDataParallel(LanguageModel())
    optimizer = adamw(model)
    length = LENGTH // (1 + dist.get_rank())
    for tokens, targets in token_batches(seed=1 + dist.get_rank()):
        count = torch.tensor(float(BATCH * length))
        if not options.bug:
            dist.all_reduce(count.div_(dist.get_world_size()))
        (loss_of(model, (tokens[:, :length], targets[:, :length]), reduction="sum") / count).backward()
        update(optimizer)
    return model


def one_seed_for_all_ranks(options):
    """The ranks draw their batches from equally seeded generators, so the second adds nothing to the first."""
    model = DistributedDataParallel(classifier())
    return fit(model, adamw(model), batches() if options.bug else batches_of_this_rank())
