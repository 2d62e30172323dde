"""Undo what the script's own Python does in a replay: to counters, lists, generators and files.

As each of its functions begins, whatever that can reach by the names in its code is noted. So what other threads
change elsewhere meanwhile stays changed.
"""

import builtins
import dis
import gc
import io
import logging
import os
import random
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from accuracy_kit import patching
from accuracy_kit.watch.replay.stand_ins import StandIn, needs_one

_LIBRARIES = {"torch", "triton", "numpy", "numba", "deepspeed", "accuracy_kit", "accuracy_kit_kernels"}
_LIBRARIES |= sys.stdlib_module_names
_PLAIN = (torch.Tensor, str, bytes, int, float, type(None), torch.dtype, torch.device, StandIn)
_DEPTH, _MOST_ITEMS, _MOST_FOLLOWED, _MOST_BYTES = 12, 1 << 17, 64, 1 << 24
_ABSENT = object()


class _Names(NamedTuple):
    read: tuple[str, ...]
    attributes_set: tuple[str, ...]
    globals_set: tuple[str, ...]
    sets_a_cell: bool


@cache
def _names_in(code: CodeType) -> _Names:
    steps = list(dis.get_instructions(code))

    def targets(*operations: str) -> tuple[str, ...]:
        return tuple({step.argval for step in steps if step.opname in operations})

    return _Names(
        code.co_names,
        targets("STORE_ATTR", "DELETE_ATTR"),
        targets("STORE_GLOBAL", "DELETE_GLOBAL"),
        not set(targets("STORE_DEREF")).isdisjoint(code.co_freevars),
    )


def _is_library(home: object) -> bool:
    return str(home).partition(".")[0] in _LIBRARIES or str(home).startswith("megatron.core.distributed")


