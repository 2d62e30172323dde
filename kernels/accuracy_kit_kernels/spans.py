"""Cut tensors of any strides into contiguous spans that know their logical positions."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, repeat
from typing import NamedTuple

import torch

# Strided tensors are copied in slabs of this size, which bounds a kernel's scratch memory.
SLAB_BYTES = 1 << 22


class Span(NamedTuple):
    """Element j of `data` has the logical index `base + j // run * pitch + j % run`."""

    data: torch.Tensor
    owner: int
    base: int
    run: int
    pitch: int


def row_major_strides(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return strides


def whole(tensor: torch.Tensor, owner: int) -> Iterator[Span]:
    """The spans of a tensor that is not a shard."""
    count = tensor.numel()
    if not _is_plain(tensor):
        yield from cut(tensor, owner, row_major_strides(tensor.shape), 0)
    elif count:
        yield Span(tensor, owner, 0, count, count)


def cut(tensor: torch.Tensor, owner: int, strides: Sequence[int], base: int) -> Iterator[Span]:
    """The spans of a box that starts at index `base` of a logical tensor with these strides."""
    if not tensor.numel():
        return
    dims = [dim for dim, size in enumerate(tensor.shape) if size > 1]
    outer = list(dims)
    run = rows = 1
    while outer and strides[outer[-1]] == run:
        run *= tensor.shape[outer.pop()]
    pitch = strides[outer[-1]] if outer else run
    while outer and strides[outer[-1]] == pitch * rows:
        rows *= tensor.shape[outer.pop()]
    if not outer and (_is_plain(tensor) or tensor.nbytes <= SLAB_BYTES):
        yield Span(tensor, owner, base, run, pitch)
        return
    dim = dims[0]
    half = tensor.shape[dim] // 2
    yield from cut(tensor.narrow(dim, 0, half), owner, strides, base)
    yield from cut(tensor.narrow(dim, half, tensor.shape[dim] - half), owner, strides, base + half * strides[dim])


def launches(spans: Iterable[Span]) -> Iterator[list[Span]]:
    """Make the spans contiguous, in as few groups as the scratch limit allows."""
    group: list[Span] = []
    copied = 0
    for span in spans:
        if not _is_plain(span.data):
            if copied + span.data.nbytes > SLAB_BYTES:
                yield group
                group, copied = [], 0
            copied += span.data.nbytes
            copy = torch.empty_like(span.data, memory_format=torch.contiguous_format)
            span = span._replace(data=copy.copy_(span.data.detach()))
        group.append(span)
    if group:
        yield group


def launches_of_whole(tensors: Sequence[torch.Tensor]) -> Iterator[list[Span]]:
    """Each tensor's owner is its index. With hundreds of tensors Python's time for each counts, hence the `map`s."""
    if not are_plain(tensors):
        return launches(span for owner, tensor in enumerate(tensors) for span in whole(tensor, owner))
    counts = list(map(torch.Tensor.numel, tensors))
    fields = compress(zip(tensors, range(len(tensors)), repeat(0), counts, counts), counts)
    return iter([list(map(Span._make, fields))] if any(counts) else [])


def are_plain(tensors: Sequence[torch.Tensor]) -> bool:
    is_lazy = any(map(torch.Tensor.is_conj, tensors)) or any(map(torch.Tensor.is_neg, tensors))
    return not is_lazy and all(map(torch.Tensor.is_contiguous, tensors))


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory holds its elements as they are, in order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
