"""What a step's backward passes were computed from: calls of outermost modules, and the loss's functions after them."""

import copy
import dataclasses
import random
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from accuracy_kit.capture.again import Randomness, autocast_now
from accuracy_kit.errors import UnableError
from accuracy_kit.watch.replay.probes import Probes
from accuracy_kit_kernels.dispatch import unintercepted

_MOST_COPIED = 1 << 22
_MOST_CALLS = 1 << 14
_DEPTH = 4


class Slot(NamedTuple):
    """A tensor that an earlier call returned."""

    number: int
    memory: int
    """The same for all views of one tensor."""


class Kept:
    """Any other tensor. A small one is also copied, since loops reuse their buffers."""

    def __init__(self, tensor: torch.Tensor, is_written: bool = False) -> None:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
        self._identity = (id(tensor), tensor.data_ptr() if is_plain else 0) if tensor.requires_grad else None
        self.tensor = tensor.detach() if is_plain else tensor
        self.size = tensor.nbytes if is_plain else 0
        self._copy = self.tensor.clone() if is_plain and (is_written or self.size <= _MOST_COPIED) else None
        self._version = tensor._version if is_plain and not tensor.is_inference() else None

    def as_it_was(self, leaves: dict[Any, torch.Tensor]) -> torch.Tensor:
        """One that needs a gradient becomes one of the replay's `leaves`, however often it is used."""
        if isinstance(self.tensor, nn.Parameter):
            return self.tensor
        tensor = self._unchanged()
        return leaves.setdefault(self._identity, tensor.detach().requires_grad_()) if self._identity else tensor

    @unintercepted
    def _unchanged(self) -> torch.Tensor:
        """The tensor itself if it can be, since a kernel's bits may depend on its strides."""
        if self._copy is not None:
            return self.tensor if torch.equal(self.tensor, self._copy) else self._copy.clone()
        if self._version is not None and self._version != self.tensor._version:
            raise UnableError("the script has overwritten a large input of the step since")
        return self.tensor

    def as_saved(self) -> torch.Tensor:
        return (self.tensor if self._copy is None else self._copy).to("cpu", copy=True)


class Generators:
    """The states of the global generators."""

    def __init__(self) -> None:
        self._torch, self._python, self._numpy = Randomness(), random.getstate(), np.random.get_state()

    def put_back(self) -> None:
        self._torch.put_back()
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    def as_saved(self) -> dict[str, Any]:
        """In forms that `torch.load` accepts by default."""
        legacy = [item.tolist() if isinstance(item, np.ndarray) else item for item in self._numpy]
        return {
            **dict(zip(("torch", "cuda"), self._torch.states, strict=False)),
            "python": self._python,
            "numpy": tuple(legacy),
        }


@dataclass(eq=False)
class Call:
    function: Callable[..., Any]
    arguments: tuple[Any, Any]
    """With a `Slot` or a `Kept` for each tensor."""
    line: str
    autocast: dict[str, torch.dtype] = field(default_factory=autocast_now)
    results: list[Slot | None] = field(default_factory=list)
    written: Slot | None = None
    """Its first argument, if it changes that in place."""
    generators: Generators | None = None
    situation: Callable[[], None] | None = None
    buffers: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    """At a recheck, the module's buffers, each with a copy from before the call."""
    forward: Any = None
    """What stood in for the wrapped module's own for this call, as Lightning's `training_step` does under DDP."""
    probes: Probes | None = None

    @property
    def is_module(self) -> bool:
        return isinstance(self.function, nn.Module)

    @property
    def is_first(self) -> bool:
        """Whether it is a module's, and takes nothing from an earlier one."""
        return self.is_module and next(found_in(self.arguments, Slot), None) is None


@dataclass(eq=False)
class Pass:
    """One backward pass, and so one micro-batch."""

    calls: list[Call]
    roots: list[Slot]
    """There are none if the way from the model to the loss was not seen."""
    upstream: list[Kept | None]
    loss: float | None = None
    witness: torch.Tensor | None = None
    """The norm of the gradient that the first layer got on this rank, before any sum over ranks."""
    probes: Probes | None = None
    autocast: dict[str, torch.dtype] = field(default_factory=autocast_now)
    """Many scripts call `backward` within the block, which changes what that computes."""
    sample_axis: int | None = 0
    """Of the batch. A replay may learn better, or that it cannot be told."""

    @property
    def samples(self) -> int:
        batch = self.batch
        return 0 if batch is None or self.sample_axis is None else batch.shape[self.sample_axis]

    @property
    def batch(self) -> torch.Tensor | None:
        """The first input of the first module."""
        for call in (call for call in self.calls if call.is_module):
            tensors = [kept.tensor for kept in found_in(call.arguments, Kept) if kept.tensor.ndim]
            if tensors := [tensor for tensor in tensors if not tensor.is_nested and tensor.numel()]:
                return tensors[0]
        return None


