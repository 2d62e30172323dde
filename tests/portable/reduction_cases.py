"""Call every form of float reduction on real ranks, and say in exact fractions what each should give."""

import math
import warnings
from datetime import timedelta
from fractions import Fraction

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from accuracy_kit import portable
from oracles import bits
from samples import generator, spread_floats, with_specials

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
OPERATIONS = ("sum", "avg", "max", "min")
FACTOR = 0.3


def terms(ranks, dtype, length=240):
    """A row for each rank, with columns that cancel, tie, underflow and overflow."""
    limits, shape = torch.finfo(dtype), (ranks, length)
    low, high = round(math.log2(limits.tiny * limits.eps)), int(math.log2(limits.max)) - 2
    spread = spread_floats(shape, 0, low, high)
    cancelling = spread.clone()
    cancelling[-1] = -cancelling[0]
    # The first two give a midpoint, which the faint third one must tip.
    ties = torch.zeros(shape)
    ties[0] = 1 + limits.eps * torch.randint(8, (length,), generator=generator(1))
    ties[1], ties[2] = limits.eps / 2, spread_floats((length,), 2, low, -20) * (torch.arange(length) % 4 > 0)
    zeros = torch.zeros(shape).copysign(spread)
    steps = torch.randint(-2, 3, shape, generator=generator(3))
    kinds = [torch.randn(shape, generator=generator(4)), spread, cancelling, ties * 1024, -ties, zeros]
    kinds += [steps * 2.0**low, steps / 2 * limits.max, with_specials(spread, 5, 0.3)]
    return torch.cat(kinds, 1).to(dtype)


def nearest(value, dtype):
    limits, size = torch.finfo(dtype), abs(value)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    step = max(Fraction(2) ** exponent, Fraction(limits.tiny)) * Fraction(limits.eps)
    result = round(size / step) * step
    return math.copysign(result if result <= limits.max else math.inf, -1 if value < 0 else 1)


def exactly(column, operation, dtype):
    if any(map(math.isnan, column)):
        return math.nan
    if operation in ("max", "min"):
        return {"max": max, "min": min}[operation](column, key=lambda value: (value, math.copysign(1, value)))
    if infinities := set(filter(math.isinf, column)):
        return infinities.pop() if len(infinities) == 1 else math.nan
    return nearest(sum(map(Fraction, column)) / (len(column) if operation == "avg" else 1), dtype)


def expected(rows, operation):
    values = [exactly(column, operation, rows.dtype) for column in rows.t().tolist()]
    result = torch.tensor(values, dtype=torch.float64).to(rows.dtype)
    canonical_nan = {torch.float32: 0x7FC00000, torch.bfloat16: 0x7FC0, torch.float16: 0x7E00}[rows.dtype]
    return [canonical_nan if math.isnan(value) else item for value, item in zip(values, bits(result), strict=True)]


def reduced(tensor, operation=dist.ReduceOp.SUM, group=None):
    result = tensor.clone()
    dist.all_reduce(result, operation, group)
    return result


def by_operation(device):
    results = {}
    for dtype in DTYPES:
        mine = terms(dist.get_world_size(), dtype)[dist.get_rank()].to(device)
        with portable():
            for name in OPERATIONS:
                results[name, dtype] = bits(reduced(mine, getattr(dist.ReduceOp, name.upper())))
    return results


