"""A call for every rule, as a function of two 12 x 12 tensors."""

import functools

import torch
from torch.nn import functional

from accuracy_kit import portable
from layer_cases import LAYERS, RANDOM_LAYERS, cut
from samples import generator, with_specials

aten = torch.ops.aten
SHAPE = (12, 12)


def targets(x):
    return torch.tensor([3, -100, 0, 11, 5, 5, 7, 1, -100, 2, 9, 4], device=x.device)


def index(x):
    return torch.tensor([[4, 0, 7]] * 12, device=x.device)


def rows(x):
    return torch.tensor([4, 0, 4, 7, 4, 11, 0, 2, 2, 2, 9, 4], device=x.device)


def distinct(x):
    return torch.tensor([4, 0, 11], device=x.device)


def offsets(x):
    return torch.tensor([4, 4, 12], dtype=torch.int32, device=x.device)


def heads(x):
    return x.view(2, 2, 6, 6)


def chance(x):
    return (x.abs() / 16).detach().nan_to_num(0.5).clamp(0.0625, 0.9375)


def grouped(left, right):
    """torch has no FP64 kernel for it."""
    if left.dtype != torch.float64:
        return torch._grouped_mm(left, right, offsets(left))
    return torch.cat([left[:4] @ right[0], left[4:] @ right[2]])


def rotated(x, y):
    x, y, dtype = *(item.to(torch.promote_types(x.dtype, torch.float32)) for item in (x, y)), x.dtype
    turns = torch.polar(torch.ones_like(y[:, :6]), y[:, :6])
    return torch.view_as_real(torch.view_as_complex(x.view(12, 6, 2)) * turns).flatten(1).to(dtype)


def attend(x, y, **options):
    return functional.scaled_dot_product_attention(heads(x) / 4, heads(y), heads(x.flip(0)), **options).reshape(SHAPE)


def reduced(x, y, *reductions):
    places = rows(x)[:, None].expand(12, 3)
    return torch.cat(
        [
            y[:, :3].scatter_reduce(0, places, x[:, :3], how, include_self=own)
            for how in reductions
            for own in (True, False)
        ]
    )


def gradient_of(function):
    def differentiate(x, upstream):
        x = x.detach().requires_grad_()
        result = function(x, upstream) if function.__code__.co_argcount == 2 else function(x)
        return torch.autograd.grad(result, x, cut(upstream, *result.shape))[0]

    return differentiate


