"""Hold what one call gave against what it should give, element by element."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from accuracy_kit.audit.operators import choices, reference
from accuracy_kit.audit.operators.calls import Call, pieces
from accuracy_kit.audit.operators.formulas import FORMULAS
from accuracy_kit.audit.operators.rounding import Rounding, least_of
from accuracy_kit.audit.precision import gap, size_of
from accuracy_kit.audit.tape.entries import items_in
from accuracy_kit.capture.again import Randomness

_MARGIN = 4
_PATIENCE, _MOST_DRAWS = 10, 40
"""Rounding is drawn until it explains every element, or until so many draws in a row have explained no more."""
_SLOPPY_LIMITS, _SLOPPY_ROUNDINGS = 8, 64
"""Some of torch's own kernels keep sums in half precision. That is a note while each element is within so many of its
limits, or the wrong ones together within so many roundings, which is 25% in BF16. Beyond that a sum has stalled."""
_MOST_KEPT = 4096
_FIRST_RESULT_ONLY = ("_ctc_loss", "_embedding_bag", "_embedding_bag_forward_only", "log_sigmoid_forward")
"""The others are scratch space."""


@dataclass
class Miss:
    output: str
    count: int
    total: int
    error: float
    """Relative, in the elements that are wrong."""
    places: Tensor
    """Of the worst elements, in the flattened output."""
    real: Tensor
    wanted: Tensor
    limits: Tensor
    is_sloppy: bool = False
    is_disputed: bool = False
    """torch's kernel agrees with itself in FP64, and it is torch's decomposition that gives something else."""


@dataclass
class Judgement:
    sensitivity: float = 0.0
    miss: Miss | None = None


def judge(call: Call, outputs: dict[str, Any], avoided: frozenset[str]) -> Judgement:
    """It raises if there is no reference for the call."""
    judgement = Judgement()
    for piece, own, where in pieces(call, _meant(call, outputs)):
        found = _judge_piece(piece, own, avoided)
        judgement.sensitivity = max(judgement.sensitivity, found.sensitivity)
        if miss := found.miss:
            name, offset = where[miss.output]
            whole = _meant(call, outputs)[name]
            offset, total = (count * (1 + whole.is_complex()) for count in (offset, whole.numel()))
            judgement.miss = replace(miss, output=name, places=miss.places + offset, total=total)
            if not miss.is_sloppy:
                break
    return judgement


def _meant(call: Call, outputs: dict[str, Any]) -> dict[str, Tensor]:
    is_first_only = call.name in _FIRST_RESULT_ONLY or (
        "batch_norm" in call.name and call.named.get("training") is False
    )
    asked = call.named.get("output_mask") or []
    unasked = {f"result {place}" for place in range(8) if asked[place : place + 1] == [False] or is_first_only * place}
    meant = {name: item for name, item in outputs.items() if name not in unasked}
    return _flattened(meant)


def _flattened(outputs: dict[str, Any]) -> dict[str, Tensor]:
    flat = {name: item for name, item in outputs.items() if isinstance(item, Tensor)}
    for name, item in outputs.items():
        if isinstance(item, list | tuple):
            flat |= {f"{name} {place}": one for place, one in enumerate(items_in(item, Tensor))}
    return {name: item for name, item in flat.items() if item.numel()}


def _judge_piece(call: Call, real: dict[str, Tensor], avoided: frozenset[str]) -> Judgement:
    if not real:
        return Judgement()
    has_floats = any(item.is_floating_point() or item.is_complex() for item in real.values())
    if call.func.namespace == "aten" and (reference.is_exact(call) or not has_floats):
        wanted = _flattened(reference.expected(call, None, avoided, None))
        return Judgement(miss=_exactly(call, real, wanted))
    rounding = Rounding(call, real.values())
    if call.func.namespace != "aten":
        return _against_itself(call, real, rounding)

    def by(by_kernel: bool) -> Judgement:
        return _within(
            call, real, rounding, lambda move: reference.expected(call, torch.float64, avoided, move, by_kernel)
        )

    has_other_way = not avoided and call.name not in FORMULAS and not reference.has_opaque_state(call)
    try:
        found = by(False)
    except Exception:
        if not has_other_way:
            raise
        return by(True)  # a decomposition does not take every case
    if found.miss and has_other_way:
        found.miss.is_disputed = not by(True).miss
    if found.miss and avoided:
        found.miss.is_sloppy &= call.func.__name__.removesuffix(".default") not in avoided
    return found


def _against_itself(call: Call, real: dict[str, Tensor], rounding: Rounding) -> Judgement:
    def compute(dtype: torch.dtype, move: Rounding | None = None) -> dict[str, Any]:
        with Randomness().again():
            return reference.expected(call, dtype, frozenset(), move, by_kernel=True)

    dtype = torch.float64
    try:
        first = _flattened(compute(dtype))
    except Exception:
        if not any(item.is_floating_point() and item.element_size() < 4 for item in call.tensors):
            raise
        first = _flattened(compute(dtype := torch.float32))
    with Randomness().again():
        torch.rand(1, device=next(iter(real.values())).device)
        second = _flattened(compute(dtype))
    if any(gap(item, second[name]) > rounding.step * size_of(item) for name, item in first.items()):
        raise NotImplementedError("it is random, or has a state")
    floats = {name: item for name, item in real.items() if item.is_floating_point() and item.element_size() > 1}
    if not floats:
        raise NotImplementedError("it has no result that could be wider")
    return _within(call, floats, rounding, lambda move: compute(dtype, move) if move else first)


def _plain(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)


def _paired(real: dict[str, Tensor], wanted: dict[str, Tensor]) -> list[str]:
    """Beyond the first, results are often padded or empty on one side."""
    names = [name for name in real if name in wanted and real[name].numel() == wanted[name].numel()]
    if not names:
        raise NotImplementedError("the reference has other shapes")
    return names


def _exactly(call: Call, real: dict[str, Tensor], wanted: dict[str, Tensor]) -> Miss | None:
    for name in _paired(real, wanted):
        one, other = _plain(real[name]), _plain(wanted[name].to(real[name].device, real[name].dtype))
        if one.is_floating_point() and one.element_size() == 1:
            one, other = one.float(), other.float()
        is_wrong = (one != other) & ((one == one) | (other == other))
        if is_wrong.any() and (is_free := choices.free_in(call, name, real, wanted)) is not None:
            is_wrong &= ~is_free.reshape(-1)
        if is_wrong.any():
            return _miss(name, is_wrong, one, other, None)
    return None


class _Output:
    def __init__(self, call: Call, real: Tensor, wanted: Tensor, rounding: Rounding) -> None:
        self.real, self.wanted = _plain(real).double(), _plain(wanted).to(real.device, torch.float64)
        dtype = real.dtype.to_real()
        facts = torch.finfo(dtype)
        self.error = (self.real.clamp(facts.min, facts.max) - self.wanted.clamp(facts.min, facts.max)).abs_()
        is_beyond = ~(self.wanted.abs() <= facts.max)
        # Once something overflows, which of its neighbours become NaN depends on the order of the work.
        is_free = self.wanted.isnan() | (~self.real.isfinite() & is_beyond.any())
        self.error = self.error.nan_to_num_(math.inf, math.inf).masked_fill_(is_free, 0)
        size = self.wanted.abs().masked_fill_(is_beyond, 0)
        # A transform, as in Winograd's convolution, spreads the rounding of large elements over small ones.
        shared = 0.0 if call.is_pointwise else rounding.step * size_of(size) / math.sqrt(len(size))
        self.base = size.mul_(facts.eps + rounding.step).add_(least_of(dtype) + shared)
        self.limit = self.base
        self.sensitivity = facts.eps + (1 + _MARGIN) * rounding.step

    def allow(self, moved: Tensor) -> None:
        moved = _plain(moved).to(self.real.device)
        spread = (moved - self.wanted).abs_().masked_fill_(moved == self.wanted, 0).nan_to_num_(math.inf, math.inf)
        self.limit = torch.maximum(self.limit, spread.mul_(_MARGIN).add_(self.base))

    @property
    def is_wrong(self) -> Tensor:
        return self.error > self.limit


def _within(
    call: Call, real: dict[str, Tensor], rounding: Rounding, compute: Callable[[Rounding | None], dict[str, Any]]
) -> Judgement:
    wanted = _flattened(compute(None))
    names = [name for name in _paired(real, wanted) if real[name].is_floating_point() or real[name].is_complex()]
    outputs = {name: _Output(call, real[name], wanted[name], rounding) for name in names}
    sensitivity = max((output.sensitivity for output in outputs.values()), default=0.0)
    fewest, idle = math.inf, 0
    for _ in range(_MOST_DRAWS):
        counts = {name: int(output.is_wrong.sum()) for name, output in outputs.items()}
        outputs = {name: output for name, output in outputs.items() if counts[name]}
        if not outputs:
            return Judgement(sensitivity)
        fewest, idle = (sum(counts.values()), 0) if sum(counts.values()) < 0.99 * fewest else (fewest, idle + 1)
        if idle == _PATIENCE:
            break
        moved = _flattened(compute(rounding))
        for name, output in outputs.items():
            output.allow(moved[name])
    misses = [_miss_of(call, name, output, rounding) for name, output in outputs.items() if output.is_wrong.any()]
    return Judgement(sensitivity, min(misses, key=lambda miss: miss.is_sloppy, default=None))


def _miss_of(call: Call, name: str, output: _Output, rounding: Rounding) -> Miss:
    miss = _miss(name, output.is_wrong, output.real, output.wanted, output.limit)
    is_slight = miss.error < _SLOPPY_ROUNDINGS * rounding.step
    is_slight |= bool((output.error <= _SLOPPY_LIMITS * output.limit).all())
    is_torchs_sum = call.func.namespace == "aten" and not call.is_pointwise
    return replace(miss, is_sloppy=rounding.is_coarse and is_torchs_sum and is_slight)


def _miss(name: str, is_wrong: Tensor, real: Tensor, wanted: Tensor, limits: Tensor | None) -> Miss:
    places = is_wrong.nonzero().flatten()
    count, one, other = len(places), real[places].double(), wanted[places].double()
    error = gap(one, other) / size if (size := size_of(other)) else math.inf
    worst = (one - other).abs().nan_to_num(math.inf, math.inf).topk(min(count, _MOST_KEPT)).indices
    places = places[worst]
    allowed = torch.zeros(len(places)) if limits is None else limits[places]
    return Miss(name, count, len(real), error, places.cpu(), one[worst].cpu(), other[worst].cpu(), allowed.cpu())
