"""SGD, Adam and AdamW. These take the place of torch's single-tensor, foreach and fused functions alike.

An element's whole update is worked out in FP64, and each stored value is rounded once.
"""

from collections.abc import Sequence
from typing import Any

import torch

from accuracy_kit.errors import PortabilityError
from accuracy_kit.portable.rules.registry import result_dtype, unsupported
from accuracy_kit.portable.rules.scaling import unscale_
from accuracy_kit_kernels import pointwise
from accuracy_kit_kernels.dispatch import is_wrapper, unintercepted
from accuracy_kit_kernels.pointwise import Value
from accuracy_kit_kernels.pointwise.elementary import at_least
from accuracy_kit_kernels.pointwise.tracing import single_root

Tensors = Sequence[torch.Tensor]


def adam(weights: Tensors, gradients: Tensors, *states: Tensors, **options: Any) -> None:
    means, squares, peaks, steps = states
    if options["differentiable"]:
        raise unsupported("a differentiable Adam", "Turn that off")
    if not _is_due(weights, gradients, options):
        return
    lr, beta1, beta2, decay = (float(options[key]) for key in ("lr", "beta1", "beta2", "weight_decay"))
    is_decoupled = options["decoupled_weight_decay"]
    kept = 1 - lr * decay if is_decoupled else 1.0
    penalty = 0.0 if is_decoupled else decay
    for index, step in enumerate(_advance(steps)):
        numbers = [-1.0 if options["maximize"] else 1.0, penalty, kept, beta1, beta2, float(options["eps"])]
        numbers += [lr / (1 - _power(beta1, step)), 1 / (1 - _power(beta2, step))]
        state = [weights[index], means[index], squares[index]]
        if options["amsgrad"]:
            state.append(peaks[index])
        _update(_amsgrad if options["amsgrad"] else _adam, state, gradients[index], numbers)


def _adam(weight: Value, mean: Value, square: Value, *others: Value) -> tuple[Value, ...]:
    return _amsgrad(weight, mean, square, None, *others)[:3]


def _amsgrad(weight: Value, mean: Value, square: Value, peak: Value | None, *others: Value) -> tuple[Value, ...]:
    gradient, sign, penalty, kept, beta1, beta2, eps, step_size, correction = others
    gradient = gradient * sign + weight * penalty
    mean = mean * beta1 + gradient * (1.0 - beta1)
    square = square * beta2 + gradient * gradient * (1.0 - beta2)
    peak = square if peak is None else at_least(square, peak)
    return weight * kept - mean * step_size / (single_root(peak * correction) + eps), mean, square, peak


def sgd(weights: Tensors, gradients: Tensors, velocities: list[torch.Tensor | None], **options: Any) -> None:
    if not _is_due(weights, gradients, options):
        return
    momentum = float(options["momentum"])
    numbers = [-1.0 if options["maximize"] else 1.0, float(options["weight_decay"]), float(options["lr"])]
    for index, (weight, gradient) in enumerate(zip(weights, gradients, strict=True)):
        if not momentum:
            _update(_plain_sgd, [weight], gradient, numbers)
            continue
        velocity, share = velocities[index], 1.0 - options["dampening"]
        if velocity is None:
            velocity, share = torch.zeros_like(gradient), 1.0
            velocities[index] = velocity
        mix = [1.0, momentum] if options["nesterov"] else [0.0, 1.0]
        _update(_momentum_sgd, [weight, velocity], gradient, [*numbers, momentum, share, *mix])


def _plain_sgd(weight: Value, gradient: Value, sign: Value, penalty: Value, lr: Value) -> Value:
    return weight - (gradient * sign + weight * penalty) * lr


def _momentum_sgd(weight: Value, velocity: Value, *others: Value) -> tuple[Value, Value]:
    gradient, sign, penalty, lr, momentum, share, of_gradient, of_velocity = others
    gradient = gradient * sign + weight * penalty
    velocity = velocity * momentum + gradient * share
    return weight - (gradient * of_gradient + velocity * of_velocity) * lr, velocity


@unintercepted
def _is_due(weights: Tensors, gradients: Tensors, options: dict[str, Any]) -> bool:
    """A gradient scaler leaves it to a fused optimizer to unscale, and to skip a step that overflowed."""
    if options.get("found_inf") is not None and options["found_inf"].item():
        return False
    if options.get("grad_scale") is not None:
        unscale_(list(map(_local, gradients)), torch.zeros(()), options["grad_scale"].double().reciprocal().float())
    return bool(weights)


@unintercepted
def _advance(steps: Tensors) -> list[int]:
    torch._foreach_add_(list(steps), 1)
    counts = torch.stack([step.to(steps[0].device) for step in steps])
    return list(map(int, counts.tolist()))


def _power(base: float, exponent: int) -> float:
    """Raise by squaring, since `**` goes through the C library, whose last bit may vary."""
    result = 1.0
    while exponent:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result


@unintercepted
def _update(formula: pointwise.Formula, state: Tensors, gradient: torch.Tensor, numbers: Sequence[float]) -> None:
    result_dtype("the optimizer", state[0].dtype)
    pointwise.update(formula, list(map(_local, state)), [_local(gradient), *numbers])
    torch.autograd.graph.increment_version(state)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    tensor = getattr(tensor, "_local_tensor", tensor)
    if is_wrapper(type(tensor)) or tensor.layout != torch.strided:
        raise PortabilityError(
            f"the portable optimizers take dense tensors and DTensors, not a {tensor.layout} {type(tensor).__name__}. "
            'Use those, or set numerics = "native".'
        )
    return tensor