# Each result is good to a few units in its own last place.
POINTWISE = {
    "add": lambda x, y: x + y,
    "add scalar": lambda x, y: aten.add.Scalar(x, 0.5),
    "subtract": lambda x, y: x - y,
    "subtract scalar": lambda x, y: aten.sub.Scalar(x, 0.5),
    "subtract from": lambda x, y: 0.5 - x,
    "subtract from tensor": lambda x, y: torch.rsub(x, y),
    "multiply": lambda x, y: x * y,
    "multiply by scalar": lambda x, y: aten.mul.Scalar(x, 0.3),
    "divide": lambda x, y: x / y,
    "divide by scalar": lambda x, y: aten.div.Scalar(x, 0.3),
    "add in place": lambda x, y: x.clone().add_(y),
    "subtract in place": lambda x, y: x.clone().sub_(0.5),
    "multiply in place": lambda x, y: x.clone().mul_(0.3),
    "divide in place": lambda x, y: x.clone().div_(3),
    "cast": lambda x, y: x.double().to(x.dtype),
    "copy": lambda x, y: torch.empty_like(x).copy_(y.double()),
    "exp": lambda x, y: x.exp(),
    "log": lambda x, y: x.log(),
    "sqrt": lambda x, y: x.sqrt(),
    "sqrt in place": lambda x, y: x.clone().sqrt_(),
    "rsqrt": lambda x, y: x.rsqrt(),
    "silu": lambda x, y: functional.silu(x),
    "softmax": lambda x, y: x.softmax(1),
    "softmax down": lambda x, y: x.softmax(0),
    "negative log likelihood": lambda x, y: functional.nll_loss(x, targets(x), reduction="none"),
    "scatter": lambda x, y: x.scatter(1, index(x), y),
    "scatter in place": lambda x, y: x.clone().scatter_(1, index(x), y),
    "fractional range": lambda x, y: torch.arange(0.1, 2, 0.3, dtype=x.dtype, device=x.device),
    "linspace": lambda x, y: torch.linspace(0.1, 7, 12, dtype=x.dtype, device=x.device),
    "histogram": lambda x, y: torch.cat([rows(x).to(x.dtype).histc(12, 0, 11), rows(x).to(x.dtype).histc(5)]),
    "xlogy": lambda x, y: torch.cat([x.xlogy(y), torch.xlogy(2, y), x.xlogy(3)]),
    "powers": lambda x, y: torch.cat([x**2, x**3, x**-1, x**0, x.abs() ** 0.5, x.abs() ** -0.5, x**1.5, x**5]),
    "tensor powers": lambda x, y: torch.cat([x**y, x ** y.round(), 2**x]),
    "clamp": lambda x, y: torch.cat([x.clamp(-1, 2), x.clamp(max=y), x.clamp_min(0.5), x.clamp_max(y)]) + 0.0,
    "clamp by the other": lambda x, y: torch.cat([x.clamp_min(y), x.clamp_max(0.5), x.maximum(y), x.minimum(y)]) + 0.0,
    "extremes": lambda x, y: torch.stack([x.max(), x.min(), *x.aminmax(), x.amax(0)[0], x.amin(1)[0]]) + 0.0,
    "extremes along": lambda x, y: torch.cat([x.max(1).values, x.min(0).values]) + 0.0,
    "scattered extremes": lambda x, y: reduced(x, y, "amax", "amin") + 0.0,
    "scattered integers": lambda x, y: rows(x).scatter_reduce(0, rows(x), rows(x).flip(0), "amax").to(x.dtype),
    "sort": lambda x, y: torch.cat([x.sort().values, x.sort(dim=0, descending=True, stable=True).values]) + 0.0,
    "index copy": lambda x, y: x.index_copy(1, distinct(x), y[:, :3]),
    "index put": lambda x, y: x.index_put((distinct(x),), y[:3]).index_put_((distinct(x), distinct(x)), y[0, :3]),
    "all close": lambda x, y: x.new_tensor([x.allclose(x * 1.01, 0.1, equal_nan=True), x.allclose(y), x.allclose(x)]),
    "relu": lambda x, y: x.relu() + 0.0,
    "into out": lambda x, y: torch.exp(x, out=y.new_empty(0)),
    "for each": lambda x, y: torch.cat(torch._foreach_mul(torch._foreach_sqrt([x.abs(), y.abs()]), [2.0, 0.25])),
    "transposed": lambda x, y: x.T.tanh().T.view(-1),
    "ranges": lambda x, y: torch.cat([torch.arange(3), torch.arange(2, 5), torch.arange(9.0, 0, -4)]).to(x),
}
for name in ("expm1", "exp2", "log1p", "log2", "log10", "sin", "cos", "tan", "tanh", "sigmoid", "erf", "erfc"):
    POINTWISE[name] = lambda x, y, name=name: getattr(x, name)()
