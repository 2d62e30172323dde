"""The one way in which the kit changes other people's objects. It never undoes a change that another has made.

Each change holds at once, and lasts until its result is closed, as by a `with` block.
This loads as each Python of a command starts, however old, so it imports little, and nothing of ours.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

_INHERITED = object()
_buried: dict[int, tuple[Any, Any]] = {}
"""Our values that had another on top of them when their time was up, each with what it had replaced."""
_scripted: list[Callable[..., Any]] = []
"""Kept alive, so that no other function takes an identity that TorchScript has in its table."""


def replaced(owner: Any, name: str, value: Any) -> ExitStack:
    """Set an attribute. If somebody else has set it again by the end, theirs stays."""
    shown, before = getattr(owner, name), vars(owner).get(name, _INHERITED)
    setattr(owner, name, value)
    undo = ExitStack()
    undo.callback(_restore, owner, name, value, before if name in vars(owner) else shown)  # a property may take it
    return undo


def _restore(owner: Any, name: str, value: Any, before: Any) -> None:
    if vars(owner).get(name, getattr(owner, name, None)) is not value:
        _buried[id(value)] = value, before
        return
    while id(before) in _buried:
        before = _buried.pop(id(before))[1]
    delattr(owner, name) if before is _INHERITED else setattr(owner, name, before)


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> ExitStack:
    """Have `owner.name(...)` call `wrapper(original, ...)`. Whoever keeps it beyond the end gets the original."""
    original, is_active = getattr(owner, name), True

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    def retire() -> None:
        nonlocal is_active
        is_active = False

    if isinstance(owner, ModuleType) and getattr(original, "__module__", None) != owner.__name__:
        call.__module__, call.__qualname__ = owner.__name__, name  # where pickle will look for it
    _script_as(call, original)
    if "torch._C" in sys.modules:
        unseen_by_compiler(call)
    undo = replaced(owner, name, call)
    undo.callback(retire)
    return undo


def _script_as(call: Callable[..., Any], original: Callable[..., Any]) -> None:
    """TorchScript reads a Python function's source, and knows an operator by its identity."""
    vars(call)["__prepare_scriptable__"] = lambda: original
    operators = sys.modules.get("torch.jit._builtins")
    if operators and (operator := operators._find_builtin(original)):
        operators._register_builtin(call, operator)
        _scripted.append(call)


def unseen_by_compiler(function: Callable[..., Any]) -> None:
    """After a break in a graph, the compiler would begin a graph of its own in this frame, and so fuse otherwise."""
    frames = sys.modules["torch._C"]._dynamo.eval_frame
    actions = frames._FrameAction
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT))


def once_imported(name: str, action: Callable[[ModuleType], object]) -> ExitStack:
    """Act on a module now if it is loaded, and otherwise as soon as that happens."""
    import wrapt  # not before a rerun's guard is in place, since the modules that it loads hold on to os's functions

    wanted, undo = [action], ExitStack()
    undo.callback(wanted.clear)
    wrapt.register_post_import_hook(lambda module: [act(module) for act in wanted], name)
    return undo


def wrap_on_import(target: str, wrapper: Callable[..., Any], is_optional: bool = False) -> None:
    """For good. `target` is "module:dotted.name", and an optional one is missing in some releases."""
    module, _, path = target.partition(":")
    *owners, name = path.split(".")

    def wrap(loaded: ModuleType) -> None:
        if hasattr(owner := functools.reduce(getattr, owners, loaded), name) or not is_optional:
            wrapped(owner, name, wrapper)

    once_imported(module, wrap)