class Tape:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self.clear()

    def clear(self) -> None:
        self._calls: list[Call] = []
        self._slots: dict[int, tuple[weakref.ref[torch.Tensor], Slot]] = {}
        self._count = self._bytes = self._since_backward = 0
        self._has_passed = False

    @property
    def is_full(self) -> bool:
        """The first micro-batch is always kept, since the script holds most of that anyway."""
        is_large = self._bytes > self._most_bytes * (1 if self._has_passed else 4)
        return is_large or len(self._calls) > _MOST_CALLS

    def slot_of(self, tensor: torch.Tensor) -> Slot | None:
        known = self._slots.get(id(tensor))
        return known[1] if known and known[0]() is tensor else None

    def begin(self, function: Any, args: Sequence[Any], kwargs: Any, line: str, writes: bool = False) -> Call:
        target = args[0] if writes else None
        arguments = rebuilt(lambda item: self.slot_of(item) or Kept(item, item is target), (tuple(args), kwargs))
        return Call(function, arguments, line, written=self.slot_of(target) if target is not None else None)

    def end(self, call: Call, result: Any) -> None:
        call.results = [self._new_slot(tensor) if tensor.requires_grad else None for tensor in found_in(result)]
        if any(call.results):
            self._calls.append(call)
            self._bytes += sum(kept.size for kept in found_in(call.arguments, Kept))

    def _new_slot(self, tensor: torch.Tensor) -> Slot:
        self._count += 1
        before = self.slot_of(tensor) or (None if tensor._base is None else self.slot_of(tensor._base))
        self._slots[id(tensor)] = weakref.ref(tensor), Slot(self._count, before.memory if before else self._count)
        return self._slots[id(tensor)][1]

    def pass_from(self, roots: Sequence[Any], upstream: Sequence[Any]) -> Pass:
        since, self._since_backward, self._has_passed = self._since_backward, len(self._calls), True
        slots = [slot for root in roots if isinstance(root, torch.Tensor) and (slot := self.slot_of(root))]
        if len(slots) < len(roots):
            return Pass([call for call in self._calls[since:] if call.is_first], [], [])
        kept = [None if item is None else Kept(item) for item in upstream]
        self._bytes += sum(item.size for item in kept if item)
        return Pass(self.calls_for(slots), slots, kept)

    def calls_for(self, slots: Sequence[Slot]) -> list[Call]:
        needed, calls = set(slots), []
        memories = {slot.memory for slot in needed}
        for call in reversed(self._calls):
            if not needed.isdisjoint(call.results) or (call.written and call.written.memory in memories):
                calls.append(call)
                needed.update(sources := list(found_in(call.arguments, Slot)))
                memories.update(slot.memory for slot in sources)
        return calls[::-1]


def fields_of(item: Any) -> Mapping[Any, Any]:
    """Of a container, or of an object that only carries tensors, such as a batch or a distribution."""
    if issubclass(type(item), Mapping):  # `isinstance` fails on some of torch's own objects
        return item
    is_record = dataclasses.is_dataclass(item) or isinstance(item, SimpleNamespace | torch.distributions.Distribution)
    return getattr(item, "__dict__", {}) if is_record and not isinstance(item, type | nn.Module) else {}


def found_in(tree: Any, kind: Any = torch.Tensor, depth: int = _DEPTH) -> Iterator[Any]:
    if isinstance(tree, kind):
        yield tree
    elif depth and not isinstance(tree, int | float | str | Slot | None):
        for item in tree if isinstance(tree, list | tuple) else fields_of(tree).values():
            yield from found_in(item, kind, depth - 1)


def rebuilt(change: Callable[[Any], Any], tree: Any, kind: Any = torch.Tensor, depth: int = _DEPTH) -> Any:
    """A copy of the containers, since a model may take them apart."""
    if isinstance(tree, kind):
        return change(tree)
    if not depth or isinstance(tree, int | float | str | torch.Size | None):
        return tree
    if isinstance(tree, list | tuple):
        items = [rebuilt(change, item, kind, depth - 1) for item in tree]
        if hasattr(tree, "_make"):
            return tree._make(items)
        return type(tree)(items) if type(tree) in (list, tuple) else tree
    changed = {key: rebuilt(change, item, kind, depth - 1) for key, item in fields_of(tree).items()}
    if type(tree) is dict:
        return changed
    if not changed or (isinstance(tree, Mapping) and not isinstance(tree, MutableMapping)):
        return tree
    twin = copy.copy(tree)
    for key, item in changed.items():
        (twin if isinstance(twin, MutableMapping) else vars(twin))[key] = item
    return twin
