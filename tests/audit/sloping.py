"""Trainings whose gradients are not the slope of their loss, by mistake or by design."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

from small_transformer import WIDTH, Applied, Transformer, correct, faulty, fit, next_token_loss, tokens

MLP, BF16 = "blocks.1.mlp", torch.bfloat16


def _function(forward, backward):
    """`backward` is given the input and the upstream gradient."""

    class Own(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, upstream):
            return backward(*ctx.saved_tensors, upstream)

    return Own.apply


def _fit_with(function, dtype=None):
    fit(Transformer(mlp=Applied(function)), dtype=dtype)


def _silu_slope(x, upstream):
    return upstream * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


def _unseen_silu(x):
    """As with a Triton kernel, torch sees only an empty tensor being made."""
    result = torch.empty(x.shape, dtype=torch.float32)
    values = x.float().numpy(force=True)
    np.divide(values, 1 + np.exp(-values), out=result.numpy())
    return result.to(x.dtype)


@faulty("gradient-wrong", MLP, "functions", "gradients")
def wrong_by_a_hundredth(bug):
    _fit_with(_function(F.silu, lambda *given: _silu_slope(*given) * (1.01 if bug else 1)))


@faulty("gradient-wrong", MLP, "functions", "gradients", "future")
def unseen_kernel_in_bf16(bug):
    _fit_with(_function(_unseen_silu, lambda *given: _silu_slope(*given) * (1.1 if bug else 1)), BF16)


@faulty("gradient-wrong", MLP, "functions")
def unseen_kernel_skips_its_last_row(bug):
    kept = (torch.arange(12) != (5 if bug else 12))[:, None]
    _fit_with(_function(_unseen_silu, lambda *given: _silu_slope(*given) * kept))


@faulty("gradient-wrong", MLP, "functions")
def gradient_of_zero(bug):
    _fit_with(_function(F.silu, lambda *given: _silu_slope(*given) * (not bug)))


def behind_a_closed_gate():
    silu = _function(F.silu, _silu_slope)
    _fit_with(lambda x: x + 0 * silu(x))


@faulty("gradient-wrong", MLP, "functions")
def custom_operator(bug):
    @torch.library.custom_op("trial::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    def keep(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    cube.register_autograd(
        lambda ctx, upstream: upstream * ctx.saved_tensors[0] ** 2 * (2 if bug else 3), setup_context=keep
    )
    _fit_with(cube)


@faulty("gradient-wrong", "blocks.1", "functions", "gradients")
def backward_overwrites_the_residuals_gradient(bug):
    def backward(x, upstream):
        slope = _silu_slope(x, upstream)
        return upstream.copy_(slope) if bug else slope

    class Gate(nn.Module):
        def forward(self, x):
            return _function(F.silu, backward)(x)

    fit(Transformer(mlp=Gate()))


@faulty("gradient-wrong", MLP, "gradients")
def saved_result_overwritten(bug):
    def squashed(x):
        result = x.tanh()
        doubled = result * 2
        if bug:
            result.data.zero_()
        return doubled

    _fit_with(squashed)


class _Cached(nn.Module):
    class Product(Function):
        @staticmethod
        def forward(ctx, x, weight, layer):
            ctx.save_for_backward(x)
            ctx.layer = layer
            return x @ (layer.cache.to(x.dtype) if layer.caches_forward else weight.T)

        @staticmethod
        def backward(ctx, upstream):
            inputs = ctx.saved_tensors[0].flatten(0, 1)
            return upstream @ ctx.layer.cache.T.to(upstream.dtype), upstream.flatten(0, 1).T @ inputs, None

    def __init__(self, caches_forward, dtype=torch.float32):
        super().__init__()
        self.weight, self.caches_forward, self.dtype = (
            nn.Parameter(torch.randn(WIDTH, WIDTH) / 4),
            caches_forward,
            dtype,
        )
        self.renew()

    def renew(self):
        self.cache = self.weight.detach().T.to(self.dtype, copy=True).contiguous()

    def forward(self, x):
        return self.Product.apply(x, self.weight, self)


@faulty("gradient-wrong", MLP, "gradients")
def stale_transpose_in_the_backward(bug, *options):
    layer = _Cached(*options or [False])
    fit(Transformer(mlp=layer), after_step=lambda: None if bug else layer.renew())


@faulty("gradient-wrong", MLP, "gradients")
def stale_rounded_weight_in_the_forward(bug):
    stale_transpose_in_the_backward(bug, True, BF16)


@faulty("gradient-wrong", MLP, "gradients")
def autocast_keeps_its_cache(bug):
    layer = nn.Linear(WIDTH, WIDTH)
    model = Transformer(mlp=layer).requires_grad_(False)
    layer.requires_grad_()
    optimizer = torch.optim.AdamW(layer.parameters(), 1e-2)
    with torch.autocast("cpu", BF16, cache_enabled=bug):
        for ids in tokens():
            next_token_loss(model(ids), ids).backward()
            optimizer.step()
            optimizer.zero_grad()


def _checkpointed(reentrant, **options):
    return lambda block, x: checkpoint(block, x, use_reentrant=reentrant, **options)


@faulty("recompute-differs", "blocks.1.mlp.3", "recomputation", "gradients")
def recomputed_with_other_dropout(bug):
    fit(Transformer(call=_checkpointed(True, preserve_rng_state=not bug)))


@faulty("recompute-differs", "blocks.1.mlp.3", "recomputation", "gradients")
def recomputed_with_other_dropout_in_bf16(bug):
    fit(Transformer(call=_checkpointed(False, preserve_rng_state=not bug)), dtype=BF16)


@faulty("recompute-differs", "blocks.1.mlp.1", "gradients")
def recomputation_stops_before_the_noise(bug):
    """As torch does it, for RReLU."""
    mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.RReLU())
    model = Transformer(mlp=mlp, call=_checkpointed(False) if bug else lambda block, x: block(x))
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.nan_to_num().clamp(-1, 1))  # it may be any bits
    fit(model)


@faulty("gradient-wrong", "blocks.1.mlp.2", "recomputation", "future")
def checkpoint_after_a_frozen_embedding(bug):
    model = Transformer(call=_checkpointed(True))
    model.embed.requires_grad_(False)
    if not bug:
        model.embed.register_forward_hook(lambda module, inputs, output: output.requires_grad_())
    fit(model)


@correct("gradients", note="straight-through")
def sign_with_a_surrogate():
    _fit_with(_function(torch.sign, lambda x, upstream: upstream * (1 - x.tanh() ** 2)))


@correct("gradients", note="straight-through")
def spikes():
    _fit_with(_function(lambda x: (x > 0).to(x.dtype), lambda x, upstream: upstream / (1 + x.abs()) ** 2), BF16)


@correct("gradients", note="straight-through")
def rounding_with_a_scale():
    def rounded(x):
        scale = x.abs().amax(-1, keepdim=True) / 7
        return (x / scale).round() * scale

    _fit_with(_function(rounded, lambda x, upstream: upstream))


@correct("gradients", note="straight-through")
def clamp_that_lets_gradients_through():
    _fit_with(_function(lambda x: x.clamp(-0.5, 0.5), lambda x, upstream: upstream))


@correct("gradients", "future", "samples")
def fp8_with_one_scale():
    def rounded(x):
        scale = 448 / x.abs().max()
        return (x * scale).to(torch.float8_e4m3fn).to(x.dtype) / scale

    _fit_with(_function(rounded, lambda x, upstream: rounded(upstream)), BF16)


@correct("gradients")
def detached_on_purpose():
    def estimated(x):
        with torch.no_grad():
            size = x.abs().mean(-1, keepdim=True)
        return (x + (x.round() - x).detach()) / size + x.data

    fit(Transformer(mlp=Applied(estimated), call=_checkpointed(True)))


@correct("gradients", note="sets the gradient itself")
def gradient_reversal():
    _fit_with(_function(lambda x: x.view_as(x), lambda x, upstream: -0.5 * upstream))


@correct("gradients", note="sets the gradient itself")
def injected_auxiliary_loss():
    class Inject(Function):
        @staticmethod
        def forward(ctx, x, loss):
            return x

        @staticmethod
        def backward(ctx, upstream):
            return upstream, torch.tensor(0.1)

    _fit_with(lambda x: Inject.apply(x, x.square().mean()))


@correct("gradients", note="a hook changes")
def hook_scales_a_gradient():
    def halved(x):
        x.register_hook(lambda gradient: gradient / 2)
        return x

    _fit_with(halved)


@correct("gradients", note="a hook changes")
def modules_backward_hook():
    model = Transformer()
    model.blocks[0].register_full_backward_hook(lambda module, made, given: (made[0].clamp(-1e-3, 1e-3),))
    fit(model)


@correct("gradients", "future")
def activations_offloaded():
    model = Transformer()

    def loss_of(ids):
        with torch.autograd.graph.save_on_cpu():
            return next_token_loss(model(ids), ids)

    fit(model, loss_of, dtype=BF16)


@correct("gradients")
def written_into_a_buffer():
    def shifted(x):
        buffer = torch.empty(*x.shape[:2], 2 * WIDTH)
        buffer[..., :WIDTH], buffer[..., WIDTH:] = x, x.relu()
        return buffer[..., 4 : 4 + WIDTH].mul_(2)

    _fit_with(shifted)


@faulty("gradient-wrong", None, "functions", "gradients", "future")
def loss_that_keeps_its_gradient_in_the_logits(bug):
    class Loss(Function):
        @staticmethod
        def forward(ctx, logits, labels):
            loss = F.cross_entropy(logits.float(), labels)
            slopes = logits.float().softmax(-1) - F.one_hot(labels.clamp(min=0), logits.shape[1])
            ctx.slopes = logits.data.copy_(slopes * ((labels >= 0) | bug)[:, None] / (labels >= 0).sum())
            return loss

        @staticmethod
        def backward(ctx, upstream):
            return ctx.slopes * upstream, None

    model = Transformer()
    fit(
        model,
        lambda ids: Loss.apply(model(ids).flatten(0, 1), F.pad(ids[:, 1:], (0, 1), value=-100).flatten()),
        dtype=BF16,
    )


@faulty("gradient-wrong", MLP, "functions")
def rounds_only_a_constant(bug):
    scale = torch.tensor(2.4)
    _fit_with(_function(lambda x: x * scale.round(), lambda x, upstream: upstream * (-2 if bug else 2)))


@faulty("gradient-wrong", MLP, "gradients")
def estimator_forgets_the_scale(bug):
    _fit_with(_function(lambda x: (x * 20).round() / 20, lambda x, upstream: upstream * (20 if bug else 1)))


@correct("gradients", "samples", note="on average")
def implicit_reparameterisation():
    _fit_with(lambda x: torch.distributions.Beta(x.exp(), 2.0).rsample())


@correct("gradients", "future")
def scripted():
    def gelu(x: torch.Tensor) -> torch.Tensor:
        return x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))

    fit(Transformer(mlp=torch.jit.trace(Applied(torch.jit.script(gelu)), torch.ones(1, WIDTH))))


def by_torch_func():
    model = Transformer()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for ids in tokens():
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        loss_of = torch.func.grad(lambda own, ids: next_token_loss(torch.func.functional_call(model, own, ids), ids))
        for name, gradient in loss_of(weights, ids).items():
            model.get_parameter(name).grad = gradient
        optimizer.step()
