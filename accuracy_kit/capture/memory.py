"""Tell whether a tensor that the training did not hand to us can be read.

An inference engine that sleeps unmaps its weights and keeps their tensors, and reading one would end the process.
"""

import bisect
import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import torch

from accuracy_kit.capture import dtensors, subclasses
from accuracy_kit_kernels.digest import Shard

_DEFAULT_POOL = (0, 0)


class Memory:
    """As it is mapped at this moment."""

    def holds(self, piece: torch.Tensor | Shard) -> bool:
        if subclasses.is_wrapped(piece):
            return all(self.holds(inner) for _, inner, _ in subclasses.inner_pieces("", piece))
        local = piece.local if isinstance(piece, Shard) else dtensors.local_or_itself(piece)
        if local.is_sparse:
            local = local._values()
        try:
            storage = local.untyped_storage()
            start, size = storage.data_ptr(), storage.nbytes()
        except RuntimeError:  # it has none, or a CUDA graph has taken it back
            return False
        if not size:
            return not local.numel()
        if local.is_cuda:
            return _covers(self._on_gpus, start, start + size)
        return local.is_cpu and _covers(self._on_host, start, start + size) and _is_backed(start + size - 1)

    @cached_property
    def _on_host(self) -> list[int]:
        spans = re.findall(rb"(?m)^([0-9a-f]+)-([0-9a-f]+) r", Path("/proc/self/maps").read_bytes())
        return _bounds((int(start, 16), int(end, 16)) for start, end in spans)

    @cached_property
    def _on_gpus(self) -> list[int]:
        """Only torch frees what lies in its default pool. Other libraries manage pools of their own."""
        segments = [item for item in torch.cuda.memory_snapshot() if tuple(item["segment_pool_id"]) == _DEFAULT_POOL]
        return _bounds(sorted((item["address"], item["address"] + item["total_size"]) for item in segments))


def _bounds(spans: Iterable[tuple[int, int]]) -> list[int]:
    """Starts and ends in turn, with neighbours joined."""
    bounds: list[int] = []
    for start, end in spans:
        if bounds and bounds[-1] == start:
            bounds[-1] = end
        else:
            bounds += [start, end]
    return bounds


def _covers(bounds: list[int], start: int, end: int) -> bool:
    place = bisect.bisect_right(bounds, start)
    return place % 2 == 1 and end <= bounds[place]


def _is_backed(address: int) -> bool:
    """A mapped file may have been cut short. Asked this way, the kernel answers with an error and not a signal."""
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            return bool(os.pread(memory.fileno(), 1, address))
    except PermissionError:
        return True
    except OSError:
        return False
