"""Record every module and operator of one step, for `explain`."""

import contextlib
import functools
import json
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

import accuracy_kit_kernels
from accuracy_kit import patching
from accuracy_kit.capture import dtensors, launcher, modules
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.tensors import are_dense, digest, is_freed
from accuracy_kit.explain.traces import DIGITS, Event, Source, View, kept_path, trace_path
from accuracy_kit.launch import protocol
from accuracy_kit.profile import files
from accuracy_kit_kernels.dispatch import is_faking, is_wrapper, unintercepted

_RECORDER = tuple(str(files.PACKAGE / name) for name in ("capture", "checks", "observing"))
_OWN_FOLDERS = (*_RECORDER, *(files.PACKAGE / name for name in ("explain", "noise", "portable", "launch")))
_LIBRARIES = tuple(map(str, (patching.__file__, *torch.__path__, *accuracy_kit_kernels.__path__, *_OWN_FOLDERS)))
_PASSING_ON = ("patches.py", "determinism.py")
_OVERWRITING = ("copy_", "fill_", "zero_")
_UNSET = ("empty", "new_empty", "resize", "set_", "record_stream", "_local_scalar_dense")
_MOST_VIEWS = 8


@dataclass
class _Memory:
    """What is known of one storage. A view is never read, since its memory may not have been filled yet."""

    writer: int | None = None
    is_received: bool = False
    views: dict[str, tuple[View, ...]] = field(default_factory=dict)
    """By layout."""


class _Call(NamedTuple):
    module: str
    inputs: list[str]
    sources: list[Source]
    began: int


class _Tracer(TorchDispatchMode):
    def __init__(self, step: int, keep: int | None, since: int | None = None) -> None:
        """With `since` it begins at that step, and the training may end before `step` does."""
        super().__init__()
        self._step, self._keep, self._since = step, keep, since
        self._current, self._is_on = min(step, 1), (since or step) <= 1
        self._events: list[Event] = []
        self._calls: list[_Call] = []
        self._names: dict[int, str] = {}
        self._origins: dict[int, tuple[str, str]] = {}
        self._memories = WeakIdKeyDictionary()
        self._lock, self._process = threading.Lock(), os.getpid()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(is_wrapper, types)):
            return func(*args, **kwargs) if is_faking() else NotImplemented
        name = func.overloadpacket.__name__
        if not self._is_tracing() or name.startswith(_UNSET):
            return func(*args, **kwargs)
        if "c10d" in func.namespace:  # its result arrives later
            result = func(*args, **kwargs)
            for tensor in _readable(tree_leaves((args, result))):
                self._memory_of(tensor).is_received = True
            return result
        if func.is_view and name != "lift_fresh":
            result = func(*args, **kwargs)
            self._add_view(str(func), tree_leaves((args, kwargs)), tree_leaves(result))
            return result
        is_blind = name in _OVERWRITING or (name.endswith("_") and torch.Tag.nondeterministic_seeded in func.tags)
        read = tree_leaves((args[1:] if is_blind or name == "lift_fresh" else args, {**kwargs, "out": None}))
        written = [item for item, declared in zip(args, func._schema.arguments, strict=False) if declared.is_write]
        inputs, sources, targets = _digests(read), self._sources(read), self._sources(written[:1])
        result = func(*args, **kwargs)
        event = Event(str(func), "", "", False, _spelled(read), inputs, [], None, sources, next(iter(targets), None))
        self._add(event, tree_leaves(written if result is None else result))
        return result

    def _is_tracing(self) -> bool:
        return self._is_on and os.getpid() == self._process

    def before_module(self, module: nn.Module, args: Any) -> None:
        if self._is_tracing():
            if not self._calls and id(module) not in self._names:
                self._names |= {id(part): prefix[:-1] for prefix, part in modules.modules_of({"": module})}
            name = self._names.get(id(module)) or type(modules.unwrapped(module)).__name__
            read = [*tree_leaves(args), *module._parameters.values()]
            self._calls.append(_Call(name, _digests(read), self._sources(read), len(self._events)))

    def after_module(self, module: nn.Module, args: Any, output: Any) -> None:
        """A kernel that goes past the dispatcher shows only here."""
        if self._is_tracing() and self._calls:
            _, inputs, sources, began = self._calls[-1]
            event = Event(f"{type(module).__name__}.forward", "", "", False, "", inputs, [], began, sources)
            self._add(event, tree_leaves(output))
            self._calls.pop()

    def _add(self, event: Event, outputs: list[Any]) -> None:
        if not (tensors := _readable(outputs)) or not (site := self._site()):
            return
        module, place, is_backward = site
        with self._lock:
            if len(self._events) == self._keep:
                _save(tensors)
            for memory in map(self._memory_of, tensors):
                if event.began is None or (memory.writer is None and not memory.is_received):
                    memory.writer, memory.is_received = len(self._events), False
            event = event._replace(module=module, place=place, is_backward=is_backward, step=self._current)
            self._events.append(event._replace(outputs=_digests(tensors)))

    def _add_view(self, operator: str, arguments: list[Any], results: list[Any]) -> None:
        if not (viewed := _readable(arguments[:1])) or not (site := self._site()):
            return
        known = self._memory_of(viewed[0]).views
        before = known.setdefault(_layout(viewed[0]), ())[-_MOST_VIEWS:]
        for part, result in enumerate(_readable(results)):
            # A view back to the tensor itself, or to what it was taken from, is none.
            if known.get(layout := _layout(result)) != () and layout != _layout(viewed[0]):
                spelled = _spelled(arguments) + f", part {part}" * (len(results) > 1)
                known[layout] = (*before, View(operator, *site, spelled))

    def _site(self) -> tuple[str, str, bool] | None:
        """The module, the place, and whether it is in the backward. None for the recorder's own work."""
        place, is_beyond_engine = _place()
        if place is None:
            return None
        module, node = self._calls[-1].module if self._calls else "", torch._C._current_autograd_node()
        if node is not None and not self._calls:
            module, origin = self._origins.get(node._sequence_nr(), (module, place))
            # A hook, or a backward that was written in Python, has a line of its own.
            place = origin if is_beyond_engine or not place else place
        else:
            self._origins.setdefault(torch._C._autograd._get_sequence_nr() - 1, (module, place))
        return module, place, node is not None

    def _memory_of(self, tensor: torch.Tensor) -> _Memory:
        return self._memories.setdefault(tensor.untyped_storage(), _Memory())

    def _sources(self, items: list[Any]) -> list[Source]:
        found = [(self._memory_of(tensor), _layout(tensor)) for tensor in _readable(items)]
        return [
            Source(memory.writer, layout, memory.views.get(layout, ()), memory.is_received) for memory, layout in found
        ]

    def reached(self, step: int) -> None:
        self._current = step + 1
        is_last = step == self._step or (step == self._step - 1 and self._since is not None)
        if self._is_on and is_last and (folder := launcher.out()):
            trace_path(folder, launcher.place_in_launch()[0]).write_text(json.dumps(self._events))
        self._is_on = (self._since or self._step) - 1 <= step < self._step


