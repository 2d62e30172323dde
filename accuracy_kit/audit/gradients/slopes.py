"""The slope of a custom function's forward on a real call: by autograd through its operators, or by differences."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from accuracy_kit.audit.gradients.calls import Call, is_stepping
from accuracy_kit.audit.precision import Widening, gap, is_float, rounding_of, size_of, widened
from accuracy_kit.audit.tape.copies import is_readable
from accuracy_kit.audit.tape.entries import FunctionCall, Operation, items_in, mapped
from accuracy_kit.audit.tape.replay import Replay, flattened, needed_for
from accuracy_kit.audit.tracer import Tracer
from accuracy_kit.capture.again import autocasting

_RANDOM_DIRECTIONS = 4
_STEPS = {torch.float64: 1e-6, torch.float32: 4e-3, torch.float16: 2.0**-6, torch.bfloat16: 2.0**-4}


def called(call: Call, changed: Mapping[int, torch.Tensor], wide: torch.dtype | None = None) -> list[Any]:
    """Its results on copies of its arguments, but for the `changed` ones."""

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        if not is_readable(tensor):
            return tensor
        copy = (widened(tensor, wide) if wide else tensor).clone()
        vars(copy).update(vars(tensor))
        return copy

    arguments = [
        changed[place] if place in changed else mapped(copied, item, torch.Tensor)
        for place, item in enumerate(call.arguments)
    ]
    options = mapped(copied, call.options, torch.Tensor)
    with call.randomness.again(), autocasting({} if wide else call.autocast), Widening(wide) if wide else nullcontext():
        result = call.function.apply(*arguments, **options)
    return list(result) if isinstance(result, tuple) else [result]


def _weighted(call: Call) -> list[int]:
    """The places of the results that got a gradient."""
    pairs = enumerate(zip(call.results, call.upstream, strict=False))
    return [place for place, (result, upstream) in pairs if is_float(result) and is_float(upstream)]


def _leaves(call: Call, arguments: Sequence[Any]) -> tuple[list[torch.Tensor], dict[int, torch.Tensor]]:
    leaves = [arguments[place].clone().requires_grad_() for place in call.needs]
    given = {place: leaf.clone() for place, leaf in zip(call.needs, leaves, strict=True)}  # it may write to them
    for place, tensor in given.items():
        vars(tensor).update(vars(call.arguments[place]))
    return leaves, given


def _gradients(results: Sequence[Any], upstream: Sequence[Any], leaves: Sequence[Any]) -> list[torch.Tensor | None]:
    pairs = [
        (item, weight.to(item.dtype, copy=True))
        for item, weight in zip(results, upstream, strict=True)
        if item.requires_grad
    ]
    reached = [leaf for leaf in leaves if leaf is not None]
    if not pairs or not reached:
        return [None] * len(leaves)
    roots, weights = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(roots, reached, weights, allow_unused=True))
    return [None if leaf is None else next(found) for leaf in leaves]


@torch.enable_grad()
def through_operators(call: Call) -> tuple[list[torch.Tensor | None], list[torch.Tensor | None]] | None:
    """The gradients in its own dtypes and in FP64, or None unless torch's own operators are all that it runs."""
    tracer, places = Tracer(), _weighted(call)
    given = _leaves(call, call.arguments)[1]
    try:
        tracer.patch()
        with tracer:
            results = called(call, given)
    finally:
        tracer.end()
    calls = [entry for entry in tracer.tape.entries if isinstance(entry, FunctionCall)]
    if tracer.failure or not calls or calls[-1].is_opaque:
        return None
    values = tracer.tape.values
    wanted = [values.of(results[place]) for place in places]
    entries = needed_for(wanted, list(flattened(tracer.tape.entries, lambda _: True)))
    if any(
        getattr(entry.operator, "namespace", "aten") not in ("aten", "prims")
        for entry in entries
        if isinstance(entry, Operation)
    ):
        return None  # autograd would ask such an operator's own backward
    inputs = {id(use.value.leaf): use.value for use in calls[-1].uses}

    def replayed(wide: torch.dtype | None) -> list[torch.Tensor | None]:
        replay = Replay(entries, wanted, wide).run(has_gradients=True)
        own = [replay.leaves.get(inputs[id(given[place])]) for place in call.needs]
        ends = [replay.values.get(value, value.data) for value in wanted]
        return _gradients(ends, [call.upstream[place] for place in places], own)

    return replayed(None), replayed(torch.float64)


@torch.enable_grad()
def own_gradients(call: Call, is_jittered: bool) -> list[torch.Tensor | None]:
    """From its backward once more, perhaps with each input moved by its rounding."""
    generator = torch.Generator().manual_seed(1)

    def jittered(item: Any) -> Any:
        if not is_jittered or not is_float(item):
            return item
        rounding = rounding_of([item.dtype, *call.autocast.values()])
        return (item * (1 + rounding * _random_like(item, generator))).to(item.dtype)

    leaves, given = _leaves(call, list(map(jittered, call.arguments)))
    results, places = called(call, given), _weighted(call)
    return _gradients(
        [results[place] for place in places], [jittered(call.upstream[place]) for place in places], leaves
    )


