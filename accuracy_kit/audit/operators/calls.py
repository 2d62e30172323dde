"""One call of an operator: its arguments by name, its kind, and the pieces in which a large one is judged."""

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from accuracy_kit.audit.tape.entries import items_in, mapped

_PIECE = 1 << 25
"""Elements. In FP64 that is 256 MiB."""
_BY_ROWS = {
    "mm": ("self",),
    "addmm": ("self", "mat1"),
    "bmm": ("self", "mat2"),
    "baddbmm": ("self", "batch1", "batch2"),
    "nll_loss_backward": ("grad_output", "self", "target"),
}
_ALONG_ONE_DIMENSION = ("_softmax", "_log_softmax", "_safe_softmax")


@dataclass(frozen=True)
class Call:
    func: Any
    named: dict[str, Any]
    """With the defaults."""

    @classmethod
    def of(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        defaults = {item.name: item.default_value for item in func._schema.arguments}
        return cls(func, defaults | dict(zip(defaults, args, strict=False)) | kwargs)

    @property
    def name(self) -> str:
        """The same for the form that works in place."""
        name = self.func.overloadpacket.__name__
        return name if name.endswith("__") else name.removesuffix("_")

    @property
    def tensors(self) -> list[torch.Tensor]:
        return list(items_in(self.named, torch.Tensor))

    @property
    def written(self) -> list[str]:
        names = written_by(self.func)
        if "batch_norm" in self.name and self.named.get("training"):  # their schemas do not all say so
            names = (*names, "running_mean", "running_var")
        return [name for name in dict.fromkeys(names) if self.named.get(name) is not None]

    @property
    def is_on_lists(self) -> bool:
        """Each place in its lists is a problem of its own."""
        return self.name.startswith(("_foreach_", "_amp_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad"))

    @property
    def first_list(self) -> list[torch.Tensor]:
        return next(item for item in self.named.values() if isinstance(item, list))

    @property
    def is_pointwise(self) -> bool:
        if self.is_on_lists:
            return not any(word in self.name for word in ("norm", "max", "sum", "mm"))
        return torch.Tag.pointwise in self.func.tags or self.name in ("_to_copy", "copy", "fill", "zero")

    def changed(self, change: Callable[[Any], Any], kind: Any = torch.Tensor) -> "Call":
        return replace(self, named=mapped(change, self.named, kind))

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        declared = self.func._schema.arguments
        args = [self.named[item.name] for item in declared if not item.kwarg_only]
        return args, {item.name: self.named[item.name] for item in declared if item.kwarg_only}

    def run(self, implementation: Callable[..., Any] | None = None) -> Any:
        args, kwargs = self.arguments()
        return (implementation or self.func)(*args, **kwargs)

    def outputs(self, result: Any) -> dict[str, Any]:
        """What it returned, as "result 0" and so on, and what it wrote to."""
        returned = list(result) if isinstance(result, list | tuple) else [result]
        declared = self.func._schema.returns
        found = {} if not declared or declared[0].alias_info else dict(enumerate(returned))
        outputs = {f"result {place}": item for place, item in found.items()}
        for name in self.written:
            item = self.named[name]
            outputs |= {f"{name} {i}": one for i, one in enumerate(item)} if isinstance(item, list) else {name: item}
        return outputs

    def at(self, places: list[int]) -> "Call":
        """Only these places of its lists."""

        def chosen(name: str, item: Any) -> Any:
            is_list = isinstance(item, list | tuple) and len(item) > 0
            return [item[place] for place in places] if is_list else item[places] if name == "scalars" else item

        return replace(self, named={name: chosen(name, item) for name, item in self.named.items()})


@functools.cache
def written_by(func: Any) -> tuple[str, ...]:
    return tuple(item.name for item in func._schema.arguments if item.alias_info and item.alias_info.is_write)


def kind_of(item: Any, is_coarse: bool = False) -> Hashable:
    """All that a kernel may choose its path by. If it `is_coarse`, a size counts by its magnitude and alignment."""
    if isinstance(item, torch.Tensor):
        layout = (*item.shape, *item.stride())
        return item.dtype, item.device, kind_of(layout, True) if is_coarse else layout, item.storage_offset() % 8 == 0
    if isinstance(item, list | tuple | dict):
        return tuple(kind_of(one, is_coarse) for one in (item.values() if isinstance(item, dict) else item))
    if is_coarse and isinstance(item, int):
        return item.bit_length(), item % 8 == 0
    if isinstance(item, float):
        return item if item in (0, 0.5, 1, 2, -1) else float
    return item if isinstance(item, int | str | torch.dtype | torch.device | torch.memory_format) else str(type(item))


def places_to_judge(call: Call) -> list[int]:
    """Of a call on lists: all while they are small, and then the last and one of each kind."""
    tensors, kinds, total, places = call.first_list, set(), 0, []
    for place, tensor in enumerate(tensors):
        total += tensor.numel()
        if total <= _PIECE // 8 or kind_of(tensor) not in kinds or place == len(tensors) - 1:
            places.append(place)
        kinds.add(kind_of(tensor))
    return places


def pieces(call: Call, outputs: dict[str, Any]) -> Iterator[tuple[Call, dict[str, Any], dict[str, tuple[str, int]]]]:
    """Calls that together give the outputs. Each output of a piece has its name in the whole, and its offset there."""
    if call.is_on_lists and (count := len(call.first_list)) > 1:
        for place in range(count):
            names = {name: name.removesuffix(f" {place}") + " 0" for name in outputs if name.endswith(f" {place}")}
            for piece, own, where in pieces(call.at([place]), {new: outputs[old] for old, new in names.items()}):
                yield piece, own, {new: (old, where[new][1]) for old, new in names.items()}
        return
    first = next(iter(outputs.values()), None)
    largest = max((tensor.numel() for tensor in items_in((call.named, outputs), torch.Tensor)), default=0)
    dim = next((dim for dim, size in enumerate(() if first is None else first.shape) if size > 1), None)
    if first is None or dim is None or largest <= _PIECE or not (names_cut := _cut_along(call, first, dim)):
        yield call, outputs, {name: (name, 0) for name in outputs}
        return
    rows = first.shape[dim]
    step = max(1, rows * _PIECE // largest)
    for start in range(0, rows, step):

        def cut(tensor: torch.Tensor, start: int = start) -> torch.Tensor:
            own = 0 if call.name == "nll_loss_backward" else dim + tensor.ndim - first.ndim  # as it is broadcast
            has_rows = 0 <= own < tensor.ndim and tensor.shape[own] == rows
            return tensor.narrow(own, start, min(step, rows - start)) if has_rows else tensor

        named = call.named | {name: mapped(cut, call.named[name], torch.Tensor) for name in names_cut}
        part, made, offset = replace(call, named=named), mapped(cut, outputs, torch.Tensor), first.numel() // rows
        parts = pieces(part, made) if step == 1 else [(part, made, {name: (name, 0) for name in made})]
        for piece, own, where in parts:
            yield piece, own, {name: (name, start * offset + at) for name, (_, at) in where.items()}


def _cut_along(call: Call, output: torch.Tensor, dim: int) -> tuple[str, ...]:
    """The arguments whose rows go with those of the output, if each of these depends on no other."""
    is_by_rows = call.name.startswith(_ALONG_ONE_DIMENSION) and call.named["dim"] % output.ndim > dim
    if call.is_pointwise or is_by_rows:
        return tuple(call.named)
    return _BY_ROWS.get(call.name, ()) if dim == 0 and output.ndim > 1 else ()


def with_strides(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same layout, even if its elements overlap or have gaps."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if not tensor.numel():
        return tensor.clone()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