def _layout(tensor: torch.Tensor) -> str:
    return f"{list(tensor.shape)} {list(tensor.stride())} {tensor.storage_offset()} {tensor.dtype}"


def _spelled(arguments: list[Any]) -> str:
    return ", ".join(
        "end" if item == sys.maxsize else repr(item) for item in arguments if isinstance(item, int | float | str)
    )


def _readable(items: list[Any]) -> list[torch.Tensor]:
    tensors = [dtensors.local_or_itself(item) for item in items]
    return [item for item in tensors if are_dense([item]) and not is_freed(item)]


@unintercepted
def _digests(items: list[Any]) -> list[str]:
    return [digest(tensor)[:DIGITS] for tensor in _readable(items)]


@unintercepted
def _save(tensors: list[torch.Tensor]) -> None:
    if folder := launcher.out():
        copies = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
        rank = launcher.place_in_launch()[0]
        torch.save({"output": copies}, kept_path(folder, rank, "pt"))
        np.savez(kept_path(folder, rank, "npz"), *map(_as_array, copies))


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    """NumPy lacks the narrow floats."""
    is_narrow = tensor.is_floating_point() and tensor.dtype.itemsize < 4
    return (tensor.float() if is_narrow else tensor).numpy(force=True)


def _place() -> tuple[str | None, bool]:
    """The innermost line outside torch, and whether it only started the backward. None for the recorder's own work."""
    is_beyond_engine = False
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        is_beyond_engine |= frame.f_code.co_name == "_engine_run_backward"
        if not file.startswith(_LIBRARIES) and not file.startswith("<"):
            return f"{file}:{line}", is_beyond_engine
        if file.startswith(_RECORDER) and not file.endswith(_PASSING_ON):
            return None, is_beyond_engine
    return "", is_beyond_engine


@functools.cache
def _tracer() -> _Tracer | None:
    request = os.environ.get(protocol.TRACE_VARIABLE)
    return _Tracer(**json.loads(request)) if request else None


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """It does nothing unless `explain` asked for a step."""
    if (tracer := _tracer()) is None:
        yield
        return
    with (
        torch.compiler.set_stance("force_eager"),
        nn.modules.module.register_module_forward_pre_hook(tracer.before_module),
        nn.modules.module.register_module_forward_hook(tracer.after_module, always_call=True),
        tracer,
    ):
        yield


class _Steps(Listener):
    def after_write(self, step: int) -> None:
        if tracer := _tracer():
            tracer.reached(step)


def listeners() -> list[type[Listener]]:
    """The tracer starts with the process, and learns from the recording which step is running."""
    return [_Steps] if _tracer() else []
