"""Compute a part of a tape again: in its own dtypes or wider, with or without gradients."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from accuracy_kit.audit.precision import widened
from accuracy_kit.audit.tape import ranks
from accuracy_kit.audit.tape.entries import (
    Entry,
    Exchange,
    FunctionCall,
    Mark,
    Memory,
    Operation,
    Use,
    Value,
    items_in,
    mapped,
)
from accuracy_kit.audit.tape.exchanges import Exchanged
from accuracy_kit.capture.again import autocasting
from accuracy_kit.errors import UnableError

Visit = Callable[[Entry, dict[Value, torch.Tensor]], None]
"""It is called after each entry with the values so far, and may replace some."""


def flattened(entries: Iterable[Entry], opens: Callable[[FunctionCall], bool]) -> Iterator[Entry]:
    for entry in entries:
        if isinstance(entry, FunctionCall) and opens(entry):
            if entry.is_opaque:
                yield _Unknown(outputs=entry.outputs, function=entry.function)
            else:
                yield from flattened(entry.body, opens)
        else:
            yield entry


class _Unknown(Entry):
    def __init__(self, function: Any, outputs: list[Value | None]) -> None:
        super().__init__(outputs=outputs)
        self.function = function


def needed_for(wanted: Iterable[Value], entries: list[Entry], kept: Collection[Entry] = ()) -> list[Entry]:
    """The entries that some values depend on, with the marks on the way, and with all that the `kept` depend on."""
    values, found = set(wanted), []
    memories: set[Memory] = {value.memory for value in values}
    for entry in reversed(entries):
        is_passed = isinstance(entry, Mark) and entry.uses[0].value in values
        if is_passed or entry in kept or not values.isdisjoint(entry.outputs) or not memories.isdisjoint(entry.writes):
            if isinstance(entry, _Unknown):
                raise UnableError(
                    f"{entry.function.__qualname__} runs a kernel that torch does not see, and also holds DTensors, "
                    "modules or collectives, so it can neither be opened nor be called again"
                )
            found.append(entry)
            values.update(use.value for use in entry.uses)
            memories.update(use.value.memory for use in entry.uses)
    return found[::-1]


def roundings_in(entries: Iterable[Entry]) -> set[torch.dtype]:
    return {value.dtype for entry in entries for value in entry.outputs if value and value.dtype.itemsize > 1}


def wider_than(entries: Iterable[Entry]) -> torch.dtype:
    return torch.float32 if any(dtype.itemsize == 2 for dtype in roundings_in(entries)) else torch.float64


class Replay:
    def __init__(self, entries: list[Entry], wanted: Collection[Value], wide: torch.dtype | None = None) -> None:
        self._entries, self._wanted, self._wide = entries, wanted, wide
        self._has_gradients = False
        self.values: dict[Value, torch.Tensor] = {}
        self.leaves: dict[Value, torch.Tensor] = {}
        self.baton = torch.zeros((), device="cpu", requires_grad=True)
        self.first_baton = self.baton
        self.substitutes: Mapping[Entry, Callable[..., Any]] = {}
        """Functions to call in place of some operations' own."""

    def run(self, has_gradients: bool = False, visit: Visit | None = None) -> "Replay":
        self._has_gradients = has_gradients or any(_takes_gradients(entry) for entry in self._entries)
        last_use = {use.value: entry for entry in self._entries for use in entry.uses}
        with torch.set_grad_enabled(self._has_gradients), ranks.replaying(self._entries):
            for entry in self._entries:
                touched = [use.value for use in entry.uses] + [value for value in entry.outputs if value]
                # The script may overwrite what autograd has saved, where autograd does not look.
                is_overwritten = self._has_gradients and any(value.memory.is_written for value in touched)
                with _saving_copies() if is_overwritten else nullcontext():
                    results = self._results_of(entry, mapped(self.tensor_for, entry.arguments, Use))
                self.values.update((value, item) for value, item in zip(entry.outputs, results, strict=False) if value)
                if visit:
                    visit(entry, self.values)
                for value in touched:
                    if last_use.get(value, entry) is entry and value not in self._wanted:
                        self.values.pop(value, None)
        return self

    def tensor_for(self, use: Use) -> torch.Tensor:
        value = use.value
        if value not in self.values:
            assert value.data is not None
            tensor = self._widened(value.data).detach()
            if value.leaf is not None and self._has_gradients:
                tensor = self.leaves.setdefault(value, tensor.requires_grad_())
            self.values[value] = tensor.clone() if value.memory.is_written else tensor
        return self.values[value].detach() if use.is_cut else self.values[value]

    def _widened(self, item: Any) -> Any:
        return widened(item, self._wide) if self._wide else item

    def _results_of(self, entry: Entry, arguments: Any) -> list[torch.Tensor]:
        if isinstance(entry, Exchange):
            flat, self.baton = Exchanged.apply(entry, torch.cat([item.reshape(-1) for item in arguments]), self.baton)
            shapes = [value.shape for value in entry.outputs if value]
            parts = flat.split([shape.numel() for shape in shapes])
            return [part.view(shape).clone() for part, shape in zip(parts, shapes, strict=True)]
        if isinstance(entry, FunctionCall):
            args, kwargs = _as_they_were(entry, arguments, is_copied=True)
            with entry.randomness.again(), autocasting(entry.autocast):
                results = items_in(entry.function.apply(*args, **kwargs), torch.Tensor)
            # A product gives the backward a gradient of its own to overwrite.
            return [self._widened(item * 1 if item.requires_grad else item) for item in results]
        if isinstance(entry, Operation):
            with entry.randomness.again() if entry.randomness else nullcontext():
                return list(items_in(self._operate(entry, arguments), torch.Tensor))
        return []

    def _operate(self, entry: Operation, arguments: Any) -> Any:
        operator, (args, kwargs) = self.substitutes.get(entry, entry.operator), arguments
        if entry.name in ("view", "_unsafe_view") and not isinstance(args[1], torch.dtype):
            return args[0].reshape(args[1])  # another kernel may have given other strides
        if not self._wide:
            return operator(*args, **kwargs)
        # What is drawn may depend on the dtype.
        if not entry.randomness and not (entry.name == "view" and isinstance(args[1], torch.dtype)):
            try:
                return operator(*mapped(self._widened, args, torch.dtype), **mapped(self._widened, kwargs, torch.dtype))
            except RuntimeError as error:  # it has no kernel for that dtype
                if isinstance(error, torch.OutOfMemoryError):
                    raise
        narrow, options = _as_they_were(entry, arguments, is_copied=False)
        results = [self._widened(item) for item in items_in(operator(*narrow, **options), torch.Tensor)]
        for use, own, changed in zip(
            entry.uses, *(items_in(side, torch.Tensor) for side in (arguments, (narrow, options))), strict=True
        ):
            if use.value.memory in entry.writes and own is not changed:
                own.copy_(changed)
        return results


def _as_they_were(entry: Entry, arguments: Any, is_copied: bool) -> Any:
    """In the dtypes that the training had, and with what a framework hangs on its weights."""
    uses = iter(entry.uses)

    def narrowed(tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) is not torch.Tensor:  # a wrapper that the tape kept as it was
            return tensor
        value = next(uses).value
        tensor = tensor.to(value.dtype, copy=is_copied)
        if is_copied and value.leaf is not None:
            vars(tensor).update(vars(value.leaf))
        return tensor

    return mapped(narrowed, arguments, torch.Tensor)


def _takes_gradients(entry: Entry) -> bool:
    return isinstance(entry, Operation) and entry.name == "gradients_of"


@contextmanager
def _saving_copies() -> Iterator[None]:
    """They are taken as the block ends, since autograd saves RReLU's noise before that is drawn."""
    boxes: list[list[torch.Tensor]] = []

    def pack(tensor: torch.Tensor) -> list[torch.Tensor]:
        boxes.append([tensor.detach()])
        return boxes[-1]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda box: box[0]):
        yield
    for box in boxes:
        box[0] = box[0].clone()
