"""In accuracy mode, refuse a script or framework that clips with a float norm by its own code.

Outside the model's forward pass, every call of torch is followed. A tensor is marked when it is computed from a norm,
and the run is refused if a mark reaches a gradient that an optimizer receives. Accumulating, averaging and unscaling
involve no norm, and a norm that is only logged reaches no gradient.

A mark is lost where the norm becomes a Python number. So each tensor also carries the sources that it was computed
from, and a number is suspect if it then scales a tensor that shares a source with that norm.
"""

import contextlib
import math
import re
import sys
import traceback
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from accuracy_kit.capture import dtensors, launcher, patches
from accuracy_kit.capture.adapters.base import parameters_of
from accuracy_kit.capture.factors import Factors, Rates
from accuracy_kit.errors import CapabilityError
from accuracy_kit_kernels.dispatch import is_in_memory

_NORM = re.compile(r"(.*_)?((re)?norm|normalize|(v|vec)?dot|inner|std|var|c?dist|distance|similarity)(_mean)?")
_MAGNITUDES = {"square", "pow", "ipow", "float_power", "abs", "absolute"}
_CONTRACTIONS = {"matmul", "linalg_matmul", "mm", "bmm", "mv", "einsum", "tensordot"}
_SUMS = {"sum", "nansum", "mean", "nanmean", "cumsum", "trace"}
_SCALINGS = {"mul", "imul", "rmul", "multiply", "div", "idiv", "truediv", "itruediv", "divide", "true_divide"}
_TO_PYTHON = {"item", "float", "tolist", "numpy", "array"}
# Their results do not depend on their arguments' values, or are the gradients themselves.
_UNRELATED = re.compile(r"get|set|backward|grad|.*_like|new_(zeros|ones|empty)")

_Numbers = frozenset[tuple[float, str]]
"""Unexplained numbers of Python's, each with the line that handed it to torch."""


class _Mark(NamedTuple):
    sources: frozenset[object] = frozenset()
    """One token for each tensor that it was computed from, and that no followed call had written."""
    is_magnitude: bool = False
    """It holds squares that are not yet summed."""
    norm: str | None = None
    """The line that took a norm which it depends on."""
    numbers: _Numbers = frozenset()
    """Those that it was made from."""
    factors: _Numbers = frozenset()
    """Those that scaled it while its norm was in Python."""


