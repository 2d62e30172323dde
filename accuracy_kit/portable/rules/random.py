"""Random operators. Each takes one key from its generator, whatever its size."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from accuracy_kit.portable.generators import fraction, next_key, noise, uniform
from accuracy_kit.portable.rules.ordering import top_k
from accuracy_kit.portable.rules.reductions import running_total
from accuracy_kit.portable.rules.registry import aten, formula, rule, unsupported
from accuracy_kit_kernels import pointwise, splitmix
from accuracy_kit_kernels.dispatch import unintercepted
from accuracy_kit_kernels.pointwise import Formula, Operand, Value, elementary
from accuracy_kit_kernels.pointwise.tracing import where

Generator = torch.Generator | None
Parameter = torch.Tensor | float
_DIGITS = {torch.float64: 53, torch.float32: 24, torch.float16: 11, torch.bfloat16: 8}


def _require(holds: Any, what: str) -> None:
    if not torch.as_tensor(holds).all():
        raise RuntimeError(f"these random numbers need {what}")


def _fill(x: torch.Tensor, draw: Formula, generator: Generator, *parameters: Operand) -> torch.Tensor:
    if not x.is_floating_point():
        _require(draw is _bernoulli, f"a real floating-point dtype, not {x.dtype}")
        return x.copy_(_fill(torch.empty_like(x, dtype=torch.float32), draw, generator, *parameters))
    pointwise.update(draw, [x], [noise(next_key(generator)), *parameters])
    return x


def _uniform(_: Value, state: Value, low: Value, high: Value) -> Value:
    return uniform(state) * (high - low) + low


def _normal(_: Value, state: Value, mean: Value, std: Value) -> Value:
    """Box and Muller's method, from 40 bits and 24."""
    radius = elementary.sqrt(elementary.log(fraction(state, 24, 40) + 2.0**-41) * -2.0)
    return radius * elementary.sine_of_half_turns([fraction(state, 0, 24) * 2.0 + 2.0**-24]) * std + mean


def _truncated_normal(_: Value, state: Value, mean: Value, std: Value, low: Value, high: Value) -> Value:
    scale = std * 1.4142135623730951
    first, last = elementary.erf((low - mean) / scale), elementary.erf((high - mean) / scale)
    value = elementary.erfinv(uniform(state) * (last - first) + first) * scale + mean
    return elementary.at_most(elementary.at_least(value, low), high)


def _exponential(_: Value, state: Value, rate: Value) -> Value:
    return -elementary.log(fraction(state, 12, 52) + 2.0**-53) / rate


def _bernoulli(_: Value, state: Value, p: Value) -> Value:
    return where(uniform(state) < p, 1.0, 0.0)


@rule(aten.uniform_.default)
def uniform_(x: torch.Tensor, low: float = 0, high: float = 1, *, generator: Generator = None) -> torch.Tensor:
    _require(low <= high, f"a lower bound below the upper, not {low} and {high}")
    _fill(x, _uniform, generator, low, high)
    return x.masked_fill_(x == x.new_full((), high), low)  # the upper end is not in the range, but rounding reaches it


@rule(aten.normal_.default)
def normal_(x: torch.Tensor, mean: Parameter = 0, std: Parameter = 1, *, generator: Generator = None) -> torch.Tensor:
    _require(std >= 0, "a deviation that is not negative")
    return _fill(x, _normal, generator, mean, std)


@rule(aten.exponential_.default)
def exponential_(x: torch.Tensor, rate: float = 1, *, generator: Generator = None) -> torch.Tensor:
    return _fill(x, _exponential, generator, rate)


@rule(aten.bernoulli_.float, aten.bernoulli_.Tensor)
def bernoulli_(x: torch.Tensor, p: Parameter = 0.5, *, generator: Generator = None) -> torch.Tensor:
    _require((p >= 0) & (p <= 1), "chances between 0 and 1")
    return _fill(x, _bernoulli, generator, p)


@rule(aten.bernoulli.default, aten.bernoulli.p)
def bernoulli(x: torch.Tensor, p: float | None = None, *, generator: Generator = None) -> torch.Tensor:
    return bernoulli_(x.new_empty(x.shape), x if p is None else p, generator=generator)


def truncated_normal_(
    x: torch.Tensor, mean: float, std: float, low: float, high: float, generator: Generator = None
) -> torch.Tensor:
    """Stand in for the one in `nn.init`, whose method depends on torch's version."""
    if max(low - mean, mean - high) > 5 * std:
        raise unsupported("a normal distribution cut off more than 5 deviations from its mean")
    if not x.is_meta:
        drawn = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        unintercepted(_fill)(drawn, _truncated_normal, generator, mean, std, low, high)
        x.detach().copy_(drawn)
    return x


