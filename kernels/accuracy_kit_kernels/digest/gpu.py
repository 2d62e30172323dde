"""The digest in Triton: the tables that tell its kernels what to read, and their launches."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
import triton.language as tl

from accuracy_kit_kernels.digest import formats, gpu_kernels, gpu_pairs, keys
from accuracy_kit_kernels.spans import Span
from accuracy_kit_kernels.triton_tools import TYPES, Table, beside_capture, first_tasks, launch, upload

_ROWS = keys.BAND // keys.COLUMNS
_REGISTERS = {} if torch.version.hip else {"maxnreg": 168}  # for three programs on each multiprocessor
_OF_SMALL_TENSORS = {"PLACES": 4, "TASKS": 128, "num_warps": 4}
_OF_LARGE_TENSORS = {"PLACES": 1, "TASKS": 2048, "num_warps": 16}
_UNSIGNED = {1: tl.uint8, 2: tl.uint16, 4: tl.uint32, 8: tl.uint64}
_SIGNED = {2: tl.int16, 4: tl.int32, 8: tl.int64}

_Placed = tuple[Span, int, int]
"""A span, which of a call's addresses it counts from, and how many bytes after that it starts."""


def summarize(
    launches: Iterable[list[Span]], count: int, width: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor | None]:
    results = _zeros(count, width, device)
    for spans in launches:
        addresses = upload([[span.data.data_ptr() for span in spans]], device)
        for own in _launches(((span, place, 0) for place, span in enumerate(spans)), width, device):
            own.add_to(results, addresses)
    return results[:, : keys.MAX_LANES], results[:, keys.MAX_LANES :].view(torch.float64) if width else None


def prepare(
    spans: list[Span], owners: Sequence[torch.Tensor], width: int, device: torch.device
) -> Callable[[Sequence[torch.Tensor]], torch.Tensor]:
    """For spans that are views of their owners. Only their places within those are kept, and no address."""
    placed = ((span, span.owner, span.data.data_ptr() - owners[span.owner].data_ptr()) for span in spans)
    return partial(_read, _launches(placed, width, device), width, device)


def _read(launches: list["_Launch"], width: int, device: torch.device, owners: Sequence[torch.Tensor]) -> torch.Tensor:
    results, addresses = _zeros(len(owners), width, device), upload([map(torch.Tensor.data_ptr, owners)], device)
    for own in launches:
        own.add_to(results, addresses)
    return results


def _zeros(count: int, width: int, device: torch.device) -> torch.Tensor:
    """A row has the lanes, and then the bits of the FP64 numbers."""
    return torch.zeros(count, keys.MAX_LANES + width, dtype=torch.int64, device=device)


def _launches(spans: Iterable[_Placed], width: int, device: torch.device) -> list["_Launch"]:
    by_dtype = defaultdict(list)
    for placed in spans:
        by_dtype[placed[0].data.dtype].append(placed)
    return [_Launch(alike, dtype, width, device) for dtype, alike in by_dtype.items()]


class _Launch:
    def __init__(self, spans: list[_Placed], dtype: torch.dtype, width: int, device: torch.device) -> None:
        self._width, self._device = width, device
        columns = list(zip(*_entries(spans, dtype.itemsize, width > keys.STATISTICS), strict=True))
        starts, self._tasks = first_tasks(columns[0], keys.BAND)
        ends = dict(zip(columns[2], [*starts[1:], self._tasks], strict=True))  # an owner's spans are neighbours
        self._spans, self._owners = len(starts), len(ends)
        self._table = Table([starts, *columns, ends, [0, *ends.values()]], device)
        self._byte_values = _byte_values(dtype, device) if dtype.itemsize == 1 else None
        self._options = _options(dtype, width, device)
        self._collecting = _OF_LARGE_TENSORS if self._tasks > 256 * self._owners else _OF_SMALL_TENSORS

    def add_to(self, results: torch.Tensor, addresses: torch.Tensor) -> None:
        table, width, device = self._table.uploaded(), self._width, self._device
        scratch = results.new_empty(self._tasks * (_ROWS + width)) if width else None
        arguments = table, self._spans, addresses, _column_keys(device).uploaded(), results, scratch, self._byte_values
        launch(gpu_kernels.add_chunks, self._tasks, device, *arguments, **self._options)
        if width:
            programs = self._owners * -(-width // self._collecting["PLACES"])
            ranges = table, self._spans, self._owners
            launch(gpu_kernels.collect, programs, device, *ranges, scratch, results, WIDTH=width, **self._collecting)


@cache
def _options(dtype: torch.dtype, width: int, device: torch.device) -> dict[str, Any]:
    form, size = formats.number_format(dtype)
    in_pairs = width > 0 and gpu_pairs.can_read(dtype, device)
    loads_ahead = width > 0 and size > 1 and not torch.version.hip
    return {
        "SIZE": dtype.itemsize,
        "WORD": _UNSIGNED[min(dtype.itemsize, 4)],
        "NUMBER": TYPES.get(dtype.to_real()) or (_SIGNED if form == formats.SIGNED else _UNSIGNED)[size],
        "WIDTH": width,
        "UNROLL": 8 if in_pairs else 4,
        "STAGES": 3 if loads_ahead else 1,
        "IN_PAIRS": in_pairs,
        **(_REGISTERS if width else {}),
    }


@cache
def _column_keys(device: torch.device) -> Table:
    """The first 32-bit keys of all columns, and then the second."""
    pairs = keys.keys(torch.arange(keys.COLUMNS, device="cpu")).int().view(torch.int64)
    return Table(pairs.tolist(), device)


@cache
def _byte_values(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return beside_capture(formats.byte_values(dtype), device)


def _entries(spans: list[_Placed], size: int, is_sketched: bool) -> Iterator[tuple[int, ...]]:
    """A span's head is cut off, so that the rest starts a row and, for the sketch, no task crosses a band."""
    units = (keys.COLUMNS, keys.BAND) if is_sketched else (keys.COLUMNS,)
    for (data, owner, base, run, pitch), source, skipped in spans:
        count = data.numel()
        for unit in units if base and count <= run else ():
            if 0 < (head := -base % unit) < count:
                yield head, skipped, owner, base, run, pitch, source
                skipped, count, base = skipped + head * size, count - head, base + head
        yield count, skipped, owner, base, run, pitch, source
