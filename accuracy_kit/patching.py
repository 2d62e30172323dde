"""The one way in which the kit changes other people's objects. It never undoes a change that another has made.

Each change holds at once, and lasts until its result is closed, as by a `with` block.
This loads as each Python of a command starts, however old, so it imports little, and nothing of ours.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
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


class _Finder:
    """Lets the other finders decide where a module comes from, and acts once it has loaded."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[ModuleType], object]]] = {}
        self._sought: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not self.actions.get(name) or name in self._sought:
            return None
        self._sought.add(name)  # another finder may ask all the rest in turn
        try:
            others = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, others), None)
        finally:
            self._sought.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            self._follow(spec.loader, name)
        return spec

    def _follow(self, loader: Any, name: str) -> None:
        execute = loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve several
                vars(loader).pop("exec_module", None)
                for action in self.actions.pop(name, ()):
                    action(module)

        loader.exec_module = execute_and_act


_finder = _Finder()


def once_imported(name: str, action: Callable[[ModuleType], object]) -> ExitStack:
    """Act on a module now if it is loaded, and otherwise as soon as that happens."""
    undo = ExitStack()
    if name in sys.modules:
        action(sys.modules[name])
        return undo
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    waiting = _finder.actions.setdefault(name, [])
    waiting.append(action)
    undo.callback(waiting.remove, action)
    return undo