class _Rounding(TorchDispatchMode):
    """Follows what is computed from one tensor, to see whether any of that is rounded."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__()
        self._reached, self.is_seen = WeakIdKeyDictionary({tensor: True}), False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(item in self._reached for item in items_in((args, kwargs), torch.Tensor)):
            self.is_seen |= is_stepping(func, args, kwargs or {})
            self._reached.update(dict.fromkeys(items_in(result, torch.Tensor), True))
        return result


def is_rounded(call: Call, place: int) -> bool:
    with _Rounding(tensor := call.arguments[place].clone()) as rounding:
        called(call, {place: tensor})
    return rounding.is_seen


def coarse_ratio(call: Call, place: int, gradient: torch.Tensor) -> float:
    """The gradient's own change of the result, over the real one for a move that takes in many steps of rounding."""
    start = call.arguments[place]
    slope, claimed = _difference(call, place, None, start, start.abs() * gradient.sign(), 0.3, [gradient])
    return claimed / slope if slope else 1.0


class Differences(NamedTuple):
    """For each direction: first along the gradient itself, and then at random."""

    slopes: np.ndarray
    noise: np.ndarray
    claimed: np.ndarray
    """One row for each gradient that was given."""


def repeats(call: Call, wide: torch.dtype | None) -> bool:
    """Whether it gives its results again. A kernel may refuse a dtype, or misread it, and a function may keep state."""
    try:
        results = called(call, {}, wide)
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return False
    limit = 0.25 if wide else 0.05
    return all(
        gap(results[place], call.results[place]) <= limit * size_of(call.results[place]) for place in _weighted(call)
    )


def widths_for(call: Call, is_opaque: bool) -> Iterator[torch.dtype | None]:
    """The best first. A GPU's kernel would take seconds to compile for FP64, and would still compute in FP32."""
    floats = [item for item in call.arguments if is_float(item)]
    widths: list[torch.dtype | None] = [] if is_opaque and not all(item.is_cpu for item in floats) else [torch.float64]
    widths += [torch.float32] if call.autocast or any(item.element_size() < 4 for item in floats) else []
    return (wide for wide in [*widths, None] if repeats(call, wide))


def by_differences(call: Call, place: int, wide: torch.dtype | None, gradients: Sequence[Any]) -> Differences:
    start = widened(call.arguments[place], wide) if wide else call.arguments[place]
    step = max(_STEPS.get(dtype, 0.25) for dtype in [start.dtype, *([] if wide else call.autocast.values())])
    # Each element moves in proportion to itself, so that it keeps its sign, and rounding sees each move alike.
    sizes = widened(start, torch.float32).abs().nan_to_num(0, 0, 0)
    sizes = sizes if sizes.any() else torch.ones_like(sizes) * start.isfinite()
    generator = torch.Generator().manual_seed(0)
    along = sizes * 0 if gradients[0] is None else (gradients[0].to_dense() * sizes).nan_to_num(0, 0, 0)
    directions = [(along / along.abs().max()).nan_to_num(0) if along.numel() else along]
    rows = []
    for index in range(1 + _RANDOM_DIRECTIONS):
        direction = sizes * (directions[0] if index == 0 else _random_like(start, generator))
        near, far = (_difference(call, place, wide, start, direction, step * times, gradients) for times in (1, 2))
        rows.append([near[0], abs(near[0] - near[1] - far[0] + far[1]), *near[1:]])
    table = np.array(rows).T
    return Differences(table[0], table[1], table[2:])


def _difference(
    call: Call,
    place: int,
    wide: Any,
    start: torch.Tensor,
    direction: torch.Tensor,
    step: float,
    gradients: Sequence[Any],
) -> list[float]:
    """The slope, and then what each gradient makes of the move that was really made."""
    ends = [(start + sign * step * direction).to(start.dtype) for sign in (1, -1)]
    move = _minus(*ends)
    for end in ends:
        vars(end).update(vars(call.arguments[place]))
    up, down = (called(call, {place: end}, wide) for end in ends)
    change = math.fsum(_dot(call.upstream[index], _minus(up[index], down[index])) for index in _weighted(call))
    return [value / (2 * step) for value in (change, *(_dot(gradient, move) for gradient in gradients))]


def _minus(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return (widened(one, torch.float32) - other).masked_fill_(one == other, 0)


def _dot(one: torch.Tensor | None, other: torch.Tensor) -> float:
    return 0.0 if one is None else float((one.to_dense().to(other.dtype) * other).sum(dtype=torch.float64))


def _random_like(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Uniform between -1 and 1."""
    own = torch.Generator(tensor.device).manual_seed(int(torch.randint(1 << 30, (), generator=generator, device="cpu")))
    return torch.rand(tensor.shape, generator=own, device=tensor.device, dtype=torch.float32).mul_(2).sub_(1)
