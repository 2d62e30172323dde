"""The combine in Numba: each source row is read once, into an accumulator that stays in cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from accuracy_kit_kernels import numba_tools as tools
from accuracy_kit_kernels.numba_tools import LIKE, helper, kernel, narrow, slice_at, widen

Matrix = tuple[int, int, int]
"""An address, and the strides of rows and columns in elements."""

_ABSENT = (0, 0, 0)


def combine(rows: torch.Tensor, sources: torch.Tensor, biases: Sequence[torch.Tensor]) -> torch.Tensor:
    out = rows.new_empty(len(sources), rows.shape[1])
    first_bias, second_bias, *_ = (*map(_matrix, biases), _ABSENT, _ABSENT)
    arguments = (
        _matrix(rows),
        _indices(sources),
        first_bias,
        second_bias,
        out.data_ptr(),
        out.shape[1],
        LIKE[rows.dtype],
    )
    tools.in_parallel(_combine, len(out), out.numel() * sources.shape[1], *arguments)
    return out


def select_weights(weights: torch.Tensor, holders: torch.Tensor) -> torch.Tensor:
    out = weights.new_empty(holders.shape)
    _select(_matrix(weights), _indices(holders), out.view(torch.int32).numpy())
    return out


def spread(rows: torch.Tensor, sources: torch.Tensor, count: int) -> torch.Tensor:
    out = rows.new_empty(count, rows.shape[1])
    arguments = (_matrix(rows), _indices(sources), out.data_ptr(), out.shape[1], LIKE[rows.dtype])
    tools.in_parallel(_spread, len(rows), out.numel(), *arguments)
    return out


def _matrix(tensor: torch.Tensor) -> Matrix:
    return tensor.data_ptr(), tensor.stride(0), tensor.stride(1)


def _indices(tensor: torch.Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy())


@kernel
def _combine(first: int, last: int, *arguments: Any) -> None:
    rows, sources, first_bias, second_bias, out, width, like = arguments
    total = np.empty(width, np.float32)
    for token in range(first, last):
        total[:] = 0
        for bias in (first_bias, second_bias):
            if bias[0]:
                _add(total, _row(bias, token, width, like), bias[2])
        for source in sources[token]:
            if source >= 0:
                _add(total, _row(rows, source, width, like), rows[2])
        target = _row((out, width, 1), token, width, like)
        for column in range(width):
            target[column] = narrow(total[column], like)


@helper
def _row(matrix: Matrix, row: int, width: int, like: Any) -> np.ndarray:
    address, row_stride, column_stride = matrix
    return slice_at(address, row * row_stride, width * max(column_stride, 1), like)


@helper
def _add(total: np.ndarray, row: np.ndarray, stride: int) -> None:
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
