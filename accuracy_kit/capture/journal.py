"""One rank's share of a record: digest what it is shown, and write it out step by step."""

import contextlib
import copy
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from accuracy_kit.capture import graphs, pooling
from accuracy_kit.capture.tensors import dtype_name, held_in, is_freed
from accuracy_kit.errors import RecordError, suggest
from accuracy_kit.records.kinds import AFTER_A_STEP, KINDS, Is, kinds_that
from accuracy_kit.records.parts import PartWriter
from accuracy_kit.records.rows import LANES, Box, Reading
from accuracy_kit_kernels import backends, spans
from accuracy_kit_kernels.digest import Plan, Shard, lane_count, summarize
from accuracy_kit_kernels.dispatch import is_wrapper, unintercepted

# A step is written after this many seconds even if the next never ends.
_PATIENCE = 1.0
# Inputs may have a new shape at every step.
_MOST_LAYOUTS = 1024
_MOST_PLANS = 64
_UNSKETCHED = kinds_that(Is.drawn)
_BY_SAMPLE = kinds_that(Is.by_sample)
_PLANNED = set(kinds_that(Is.at_a_cadence)) - set(_BY_SAMPLE)
# A step's tokens, masks and generator states are cheaper to copy than to digest one by one, up to this many bytes.
_MOST_COPIED = 1 << 18

Writer = Callable[[Path, int, dict[str, Any]], PartWriter]
_Layout = tuple[tuple[Any, ...], ...]
"""Names, dtypes and local shapes, and for shards their logical shapes and offsets."""
_Held = Sequence[Shard | torch.Tensor]
_Shards = Sequence[tuple[str, Shard]]


class Entry(NamedTuple):
    """It holds no reference to the tensors that were read, so they can be freed."""

    layout: _Layout
    kinds: Sequence[str]
    per_rank: bool
    is_fallback: bool
    counted: int | None
    results: list[torch.Tensor]
    """On the host, though perhaps still on their way."""
    are_copies: bool = False
    """Whether the results are still copies of the tensors, to be digested when the step is written."""
    is_joined: bool = False
    """Whether there is one result, as a `Plan` gives it."""


