"""The combine in Numba: each source row is read once, into an accumulator that stays in cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from accuracy_kit_kernels import numba_tools as tools
from accuracy_kit_kernels.numba_tools import array_at, helper, kernel

Matrix = tuple[int, int, int]
"""An address, and the strides of rows and columns in elements."""

_ABSENT = (0, 0, 0)


def combine(rows: torch.Tensor, sources: torch.Tensor, biases: Sequence[torch.Tensor]) -> torch.Tensor:
    out = rows.new_empty(len(sources), rows.shape[1])
    first_bias, second_bias, *_ = (*map(_matrix, biases), _ABSENT, _ABSENT)
    arguments = (_matrix(rows), _indices(sources), first_bias, second_bias, out.data_ptr(), out.shape[1])
    work = _combine_float32 if rows.dtype == torch.float32 else _combine_bfloat16
    tools.in_parallel(work, len(out), out.numel() * sources.shape[1], *arguments)
    return out


def select_weights(weights: torch.Tensor, holders: torch.Tensor) -> torch.Tensor:
    out = weights.new_empty(holders.shape)
    _select(_matrix(weights), _indices(holders), out.view(torch.int32).numpy())
    return out


def spread(rows: torch.Tensor, sources: torch.Tensor, count: int) -> torch.Tensor:
    out = rows.new_empty(count, rows.shape[1])
    word = np.uint32(0) if rows.dtype == torch.float32 else np.uint16(0)
    arguments = (_matrix(rows), _indices(sources), out.data_ptr(), out.shape[1], word)
    tools.in_parallel(_spread, len(rows), out.numel(), *arguments)
    return out


def _matrix(tensor: torch.Tensor) -> Matrix:
    return tensor.data_ptr(), tensor.stride(0), tensor.stride(1)


def _indices(tensor: torch.Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy())


@kernel
def _combine_float32(first: int, last: int, *arguments: Any) -> None:
    _combine(first, last, arguments, np.float32(0), tools.from_float32, tools.to_float32)


@kernel
def _combine_bfloat16(first: int, last: int, *arguments: Any) -> None:
    _combine(first, last, arguments, np.uint16(0), tools.from_bfloat16, tools.to_bfloat16)


@helper
def _combine(first: int, last: int, arguments: Any, like: Any, widen: Any, narrow: Any) -> None:
    rows, sources, first_bias, second_bias, out, width = arguments
    total = np.empty(width, np.float32)
    for token in range(first, last):
        total[:] = 0
        for bias in (first_bias, second_bias):
            if bias[0]:
                _add(total, _row(bias, token, width, like), bias[2], widen)
        for source in sources[token]:
            if source >= 0:
                _add(total, _row(rows, source, width, like), rows[2], widen)
        target = _row((out, width, 1), token, width, like)
        for column in range(width):
            target[column] = narrow(total[column])


@helper
def _row(matrix: Matrix, row: int, width: int, like: Any) -> np.ndarray:
    address, row_stride, column_stride = matrix
    return array_at(address, row * row_stride + width * max(column_stride, 1), type(like))[row * row_stride :]


@helper
def _add(total: np.ndarray, row: np.ndarray, stride: int, widen: Any) -> None:
    if stride == 1:
        for column in range(len(total)):
            total[column] += widen(row[column])
    else:
        for column in range(len(total)):
            total[column] += widen(row[column * stride])


@kernel
def _select(weights: Matrix, holders: np.ndarray, out: np.ndarray) -> None:
    tokens, slots = holders.shape
    for token in range(tokens):
        for slot in range(slots):
            holder = holders[token, slot]
            out[token, slot] = _row(weights, holder, slots, np.int32(0))[slot * weights[2]] if holder >= 0 else 0


@kernel
def _spread(first: int, last: int, rows: Matrix, sources: np.ndarray, out: int, width: int, like: Any) -> None:
    for token in range(first, last):
        row = _row(rows, token, width, like)
        for source in sources[token]:
            if source >= 0:
                target = _row((out, width, 1), source, width, like)
                for column in range(width):
                    target[column] = row[np.uint64(column * rows[2])]
