"""Integer lanes that identify a tensor's bits and add up over its shards, with its statistics and its sketch."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from accuracy_kit_kernels import backends, spans
from accuracy_kit_kernels.digest.keys import BAND, SKETCH, STATISTICS, lane_count

__all__ = ["Plan", "Shard", "Summary", "lane_count", "pooled_sketches", "summarize"]


class Shard(NamedTuple):
    """The box of a logical tensor of `shape` that starts at `offset` and holds `local`."""

    local: torch.Tensor
    shape: tuple[int, ...]
    offset: tuple[int, ...]

    @classmethod
    def whole(cls, tensor: torch.Tensor) -> "Shard":
        return cls(tensor, tuple(tensor.shape), (0,) * tensor.ndim)


class Summary(NamedTuple):
    """One row for each shard, on the shards' device."""

    lanes: torch.Tensor
    """int64, 8 columns, of which a dtype uses `lane_count`."""
    statistics: torch.Tensor | None
    """FP64: the finite values' sum of squares and largest magnitude, and the count of the others.

    If a sketch was asked for, its 32 sums follow. They add up over shards, and are 0 for a complex tensor.
    """


def summarize(
    shards: Sequence[Shard | torch.Tensor], *, statistics: bool = True, sketch: bool = False, backend: str | None = None
) -> Summary:
    """Read shards or whole tensors on one device once. Without `statistics` that is faster."""
    tensors: list[Any] = [shard.local if type(shard) is Shard else shard for shard in shards]
    devices = set(map(attrgetter("device"), tensors))
    if len(devices) > 1:
        raise ValueError(f"the shards are on {sorted(map(str, devices))}; make one call per device")
    device = devices.pop() if devices else torch.device("cpu")
    if Shard in set(map(type, shards)):
        boxes = (shard if isinstance(shard, Shard) else Shard.whole(shard) for shard in shards)
        launches = spans.launches(span for owner, shard in enumerate(boxes) for span in _spans(shard, owner))
    else:
        launches = spans.launches_of_whole(tensors)
    width = STATISTICS + SKETCH if sketch else STATISTICS if statistics else 0
    return Summary(*backends.load(__name__, device, backend).summarize(launches, len(shards), width, device))


class Plan:
    """For tensors that are read at every step. It holds none of them, and asks each for its address at each read."""

    def __init__(self, shards: Sequence[Shard | torch.Tensor], sketch: bool, backend: str | None = None) -> None:
        boxes = [shard if isinstance(shard, Shard) else Shard.whole(shard) for shard in shards]
        tensors = [box.local for box in boxes]
        if len({tensor.device for tensor in tensors}) != 1 or not spans.are_plain(tensors):
            raise ValueError("a plan is for contiguous tensors on one device; use summarize for others")
        self._forms = _forms(tensors)
        device, width = tensors[0].device, STATISTICS + SKETCH * sketch
        self._read: Callable[[Sequence[torch.Tensor]], torch.Tensor]
        cut = [span for owner, box in enumerate(boxes) for span in _spans(box, owner)]
        if cut and (prepare := getattr(backends.load(__name__, device, backend), "prepare", None)):
            self._read = prepare(cut, tensors, width, device)
        else:
            places = [box[1:] for box in boxes] if Shard in set(map(type, shards)) else None
            self._read = partial(_joined, places, sketch, backend)

    def read(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """For each, a row of int64 with its lanes and the bits of its statistics. None if they are of other forms."""
        return self._read(tensors) if _forms(tensors) == self._forms and spans.are_plain(tensors) else None


def _forms(tensors: Sequence[torch.Tensor]) -> list[list[Any]]:
    return [list(map(attrgetter(name), tensors)) for name in ("dtype", "shape", "device")]


def _joined(places: list[Any] | None, sketch: bool, backend: str | None, tensors: Sequence[Any]) -> torch.Tensor:
    shards = [Shard(tensor, *place) for tensor, place in zip(tensors, places, strict=True)] if places else tensors
    lanes, statistics = summarize(shards, sketch=sketch, backend=backend)
    assert statistics is not None
    return torch.cat([lanes, statistics.view(torch.int64)], 1)


def pooled_sketches(batches: Sequence[torch.Tensor], backend: str | None = None) -> torch.Tensor:
    """For each tensor on one device, the sum of the sketches of its slices along the first dimension.

    So it does not depend on the samples' order, and adds up over the parts of a batch.
    """
    device = batches[0].device
    launches = spans.launches(span for owner, batch in enumerate(batches) for span in _samples(batch, owner))
    _, numbers = backends.load(__name__, device, backend).summarize(launches, len(batches), STATISTICS + SKETCH, device)
    return numbers[:, STATISTICS:]


def _samples(batch: torch.Tensor, owner: int) -> Iterator[spans.Span]:
    if batch.shape[1:].numel() >= BAND // 8:  # the kernels are quickest on spans that do not turn back
        return (span for sample in batch.detach() for span in spans.whole(sample, owner))
    return spans.cut(batch, owner, [0, *spans.row_major_strides(batch.shape[1:])], 0)


def _spans(shard: Shard, owner: int) -> Iterator[spans.Span]:
    local, shape, offset = shard
    if local.shape == shape and not any(offset):
        return spans.whole(local, owner)
    if not len(shape) == len(offset) == local.ndim or (
        local.numel()
        and any(not 0 <= start <= full - size for start, size, full in zip(offset, local.shape, shape, strict=True))
    ):
        raise ValueError(f"a shard of shape {tuple(local.shape)} at {offset} does not lie inside {shape}")
    strides = spans.row_major_strides(shape)
    return spans.cut(local, owner, strides, sum(a * b for a, b in zip(offset, strides, strict=True)))
