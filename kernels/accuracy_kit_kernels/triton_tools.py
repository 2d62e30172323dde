"""What the Triton kernels share: launch tables, float formats and integer tricks."""

import ctypes
from array import array
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import accumulate, chain
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl

Value: TypeAlias = tl.tensor
"""Inside a kernel: a block, a scalar, a pointer, or a tuple of those."""

INFINITY = tl.constexpr(float("inf"))
TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float64: tl.float64}
FEW_REGISTERS = {} if torch.version.hip else {"maxnreg": 64}
"""Options that keep more loads in flight. Triton refuses a limit on registers for AMD's GPUs."""

_RELAXED_CAPTURE = 2
_compiled: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}


def launch(kernel: Any, programs: int, device: torch.device, *arguments: Any, **options: Any) -> None:
    """Run on `device`, whichever is current. Fused multiply-adds stay off: the other back ends have none.

    Triton's own search for the compiled variant takes longer than a small kernel, so its answer is kept. The arguments
    are tensors, integers or None, and all compile-time constants are in `options`.
    """
    if not programs:
        return
    index = device.index
    if index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return launch(kernel, programs, device, *arguments, **options)
    key, values = [id(kernel), index, *options.values()], []
    for item in arguments:  # the key has all that Triton specialises a kernel on
        if type(item) is int:
            key.append((item == 1, item % 16 == 0, -(2**31) <= item < 2**31))
        elif item is None:
            key.append(None)
        else:
            dtype, place, item = item.dtype, item.get_device(), item.data_ptr()
            key.append((dtype, place, item % 16 == 0))
        values.append(item)
    if known := _compiled.get(tuple(key)):
        compiled, constants = known
        stream, hooks = torch._C._cuda_getCurrentRawStream(index), (None, None, None)
        compiled.run(programs, 1, 1, stream, compiled.function, compiled.packed_metadata, *hooks, *values, *constants)
    else:
        compiled = kernel[(programs,)](*arguments, enable_fp_fusion=False, **options)
        _compiled[tuple(key)] = compiled, [options[name] for name in kernel.arg_names[len(arguments) :]]


def upload(columns: Iterable[Iterable[int]], device: torch.device) -> torch.Tensor:
    """An int64 table on the device, without making the host wait. Training sends the same ones at every step."""
    table = tuple(chain.from_iterable(columns))
    if torch._C._cuda_isCurrentStreamCapturing():
        return _upload_for_graphs(table, device)
    return _upload(table, device, torch._C._cuda_getCurrentRawStream(device.index))


class Table:
    """For one that is needed again and again, which is then not even looked up."""

    def __init__(self, columns: Iterable[Iterable[int]], device: torch.device) -> None:
        self._columns, self._device = columns, device
        self._by_stream: dict[int, torch.Tensor] = {}

    def uploaded(self) -> torch.Tensor:
        if torch._C._cuda_isCurrentStreamCapturing():
            return upload(self._columns, self._device)
        if (stream := torch._C._cuda_getCurrentRawStream(self._device.index)) not in self._by_stream:
            self._by_stream[stream] = upload(self._columns, self._device)
        return self._by_stream[stream]


@cache
def _upload_for_graphs(table: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """It is never freed, since a graph reads it at each replay."""
    return beside_capture(torch.frombuffer(array("q", table), dtype=torch.int64), device)


def beside_capture(constant: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy it to the device now, even while a CUDA graph is captured, and not into memory that the graph reuses."""
    if not torch._C._cuda_isCurrentStreamCapturing():
        return constant.to(device)
    # By default, CUDA forbids a thread to wait for any stream during a capture.
    if torch.version.hip:
        exchange = ctypes.CDLL("libamdhip64.so").hipThreadExchangeStreamCaptureMode
    else:
        exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    exchange(ctypes.byref(mode))
    checking = torch.cuda.get_sync_debug_mode()
    try:
        if checking:
            torch.cuda.set_sync_debug_mode(0)
        with torch.cuda.stream(torch.cuda.default_stream(device)):
            return constant.to(device)
    finally:
        if checking:
            torch.cuda.set_sync_debug_mode(checking)
        exchange(ctypes.byref(mode))


@lru_cache(maxsize=64)
def _upload(table: tuple[int, ...], device: torch.device, stream: int) -> torch.Tensor:
    return torch.frombuffer(array("q", table), dtype=torch.int64).pin_memory().to(device, non_blocking=True)


def first_tasks(counts: Iterable[int], size: int) -> tuple[list[int], int]:
    """When spans of these lengths are cut into tasks: each span's first task, and the number of all."""
    *starts, tasks = accumulate([-(-count // size) for count in counts], initial=0)
    return starts, tasks


@triton.jit
def find_span(first_tasks: Value, spans: Value, task: Value) -> Value:
    """The last span whose first task is at or before this one."""
    low = task * 0
    high = low + spans
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(first_tasks + middle) <= task
        low = tl.where(before, middle, low)
        high = tl.where(before, high, middle)
    return low


@triton.jit
def power_of_two(exponent: Value) -> Value:
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def widen(values: Value) -> Value:
    """FP32 from any narrower float, exactly."""
    if values.dtype == tl.bfloat16:
        values = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def store_narrowed(pointers: Value, values: Value, mask: Value) -> None:
    """Round to FP32 and then to the pointers' type, with one canonical NaN."""
    single = values.to(tl.float32)
    bits = single.to(tl.uint32, bitcast=True)
    if pointers.dtype.element_ty == tl.float32:
        result = tl.where(single == single, bits, 0x7FC00000)
    elif pointers.dtype.element_ty == tl.bfloat16:
        result = tl.where(single == single, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0).to(tl.uint16)
    else:
        result = tl.where(single == single, single.to(tl.float16).to(tl.uint16, bitcast=True), 0x7E00).to(tl.uint16)
    tl.store(pointers, result.to(pointers.dtype.element_ty, bitcast=True), mask)