class FloatClipping(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._marks: weakref.WeakKeyDictionary[Any, _Mark] = weakref.WeakKeyDictionary()
        self._has_gradients = self._has_stepped = False
        self._sources_in_python: set[object] = set()
        self._norms_in_python: list[float] = []
        self._last_norm = ""
        self._factors = Factors()
        self._rates: defaultdict[tuple[int, int], Rates] = defaultdict(Rates)

    def start(self) -> None:
        """It lasts for the rest of the process."""
        self.__enter__()
        patches.State.function_mode = self
        patches.listen(self)
        register_optimizer_step_pre_hook(self._on_step)
        register_optimizer_step_post_hook(self._on_step)

    def on_backward(self, losses: Any) -> None:
        self._has_gradients = True
        if self._has_stepped:
            self._marks.clear()
            self._has_stepped, self._sources_in_python, self._norms_in_python = False, set(), []
            _refuse(self._factors.end_step())

    def _on_step(self, optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._has_stepped = True
        rates = [group.get("lr") for group in optimizer.param_groups]
        with torch._C.DisableTorchFunction():
            mark = self._mark_of([rates, [parameter.grad for parameter in parameters_of(optimizer)]])
        _refuse(mark.norm)
        self._factors.suspect(dict(mark.factors))
        for group, rate in enumerate(rates if self._norms_in_python else ()):
            if _is_number(rate) and self._rates[id(optimizer), group].mirrors(float(rate), self._norms_in_python):
                _refuse(self._last_norm)

    def finish(self) -> None:
        """The process is ending, so only the launcher can still be told."""
        with contextlib.suppress(CapabilityError):
            _refuse(self._factors.end_step() or self._factors.end_step())

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not torch.compiler.is_compiling() and not patches.thread.in_clipping:
            name = getattr(func, "__name__", "").removeprefix("_foreach_").strip("_")
            if name in _TO_PYTHON and not isinstance(result, torch.Tensor):
                self._follow_into_python(args[0], result)
            elif self._has_gradients and not _UNRELATED.fullmatch(name):
                self._follow(name, args, kwargs, result)
        return result

    def _follow_into_python(self, tensor: torch.Tensor, result: Any) -> None:
        if _is_own_call():
            return
        mark = self._mark_of([tensor])
        if mark.norm or tensor.numel() > 1:  # of many elements, NumPy or Python can take the norm
            self._sources_in_python |= mark.sources
        if tensor.numel() == 1 and tensor.is_floating_point():
            value = float(np.asarray(result).item())
            if mark.norm:
                self._norms_in_python.append(value)
                self._last_norm = mark.norm
            elif not mark.numbers:
                self._factors.note_plain(value)

    def _follow(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        # In-place calls on lists, and collectives, return no tensor.
        written = _flattened(args[:1] if result is None or isinstance(result, torch.distributed.Work) else [result])
        written = [item for item in written if _memory_of(item) is not None and not item.requires_grad]
        if written:
            operands = _flattened([args, list(kwargs.values())])
            numbers = [float(item) for item in operands if _is_number(item)]
            mark = self._mark_of(operands)
            if not mark.norm:
                mark = self._with_norm(mark, name, args, numbers, written[0])
            if self._sources_in_python:
                mark = self._with_numbers(mark, name, args[1:] if "alpha" in kwargs else (), numbers, written[0])
            self._marks.update((_memory_of(item), mark) for item in written)

    def _with_norm(self, mark: _Mark, name: str, args: tuple[Any, ...], numbers: list[float], result: Any) -> _Mark:
        is_square = False
        if (name == "mul" or name in _CONTRACTIONS) and len(args) > 1:
            is_square = not self._mark_of([args[-2]]).sources.isdisjoint(self._mark_of([args[-1]]).sources)
        is_magnitude = mark.is_magnitude or is_square or name in _MAGNITUDES
        is_sum = name in _SUMS or (name in _CONTRACTIONS and result.numel() == 1)
        # The largest magnitude is exact in any order.
        is_norm = (is_sum and is_magnitude) or (_NORM.fullmatch(name) and math.inf not in numbers)
        return mark._replace(is_magnitude=is_magnitude, norm=_place() if is_norm else None)

    def _with_numbers(self, mark: _Mark, name: str, added: Sequence[Any], numbers: list[float], result: Any) -> _Mark:
        """`added` are the operands that an `alpha` scales."""
        unexplained = [number for number in numbers if not self._factors.is_explained(number)]
        carried = mark.numbers
        if unexplained and (place := _place()):
            carried |= {(number, place) for number in unexplained}
        if mark.sources.isdisjoint(self._sources_in_python):
            return mark._replace(numbers=carried)
        if name in _SCALINGS or not self._mark_of(added).sources.isdisjoint(self._sources_in_python):
            return mark._replace(numbers=frozenset(), factors=mark.factors | carried)
        # A scalar may still become a factor, as after `grad.new_tensor(number)`. Added noise does not.
        return mark._replace(numbers=carried if result.numel() == 1 else frozenset())

    def _mark_of(self, items: Sequence[Any]) -> _Mark:
        """Of all the tensors together. Weights are no source: scaling them, as a decay does, clips nothing."""
        marks = []
        for item in _flattened(items):
            if (memory := _memory_of(item)) is not None:
                if memory not in self._marks:
                    self._marks[memory] = _Mark(frozenset(() if isinstance(item, torch.nn.Parameter) else [object()]))
                marks.append(self._marks[memory])
        if len(marks) < 2:
            return marks[0] if marks else _Mark()
        # After a call on a list, all of its tensors share one mark.
        sources, magnitudes, norms, numbers, factors = zip(*{id(mark): mark for mark in marks}.values(), strict=True)
        union = frozenset[Any]().union
        return _Mark(
            union(*sources), any(magnitudes), next(filter(None, norms), None), union(*numbers), union(*factors)
        )


def _flattened(items: Iterable[Any]) -> list[Any]:
    return [part for item in items for part in (_flattened(item) if isinstance(item, list | tuple) else [item])]


def _is_number(item: Any) -> TypeGuard[float]:
    return isinstance(item, float | np.floating)


def _memory_of(item: Any) -> Any:
    """Views share their marks. Comparisons and counts have none, since they are not floats."""
    tensor = dtensors.local_or_itself(item)
    if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point() or not is_in_memory(tensor):
        return None
    has_storage = tensor.layout == torch.strided and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return tensor.untyped_storage() if has_storage else None


def _is_own_call() -> bool:
    """The recorder reads tensors too."""
    callers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    outside = (name for name in callers if name != __name__ and name.partition(".")[0] != "torch")
    return next(outside, "").startswith("accuracy_kit")


def _place() -> str | None:
    """The line that called torch. What our own kernels compute is exact, and has none."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package == "accuracy_kit_kernels":
            return None
        if package not in ("torch", "accuracy_kit"):
            return f"{frame.f_code.co_filename}:{line}"
    return "torch's own code"


def _refuse(place: str | None) -> None:
    if place:
        launcher.refuse_float_norm(f"the gradients are scaled by a factor that comes from a float norm (see {place})")