POINTWISE["erfinv"] = lambda x, y: (x / 8).erfinv()
# Terms may cancel, so these are good to a few units in the last place of the largest result.
CANCELLING = {
    "add with alpha": lambda x, y: torch.add(x, y, alpha=0.3),
    "subtract with alpha": lambda x, y: x.clone().sub_(y, alpha=0.3),
    "matmul": lambda x, y: x @ y,
    "batched matmul": lambda x, y: x.view(3, 4, 12) @ y.view(3, 12, 4),
    "linear": lambda x, y: functional.linear(x, y, y[0]),
    "sum": lambda x, y: x.sum(),
    "sums": lambda x, y: x.view(3, 4, 12).sum((0, 1), keepdim=True),
    "mean": lambda x, y: x.mean(),
    "sum of numbers": lambda x, y: x.nansum(1),
    "sum in float64": lambda x, y: x.double().sum(0).to(x.dtype),
    "means": lambda x, y: x.mean(-1),
    "log add exp": lambda x, y: torch.cat([x.logaddexp(y), x.logaddexp(x)]),
    "log softmax": lambda x, y: x.log_softmax(1),
    "cross entropy": lambda x, y: functional.cross_entropy(x, targets(x)),
    "top k": lambda x, y: x.topk(3).values + 0.0,
    "silu backward": gradient_of(lambda x: functional.silu(x)),
    "softmax backward": gradient_of(lambda x: x.softmax(1)),
    "log softmax backward": gradient_of(lambda x: x.log_softmax(1)),
    "cross entropy backward": gradient_of(lambda x: functional.cross_entropy(x, targets(x))),
}
# Each of these is also differentiated. torch's FP64 kernels have habits of their own at infinity, so inputs are finite.
SMOOTH = {
    "gelu": lambda x, y: functional.gelu(x),
    "tanh gelu": lambda x, y: functional.gelu(x, approximate="tanh"),
    "hyperbolic tangent": lambda x, y: x.tanh(),
    "logistic": lambda x, y: x.sigmoid(),
    "leaky relu": lambda x, y: functional.leaky_relu(x),
    "relu6": lambda x, y: functional.hardtanh(x, 0, 6),
    "elu": lambda x, y: functional.elu(x) + functional.selu(x.clone(), inplace=True),
    "celu": lambda x, y: functional.celu(x, 0.75),
    "prelu": lambda x, y: functional.prelu(x, x[0] / 4),
    "hard sigmoid": lambda x, y: functional.hardsigmoid(x),
    "hard swish": lambda x, y: functional.hardswish(x),
    "softplus": lambda x, y: functional.softplus(x, 2, 10),
    "mish": lambda x, y: functional.mish(x),
    "log sigmoid": lambda x, y: functional.logsigmoid(x),
    "glu": lambda x, y: functional.glu(x),
    "addcmul": lambda x, y: torch.addcmul(y, x, y, value=0.25),
    "addcdiv": lambda x, y: torch.addcdiv(y, x, y, value=0.25),
    "lerp": lambda x, y: torch.cat([x.lerp(y, 0.25), x.lerp(y, chance(y))])[6:18],
    "rotary": rotated,
    "layer norm": lambda x, y: functional.layer_norm(x, [12], y[0], y[1]),
    "plain layer norm": lambda x, y: functional.layer_norm(x.view(3, 4, 12), [4, 12]),
    "layer norm by its weights": lambda x, y: functional.layer_norm(y, [12], x[0], x[1]),
    "rms norm": lambda x, y: functional.rms_norm(x, [12], x[0], 1e-6),
    "norms": lambda x, y: torch.stack([x.norm(), *(x.norm(p, dim=1)[0] for p in (1, 2, 3, torch.inf))]),
    "variance": lambda x, y: torch.cat([x.var(0), x.std(1, correction=0)]),
    "moments": lambda x, y: torch.cat([*torch.var_mean(x, 0), *(z[:, 0] for z in torch.std_mean(x, 1, keepdim=True))]),
    "distance": lambda x, y: functional.pairwise_distance(x, y),
    "norms of a list": lambda x, y: torch.stack([n for p in (2, 1) for n in torch._foreach_norm([x, y, x[1:3]], p)]),
    "weight norm": lambda x, y: torch._weight_norm(x, x[:, :1]) + torch._weight_norm(x, y[0, 0], -1),
    "logaddexp": lambda x, y: x.logaddexp(y),
    "logsumexp": lambda x, y: x.logsumexp(1),
    "cumsum": lambda x, y: x.cumsum(0),
    "mean squared error": lambda x, y: functional.mse_loss(x, y),
    "huber": lambda x, y: functional.huber_loss(x, y, "sum", 2.0),
    "smooth l1": lambda x, y: functional.smooth_l1_loss(x, y, reduction="none", beta=2.0),
    "binary cross entropy": lambda x, y: functional.binary_cross_entropy(x * 0 + chance(x), chance(y), chance(y)[0]),
    "binary logits": lambda x, y: functional.binary_cross_entropy_with_logits(x, chance(y), pos_weight=chance(y)[0]),
    "weighted cross entropy": lambda x, y: functional.cross_entropy(x, targets(x), chance(y)[0], label_smoothing=0.25),
    "cross entropy by position": lambda x, y: functional.cross_entropy(x.view(3, 12, 4), targets(x).view(3, 4)),
    "index add": lambda x, y: y.index_add(0, rows(x), x, alpha=2),
    "scatter add": lambda x, y: y.scatter_add(0, index(x), x[:, :3]),
    "scatter reduce": lambda x, y: reduced(x, y, "sum", "mean"),
    "scatter reduce to extremes": lambda x, y: reduced(x, y, "amax", "amin"),
    "index put that adds": lambda x, y: y.index_put((rows(x), rows(x)), x[0], accumulate=True),
    "indexing": lambda x, y: x[rows(x)] + x[:, rows(x)],
    "embedding": lambda x, y: functional.embedding(rows(x), x, padding_idx=7),
    "product: linear": lambda x, y: functional.linear(x.view(3, 4, 12).transpose(0, 1), y, x[0]),
    "product: baddbmm": lambda x, y: torch.baddbmm(x[:4, :4], x.view(3, 4, 12), y.view(3, 12, 4), beta=2, alpha=0.5),
    "product: vectors": lambda x, y: x @ y[0] + x[0] @ y[1],
    "product: einsum": lambda x, y: torch.einsum("ij,jk,kl->il", x, y / 8, y),
    "product: grouped": lambda x, y: grouped(x, torch.stack([y[:, :8], x[:, :8], x[:, 4:]])),
    "attention": attend,
    "attention: causal": lambda x, y: attend(x, y, is_causal=True, scale=0.25),
    "attention: masked": lambda x, y: attend(x, y, attn_mask=(heads(y)[:, :1] > 0).tril(-1)),
    "attention: biased": lambda x, y: attend(x, y, attn_mask=x[:6, :6] / 4),
    "attention: grouped": lambda x, y: functional.scaled_dot_product_attention(
        y.view(1, 4, 6, 6) / 4, x[:6].view(1, 2, 6, 6), x[6:].view(1, 2, 6, 6), enable_gqa=True
    ),
    **LAYERS,
}
SMOOTH |= {f"{name}, backward": gradient_of(case) for name, case in SMOOTH.items()}
CASES = POINTWISE | CANCELLING | SMOOTH


