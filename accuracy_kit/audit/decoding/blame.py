"""Find the first module whose output for a token differs, and whether it routes tokens to experts."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from accuracy_kit.audit.decoding.driver import gaps
from accuracy_kit.audit.precision import is_float
from accuracy_kit.audit.tape.copies import is_readable
from accuracy_kit.audit.tape.entries import items_in

_CHOICES = ("topk", "argmax", "max", "sort", "argsort")


class Place(NamedTuple):
    """Of a token in one call."""

    rows: int
    length: int
    row: int
    column: int


class Blame(NamedTuple):
    module: str | None
    routers: list[str]
    """All modules that route tokens, if the difference arises in one of them."""


def _first_float(tree: Any) -> torch.Tensor | None:
    return next(filter(is_float, items_in(tree, torch.Tensor)), None)


@contextmanager
def _hooked(parts: Iterable[nn.Module], after: Callable[..., Any], before: Any = None) -> Iterator[None]:
    with ExitStack() as undo:
        for part in parts:
            if not isinstance(part, torch.jit.ScriptModule):
                undo.enter_context(part.register_forward_hook(after, with_kwargs=True))
                if before:
                    undo.enter_context(part.register_forward_pre_hook(before))
        yield


def bypassing(parts: Iterable[nn.Module]) -> Any:
    """Within it they hand on their input."""

    def bypass(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        given, made = _first_float((args, kwargs)), _first_float(output)
        if given is not None and made is not None and given.shape == made.shape:
            made.copy_(given)

    return _hooked(parts, bypass)


class Tracing(TorchFunctionMode):
    """First the piece that differs is run within `keeping`, and then the full pass within `comparing`."""

    def __init__(self, names: dict[nn.Module, str], tolerance: float) -> None:
        super().__init__()
        self._names, self._tolerance = names, tolerance
        self._kept: dict[nn.Module, list[torch.Tensor | None]] = {}
        self._has_chosen = [False]
        """For each open module, whether scores were ranked in it, and not within a router that has ended."""
        self._first: str | None = None
        self._is_routed = False
        self._routers: list[str] = []

    @property
    def blame(self) -> Blame:
        return Blame(self._first, self._routers if self._is_routed else [])

    def keeping(self) -> Any:
        def keep(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            made = _first_float(output)
            self._kept.setdefault(module, []).append(made.clone() if made is not None and is_readable(made) else None)

        return _hooked(self._names, keep)

    @contextmanager
    def comparing(self, piece: Place, whole: Place) -> Iterator[None]:
        calls = Counter[nn.Module]()

        def compare(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            kept, made = self._kept.get(module, [])[calls[module] :], _first_float(output)
            calls[module] += 1
            if self._first is None and kept and kept[0] is not None and made is not None and is_readable(made):
                pair = _at_token(kept[0], piece, made, whole)
                if pair and float(gaps(*pair)) > self._tolerance:
                    self._first, self._is_routed = self._names[module], any(self._has_chosen)
            if self._has_chosen.pop():
                given = _first_float((args, kwargs))
                if given is not None and made is not None and given.shape == made.shape:
                    self._routers.append(self._names[module])
                else:
                    self._has_chosen[-1] = True

        with _hooked(self._names, compare, lambda *_: self._has_chosen.append(False)), self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _CHOICES and args and is_float(args[0]) and args[0].ndim in (2, 3):
            self._has_chosen[-1] |= func.__name__ != "max" or isinstance(result, tuple)
        return result


def _at_token(one: torch.Tensor, piece: Place, other: torch.Tensor, whole: Place) -> list[torch.Tensor] | None:
    """The tokens lie along the only axis in which the shapes differ."""
    axes = [axis for axis, sizes in enumerate(zip(one.shape, other.shape, strict=False)) if sizes[0] != sizes[1]]
    if one.ndim != other.ndim or len(axes) != 1:
        return None
    axis, found = axes[0], []
    for tensor, place in ((one, piece), (other, whole)):
        if tensor.shape[axis] == place.length:
            token = tensor.select(axis, place.column)
            found.append(token[place.row] if token.ndim > 1 and len(token) == place.rows else token)
        elif tensor.shape[axis] == place.rows * place.length:
            found.append(tensor.select(axis, place.row * place.length + place.column))
        else:
            return None
    return [item.flatten() for item in found] if found[0].shape == found[1].shape else None
