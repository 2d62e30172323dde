"""Keep a real call of a compiled region, and make it again on copies, compiled or not."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from accuracy_kit.audit.operators.calls import with_strides
from accuracy_kit.audit.regions import Region
from accuracy_kit.audit.tape.copies import inner, is_readable
from accuracy_kit.audit.tape.entries import items_in
from accuracy_kit.capture.again import Randomness, autocast_now, autocasting
from accuracy_kit.capture.tensors import is_freed

Key = tuple[str, int]
"""An "output", "input" or "gradient", with the place of that output or input."""
Results = dict[Key, Tensor]


def copies(items: Sequence[Any]) -> list[Any]:
    """With the same strides, which compiled code relies on, and sharing memory where the originals do."""
    plain = [item for item in items if is_readable(item) and item.layout == torch.strided]
    users = Counter(item.untyped_storage() for item in plain)
    shared = {storage: storage.clone() for storage, count in users.items() if count > 1}

    def copied(item: Any) -> Any:
        if not isinstance(item, Tensor) or is_freed(inner(item)):
            return item
        if not is_readable(item) or item.layout != torch.strided:
            return item.detach().clone()
        if item.untyped_storage() not in shared:
            return with_strides(item)
        return item.new_empty(0).set_(shared[item.untyped_storage()], item.storage_offset(), item.shape, item.stride())

    with torch.no_grad():
        return list(map(copied, items))


def _local(tensor: Tensor) -> Tensor:
    """A copy, since a CUDA graph's next replay overwrites its outputs."""
    return inner(tensor.detach().clone()).detach()


def _version(item: Any) -> int:
    return item._version if isinstance(item, Tensor) and not item.is_inference() else 0


@dataclass(eq=False)
class Call:
    region: Region
    inputs: list[Any]
    needs: list[int]
    """The places of the inputs that get gradients."""
    names: dict[int, str]
    """Of those that are a model's weights."""
    has_gradients: bool = field(default_factory=torch.is_grad_enabled)
    autocast: dict[str, torch.dtype] = field(default_factory=autocast_now)
    randomness: Randomness = field(default_factory=Randomness)
    inner_inputs: set[int] = field(default_factory=set)
    """Those that had a history and were overwritten, which a leaf may not be."""
    outputs: Results = field(default_factory=dict)
    upstream: dict[int, Tensor] = field(default_factory=dict)

    def make(self, inputs: Sequence[Any]) -> Any:
        """The real call, whose outputs then pass their gradients on to `upstream`."""
        versions = list(map(_version, inputs))
        result = self.region.compiled(*inputs)
        self.inner_inputs = {
            place for place in self.needs if _version(inputs[place]) != versions[place] and not inputs[place].is_leaf
        }
        for place, output in enumerate(items_in(result, Tensor)):
            self.outputs["output", place] = _local(output)
            if output.grad_fn is not None:
                output.register_hook(lambda gradient, place=place: self._keep(place, gradient))
        return result

    def _keep(self, place: int, gradient: Tensor | None) -> None:
        if gradient is not None and place not in self.upstream:
            self.upstream[place] = gradient.detach().clone()

    def again(
        self,
        function: Callable[..., Any],
        change: Callable[[int, Any], Any] = lambda _, item: item,
        is_wide: bool = False,
    ) -> Results:
        with torch.no_grad():
            given = [change(place, item) for place, item in enumerate(copies(self.inputs))]
            starts = {place: _local(item) for place, item in enumerate(given) if self._may_change(place, item)}
        leaves = [given[place].requires_grad_() for place in self.needs]
        with self.randomness.again(), torch.set_grad_enabled(self.has_gradients):
            given = [item.clone() if place in self.inner_inputs else item for place, item in enumerate(given)]
            with autocasting({} if is_wide else self.autocast):
                outputs = list(items_in(function(*given), Tensor))
            results: Results = {("output", place): _local(output) for place, output in enumerate(outputs)}
            for place, start in starts.items():
                if not torch.equal(now := inner(given[place].detach()), start):
                    results["input", place] = now.detach()
            if pairs := [(outputs[at], item) for at, item in self.upstream.items() if outputs[at].requires_grad]:
                ends, upstream = [end for end, _ in pairs], [item.to(end.dtype, copy=True) for end, item in pairs]
                gradients = zip(self.needs, torch.autograd.grad(ends, leaves, upstream, allow_unused=True), strict=True)
                results |= {("gradient", place): _local(item) for place, item in gradients if item is not None}
        return results

    def _may_change(self, place: int, item: Any) -> bool:
        return isinstance(item, Tensor) and item.layout == torch.strided and not is_freed(inner(item))

    def start_of(self, key: Key) -> Tensor | None:
        """What a run that has no result under this key stands for."""
        return inner(self.inputs[key[1]]) if key[0] == "input" else None