class Journal:
    """A GPU is never waited for. Results are copied behind its work, and written during the next step.

    A thread does so in the backward pass, when the loop has the least need for Python's lock. Else the step's end does.
    """

    def __init__(
        self, run: Path, rank: int, header: dict[str, Any], sketches: bool = False, writer: Writer = PartWriter
    ) -> None:
        self._writer, self._sketches = writer(run, rank, header), sketches
        self.order: Sequence[str] | Mapping[str, int] = []
        """Rows with these names are listed in this order, before the others of their kind."""
        self.use_order: Sequence[str] = []
        """The order of the forward pass, if it is known to be another."""
        self._written_orders: dict[str, object] = {"order": [], "use_order": []}
        self._layouts: dict[_Layout, int] = {}
        self._plans: dict[tuple[Any, ...], tuple[_Layout, Plan]] = {}
        self._entries: list[Entry] = []
        self._held_back: dict[int, list[Entry]] = {}
        self.captured: list[Entry] = []
        """Those of a CUDA graph being captured. Their results stay on the GPU, where each replay writes them."""
        self._evidence: dict[str, list[Any]] = defaultdict(list)
        self._settled = self._copied = 0
        self._devices: set[torch.device] = set()
        self._pending: Callable[[], None] | None = None
        self._deadline: float | None = None
        """When the watching thread will write what is pending. There is no such thread while this is None."""
        self._alarm, self._is_closed = threading.Event(), False
        self._lock = threading.RLock()  # a signal's handler may leave the process from within

    @unintercepted
    def add_tensors(
        self, kinds: Sequence[str], names: Sequence[str], tensors: Sequence[torch.Tensor], is_fallback: bool = False
    ) -> None:
        """The fast way for whole, dense tensors. One read gives a row of each of the kinds."""
        self._add(kinds, False, is_fallback, (tuple(names),), tensors, tensors)

    @unintercepted
    def add_shards(
        self, kinds: Sequence[str], named: _Shards, per_rank: bool = False, is_fallback: bool = False
    ) -> None:
        if named:
            names, shards = zip(*named, strict=True)
            tensors, shapes, offsets = zip(*shards, strict=True)
            self._add(kinds, per_rank, is_fallback, (names, shapes, offsets), tensors, shards)

    def _add(
        self,
        kinds: Sequence[str],
        per_rank: bool,
        is_fallback: bool,
        labels: _Layout,
        tensors: Sequence[torch.Tensor],
        held: _Held,
    ) -> None:
        """`labels` are the names, and for shards their logical shapes and offsets."""
        _require_memory(labels[0], tensors)
        if self._add_as_planned(kinds, per_rank, is_fallback, labels, tensors):
            return
        devices = list(map(attrgetter("device"), tensors))
        if not devices or devices.count(devices[0]) < len(devices):
            for device in dict.fromkeys(devices):
                places = [place for place, other in enumerate(devices) if other == device]
                self._add(kinds, per_rank, is_fallback, _part_of(labels, places), *_part_of((tensors, held), places))
            return
        layout = (*_layout(labels[0], tensors), *labels[1:])
        if kinds[0] in _PLANNED and spans.are_plain(tensors):
            if len(self._plans) == _MOST_PLANS:  # other experts may have gradients at every step
                del self._plans[next(iter(self._plans))]
            self._plans[kinds[0], labels] = layout, Plan(held, self._sketches)
            if self._add_as_planned(kinds, per_rank, is_fallback, labels, tensors):
                return
        are_copies = False
        if kinds[0] in _UNSKETCHED and not graphs.is_capturing() and all(map(_is_whole_and_integer, held)):
            self._copied += sum(tensor.nbytes for tensor in tensors)
            are_copies = self._copied <= _MOST_COPIED
        results = self._fetch(tensors if are_copies else self._summary(kinds[0], layout[0], held), copy=are_copies)
        self._keep(Entry(layout, _checked(kinds), per_rank, is_fallback, None, results, are_copies))

    def _add_as_planned(
        self, kinds: Sequence[str], per_rank: bool, is_fallback: bool, labels: _Layout, tensors: Sequence[torch.Tensor]
    ) -> bool:
        known = self._plans.get((kinds[0], labels))
        if known is None or (rows := known[1].read(tensors)) is None:
            return False
        self._keep(Entry(known[0], _checked(kinds), per_rank, is_fallback, None, self._fetch([rows]), is_joined=True))
        return True

    def _summary(self, kind: str, names: Sequence[str], held: _Held) -> list[torch.Tensor]:
        is_exact = kind in _UNSKETCHED and not any(held_in(item).is_floating_point() for item in held)
        lanes, statistics = summarize(held, sketch=self._sketches and not is_exact)
        assert statistics is not None
        if not self._sketches or kind not in _BY_SAMPLE:
            return [lanes, statistics]
        tensors = list(map(held_in, held))
        if kind != "input":
            return [lanes, torch.cat([statistics, pooling.sketches_of_outputs(tensors)], 1)]
        masks = pooling.masks_of(names, tensors)
        if not is_exact:
            statistics = torch.cat([statistics, pooling.sketches(tensors, masks)], 1)
        return [lanes, statistics, pooling.hashes(tensors, masks, lanes.device)]

    def _keep(self, entry: Entry) -> None:
        usual = self.captured if graphs.is_capturing() else self._entries
        self._held_back.get(threading.get_ident(), usual).append(entry)

    @contextlib.contextmanager
    def held_back(self) -> Iterator[list[Entry]]:
        """What this thread adds meanwhile is in no step until it is given to `add_held`."""
        try:
            yield self._held_back.setdefault(threading.get_ident(), [])
        finally:
            del self._held_back[threading.get_ident()]

    def add_held(self, entries: Sequence[Entry]) -> None:
        self._entries += entries

    @unintercepted
    def add_replayed(self, entry: Entry, kinds: Sequence[str], names: Collection[str]) -> None:
        """Take the results that a graph has just written, for those of the entry's tensors that have these names."""
        places = [place for place, name in enumerate(entry.layout[0]) if name in names]
        if 0 < len(places) < len(entry.layout[0]):
            results = [result[places] for result in entry.results]
            entry = entry._replace(layout=_part_of(entry.layout, places), results=results)
        if places:
            self._entries.append(entry._replace(kinds=kinds, results=self._fetch(entry.results, copy=True)))

    @unintercepted
    def add_values(
        self,
        kind: str,
        name: str,
        values: torch.Tensor,
        per_rank: bool = False,
        counted: int | None = None,
        is_fallback: bool = False,
    ) -> None:
        """Keep exact values, not only their digest. A fallback is dropped if its step has other rows of the kind."""
        results = self._fetch([values.detach()], copy=True)
        self._keep(Entry(_layout([name], [values]), _checked([kind]), per_rank, is_fallback, counted, results))

    @unintercepted
    def add_evidence(self, topic: str, entry: Any) -> None:
        """For the step that is written next: plain values, and tensors that no longer change."""
        if not graphs.is_capturing():
            self._evidence[topic].append(with_tensors(entry, lambda tensor: self._fetch([tensor])[0]))

    def settle(self) -> None:
        """What has been added so far belongs to the open step. What follows may belong to the next."""
        self._settled = len(self._entries)

    def discard_unsettled(self) -> None:
        """They are of a step that never ended, apart from those that count as the last one's."""
        unsettled = self._entries[self._settled :]
        self._entries[self._settled :] = [entry for entry in unsettled if entry.kinds[0] in AFTER_A_STEP]

    def discard_evidence(self) -> None:
        self._evidence = defaultdict(list)

    def write(self, step: int, facts: dict[str, Any], may_wait: bool = True) -> None:
        """Write the settled entries. `facts` are fields of the metadata that can change as the training goes on."""
        entries = self._entries[: self._settled]
        del self._entries[: self._settled]
        self._settled = self._copied = 0
        line = {"step": step, **facts}
        if self._evidence:
            line["evidence"], self._evidence = self._evidence, defaultdict(list)
        for key, order in (("order", self.order), ("use_order", self.use_order)):
            if order != self._written_orders[key]:
                line[key] = self._written_orders[key] = order
        self.flush()
        if self._devices and may_wait:
            events = [torch.cuda.default_stream(device).record_event() for device in self._devices]
            self._postpone(partial(self._write, line, entries, events))
        else:
            self._write(line, entries, [torch.cuda.default_stream(device) for device in self._devices])

    def finish(self, facts: Mapping[str, Any]) -> None:
        """Mark the part as whole. `facts` are what is known only at the end."""
        self.flush()
        self._writer.finish(facts)

    def close(self) -> None:
        # An error here would only hide the first one, and a part without its end counts as unfinished anyway.
        with contextlib.suppress(Exception):
            self.flush()
        self._is_closed = True
        self._alarm.set()
        self._writer.close()

    def ending(self) -> "Journal":
        """A copy that writes the part's last lines apart from it. They count only if the process writes no more."""
        self.flush()
        twin = copy.copy(self)
        twin._writer, twin._entries, twin._evidence = self._writer.ending(), self._entries[:], self._evidence.copy()
        twin._written_orders, twin._alarm = dict(self._written_orders), threading.Event()
        return twin

    def wake(self) -> None:
        """The training goes on, so it has not ended where it rested."""
        self._writer.withdraw_ending()

    def _postpone(self, write: Callable[[], None]) -> None:
        """Quick steps only move one thread's deadline, since starting a thread would make the loop wait for it."""
        with self._lock:
            if self._deadline is None:
                threading.Thread(target=self._watch, name="accuracy-kit-journal", daemon=True).start()
            self._pending, self._deadline = write, time.monotonic() + _PATIENCE

    def write_meanwhile(self) -> None:
        """Have the thread write what is pending now."""
        if self._pending:
            self._alarm.set()

    def _watch(self) -> None:
        left = _PATIENCE
        while left > 0:
            is_asked = self._alarm.wait(left)
            self._alarm.clear()
            if self._is_closed:
                return
            with self._lock, contextlib.suppress(Exception):  # the loop's next call tries again, and hears of it
                left = (self._deadline or 0.0) - time.monotonic()
                if left <= 0:
                    self._deadline = None
                if left <= 0 or is_asked:
                    self.flush()

    def flush(self) -> None:
        with self._lock:
            if self._pending:
                self._pending()
                self._pending = None

    def _fetch(self, tensors: Sequence[torch.Tensor], copy: bool = False) -> list[torch.Tensor]:
        """Bring tensors of one device to the host. With `copy`, later changes to them do not show."""
        device = tensors[0].device
        if device.type == "cuda" and graphs.is_capturing():
            return [tensor.clone() if copy else tensor for tensor in tensors]
        is_queued = device.type == "cuda" and not torch._C._cuda_getCurrentRawStream(device.index)  # the default one
        if is_queued:
            self._devices.add(device)
        elif device.type == "cpu" and not copy:
            return list(tensors)
        # A copy into strided memory can go through an unpinned buffer, which would wait for the GPU.
        return [tensor.contiguous().to("cpu", non_blocking=is_queued, copy=True) for tensor in tensors]

    @unintercepted
    def _write(self, line: dict[str, Any], entries: list[Entry], awaited: Sequence[Any]) -> None:
        for work in awaited:
            work.synchronize()
        known = dict(self._layouts) if len(self._layouts) < _MOST_LAYOUTS else {}
        described, readings = {}, []
        for entry, arrays in zip(entries, self._arrays(entries), strict=True):
            count = len(known)
            if (key := known.setdefault(entry.layout, count)) == count:
                described[key] = _boxes(*entry.layout)
            readings.append(Reading(key, entry.kinds, entry.per_rank, entry.is_fallback, entry.counted, arrays))
        if "evidence" in line:
            line = line | {"evidence": with_tensors(line["evidence"], torch.Tensor.numpy)}
        self._writer.write(line | {"layouts": described, "readings": readings})
        self._layouts = known

    def _arrays(self, entries: list[Entry]) -> Iterator[list[np.ndarray]]:
        """Each entry's results. The copies that they hold are digested here, all together."""
        copies = [result for entry in entries if entry.are_copies for result in entry.results]
        backend = _backend_of_the_host() if copies else None
        columns = [item.numpy() for item in summarize(copies, backend=backend) if item is not None] if copies else []
        end = 0
        for entry in entries:
            if entry.are_copies:
                start, end = end, end + len(entry.results)
                arrays = [column[start:end] for column in columns]
                if self._sketches and entry.kinds[0] == "input":
                    masks = pooling.masks_of(entry.layout[0], entry.results)
                    arrays.append(pooling.hashes(entry.results, masks, backend=backend).numpy())
                yield arrays
            elif entry.is_joined:
                rows = entry.results[0].numpy()
                yield [rows[:, :LANES], rows[:, LANES:]]
            else:
                yield [result.numpy() for result in entry.results]


