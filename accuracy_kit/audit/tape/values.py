"""Which value of the tape each of the training's tensors is.

A tensor is live if it depends on a trained weight, a looked-up row or the model's input. All else is copied as it is
used. That includes masks, indices and random draws, so a replay makes each decision as the training made it.
"""

from collections.abc import Callable

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from accuracy_kit.audit.tape.copies import are_equal, copy_of, inner, is_readable, quietly
from accuracy_kit.audit.tape.entries import Memory, Use, Value

Derive = Callable[..., Value]
"""Adds an operation to the tape, given a tensor like its result, a function and that function's arguments."""
_MOST_TRACED = 1 << 22


class Values:
    def __init__(self, derive: Derive, on_leaf: Callable[[torch.Tensor], None]) -> None:
        self._derive, self._on_leaf = derive, on_leaf
        self._live = WeakIdKeyDictionary()
        """Each tensor's value, and the storage that it had then."""
        self._copies, self._wrappers = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._memories, self._parents = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._restarted: set[Value] = set()

    def unwrap(self, tensor: torch.Tensor) -> torch.Tensor:
        """The operators of a wrapper reach the tape as those on its inner tensor, which autograd knows nothing of."""
        local = inner(tensor)
        if local is not tensor and tensor.requires_grad:
            if local in self._live:
                self._live[local][0].is_hidden, self._live[local][0].node = True, tensor.grad_fn
            elif tensor.is_leaf:
                self._wrappers[local] = tensor
        return local

    def is_computed(self, tensor: torch.Tensor) -> bool:
        """Whether the tape can compute it."""
        if tensor in self._live and not self._live[tensor][0].memory.is_void:
            return True
        return _storage(tensor) is not None and _storage(tensor) in self._memories

    def is_live(self, tensor: torch.Tensor, counts_weights: bool) -> bool:
        return self.is_computed(tensor) or (counts_weights and (tensor.requires_grad or tensor in self._wrappers))

    def of(self, tensor: torch.Tensor, is_in_function: bool = False) -> Value:
        value, address = self._live.get(tensor, (None, None))
        memory = self._memories.get(storage) if (storage := _storage(tensor)) is not None else None
        if value and not value.memory.is_void:
            if address != _address(tensor) and is_readable(tensor) and tensor.shape == value.shape:
                del self._live[tensor]  # `.data` was assigned, which keeps the history
                new = Use(self.of(tensor, True) if memory else self._copy(tensor), is_cut=True)
                return self.give(tensor, self._derive(tensor, _grafted, Use(value), new))
            is_restarted = (
                tensor.requires_grad
                and tensor.is_leaf
                and not (tensor._base is not None and tensor._base.requires_grad)
            )
            if is_restarted and not is_in_function and value not in self._restarted:
                self._restarted.add(value := self._derive(tensor, _restarted, Use(value), memory=value.memory))
                self._live[tensor] = value, address
            return value
        if memory and memory.owner and memory.owner.dtype == tensor.dtype and not isinstance(tensor, nn.Parameter):
            geometry = (tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
            view = self._derive(tensor, _strided, Use(memory.owner), *geometry, memory=memory)
            view.is_hidden = memory.owner.is_hidden
            return self.give(tensor, view)
        return self._copy(tensor)

    def _copy(self, tensor: torch.Tensor) -> Value:
        """It is held against the last copy, since a framework or NumPy may have written to it unseen."""
        own = self._wrappers.get(tensor, tensor)
        leaf = own if own.requires_grad else None
        value = self._copies.get(tensor)
        if value and (value.leaf is None) == (leaf is None) and are_equal(value.data, tensor):
            return value
        value = self._copies[tensor] = Value(tensor.shape, tensor.dtype, Memory(), copy_of(tensor), leaf=leaf)
        value.is_hidden, value.parents = own is not tensor, self._parents.get(tensor, ())
        if leaf is not None and leaf.is_leaf:
            self._on_leaf(leaf)
        return value

    def give(self, tensor: torch.Tensor, value: Value) -> Value:
        self._live[tensor] = value, _address(tensor)
        if value.memory.owner is None and value.producer:
            self._claim(tensor, value)
        return value

    def _claim(self, tensor: torch.Tensor, value: Value) -> None:
        """Only memory that an entry made. That of a weight, or of a data set, holds more than the tape knows."""
        assert value.producer
        is_new = all(use.value.memory is not value.memory for use in value.producer.uses)
        if is_new and (storage := _storage(tensor)) is not None and not tensor.storage_offset():
            value.memory.owner, self._memories[storage] = value, value.memory

    def add_source(self, tensor: torch.Tensor) -> None:
        """An input of the model, whose copy an experiment may change."""
        known = self._live.get(tensor, (None,))[0]
        if not tensor.requires_grad and (known.data is not None if known else not self.is_live(tensor, True)):
            self._live[tensor] = Value(tensor.shape, tensor.dtype, Memory(), copy_of(tensor)), _address(tensor)

    def to_write(self, tensor: torch.Tensor, is_in_function: bool) -> Value:
        """Whatever else shares its memory becomes live too."""
        if not self.is_live(tensor, True) and (storage := _storage(tensor)) is not None:
            whole = _whole(tensor)
            memory = self._memories[storage] = Memory()
            memory.owner = Value(whole.shape, whole.dtype, memory, whole)
        value = self.of(tensor, is_in_function)
        value.memory.is_written = True
        return value

    def void(self, tensor: torch.Tensor) -> None:
        if (storage := _storage(tensor)) is not None and (memory := self._memories.pop(storage, None)):
            memory.is_void = True

    def trace_integers(self, results: list[torch.Tensor], arguments: list[torch.Tensor]) -> None:
        """Labels may be gathered, padded or made one-hot before the loss, and are known by what they were."""
        parents: list[Value] = []
        for item in arguments[:4] if results else ():
            is_own = _may_be_labels(item) and item is not results[0]
            parents += [self._copy(item)] if is_own else self._parents.get(item, ())
        if parents:
            self._parents.update(dict.fromkeys(results[:2], tuple(dict.fromkeys(parents))[:3]))


def _may_be_labels(tensor: torch.Tensor) -> bool:
    return tensor.dtype == torch.int64 and 1 < tensor.numel() <= _MOST_TRACED and is_readable(tensor)


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    return tensor.untyped_storage() if tensor.layout == torch.strided and not tensor.is_nested else None


def _address(tensor: torch.Tensor) -> int | None:
    return None if (storage := _storage(tensor)) is None else storage._cdata


@quietly
def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0).clone()


def _strided(owner: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> torch.Tensor:
    return owner.as_strided(shape, strides, offset + int(owner.storage_offset()))


def _restarted(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_()


def _grafted(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    return new.to(old.dtype) + (old - old.detach())