def by_form(device):
    """Return the FP32 means from the forms that give all of them, and from those that give this rank's share."""
    warnings.simplefilter("ignore")  # some forms are deprecated, and still called
    ranks, rank, mean = dist.get_world_size(), dist.get_rank(), dist.ReduceOp.AVG
    mine = terms(ranks, torch.float32)[rank].to(device)
    functional, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
    wait, cuts = functional.wait_tensor, [0, 1, 7, len(mine) - 8]
    whole, shares = {}, {}

    def pieces():
        return [piece.clone() for piece in mine.split(cuts)]

    def share():
        return mine.new_empty(len(mine) // ranks)

    with portable():
        whole["in buckets"] = torch.cat([reduced(piece, mean) for piece in pieces()])
        whole["a scalar"] = torch.cat([reduced(mine[0], mean)[None], reduced(mine[1:], mean)])
        dist.all_reduce(matrix := mine.view(4, -1).t().contiguous().t(), mean)
        whole["transposed"] = matrix
        whole["complex"] = torch.view_as_real(wait(functional.all_reduce(as_complex(mine), "avg", name)))
        work = dist.all_reduce(mine.clone(), mean, async_op=True)
        whole["a future"] = work.get_future().then(lambda done: done.value()[0]).wait()
        assert work.wait(timedelta(seconds=60))
        dist.all_reduce_coalesced(parts := pieces(), mean)
        whole["coalesced"] = torch.cat(parts)
        with dist._coalescing_manager(async_ops=True) as manager:
            for part in (parts := pieces()):
                dist.all_reduce(part, mean)
        manager.wait()
        whole["managed"] = torch.cat(parts)
        for root in range(ranks):
            dist.reduce(result := mine.clone(), root, mean)
            if root == rank:
                whole["to a root"] = result
            else:
                assert bits(result) == bits(mine)
        whole["functional"] = wait(functional.all_reduce(mine, "avg", name))
        wait(functional.all_reduce_(result := mine.clone(), "avg", name))
        whole["functional, in place"] = result
        whole["functional, coalesced"] = torch.cat(functional.all_reduce_coalesced(pieces(), "avg", name))
        functional.all_reduce_coalesced_(parts := pieces(), "avg", name)
        whole["functional, coalesced in place"] = torch.cat(parts)

        dist.reduce_scatter_tensor(shares.setdefault("one tensor", share()), mine, mean, async_op=True).wait()
        dist.reduce_scatter(shares.setdefault("a list", share()), list(mine.chunk(ranks)), mean)
        buffer = mine.clone()
        dist.reduce_scatter_tensor(shares.setdefault("into its own input", buffer.chunk(ranks)[rank]), buffer, mean)
        with dist._coalescing_manager():
            dist.reduce_scatter_tensor(shares.setdefault("managed", share()), mine, mean)
        shares["functional"] = wait(functional.reduce_scatter_tensor(mine.view(ranks, -1), "avg", ranks, name))
        (shares["functional, coalesced"],) = functional.reduce_scatter_tensor_coalesced([mine], "avg", ranks, name)
        functional.reduce_scatter_tensor_out(mine, "avg", ranks, name, out=shares.setdefault("out", share()))

        uneven = list(mine[: sum(range(ranks))].split(list(range(ranks))))
        dist.reduce_scatter(own := torch.empty_like(uneven[rank]), uneven, mean)
    return *({form: bits(item.flatten()) for form, item in forms.items()} for forms in (whole, shares)), bits(own)


def as_complex(tensor):
    return torch.view_as_complex(tensor.view(-1, 2))


def by_other_means(device):
    mine = terms(dist.get_world_size(), torch.float32)[dist.get_rank()].to(device)
    own = mine.new_tensor([dist.get_rank() + 1.1])
    with portable():
        return {
            "number": bits(reduced(mine, dist._make_nccl_premul_sum(FACTOR))),
            "tensor": bits(reduced(mine, dist._make_nccl_premul_sum(mine.new_tensor([FACTOR])))),
            "product": reduced(own, dist.ReduceOp.PRODUCT).item(),
            "float64": reduced(own.double() * 1e300).item(),
        }


class Traffic(TorchDispatchMode):
    """Counts the bytes that this rank hands to the back end for other ranks."""

    sent = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        others = dist.get_world_size() - 1
        if func is torch.ops.c10d.alltoall_base_.default:
            self.sent += args[1].nbytes * others // (others + 1)
        elif func is torch.ops.c10d._allgather_base_.default:
            self.sent += args[1].nbytes * others
        else:
            assert "c10d" not in func.namespace, func
        return func(*args, **kwargs or {})


def traffic():
    """Return the bytes that this rank sends for each byte that it reduces."""
    tensor, results = torch.ones(60_000, dtype=torch.bfloat16), []
    share = tensor[:: dist.get_world_size()].clone()
    for call in (lambda: dist.all_reduce(tensor), lambda: dist.reduce_scatter_tensor(share, tensor)):
        with Traffic() as counter, portable():
            call()
        results.append(counter.sent / tensor.nbytes)
    return results