class PythonState:
    def __init__(self) -> None:
        self.has_changed = False
        self._undo: dict[Any, Callable[[], bool]] = {}
        """Each tells whether it found a change."""
        self._walked: set[tuple[int, int]] = set()
        self._new: set[int] = set()
        self._is_theirs: dict[CodeType, bool] = {}
        self._thread = threading.get_ident()

    @contextmanager
    def following(self) -> Iterator[None]:
        """All is put back as the block ends, while the patches that were then in place still are."""
        earlier = sys.gettrace()
        with ExitStack() as undo:
            undo.enter_context(patching.wrapped(logging.Logger, "handle", self._muted))
            for owner, name in ((builtins, "print"), (torch, "save")):
                undo.enter_context(patching.replaced(owner, name, self._as_muted(getattr(owner, name))))
            for opener in (builtins, io):
                undo.enter_context(patching.wrapped(opener, "open", self._open))
            undo.callback(setattr, self, "_thread", 0)  # a module that was imported meanwhile may keep a patch
            undo.callback(self.put_back)
            undo.callback(sys.settrace, earlier)
            sys.settrace(self._on_call)
            yield

    def put_back(self) -> None:
        changes: list[bool] = []
        with ExitStack() as stack:  # one that fails must not keep the others from their work
            for undo in self._undo.values():
                stack.callback(lambda undo: changes.append(undo()), undo)
        self._undo.clear()
        self.has_changed |= any(changes)

    def _muted(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return None if threading.get_ident() == self._thread else original(*args, **kwargs)

    def _as_muted(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """`patching.wrapped` would register each with TorchScript, for good."""
        return wraps(original)(partial(self._muted, original))

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """A compiler may still fill its cache."""
        frame: Any = sys._getframe(2)
        while str(frame.f_globals.get("__name__")).startswith(("pathlib", "numpy", "gzip")):
            frame = frame.f_back
        is_theirs = threading.get_ident() == self._thread and not _is_library(frame.f_globals.get("__name__"))
        if is_theirs and not isinstance(file, int) and not set(mode).isdisjoint("wax"):
            file, mode = os.devnull, mode.replace("x", "w")
        return original(file, mode, *args, **kwargs)

    def _on_call(self, frame: FrameType, *_: Any) -> None:
        code = frame.f_code
        if (is_theirs := self._is_theirs.get(code)) is None:
            is_theirs = self._is_theirs[code] = not _is_library(frame.f_globals.get("__name__"))
        if not is_theirs or code.co_name == "<module>":
            return
        names, given = _names_in(code), dict(frame.f_locals)
        if code.co_name == "__init__" and code.co_argcount:
            self._new.add(id(given.get(code.co_varnames[0])))
        for name in names.globals_set:
            self._note_entry(frame.f_globals, name)
        self._walk_entries(frame.f_globals, names, _DEPTH)
        for name, value in given.items():
            # A plain container that is passed is either new, or was reached by the caller.
            if name in code.co_freevars or type(value) not in (list, dict, tuple):
                self._walk(value, names, _DEPTH)
        enclosed = [name for name in code.co_freevars if needs_one(given.get(name))]
        for function in _functions_of(code) if names.sets_a_cell or enclosed else ():
            self._note_cells(function)
        for name in enclosed:
            frame.f_locals[name] = StandIn(given[name])  # Python copies that into the cell

    def note_module(self, module: nn.Module) -> None:
        """Its attributes may also be set by `setattr` or `register_buffer`."""
        for table in (vars(module), module._buffers):
            self._note_container(table)

    def _walk(self, value: Any, names: _Names, depth: int) -> None:
        if isinstance(value, _PLAIN) or not depth or id(value) in self._new or (id(value), id(names)) in self._walked:
            return
        self._walked.add((id(value), id(names)))
        if type(value) is dict and "__spec__" in value:  # a module's own, as compiled code refers to them
            if not _is_library(value.get("__name__")):
                self._walk_entries(value, names, depth - 1)
        elif isinstance(value, list | dict | set | deque | tuple):
            if not isinstance(value, tuple) and len(value) <= _MOST_ITEMS:
                self._note_container(value)
            items = list(dict.values(value) if isinstance(value, dict) else value) if len(value) <= 1024 else []
            for item in [item for item in items if not isinstance(item, _PLAIN)][:_MOST_FOLLOWED]:
                self._walk(item, names, depth - 1)
            if type(value) is dict:
                for key in [key for key, item in zip(value, items, strict=False) if needs_one(item)]:
                    self._stand_in(value, key, value[key])
        elif isinstance(value, np.ndarray | np.random.Generator | np.random.RandomState | random.Random):
            self._note_numbers(value)
        elif isinstance(value, type):
            for name in () if _is_library(value.__module__) else names.attributes_set:
                self._undo.setdefault((id(value), name), partial(_reset, value, name, vars(value).get(name, _ABSENT)))
            self._walk_entries(dict(vars(value)), names, depth - 1)
        elif not isinstance(value, torch.autograd.function.FunctionCtx):
            self._walk_object(value, names, depth)

    def _walk_object(self, value: Any, names: _Names, depth: int) -> None:
        if isinstance(value, ModuleType) and _is_library(value.__name__) and value is not sys:
            return
        if type(table := _table_of(value)) is dict:
            for name in names.attributes_set:
                self._note_entry(table, name)
            self._walk_entries(table, names, depth - 1)
        else:
            for name in set(names.attributes_set).intersection(getattr(type(value), "__slots__", ())):
                self._undo.setdefault((id(value), name), partial(_reset, value, name, getattr(value, name, _ABSENT)))
        if isinstance(value, nn.Module):
            self._walk_entries(value._modules, names, depth - 1)
        if not _is_library(type(value).__module__):
            self._walk(type(value), names, depth - 1)

    def _walk_entries(self, table: dict[str, Any], names: _Names, depth: int) -> None:
        for name in names.read:
            value = table.get(name)
            if isinstance(value, _PLAIN):
                continue
            if needs_one(value):
                self._stand_in(table, name, value)
            else:
                self._walk(value, names, depth)

    def _stand_in(self, table: Any, name: str, value: Any) -> None:
        table[name] = twin = StandIn(value)

        def undo() -> bool:
            if table.get(name) is twin:
                table[name] = value
            return twin.has_counted

        self._undo[id(twin)] = undo

    def _note_entry(self, table: dict[str, Any], name: str) -> None:
        before = table.get(name, _ABSENT)

        def undo() -> bool:
            now = table.get(name, _ABSENT)
            table.pop(name, None) if before is _ABSENT else table.update({name: before})
            return _is_change(before, now)

        self._undo.setdefault((id(table), name), undo)

    def _note_container(self, container: Any) -> None:
        if id(container) not in self._undo:
            self._undo[id(container)] = partial(_refill, container, _contents(container))

    def _note_cells(self, function: FunctionType) -> None:
        for cell in function.__closure__ or ():
            before = getattr(cell, "cell_contents", _ABSENT) if gc.get_referents(cell) else _ABSENT
            if before is not _ABSENT:
                self._undo.setdefault(id(cell), partial(_reset, cell, "cell_contents", before))

    def _note_numbers(self, value: Any) -> None:
        if id(value) in self._undo or isinstance(value, random.SystemRandom):
            return
        if isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= _MOST_BYTES and value.dtype != object:
                self._undo[id(value)] = partial(_refill_array, value, value.copy())
        else:
            self._undo[id(value)] = partial(_rewind, value, _state_of(value))


def _table_of(value: Any) -> Any:
    """Without running a `__getattr__` of the script's."""
    if isinstance(value, threading.local):
        return vars(value)
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


@cache
def _functions_of(code: CodeType) -> list[FunctionType]:
    """A frame does not give its cells away."""
    return [item for item in gc.get_referrers(code) if isinstance(item, FunctionType)]


def _is_change(before: Any, now: Any) -> bool:
    """A tensor that a module keeps, such as its auxiliary loss, is a result and no state."""
    if before is now or isinstance(now, torch.Tensor):
        return False
    return not (isinstance(before, int | float | str) and type(before) is type(now) and before == now)


def _reset(owner: Any, name: str, before: Any) -> bool:
    now = vars(owner).get(name, _ABSENT) if isinstance(owner, type) else getattr(owner, name, _ABSENT)
    if now is not before:
        delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)
    return _is_change(before, now)


def _contents(container: Any) -> list[Any]:
    return [*dict.keys(container), *dict.values(container)] if isinstance(container, dict) else list(container)


def _refill(container: Any, before: list[Any]) -> bool:
    now = _contents(container)
    if len(now) == len(before) and all(one is other for one, other in zip(before, now, strict=True)):
        return False
    if isinstance(container, dict):
        entries = dict(zip(before[: len(before) // 2], before[len(before) // 2 :], strict=True))
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict  # a subclass may refuse, or count
        for key in container.keys() - entries.keys():
            base.__delitem__(container, key)
        for key, item in entries.items():
            base.__setitem__(container, key, item)
    else:
        container.clear()
        container.update(before) if isinstance(container, set) else container.extend(before)
    return len(now) != len(before) or any(map(_is_change, before, now))


def _refill_array(array: np.ndarray, before: np.ndarray) -> bool:
    has_changed = array.tobytes() != before.tobytes()
    if has_changed:
        array[...] = before
    return has_changed


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state() if isinstance(generator, np.random.RandomState) else generator.bit_generator.state


def _rewind(generator: Any, state: Any) -> bool:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
    return True
