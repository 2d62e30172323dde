"""Is autograd's derivative of an operator its slope? Both are taken in FP64, at the real inputs."""

import torch
from torch import Tensor

from accuracy_kit.audit.operators.calls import Call
from accuracy_kit.audit.operators.choices import written_twice
from accuracy_kit.audit.operators.formulas import with_autograd
from accuracy_kit.audit.precision import is_float, size_of, widened
from accuracy_kit.audit.tape.entries import items_in

_MOST_ELEMENTS = 1 << 24
_STEPS = (1e-6, 1e-7, 1e-5)
_TOLERANCE = 1e-3
_DEEPEST_MASK = 1e4
_OTHER_BY_DESIGN = (
    "linalg",
    "as_strided",
    "cholesky",
    "triangular",
    "_ctc_loss",
    "fake_quant",
    "_fused_moving",
    "_to_copy",
)
"""Their derivatives assume something of the input, or pass straight through."""
_WITH_BUFFERS = ("cudnn", "miopen", "mkldnn")
"""They read their weights, or their state, from a buffer of their own."""


def has_slope(call: Call, results: list[Tensor]) -> bool:
    if call.func.namespace != "aten" or call.func._schema.is_mutable or call.named.get("scale_grad_by_freq"):
        return False
    if any(word in call.name for word in _OTHER_BY_DESIGN + _WITH_BUFFERS) or call.named.get("padding_idx", -1) >= 0:
        return False
    if results and (is_shared := written_twice(call, results[0])) is not None and is_shared.any():
        return False  # torch documents that every writer then gets the gradient
    tensors = call.tensors
    is_small = sum(item.numel() for item in (*tensors, *results)) <= _MOST_ELEMENTS
    return is_small and any(item.requires_grad for item in tensors) and not any(map(Tensor.is_complex, tensors))


def wrong_derivative(call: Call) -> str | None:
    """How it is wrong, if it is so with each length of step. It raises if the operator has no FP64."""
    ratios = []
    for step in _STEPS:
        derivative, slope, size = _along_a_direction(call, step)
        if not abs(derivative - slope) > _TOLERANCE * size:
            return None
        ratios.append(abs(derivative - slope) / size)
    return f"has a derivative in autograd that is about {min(ratios):.1%} off its slope, both in FP64"


def _along_a_direction(call: Call, step: float) -> tuple[float, float, float]:
    generator = torch.Generator(call.tensors[0].device).manual_seed(0)
    moving = {id(item): item for item in call.tensors if item.requires_grad}

    def drawn(like: Tensor) -> Tensor:
        draw = torch.randn(like.shape, dtype=torch.float64, generator=generator, device=generator.device)
        return draw.to(like.device)

    def wide(tensor: Tensor) -> Tensor:
        copy = widened(tensor.detach(), torch.float64).clone(memory_format=torch.contiguous_format)
        # A mask's huge numbers would swallow the scores of a row that is all masked, even in FP64.
        return copy.clamp_(min=-_DEEPEST_MASK) if "attention" in call.name and is_float(copy) else copy

    def at(points: dict[int, Tensor]) -> list[Tensor]:
        moved = call.changed(lambda item: points[id(item)] if id(item) in points else wide(item))
        result = moved.changed(lambda dtype: widened(dtype, torch.float64), torch.dtype).run()
        return list(filter(is_float, items_in(result, Tensor)))

    # Narrow dtypes have many ties, which this breaks.
    starts = {key: wide(item) * (1 - 1e-3 * (1 + drawn(item).abs())) for key, item in moving.items()}
    # Each element moves by a share of itself, so zeros stay at their kinks and nothing leaves its domain.
    directions = {key: (start * drawn(start)).nan_to_num(0, 0, 0) for key, start in starts.items()}
    above, below = (at({key: starts[key] + by * directions[key] for key in starts}) for by in (step, -step))
    with with_autograd():
        leaves = {key: start.requires_grad_() for key, start in starts.items()}
        results = at(leaves)
    outputs, weights, slope, size = [], [], 0.0, 0.0
    for result, upper, lower in zip(results, above, below, strict=True):
        if result.requires_grad:
            middle = result.detach()
            rise, bend = (upper - lower) / (2 * step), (upper + lower - 2 * middle) / step
            # An element that crosses a kink or a jump bends, and one that is huge cannot show its rise.
            is_smooth = (bend.abs() < 0.1 * _TOLERANCE * rise.abs()) & (middle.abs() * 1e-10 < step * rise.abs())
            rise = rise.masked_fill(~is_smooth, 0)
            weight = rise * (1 + drawn(rise))
            outputs.append(result)
            weights.append(weight)
            slope, size = slope + float((weight * rise).sum()), size + size_of(rise) * size_of(weight)
    if not size:
        return 0.0, 0.0, 0.0
    with with_autograd():
        gradients = torch.autograd.grad(outputs, list(leaves.values()), weights, allow_unused=True)
    pairs = zip(gradients, directions.values(), strict=True)
    return sum(float((direction * item).sum()) for item, direction in pairs if item is not None), slope, size
