"""What the Numba kernels share: raw memory, bit casts, float formats and threads."""

import hashlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, overload

from accuracy_kit_kernels import subnormals

# No fastmath: it would allow fused multiply-adds, whose bits differ between processors.
helper = numba.njit(nogil=True, error_model="numpy", forceinline=True)

# A value of the type that a kernel stores each dtype as. Numba has no BF16, so it works on the bits.
LIKE = {torch.float64: 0.0, torch.float32: np.float32(0), torch.bfloat16: np.uint16(0)}

# Below this many elements a second thread costs more than it saves.
_ELEMENTS_PER_THREAD = 1 << 18


@cache
def _sources_hash() -> str:
    sources = sorted(Path(__file__).parent.rglob("[!.]*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]


def kernel(function: Callable[..., Any]) -> Any:
    # Numba's cache watches the kernel's own file alone, and would keep running a helper's old arithmetic.
    function.__qualname__ += f"_{_sources_hash()}"
    try:
        return numba.njit(nogil=True, cache=True, error_model="numpy")(function)
    except RuntimeError:  # a read-only installation, and no home folder to cache in
        return numba.njit(nogil=True, error_model="numpy")(function)


@intrinsic
def _pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(numba.types.int64), generate


def emit_prefetch(builder: Any, address: Any) -> None:
    """In an intrinsic: start loading a cache line. Any address is safe."""
    pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
    function = builder.module.declare_intrinsic(
        "llvm.prefetch", [pointer], ir.FunctionType(ir.VoidType(), [pointer, *[flag] * 3])
    )
    builder.call(function, [builder.inttoptr(address, pointer), flag(0), flag(3), flag(1)])


def emit_load(builder: Any, address: Any, offset: int, vector: Any) -> Any:
    """In an intrinsic: the vector that lies `offset` bytes after an address of any alignment."""
    pointer = builder.inttoptr(builder.add(address, address.type(offset)), vector.as_pointer())
    return builder.load(pointer, align=1)


def emit_sum(builder: Any, vector: Any) -> Any:
    """In an intrinsic: the sum of a vector's integers, which wraps around."""
    kind = vector.type
    name = f"llvm.vector.reduce.add.v{kind.count}{kind.element}"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind.element, [kind]), name)
    return builder.call(function, [vector])


@intrinsic
def _prefetch(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit_prefetch(builder, arguments[0])
        return context.get_dummy_value()

    return numba.types.none(numba.types.int64), generate


@intrinsic
def select(context: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """A conditional expression without a branch, which Numba also compiles far sooner."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(*arguments)

    return chosen(numba.boolean, chosen, chosen), generate


@intrinsic
def truncated(context: Any, value: Any) -> Any:
    """FP32 to a 32-bit integer, towards zero. One that does not fit gives some integer, and nothing worse."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fptosi(arguments[0], ir.IntType(32))

    return numba.int32(numba.float32), generate


def _bit_cast(source: Any, target: Any) -> Any:
    def cast(context: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), generate

    return intrinsic(cast)


float32_from_bits = _bit_cast(numba.uint32, numba.float32)
float32_bits = _bit_cast(numba.float32, numba.uint32)
float64_from_bits = _bit_cast(numba.int64, numba.float64)
float64_bits = _bit_cast(numba.float64, numba.int64)


@helper
def array_at(address: int, count: int, dtype: Any) -> np.ndarray:
    return numba.carray(_pointer(address), count, dtype)


@helper
def slice_at(address: int, start: int, count: int, like: Any) -> np.ndarray:
    """Elements of the type of `like`. Unlike a slice of an array, this counts no references."""
    return array_at(address, start + count, type(like))[start:]


@helper
def prefetch_after(data: np.ndarray, start: int, count: int) -> None:
    """Ask for the memory a page beyond these elements. The processor's own prefetching stops at page ends."""
    address = np.int64(data.ctypes.data) + start * data.itemsize + 4096
    for line in range(0, count * data.itemsize, 64):
        _prefetch(address + line)


def widen(value: Any) -> Any:
    """In a kernel: a float as it is, or BF16's bits as FP32."""
    raise NotImplementedError


def narrow(value: Any, like: Any) -> Any:
    """In a kernel: round to FP32 and then to the type of `like`, with one canonical NaN."""
    raise NotImplementedError


@overload(widen, jit_options={"forceinline": True}, strict=False)
def _widen(value: Any) -> Any:
    return (lambda value: float32_from_bits(np.uint32(value << 16))) if value == numba.uint16 else lambda value: value


@overload(narrow, jit_options={"forceinline": True}, strict=False)
def _narrow(value: Any, like: Any) -> Any:
    def to_float32(value: Any, like: Any) -> Any:
        return np.float32(value) if value == value else float32_from_bits(np.uint32(0x7FC00000))

    def to_bfloat16(value: Any, like: Any) -> Any:
        bits = float32_bits(np.float32(value))
        return np.uint16(np.uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 if value == value else 0x7FC0)

    return to_bfloat16 if like == numba.uint16 else to_float32


@helper
def as_stored(value: Any) -> Any:
    """`widen` as a value that a kernel can pass on."""
    return widen(value)


@helper
def float16_magnitude(bits: Any) -> Any:
    shifted = np.uint32((bits & 0x7FFF) << 13)
    finite = float32_from_bits(shifted) * np.float32(2.0**112)
    return finite if shifted < 0x0F800000 else float32_from_bits(np.uint32(shifted | 0x7F800000))


def in_parallel(work: Callable[..., Any], tasks: int, elements: int, *arguments: Any) -> list[Any]:
    """Call `work(first, last, *arguments)` on ranges that cover `tasks`, with torch's thread count.

    Python threads, because Numba's own pools do not survive the fork that starts the ranks.
    """
    # Once the main thread has ended, as in an exit handler, Python's pools take no more work.
    if elements < 2 * _ELEMENTS_PER_THREAD or not threading.main_thread().is_alive():
        return [subnormals.kept(work, 0, tasks, *arguments)]
    threads = max(1, min(torch.get_num_threads(), tasks, elements // _ELEMENTS_PER_THREAD))
    bounds = [tasks * index // threads for index in range(threads + 1)]
    pool = _pool(os.getpid())
    others = [pool.submit(subnormals.kept, work, bounds[i], bounds[i + 1], *arguments) for i in range(1, threads)]
    return [subnormals.kept(work, 0, bounds[1], *arguments), *(other.result() for other in others)]


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="accuracy-kit")
