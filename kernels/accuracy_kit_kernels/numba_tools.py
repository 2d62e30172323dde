"""What the Numba kernels share: raw memory, bit casts, float formats and threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic

# No fastmath: it would allow fused multiply-adds, whose bits differ between processors.
kernel = numba.njit(nogil=True, cache=True, error_model="numpy")
helper = numba.njit(nogil=True, error_model="numpy", forceinline=True)

# Below this many elements a second thread costs more than it saves.
_ELEMENTS_PER_THREAD = 1 << 18


@intrinsic
def _pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(numba.types.int64), generate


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
def from_float32(value: Any) -> Any:
    return value


@helper
def from_bfloat16(bits: Any) -> Any:
    return float32_from_bits(np.uint32(bits << 16))


@helper
def float16_magnitude(bits: Any) -> Any:
    shifted = np.uint32((bits & 0x7FFF) << 13)
    finite = float32_from_bits(shifted) * np.float32(2.0**112)
    return finite if shifted < 0x0F800000 else float32_from_bits(np.uint32(shifted | 0x7F800000))


@helper
def to_float32(value: Any) -> Any:
    return value if value == value else float32_from_bits(np.uint32(0x7FC00000))


@helper
def to_bfloat16(value: Any) -> Any:
    bits = float32_bits(value)
    rounded = np.uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.uint16(rounded if value == value else 0x7FC0)


def in_parallel(work: Callable[..., Any], tasks: int, elements: int, *arguments: Any) -> list[Any]:
    """Call `work(first, last, *arguments)` on ranges that cover `tasks`, with torch's thread count.

    Python threads, because Numba's own pools do not survive the fork that starts the ranks.
    """
    if elements < 2 * _ELEMENTS_PER_THREAD:
        return [work(0, tasks, *arguments)]
    threads = max(1, min(torch.get_num_threads(), tasks, elements // _ELEMENTS_PER_THREAD))
    bounds = [tasks * index // threads for index in range(threads + 1)]
    pool = _pool(os.getpid())
    others = [pool.submit(work, bounds[i], bounds[i + 1], *arguments) for i in range(1, threads)]
    return [work(0, bounds[1], *arguments), *(other.result() for other in others)]


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="accuracy-kit")
