"""Record every module and operator of one step, for `explain`."""

import contextlib
import functools
import json
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import accuracy_kit_kernels
from accuracy_kit import patching
from accuracy_kit.capture import dtensors, launcher, modules
from accuracy_kit.capture.tensors import are_dense, digest, is_freed
from accuracy_kit.launch import protocol
from accuracy_kit.profile import files
from accuracy_kit.records.traces import Event, kept_path, trace_path
from accuracy_kit_kernels.dispatch import is_faking, is_wrapper, unintercepted

_OWN_FOLDERS = (files.PACKAGE / name for name in ("capture", "portable", "launch"))
_LIBRARIES = (
    patching.__file__,
    *map(str, (*torch.__path__, *accuracy_kit_kernels.__path__, *_OWN_FOLDERS)),
)
_RECORDER = str(files.PACKAGE / "capture" / "")
_PASSING_ON = ("patches.py", "tracing.py", "determinism.py")
_OVERWRITING = ("copy_", "fill_", "zero_")
_UNSET = ("empty", "new_empty", "resize", "set_", "record_stream", "_local_scalar_dense")


class _Tracer(TorchDispatchMode):
    def __init__(self, step: int, keep: int | None) -> None:
        super().__init__()
        self.step, self.is_on, self._keep = step, step <= 1, keep
        self._events: list[Event] = []
        self._calls: list[tuple[str, list[str], int]] = []
        self._names: dict[int, str] = {}
        self._origins: dict[int, tuple[str, str]] = {}
        self._lock, self._process = threading.Lock(), os.getpid()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(is_wrapper, types)):
            return func(*args, **kwargs) if is_faking() else NotImplemented
        name = func.overloadpacket.__name__
        # A collective's result arrives later, and a view has no arithmetic.
        if (
            not self._is_tracing()
            or (func.is_view and name != "lift_fresh")
            or "c10d" in func.namespace
            or name.startswith(_UNSET)
        ):
            return func(*args, **kwargs)
        is_blind = name in _OVERWRITING or (name.endswith("_") and torch.Tag.nondeterministic_seeded in func.tags)
        read = tree_leaves((args[1:] if is_blind or name == "lift_fresh" else args, {**kwargs, "out": None}))
        inputs = _digests(read)
        result = func(*args, **kwargs)
        written = [item for item, declared in zip(args, func._schema.arguments, strict=False) if declared.is_write]
        numbers = [repr(item) for item in read if isinstance(item, int | float | str)]
        self._add(str(func), inputs, tree_leaves(written if result is None else result), ", ".join(numbers))
        return result

    def _is_tracing(self) -> bool:
        return self.is_on and os.getpid() == self._process

    def before_module(self, module: nn.Module, args: Any) -> None:
        if self._is_tracing():
            if not self._calls and id(module) not in self._names:
                self._names |= {id(part): prefix[:-1] for prefix, part in modules.modules_of({"": module})}
            name = self._names.get(id(module)) or type(modules.unwrapped(module)).__name__
            inputs = _digests([*tree_leaves(args), *module._parameters.values()])
            self._calls.append((name, inputs, len(self._events)))

    def after_module(self, module: nn.Module, args: Any, output: Any) -> None:
        """A kernel that goes past the dispatcher shows only here."""
        if self._is_tracing() and self._calls:
            _, inputs, began = self._calls[-1]
            self._add(f"{type(module).__name__}.forward", inputs, tree_leaves(output), "", began)
            self._calls.pop()

    def _add(
        self, operator: str, inputs: list[str], outputs: list[Any], arguments: str, began: int | None = None
    ) -> None:
        tensors, (place, is_beyond_engine) = _readable(outputs), _place()
        if not tensors or place is None:
            return
        module, node = self._calls[-1][0] if self._calls else "", torch._C._current_autograd_node()
        if node is not None and not self._calls:
            module, origin = self._origins.get(node._sequence_nr(), (module, place))
            # A hook, or a backward that was written in Python, has a line of its own.
            place = origin if is_beyond_engine or not place else place
        else:
            self._origins.setdefault(torch._C._autograd._get_sequence_nr() - 1, (module, place))
        with self._lock:
            if len(self._events) == self._keep:
                _save(tensors)
            is_backward = node is not None
            self._events.append(
                Event(operator, module, place, is_backward, arguments, inputs, _digests(tensors), began)
            )

    def write(self) -> None:
        self.is_on = False
        if folder := launcher.out():
            trace_path(folder, launcher.place_in_launch()[0]).write_text(json.dumps(self._events))


def _readable(items: list[Any]) -> list[torch.Tensor]:
    tensors = [dtensors.local_or_itself(item) for item in items]
    return [item for item in tensors if are_dense([item]) and not is_freed(item)]


@unintercepted
def _digests(items: list[Any]) -> list[str]:
    return [digest(tensor)[:16] for tensor in _readable(items)]


@unintercepted
def _save(tensors: list[torch.Tensor]) -> None:
    if folder := launcher.out():
        copies = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
        torch.save({"output": copies}, kept_path(folder, launcher.place_in_launch()[0]))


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


def reached(step: int) -> None:
    """The recording has closed this step. Step 0 is all that came before the training."""
    if tracer := _tracer():
        if step == tracer.step and tracer.is_on:
            tracer.write()
        elif step == tracer.step - 1:
            tracer.is_on = True
