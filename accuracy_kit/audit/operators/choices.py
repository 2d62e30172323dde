"""Where a kernel is free to choose: among equal values, among writes to one place, and at random."""

import math
from typing import Any

import torch
from torch import Tensor

from accuracy_kit.audit.operators.calls import Call

aten = torch.ops.aten
_WITH_INDICES = ("sort", "topk", "max", "min", "kthvalue", "median", "nanmedian", "mode", "cummax", "cummin")
_MOST_DEVIATIONS = 7


def free_in(call: Call, name: str, real: dict[str, Tensor], wanted: dict[str, Tensor]) -> Tensor | None:
    """The elements of an output that are right although they differ from the reference's."""
    given, dim = call.tensors[0] if call.tensors else None, call.named.get("dim")
    if given is None:
        return None
    if call.name in ("argmax", "argmin"):
        given, dim = (given.flatten(), 0) if dim is None else (given, dim)
        return _same(_picked(given, dim, real[name]), _picked(given, dim, wanted[name]))
    if "max_pool" in call.name and name == "result 1":
        dims = -int(call.name.partition("pool")[2][0])
        return _same(_picked(given.flatten(dims), -1, real[name].flatten(dims)), real["result 0"].flatten(dims))
    if call.name in _WITH_INDICES and len(real) == 2 and dim is not None:
        values, indices = real.values()
        if real[name] is values:
            is_unordered = call.named.get("sorted") is False
            return _same(values.sort(dim).values, wanted[name].sort(dim).values) if is_unordered else None
        is_right = _same(_picked(given, dim, indices).reshape(values.shape), values)
        if call.name in ("sort", "topk"):
            is_right &= (indices.sort(dim).values.diff(dim=dim) != 0).all(dim, keepdim=True)
        return None if call.named.get("stable") else is_right
    return written_twice(call, real[name])


def _picked(given: Tensor, dim: int, indices: Tensor) -> Tensor:
    """NaN for an index that is out of range."""
    if indices.ndim < given.ndim:
        indices = indices.unsqueeze(dim)
    elif indices.ndim > given.ndim:
        indices = indices.flatten()
    inside = indices.clamp(0, given.shape[dim] - 1)
    return given.gather(dim, inside).double().masked_fill(inside != indices, math.nan)


def _same(one: Tensor, other: Tensor) -> Tensor:
    return (one == other) | (one.isnan() & other.isnan())


def written_twice(call: Call, output: Tensor) -> Tensor | None:
    named, counts = call.named, torch.zeros(output.shape, device=output.device)
    if call.name in ("index_put", "_index_put_impl"):
        return aten.index_put(counts, named["indices"], counts.new_ones(()), True) > 1
    if call.name == "scatter":
        return counts.scatter_add(named["dim"], named["index"], counts.new_ones(named["index"].shape)) > 1
    if call.name == "index_copy":
        return counts.index_add(named["dim"], named["index"], counts.new_ones(named["source"].shape)) > 1
    return None


def is_random(call: Call) -> bool:
    """So is the backward of a kernel with dropout, which draws the mask again."""
    is_tagged = torch.Tag.nondeterministic_seeded in call.func.tags
    return bool(call.named.get("dropout_p", call.named.get("dropout", is_tagged)))


def is_dropout(call: Call) -> bool:
    if call.name == "native_dropout":
        return call.named["train"] is not False and call.named["p"] < 1
    return call.name == "bernoulli" and isinstance(call.named.get("p"), float)


def given_its_mask(call: Call, outputs: dict[str, Any]) -> Call:
    """Dropout does to its input what its backward does to a gradient."""
    arguments = call.named["input"], outputs["result 1"], 1 / (1 - call.named["p"])
    return Call.of(aten.native_dropout_backward.default, arguments, {})


def wrong_share(call: Call, outputs: dict[str, Any]) -> str | None:
    """How the share of ones in a mask is beyond chance, if it is."""
    mask, chance = list(outputs.values())[-1], call.named["p"]
    chance = 1 - chance if call.name == "native_dropout" else chance
    count, ones = mask.numel(), int(mask.count_nonzero())
    if abs(ones - count * chance) <= _MOST_DEVIATIONS * (math.sqrt(count * chance * (1 - chance)) + 1) + 1e-4 * count:
        return None
    return f"keeps {ones / count:.1%} of {count:,} elements, and should keep {chance:.1%}"
