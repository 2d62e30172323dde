"""In accuracy mode, refuse a script or framework that clips with a float norm by its own code.

Outside the model's forward pass, every call of torch is followed. A tensor is marked when it is computed from a norm,
and the run is refused if a mark reaches a gradient that an optimizer receives. Accumulating, averaging and unscaling
involve no norm, and a norm that is only logged reaches no gradient.

A mark is lost where the norm becomes a Python number. After that, scaling by a number is suspect, unless the number is
a ratio of counts or comes again in other steps.
"""

import contextlib
import math
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from accuracy_kit.capture import dtensors, launcher, patches
from accuracy_kit.capture.adapters.base import parameters_of
from accuracy_kit.errors import CapabilityError
from accuracy_kit_kernels.dispatch import is_in_memory

_NORMS = {"norm", "linalg_norm", "linalg_vector_norm", "linalg_matrix_norm", "dot", "vdot", "inner", "std", "var"}
_MAGNITUDES = {"square", "pow", "abs"}
_SUMS = {"sum", "nansum", "mean"}
_SCALINGS = {"mul", "imul", "rmul", "multiply", "div", "idiv", "truediv", "itruediv", "divide", "true_divide"}
_CONSTANTS = {"tensor", "as_tensor", "full", "fill"}
_TO_PYTHON = {"item", "float", "tolist", "numpy"}
# Their results do not depend on their arguments' values, or are the gradients themselves.
_UNRELATED = {"get", "set", "backward", "grad", "zeros_like", "empty_like", "ones_like", "new_zeros", "new_empty"}
_LARGEST_COUNT = 1 << 20


class _Mark(NamedTuple):
    how: str
    """One of "magnitude" (squares that are not yet summed), "norm" and "number"."""
    place: str = ""
    factor: float = 1.0


class FloatClipping(TorchFunctionMode, patches.Listener):
    def __init__(self) -> None:
        super().__init__()
        self._marks: weakref.WeakKeyDictionary[Any, _Mark] = weakref.WeakKeyDictionary()
        self._has_gradients = self._has_stepped = self._norm_is_in_python = False
        self._suspects: dict[float, str] = {}
        self._step_factors: set[float] = set()
        self._steps_with: Counter[float] = Counter()

    def start(self) -> None:
        """It lasts for the rest of the process."""
        self.__enter__()
        patches.keep_out_of_modules(self)
        patches.listen(self)
        register_optimizer_step_pre_hook(self._on_step)
        register_optimizer_step_post_hook(self._on_step)

    def on_backward(self, losses: Any) -> None:
        self._has_gradients = True
        if self._has_stepped:
            self._marks.clear()
            self._has_stepped = self._norm_is_in_python = False
            self._end_step()

    def _on_step(self, optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._has_stepped = True
        with torch._C.DisableTorchFunction():
            marks = self._marks_of(parameter.grad for parameter in parameters_of(optimizer))
        for mark in marks:
            if mark.how == "norm":
                _refuse(mark.place)
            if mark.how == "number":
                self._suspects[mark.factor] = mark.place
                self._step_factors.add(mark.factor)

    def _end_step(self) -> None:
        """A suspect number is cleared by coming again in the next step."""
        self._steps_with.update(self._step_factors)
        current, self._step_factors = self._step_factors, set()
        self._refuse_lone_factors(but=current)

    def finish(self) -> None:
        """The process is ending, so only the launcher can still be told."""
        with contextlib.suppress(CapabilityError):
            self._end_step()
            self._refuse_lone_factors(but=set())

    def _refuse_lone_factors(self, but: set[float]) -> None:
        for factor, steps in self._steps_with.items():
            if steps == 1 and factor not in but:
                _refuse(self._suspects[factor])

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not torch.compiler.is_compiling() and self._has_gradients and not patches.is_clipping():
            self._follow(func, args, kwargs, result)
        return result

    def _follow(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name = getattr(func, "__name__", "").removeprefix("_foreach_").strip("_")
        if name in _UNRELATED:
            return
        operands = _flattened([*args, *kwargs.values()])
        marks = self._marks_of(operands)
        if name in _TO_PYTHON and not isinstance(result, torch.Tensor):
            self._norm_is_in_python |= name == "numpy" or any(mark.how != "number" for mark in marks)
            return
        written = _flattened([result])
        if result is None or isinstance(result, torch.distributed.Work):
            written = _flattened(args[:1])  # in-place calls on lists, and collectives, return no tensor
        memories = [_memory_of(item) for item in written if not getattr(item, "requires_grad", False)]
        if any(memory is not None for memory in memories) and (mark := self._mark_for(name, operands, marks)):
            self._marks.update((memory, mark) for memory in memories if memory is not None)

    def _mark_for(self, name: str, operands: list[Any], marks: list[_Mark]) -> _Mark | None:
        by_how = {mark.how: mark for mark in marks}
        numbers = [item for item in operands if isinstance(item, float)]
        if "norm" in by_how:
            return by_how["norm"]
        # The largest magnitude is exact in any order.
        if (name in _NORMS and math.inf not in numbers) or (name in _SUMS and "magnitude" in by_how):
            return _new_mark("norm")
        is_square = name == "mul" and _memory_of(operands[0]) is _memory_of(operands[-1])
        if name in _MAGNITUDES or is_square:
            return _Mark("magnitude")
        if self._norm_is_in_python and name in _SCALINGS | _CONSTANTS:
            for number in numbers:
                if not _is_ratio_of_counts(number):
                    return _new_mark("number", number)
        return by_how.get("number") or by_how.get("magnitude")

    def _marks_of(self, items: Iterable[Any]) -> list[_Mark]:
        memories = (memory for memory in map(_memory_of, items) if memory is not None) if self._marks else ()
        return [self._marks[memory] for memory in memories if memory in self._marks]


def _flattened(items: Iterable[Any]) -> list[Any]:
    return [part for item in items for part in (item if isinstance(item, list | tuple) else [item])]


def _memory_of(item: Any) -> Any:
    """Views share their marks. Comparisons and counts have none, since they are not floats."""
    tensor = dtensors.local_of(item) if dtensors.is_dtensor(item) else item
    if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point() or not is_in_memory(tensor):
        return None
    has_storage = tensor.layout == torch.strided and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return tensor.untyped_storage() if has_storage else None


def _is_ratio_of_counts(number: float) -> bool:
    """Such as one over the ranks, the ranks over the tokens, or a loss scale."""
    if not 0 < abs(number) < math.inf:
        return True
    small = min(abs(number), 1 / abs(number))
    candidates = (Fraction(small).limit_denominator(_LARGEST_COUNT), Fraction(1, round(1 / small)))
    return any(math.isclose(ratio, small, rel_tol=4e-16) for ratio in candidates)


def _new_mark(how: str, factor: float = 1.0) -> _Mark | None:
    """With the line that called torch. What our own kernels compute is exact, and gets none."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package == "accuracy_kit_kernels":
            return None
        if package not in ("torch", "accuracy_kit"):
            return _Mark(how, f"{frame.f_code.co_filename}:{line}", factor)
    return _Mark(how, "torch's own code", factor)


def _refuse(place: str) -> None:
    launcher.refuse_float_norm(f"the gradients are scaled by a factor that comes from a float norm (see {place})")