def _require_memory(names: Sequence[str], tensors: Sequence[torch.Tensor]) -> None:
    """The kernels read by address, so this is the last place where a mistake is an error and not a crash."""
    is_plain = not any(map(is_wrapper, set(map(type, tensors))))
    if is_plain and all(map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, tensors))):
        return
    for name, tensor in zip(names, tensors, strict=True):
        if is_wrapper(type(tensor)) or is_freed(tensor):
            raise RecordError(
                f"the memory of {name} is freed or elsewhere, as when it is offloaded, so it has no digest. "
                "Keep it in memory during the step, or leave it out with record.exclude."
            )


def _is_whole_and_integer(item: Shard | torch.Tensor) -> bool:
    """A float's statistics could change in their last places if the host took them over from a GPU."""
    is_whole = not isinstance(item, Shard) or (item.local.shape == item.shape and not any(item.offset))
    return is_whole and held_in(item).dtype in pooling.INTEGERS


def _backend_of_the_host() -> str:
    try:
        return backends.resolve(torch.device("cpu"))
    except backends.BackendError:  # the one that was chosen is for the GPU
        return "auto"


def with_tensors(value: Any, convert: Callable[[torch.Tensor], Any]) -> Any:
    """Tuples hold no tensor, and are passed over quickly."""
    if isinstance(value, dict):
        return {key: with_tensors(item, convert) for key, item in value.items()}
    if isinstance(value, list):
        return [with_tensors(item, convert) for item in value]
    return convert(value) if isinstance(value, torch.Tensor) else value


def _layout(names: Sequence[str], tensors: Sequence[torch.Tensor]) -> _Layout:
    return tuple(names), tuple(map(attrgetter("dtype"), tensors)), tuple(map(attrgetter("shape"), tensors))


def _part_of(layout: Sequence[Sequence[Any]], places: Sequence[int]) -> _Layout:
    return tuple(tuple(column[place] for place in places) for column in layout)


def _boxes(names: Any, dtypes: Any, sizes: Any, shapes: Any = None, offsets: Any = None) -> list[Box]:
    columns = (names, dtypes, shapes or sizes, offsets or [[0] * len(size) for size in sizes], sizes)
    return [
        Box(name, dtype_name(dtype), lane_count(dtype), list(shape), list(offset), list(size))
        for name, dtype, shape, offset, size in zip(*columns, strict=True)
    ]


def _checked(kinds: Sequence[str]) -> Sequence[str]:
    for kind in kinds:
        if kind not in KINDS:
            raise RecordError(f"there is no kind {kind!r}. {suggest(kind, KINDS)}")
    return kinds
