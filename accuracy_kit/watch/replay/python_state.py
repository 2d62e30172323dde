"""Undo what the script's own Python does in a replay: to counters, lists, generators and files.

As each of its functions begins, whatever that can reach by the names in its code is noted. So what other threads
change elsewhere meanwhile stays changed.
"""

import builtins
import dis
import inspect
import io
import logging
import os
import random
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from itertools import islice
from types import BuiltinMethodType, CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from accuracy_kit import patching
from accuracy_kit.errors import UnableError
from accuracy_kit.watch.replay.closures import Cells
from accuracy_kit.watch.replay.stand_ins import StandIn, StandIns, needs_one, needs_one_if_passed

_LIBRARIES = {"torch", "triton", "numpy", "numba", "deepspeed", "accuracy_kit", "accuracy_kit_kernels"}
_LIBRARIES |= sys.stdlib_module_names
_PLAIN = (torch.Tensor, str, bytes, int, float, type(None), torch.dtype, torch.device, StandIn)
_DEPTH, _MOST_ITEMS, _MOST_FOLLOWED, _MOST_BYTES = 12, 1 << 17, 64, 1 << 24
_BY_NAME = {"setattr", "delattr", "vars", "__dict__", "__setattr__"}
_WITH_THREADS = ("torch.distributed", "torch._", "torch.cuda", "torch.utils", "torch.multiprocessing", "torch.profiler")
_ABSENT = object()


class _Names(NamedTuple):
    read: tuple[str, ...]
    attributes_set: tuple[str, ...]
    globals_set: tuple[str, ...]
    sets_a_cell: bool
    sets_by_name: bool
    """Whether it may set attributes that its code does not spell out."""
    gathering: tuple[str | None, ...]
    """Its `*args` and `**kwargs`."""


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
        not _BY_NAME.isdisjoint(code.co_names),
        inspect.getargs(code)[1:],
    )


def _is_library(home: object) -> bool:
    return str(home).partition(".")[0] in _LIBRARIES or str(home).startswith("megatron.core.distributed")


def _keeps_unseen_state(value: Any) -> bool:
    """torch's code is not followed, so all of such an object is noted, as of a Sobol engine."""
    home = str(type(value).__module__)
    return home.startswith("torch.") and not home.startswith(_WITH_THREADS)


