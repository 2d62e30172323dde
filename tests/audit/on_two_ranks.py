"""Trainings whose ranks compute one loss together."""

import torch
import torch.distributed as dist
import torch.distributed.nn as differentiable
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from small_transformer import WIDTH, Transformer, causal, correct, faulty, features, fit, next_token_loss, tokens

ACROSS, CPU = "gradients across ranks", torch.device("cpu")


def _attend(bug):
    return (lambda q, k, v: F.scaled_dot_product_attention(q, k, v)) if bug else causal


class _Towers(nn.Module):
    def __init__(self, has_scale):
        super().__init__()
        self.left, self.right = nn.Linear(WIDTH, 8), nn.Linear(WIDTH, 8)
        self.scale = nn.Parameter(torch.ones(())) if has_scale else 1.0

    def forward(self, x):
        return self.left(x) * self.scale, self.right(x.flip(1))


def _gathered(tensor, keeps_own):
    parts = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(parts, tensor)
    parts[dist.get_rank()] = tensor if keeps_own else parts[dist.get_rank()]
    return torch.cat(parts)


@faulty("gradient-wrong", "right", ACROSS, "samples")
def gather_without_a_backward(bug):
    torch.manual_seed(0)
    model = DistributedDataParallel(_Towers(True))

    def loss_of(batch):
        left, right = model(batch[0])
        everyone = _gathered(right, True) if bug else torch.cat(differentiable.all_gather(right))
        return F.cross_entropy(left @ everyone.T, torch.arange(6) + 6 * dist.get_rank())

    fit(model, loss_of, features())


@faulty("gradient-wrong", None, ACROSS)
def all_gradients_halved(bug):
    model = DistributedDataParallel(_Towers(False))

    def loss_of(batch):
        left, right = (_gathered(side, True) for side in model(batch[0]))
        return F.cross_entropy(left @ right.T, torch.arange(12)) * (1 if bug else 2)

    fit(model, loss_of, features())


@faulty("gradient-wrong", "head", ACROSS, "gradients")
def one_weight_summed_and_the_rest_averaged(bug):
    torch.manual_seed(0)
    model = Transformer()

    def reduce():
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= 1 if bug and parameter is model.head.weight else 2

    fit(model, after_backward=reduce)


class _Sum(Function):
    @staticmethod
    def forward(ctx, x, in_forward, in_backward):
        ctx.in_backward, x = in_backward, x.clone()
        if in_forward:
            dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, upstream):
        upstream = upstream.clone()
        if ctx.in_backward:
            dist.all_reduce(upstream)
        return upstream, None, None


class _Split(nn.Module):
    """Each rank computes half of the hidden units, on its half of weights that both hold."""

    def __init__(self, sums_twice):
        super().__init__()
        self.up, self.down, self.sums_twice = (
            nn.Linear(WIDTH, 24, bias=False),
            nn.Linear(24, WIDTH, bias=False),
            sums_twice,
        )

    def forward(self, x):
        hidden = F.linear(_Sum.apply(x, False, True), self.up.weight.chunk(2)[dist.get_rank()]).tanh()
        return _Sum.apply(F.linear(hidden, self.down.weight.chunk(2, 1)[dist.get_rank()]), True, self.sums_twice)


@faulty("gradient-wrong", ..., ACROSS, "future", "samples")
def sum_with_a_sum_for_its_backward(bug):
    torch.manual_seed(0)
    model = Transformer(mlp=_Split(bug))
    fit(
        model,
        data=tokens(shared=True),
        after_backward=lambda: [dist.all_reduce(item.grad) for item in model.blocks[1].mlp.parameters()],
    )


@faulty("future-leak", "blocks.1.attention", ACROSS, "future", "samples")
def tensor_parallel(bug):
    torch.manual_seed(0)
    model = Transformer(_attend(bug)).eval()
    for block in model.blocks:
        parallelize_module(block.mlp, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, foreach=False)
    for ids in tokens(shared=True):
        next_token_loss(model(ids), ids).backward()
        optimizer.step()
        optimizer.zero_grad()


@faulty("future-leak", "blocks.1.attention", ACROSS, "gradients", "future", "recomputation")
def fsdp2_in_bf16(bug):
    torch.manual_seed(0)
    model = Transformer(_attend(bug), call=lambda block, x: checkpoint(block, x, use_reentrant=False))
    for part in (*model.blocks, model):
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    fit(model)


@correct(ACROSS, "gradients", "future")
def fsdp1():
    torch.manual_seed(0)
    model = Transformer()
    model.blocks = nn.ModuleList(FullyShardedDataParallel(block, device_id=CPU) for block in model.blocks)
    fit(FullyShardedDataParallel(model, device_id=CPU))


@faulty("future-leak", ..., ACROSS, "gradients", "future")
def pipeline(bug):
    torch.manual_seed(0)
    model, rank = Transformer(_attend(bug)), dist.get_rank()
    part = nn.Sequential(*[(model.embed, model.blocks[0]), (model.blocks[1], model.head)][rank])
    schedule = Schedule1F1B(PipelineStage(part, rank, 2, CPU), 2, next_token_loss)
    optimizer = torch.optim.AdamW(part.parameters(), 1e-2)
    for ids in tokens(shared=True):
        schedule.step(target=ids) if rank else schedule.step(ids)
        optimizer.step()
        optimizer.zero_grad()


@faulty("gradient-wrong", ..., ACROSS, "future")
def sequence_cut_across_ranks(bug):
    """The second rank's first tokens rightly read the first rank's last.

    The fault is torch's own: on gloo, its differentiable all-gather scrambles a gradient that is not contiguous.
    """
    torch.manual_seed(0)

    def gathered(item):
        return [
            part if bug else part.view(item.shape)
            for part in differentiable.all_gather(item.contiguous() if bug else item.flatten())
        ]

    def attend(q, k, v):
        k, v = (torch.cat(gathered(item), 2) for item in (k, v))
        return F.scaled_dot_product_attention(q, k, v, torch.ones(6, 12).tril(6 * dist.get_rank()).bool())

    model = DistributedDataParallel(Transformer(attend, attend_first=attend))
    fit(model, data=(ids.chunk(2, 1)[dist.get_rank()] for ids in tokens(shared=True)))


@faulty("gradient-wrong", None, ACROSS)
def gathers_backward_keeps_only_its_own_share(bug):
    class Gather(Function):
        @staticmethod
        def forward(ctx, own):
            return _gathered(own, False)

        @staticmethod
        def backward(ctx, upstream):
            return _Sum.apply(upstream.contiguous(), not bug, False).chunk(2)[dist.get_rank()]

    model = DistributedDataParallel(_Towers(False))

    def loss_of(batch):
        left, right = map(Gather.apply, model(batch[0]))
        return F.cross_entropy(left @ right.T, torch.arange(12))

    fit(model, loss_of, features())