@rule(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def normal(mean: Parameter, std: Parameter = 1, *, generator: Generator = None) -> torch.Tensor:
    shaped = torch.broadcast_tensors(*(item for item in (mean, std) if isinstance(item, torch.Tensor)))[0]
    return normal_(shaped.new_empty(shaped.shape), mean, std, generator=generator)


@rule(aten.normal.float_float)
def normal_of_size(mean: float, std: float, size: Sequence[int], *, generator: Generator = None, **options: Any) -> Any:
    return normal_(torch.empty(size, **options), mean, std, generator=generator)


def _integers(shape: Sequence[int], device: torch.device, generator: Generator) -> torch.Tensor:
    positions = torch.arange(torch.Size(shape).numel(), device=device).view(shape)
    return splitmix.outputs(next_key(generator), positions) & (2**63 - 1)


@rule(aten.random_.default, aten.random_.to, getattr(aten.random_, "from"))
def integers_(x: torch.Tensor, *bounds: int | None, generator: Generator = None) -> torch.Tensor:
    low, high = (0, None, *bounds)[-2:] if len(bounds) != 1 else (0, *bounds)
    is_integer = x.dtype not in _DIGITS and x.dtype != torch.bool
    if high is None:
        high = 1 + (torch.iinfo(x.dtype).max if is_integer else 2 ** _DIGITS.get(x.dtype, 0))
    assert low is not None
    _require(low < high, f"a lower bound below the upper, not {low} and {high}")
    if is_integer:
        _require(torch.iinfo(x.dtype).min <= low and high - 1 <= torch.iinfo(x.dtype).max, f"bounds within {x.dtype}")
    drawn = _integers(x.shape, x.device, generator)
    return x.copy_((drawn % (high - low) if high - low < 2**63 else drawn) + low)


def _new(fill: Callable[..., torch.Tensor], *args: Any, generator: Generator = None, **options: Any) -> torch.Tensor:
    """The size comes last, after any bounds."""
    dtype = options.pop("dtype", None) or (torch.int64 if fill is integers_ else None)
    return fill(torch.empty(args[-1], dtype=dtype, **options), *args[:-1], generator=generator)


def _new_like(
    fill: Callable[..., Any], x: torch.Tensor, *bounds: int, generator: Generator = None, **options: Any
) -> Any:
    return fill(torch.empty_like(x, **options), *bounds, generator=generator)


for _name, _filler in (("rand", uniform_), ("randn", normal_), ("randint", integers_)):
    for _packet, _make in ((getattr(aten, _name), _new), (getattr(aten, f"{_name}_like"), _new_like)):
        _overloads = {"default", "generator", "low", "low_dtype", "low_generator"}.intersection(_packet.overloads())
        rule(*(getattr(_packet, key) for key in _overloads))(partial(_make, _filler))


@rule(aten.randperm.default, aten.randperm.generator)
def permutation(count: int, *, generator: Generator = None, **options: Any) -> torch.Tensor:
    result = torch.empty(count, dtype=options.pop("dtype", None) or torch.int64, **options)
    return result.copy_(_integers([count], result.device, generator).argsort(stable=True))


def _race(weight: Value, state: Value) -> Value:
    return weight / _exponential(weight, state, weight.like(1.0))


@rule(aten.multinomial.default)
def multinomial(weights: torch.Tensor, count: int, replacement: bool = False, *, generator: Generator = None) -> Any:
    if not ((weights >= 0).all() & weights.isfinite().all() & (weights > 0).any(-1).all()):
        raise RuntimeError("multinomial needs finite weights that are not negative, with a positive sum")
    if not replacement:
        return top_k(pointwise.compute(_race, [weights, noise(next_key(generator))], torch.float64), count)[1]
    totals = running_total(weights, -1)
    chances = uniform_(totals.new_empty(*weights.shape[:-1], count), generator=generator)
    return torch.searchsorted(totals.contiguous(), chances * totals[..., -1:], right=True)


def _dropout(x: Value, state: Value, keep: Value, gain: Value) -> tuple[Value, Value]:
    is_kept = uniform(state) < keep
    return x * where(is_kept, gain, 0.0), is_kept


@rule(aten.native_dropout.default)
def dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, ...]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    operands: list[Operand] = [x, noise(next_key()), 1 - p, 1 / (1 - p) if p < 1 else 0.0]
    results = pointwise.compute_all(_dropout, operands, [x.dtype, torch.bool])
    return tuple(
        result if x.is_contiguous() else torch.empty_like(x, dtype=result.dtype).copy_(result) for result in results
    )


formula(aten.native_dropout_backward.default)(lambda gradient, is_kept, gain: gradient * where(is_kept, gain, 0.0))
