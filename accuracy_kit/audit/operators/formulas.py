"""Plain formulas for kernels that have no FP64, or no decomposition in torch.

Each takes the arguments by name, as copies, and returns and writes what the operator does. None and NaN mean that any
value is right.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace as Arguments
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_MOST_SCORES = 1 << 25


@contextmanager
def with_autograd() -> Iterator[None]:
    """A dispatch mode runs below it."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradOther, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),  # not a checkpoint's
    ):
        yield


def _scores(a: Arguments, is_flash: bool) -> Iterator[tuple[tuple[int, slice], Tensor, Tensor, Tensor, float]]:
    """For a few heads of one sample at a time: their place, scores, keys and values, and the scale."""
    batch, heads, length, width = a.query.shape
    others, scale = a.key.shape[2], width**-0.5 if a.scale is None else a.scale
    keys, values = (item.repeat_interleave(heads // item.shape[1], 1) for item in (a.key, a.value))
    bias = getattr(a, "attn_mask", getattr(a, "attn_bias", None))
    step = max(1, _MOST_SCORES // (length * others))
    for at in ((sample, slice(head, head + step)) for sample in range(batch) for head in range(0, heads, step)):
        scores = a.query[at] @ keys[at].mT * scale
        if bias is not None:
            scores = scores + bias.expand(batch, heads, length, others)[at]
        if a.is_causal:  # CUDA's flash kernel aligns the last query with the last key, and the others the first ones
            hidden = torch.ones_like(scores[0], dtype=torch.bool).triu(1 + is_flash * (others - length))
            scores = scores.masked_fill(hidden, -math.inf)
        yield at, scores, keys[at], values[at], scale


def _is_blind(scores: Tensor) -> Tensor:
    """For a query whose keys all have a mask's lowest number, one kernel gives their mean, and another zeros."""
    highest = scores.amax(-1, keepdim=True)
    return (highest < -1e30) & highest.isfinite()


def _attention(a: Arguments, is_flash: bool = False) -> list[Tensor | None]:
    output = a.query.new_empty(*a.query.shape[:3], a.value.shape[3])
    sums = a.query.new_empty(a.query.shape[:3])
    for at, scores, _, values, _ in _scores(a, is_flash):
        scores = scores.masked_fill(_is_blind(scores), math.nan)
        output[at], sums[at] = scores.softmax(-1) @ values, scores.logsumexp(-1)
    return [output, sums.masked_fill(sums.isinf(), math.nan) if getattr(a, "compute_log_sumexp", True) else None]


def _attention_backward(a: Arguments, is_flash: bool = False) -> list[Tensor | None]:
    """From the given output and sums, which under context parallelism are those of more keys than these."""
    upstream = a.grad_out if hasattr(a, "grad_out") else a.grad_out_
    batch, heads, length, _ = a.query.shape
    sums = a.logsumexp.reshape(batch, heads, -1)[..., :length, None]
    of_query = torch.empty_like(a.query)
    of_key, of_value = (item.new_empty(batch, heads, *item.shape[2:]) for item in (a.key, a.value))
    has_bias = getattr(a, "grad_input_mask", [False])[-1]
    of_bias = a.query.new_empty(batch, heads, length, a.key.shape[2]) if has_bias else None
    for at, scores, keys, values, scale in _scores(a, is_flash):
        weights = (scores - sums[at]).exp().masked_fill(scores == -math.inf, 0)
        is_blind = _is_blind(scores)
        weights = weights.masked_fill(is_blind, 0).masked_fill(is_blind & upstream[at].any(-1, True), math.nan)
        of_scores = weights * (upstream[at] @ values.mT - (upstream[at] * a.out[at]).sum(-1, keepdim=True))
        of_query[at], of_key[at] = of_scores @ keys * scale, of_scores.mT @ a.query[at] * scale
        of_value[at] = weights.mT @ upstream[at]
        if of_bias is not None:
            of_bias[at] = of_scores
    shared = ((of_key, a.key), (of_value, a.value))
    return [of_query, *(made.unflatten(1, (item.shape[1], -1)).sum(2) for made, item in shared), of_bias]


def _scaled_product(a: Arguments) -> Tensor:
    if any(scale.numel() not in (1, size) for scale, size in ((a.scale_a, len(a.self)), (a.scale_b, a.mat2.shape[1]))):
        raise NotImplementedError("scales by blocks")
    product = (a.self * a.scale_a.reshape(-1, 1)) @ (a.mat2 * a.scale_b.reshape(1, -1))
    return product if a.bias is None else product + a.bias


def _grouped_product(a: Arguments) -> Tensor:
    left, right = a.self, a.mat2
    if a.offs is None:
        return left @ right
    ends = a.offs.tolist()
    groups = list(enumerate(map(slice, [0, *ends], ends)))
    if left.ndim == right.ndim:
        parts = [left[:, at] @ right[at] for _, at in groups]
        return torch.stack(parts)
    output = left.new_full((left.shape[-2], right.shape[-1]), math.nan)  # nothing is written beyond the last group
    for group, at in groups:
        if left.ndim == 2:
            output[at] = left[at] @ right[group]
        else:
            output[:, at] = left[group] @ right[:, at]
    return output


def _lstm(a: Arguments, given: list[Tensor]) -> list[Tensor]:
    inputs, of_input, of_state, bias, other_bias, hidden, cell = given
    gates, outputs = inputs @ of_input.mT + (bias + other_bias if a.has_biases else 0), []
    for gate in gates.flip(0) if a.reverse else gates:
        enter, forget, new, leave = (gate + hidden.reshape(len(gate), -1) @ of_state.mT).chunk(4, -1)
        cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
        hidden = leave.sigmoid() * cell.tanh()
        outputs.append(hidden.reshape(len(gate), -1))
    return [torch.stack(outputs[::-1] if a.reverse else outputs), hidden, cell]


def _lstm_backward(a: Arguments) -> Any:
    with with_autograd():
        given = [
            item.requires_grad_() for item in (a.input, a.weight1, a.weight2, a.weight3, a.weight4, a.hx_, a.cx_tmp)
        ]
        pairs = zip(_lstm(a, given), (a.grad_output, a.grad_hy, a.grad_cy), strict=True)
        ends = [(made.flatten() * upstream.flatten()).sum() for made, upstream in pairs if upstream is not None]
        return torch.autograd.grad(ends, given, allow_unused=True)


def _cudnn_rnn(a: Arguments) -> Any:
    """cuDNN's own in FP64, with a buffer of weights and a reserve to match."""
    sizes = (a.mode, a.hidden_size, a.proj_size, a.num_layers, a.batch_first, 0.0, a.train, a.bidirectional)
    rest = (*sizes, a.batch_sizes, None)
    output, hidden, cell, reserve, buffer = aten._cudnn_rnn(
        a.input, a.weight, a.weight_stride0, None, a.hx, a.cx, *rest
    )
    if not hasattr(a, "reserve"):
        return [output, hidden, cell]
    given = (a.input, a.weight, a.weight_stride0, buffer, a.hx, a.cx, output, a.grad_output, a.grad_hy, a.grad_cy)
    return aten._cudnn_rnn_backward(*given, *rest, reserve, a.output_mask)


def _gradients(a: Arguments) -> Iterator[tuple[int, Tensor, Tensor]]:
    """A fused optimizer unscales them in place, and does nothing after an overflow."""
    if a.found_inf is None or not a.found_inf.item():
        for place, (weight, gradient) in enumerate(zip(a.self, a.grads, strict=True)):
            if a.grad_scale is not None:
                gradient.copy_(gradient / a.grad_scale.item())
            yield place, weight, -gradient if a.maximize else gradient


def _adam(a: Arguments, is_decoupled: bool = False) -> None:
    for place, weight, gradient in _gradients(a):
        rate, step = float(a.lr), round(a.state_steps[place].item())
        gradient = gradient if is_decoupled else gradient + a.weight_decay * weight
        mean = a.exp_avgs[place].copy_(a.beta1 * a.exp_avgs[place] + (1 - a.beta1) * gradient)
        square = a.exp_avg_sqs[place].copy_(a.beta2 * a.exp_avg_sqs[place] + (1 - a.beta2) * gradient * gradient)
        if a.amsgrad:
            square = a.max_exp_avg_sqs[place].copy_(torch.maximum(a.max_exp_avg_sqs[place], square))
        move = rate / (1 - a.beta1**step) * mean / ((square / (1 - a.beta2**step)).sqrt() + a.eps)
        weight.copy_(weight * (1 - is_decoupled * rate * a.weight_decay) - move)


def _sgd(a: Arguments) -> None:
    for place, weight, gradient in _gradients(a):
        gradient = gradient + a.weight_decay * weight
        if a.momentum_buffer_list:
            kept = a.momentum_buffer_list[place]
            kept.copy_(gradient if a.is_first_step else a.momentum * kept + (1 - a.dampening) * gradient)
            gradient = gradient + a.momentum * kept if a.nesterov else kept
        weight.copy_(weight - float(a.lr) * gradient)


def _unscale(a: Arguments) -> None:
    a.found_inf.fill_(math.nan)  # it speaks of all the tensors, and this may be a piece of one
    for tensor in a.self:
        tensor.copy_(tensor * a.inv_scale.item())


def _likelihood(a: Arguments) -> list[Tensor | None]:
    """Its scores come as they are, since it reads only one in each row."""
    is_counted = a.target != a.ignore_index
    target = a.target.long() * is_counted
    weights = is_counted.double() if a.weight is None else a.weight.double()[target] * is_counted
    picked = a.self.gather(-1, target.reshape(*a.self.shape[:-1], 1)).reshape(target.shape)
    losses = -picked.double().masked_fill(~is_counted, 0) * weights
    if a.reduction == 0:
        return [losses]
    return [losses.sum() / (weights.sum() if a.reduction == 1 else 1), weights.sum()]


def _convolution(a: Arguments) -> Tensor:
    return aten._convolution(*vars(a).values(), False, False, False, False)


_SDPA = "_scaled_dot_product_"
FORMULAS: dict[str, Callable[[Arguments], Any]] = {
    **{_SDPA + name: _attention for name in ("flash_attention_for_cpu", "efficient_attention", "cudnn_attention")},
    **{
        f"{_SDPA}{name}_backward": _attention_backward
        for name in ("flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
    },
    _SDPA + "flash_attention": lambda a: _attention(a, True),
    _SDPA + "flash_attention_backward": lambda a: _attention_backward(a, True),
    "_scaled_mm": _scaled_product,
    "_grouped_mm": _grouped_product,
    "mkldnn_rnn_layer": lambda a: _lstm(a, list(vars(a).values())[:7]),
    "mkldnn_rnn_layer_backward": _lstm_backward,
    "_cudnn_rnn": _cudnn_rnn,
    "_cudnn_rnn_backward": _cudnn_rnn,
    "_fused_adam": _adam,
    "_fused_adamw": lambda a: _adam(a, True),
    "_fused_sgd": _sgd,
    "_amp_foreach_non_finite_check_and_unscale": _unscale,
    "nll_loss_forward": _likelihood,
    "convolution": _convolution,
}