def scaled(x):
    """Three steps of a gradient scaler's operators: the first two are clean."""
    scale, streak = x.new_full((), 8, dtype=torch.float32), x.new_zeros((), dtype=torch.int32)
    seen = []
    for gradient in (x.nan_to_num(0, 0, 0), x.nan_to_num(0, 0, 0), x * torch.inf):
        overflowed = torch.zeros_like(scale)
        torch._amp_foreach_non_finite_check_and_unscale_([gradient], overflowed, scale.reciprocal())
        torch._amp_update_scale_(scale, streak, overflowed, 2.0, 0.25, 2)
        seen += [gradient.flatten(), scale.to(x.dtype).view(1).clone()]
    return torch.cat(seen)


def seeded(x):
    return torch.Generator(x.device).manual_seed(5)


def made(function, *arguments):
    def make(x, y):
        options = {"dtype": x.dtype, "device": x.device}
        return torch.cat([function(*arguments, **options), function(*arguments, generator=seeded(x), **options)])

    return make


# float64 is no oracle for these.
RANDOM = {
    "rand": made(torch.rand, [9]),
    "randn": made(torch.randn, [9]),
    "randint": made(torch.randint, 50, [9]),
    "randint between": made(torch.randint, -5, 50, [9]),
    "randperm": made(torch.randperm, 9),
    "normal of a size": made(torch.normal, 1.0, 2.0, [9]),
    "like": lambda x, y: torch.cat(
        [torch.rand_like(x), torch.randn_like(x), torch.randint_like(x, 9), torch.randint_like(x, 3, 9)]
    ),
    "like, from a generator": lambda x, y: torch.cat(
        [
            *(make(x, generator=seeded(x)) for make in (torch.rand_like, torch.randn_like)),
            torch.randint_like(x, 9, generator=seeded(x)),
        ]
    ),
    "in place": lambda x, y: torch.cat([x.clone().uniform_(-1, 2), x.clone().normal_(1, 2), x.clone().exponential_(2)]),
    "integers in place": lambda x, y: torch.cat([x.clone().random_(), x.clone().random_(7), x.clone().random_(3, 9)]),
    "normal": lambda x, y: torch.cat([torch.normal(x, chance(y)), torch.normal(x, 2.0), torch.normal(1.0, chance(y))]),
    "truncated normal": lambda x, y: torch.nn.init.trunc_normal_(x.clone(), 0.5, 1, 0, 2),
    "bernoulli": lambda x, y: torch.cat(
        [chance(x).bernoulli(), x.bernoulli(0.3), x.clone().bernoulli_(0.3), x.clone().bernoulli_(chance(y))]
    ),
    "multinomial": lambda x, y: torch.cat([chance(x).multinomial(5), chance(x).multinomial(5, True)]),
    "dropout": lambda x, y: functional.dropout(x.T, 0.25),
    "dropout backward": gradient_of(lambda x: functional.dropout(x, 0.25)),
    "attention with dropout, backward": gradient_of(lambda x, y: attend(x, y, dropout_p=0.25)),
    "gradient scaler": lambda x, y: scaled(x),
    "the last write wins": lambda x, y: x.index_put((rows(x),), y).index_copy(1, rows(x), y),
    **RANDOM_LAYERS,
}


def run(case, tensors, device="cpu"):
    moved = [tensor.to(device, copy=True) for tensor in tensors]
    with portable(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(1)
        result = case(*moved)
    return result.detach().cpu()


def run_on_each(case, samples, device="cpu"):
    """Opening the outermost block costs more than most cases do."""
    with portable():
        return [run(case, tensors, device) for tensors in samples]


def inputs(seed, dtype, special):
    return [tensor.to(dtype, copy=True) for tensor in _drawn(seed, bool(special))]


@functools.cache
def _drawn(seed, special):
    with portable():  # torch's own normal numbers depend on the instruction set
        pair = [torch.randn(SHAPE, generator=generator(seed + offset)) * 3 for offset in (0, 1000)]
    if special:
        pair = [with_specials(tensor, seed + offset, 0.04) for offset, tensor in enumerate(pair)]
        # Beside huge values others round to zero, and zero times infinity is NaN.
        pair = [
            torch.where(tensor.isfinite() & ((tensor.abs() > 1e30) | (tensor.abs() < 1e-30)), tensor * 0, tensor)
            for tensor in pair
        ]
    return pair