class PythonState:
    def __init__(self) -> None:
        self.has_changed = False
        self._undo: dict[Any, Callable[[], bool]] = {}
        """Each tells whether it found a change."""
        self._walked: set[tuple[int, int]] = set()
        self._new: set[int] = set()
        self._is_theirs: dict[CodeType, bool] = {}
        self._thread, self._twins, self._cells = threading.get_ident(), StandIns(), Cells()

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
        for cell, before in self._cells.as_they_were():
            self._undo[id(cell)] = partial(_reset, cell, "cell_contents", before)
        with ExitStack() as stack:  # one that fails must not keep the others from their work
            for undo in self._undo.values():
                stack.callback(lambda undo: changes.append(undo()), undo)
        self._undo.clear()
        self.has_changed |= any(changes) or self._twins.have_counted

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
            if name in code.co_freevars or not _is_in_passing(value, name in names.gathering):
                self._walk(value, names, _DEPTH)
        enclosed = [name for name in code.co_freevars if needs_one(given.get(name))]
        self._cells.collect()
        if names.sets_a_cell or enclosed:
            self._cells.note(frame, given)
        passed = [name for name, value in given.items() if needs_one_if_passed(value)]
        if enclosed or passed:  # Python copies these into the variables and cells
            frame.f_locals.update({name: self._twins.of(given[name]) for name in (*enclosed, *passed)})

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
            self._stand_in_for_items(value, items)
        elif isinstance(value, BuiltinMethodType | partial):  # such as a list's `append`
            bound = (*value.args, *value.keywords.values()) if isinstance(value, partial) else (value.__self__,)
            self._walk(getattr(value, "func", None), names, depth - 1)
            for item in bound:
                self._walk(item, names, depth - 1)
        elif isinstance(value, np.ndarray | np.random.Generator | np.random.RandomState | random.Random):
            self._note_numbers(value)
        elif isinstance(value, type):
            for kind in (kind for kind in type.mro(value) if not _is_library(kind.__module__)):
                self._walk_attributes(kind, dict(vars(kind)), names, depth - 1)
        elif not isinstance(value, torch.autograd.function.FunctionCtx):
            self._walk_object(value, names, depth)

    def _walk_object(self, value: Any, names: _Names, depth: int) -> None:
        if isinstance(value, ModuleType) and _is_library(value.__name__) and value is not sys:
            return
        if type(table := _table_of(value)) is dict:
            if isinstance(value, nn.Module):
                self._note_reached(value, table)
            elif (names.sets_by_name and depth == _DEPTH) or _keeps_unseen_state(value):
                self._note_container(table)
            for name in names.attributes_set:
                self._note_entry(table, name)
            self._walk_entries(table, names, depth - 1)
        else:
            slots = getattr(type(value), "__slots__", ()) if not _is_library(type(value).__module__) else ()
            held = {name: getattr(value, name, _ABSENT) for name in names.read if name in slots}
            self._walk_attributes(value, held, names, depth - 1)
        if isinstance(value, nn.Module):
            self._walk_entries(value._modules, names, depth - 1)
        if not _is_library(type(value).__module__):
            self._walk(type(value), names, depth - 1)

    def _note_reached(self, module: nn.Module, table: dict[str, Any]) -> None:
        """It need not be the model's, and may find its lists by `getattr`, as a metric does."""
        if id(table) not in self._undo and "_buffers" in table:
            self.note_module(module)
            for name, item in table.items():
                if type(item) in (list, dict, set) and name[:1] != "_" and len(item) <= _MOST_ITEMS:
                    self._note_container(item)

    def _walk_attributes(self, owner: Any, held: dict[str, Any], names: _Names, depth: int) -> None:
        """Of a class, or of an object with slots."""
        for name in names.read:
            value = held.get(name, _ABSENT)
            is_set = name in names.attributes_set and (isinstance(owner, type) or name in held)
            if is_set or needs_one(value):
                self._undo.setdefault((id(owner), name), partial(_reset, owner, name, value))
            if needs_one(value):
                setattr(owner, name, self._twins.of(value))
            elif value is not _ABSENT:
                self._walk(value, names, depth)

    def _walk_entries(self, table: dict[str, Any], names: _Names, depth: int) -> None:
        for name in names.read:
            value = table.get(name)
            if isinstance(value, _PLAIN):
                continue
            if needs_one(value):
                self._note_entry(table, name)
                table[name] = self._twins.of(value)
            else:
                self._walk(value, names, depth)

    def _stand_in_for_items(self, container: Any, items: list[Any]) -> None:
        """The container was noted, and so gets its own items back."""
        keys = dict.keys(container) if isinstance(container, dict) else range(len(items))
        for key, item in [(key, item) for key, item in zip(keys, items, strict=False) if needs_one(item)]:
            if isinstance(container, tuple | set):
                raise UnableError("the forward pass reaches an iterator or a file in a tuple, which cannot be rewound")
            container[key] = self._twins.of(item)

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


def _is_in_passing(value: Any, is_gathered: bool) -> bool:
    """Whether an argument is a container that the step has made. Another may be a default, or bound to a hook."""
    if type(value) not in (list, dict, tuple):
        return False
    items = value.values() if type(value) is dict else value
    return is_gathered or type(value) is tuple or any(item.grad_fn for item in _tensors_among(items))


def _tensors_among(items: Iterable[Any]) -> Iterator[torch.Tensor]:
    return (item for item in islice(items, _MOST_FOLLOWED) if isinstance(item, torch.Tensor))


def _is_change(before: Any, now: Any) -> bool:
    """A tensor that a module keeps, such as its auxiliary loss, is a result and no state."""
    if before is now or isinstance(now, torch.Tensor | StandIn):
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
