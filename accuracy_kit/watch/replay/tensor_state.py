"""Undo what a replay writes into tensors that were there before it, such as running statistics."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from accuracy_kit.capture import collectives, dtensors
from accuracy_kit.capture.tensors import is_freed
from accuracy_kit_kernels.dispatch import is_faking, is_in_memory, is_wrapper, unintercepted

_MOST_BUFFERED = 1 << 24
_FRAMEWORKS = ("torch.distributed.fsdp", "deepspeed.runtime.zero")
"""They fill their gathered weights anew for each pass."""
_PASSING_ON = ("torch.", "accuracy_kit", "deepspeed.", "contextlib")


class _Facts(NamedTuple):
    written: tuple[tuple[int, str], ...]
    makes_memory: bool
    is_collective: bool
    draws: bool


@cache
def _facts_of(func: Any) -> _Facts:
    if not hasattr(func, "_schema"):  # such as flex attention
        return _Facts((), True, False, False)
    declared = list(enumerate(func._schema.arguments))
    # A batch norm does not declare that it writes its statistics, nor does a collective declare its output.
    written = [
        (place, item.name)
        for place, item in declared
        if item.is_write
        or (item.name.startswith("running_") and "backward" not in func.__name__)
        or (func.namespace == "c10d" and not place)
    ]
    makes_memory = not any(item.alias_info for item in func._schema.returns) and func.namespace != "c10d"
    makes_memory &= func is not torch.ops.aten._unsafe_view.default
    draws = any(item.name == "generator" for _, item in declared)
    return _Facts(tuple(written), makes_memory, collectives.is_collective(func), draws)


def tensors_among(items: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Those that have memory of their own, in an operator's arguments or results."""
    for item in items:
        if isinstance(item, torch.Tensor):
            if item.layout == torch.strided and is_in_memory(item):
                yield item
        elif isinstance(item, list | tuple):
            yield from tensors_among(item)


def written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    return tensors_among(args[at] if at < len(args) else kwargs.get(name) for at, name in _facts_of(func).written)


class TensorState(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, before_collective: Callable[[str, Any], None]) -> None:
        """That gets its name and its group."""
        super().__init__()
        self._before_collective = before_collective
        self.around: Callable[..., Any] | None = None
        """A tracer, which gets each operator and calls it."""
        self._new: set[int] = set()
        self._copies: dict[tuple[int, int, int], tuple[torch.Tensor, torch.Tensor]] = {}
        self._forms: dict[int, tuple[torch.Tensor, torch.Tensor, int]] = {}
        self._generators: dict[int, tuple[torch.Generator, torch.Tensor]] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types and any(map(is_wrapper, types)):
            return func(*args, **kwargs) if is_faking() else NotImplemented
        facts = _facts_of(func)
        if facts.written:
            for tensor in written_by(func, args, kwargs):
                if tensor.untyped_storage()._cdata not in self._new and not _is_a_frameworks_write():
                    self._note_memory(tensor)
                    self._note_form(tensor)
        if facts.draws:
            for item in (*args, *kwargs.values()):
                if isinstance(item, torch.Generator):
                    self._generators.setdefault(item._cdata, (item, item.get_state()))  # type: ignore[attr-defined]
        if facts.is_collective:
            self._before_collective(func.__name__, collectives.group_of(func, args, kwargs))
        result = self.around(func, args, kwargs) if self.around else func(*args, **kwargs)
        if facts.makes_memory:
            self._new.update(tensor.untyped_storage()._cdata for tensor in tensors_among([result]))
        return result

    def note_module(self, module: nn.Module, has_own_weights: bool) -> None:
        """Compiled and Triton kernels write past the dispatcher, and so does an assignment to `.data`."""
        for buffer in tensors_among(map(dtensors.local_or_itself, module._buffers.values())):
            self._note_form(buffer)
            if buffer.nbytes <= _MOST_BUFFERED:
                self._note_memory(buffer)
        for weight in tensors_among(module._parameters.values() if has_own_weights else ()):
            self._note_form(weight)

    @unintercepted
    def _note_memory(self, tensor: torch.Tensor) -> None:
        if not tensor.numel() or is_freed(tensor):
            return
        storage, size = tensor.untyped_storage(), tensor.element_size()
        reach = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start, length = int(tensor.storage_offset()) * size, reach * size
        if (key := (storage._cdata, start, length)) not in self._copies:
            span = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage, start, (length,), (1,))
            self._copies[key] = span, span.clone()

    @unintercepted
    def _note_form(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self._forms and not tensor.is_inference() and not nn.parameter.is_lazy(tensor):
            self._forms[id(tensor)] = tensor, tensor.data, tensor._version

    @unintercepted
    def put_back(self) -> bool:
        """Whether anything had changed."""
        changes = []
        for span, copy in reversed(self._copies.values()):
            if not is_freed(span):
                changes.append(span.ne(copy).any())
                span.copy_(copy)
        for tensor, data, version in reversed(self._forms.values()):
            if (tensor.data_ptr(), tensor.shape, tensor.dtype) != (data.data_ptr(), data.shape, data.dtype):
                tensor.data = data
                changes.append(torch.tensor(True))
            if tensor._version != version:  # a graph that is still alive may have saved it
                torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))
        for generator, state in self._generators.values():
            generator.set_state(state)
        return bool(self._generators) or any(map(bool, changes))


def _is_a_frameworks_write() -> bool:
    frame: Any = sys._getframe(1)
    while frame and (home := str(frame.f_globals.get("__name__"))).startswith(_PASSING_ON):
        if home.startswith(_FRAMEWORKS):
            return True
        if frame.f_code.co_name in ("forward", "run_backward"):
            break
        frame = frame.f_back
    return False
