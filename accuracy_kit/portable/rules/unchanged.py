"""Operators that only move, make or compare values, which every device does alike."""

from functools import partial
from typing import Any

import torch

from accuracy_kit.portable.rules.registry import RULES, is_integral, operator_named, unsupported

VIEWS = """
    alias as_strided detach diagonal expand permute select.int slice.Tensor split.Tensor split_with_sizes squeeze
    squeeze.dim squeeze.dims t transpose.int unbind.int unfold unsqueeze view view.dtype _unsafe_view lift_fresh
    unsafe_split.Tensor view_as_complex view_as_real _conj
    as_strided_ squeeze_.dim t_ transpose_ unsqueeze_
"""
STORAGE = """
    resize_ set_.source_Storage set_.source_Storage_storage_offset set_.source_Tensor is_pinned is_same_size
    _pin_memory record_stream _local_scalar_dense _assert_async.msg
"""
COPIES = """
    diagonal_copy cat clone constant_pad_nd diag_embed embedding flip gather index.Tensor index_fill.int_Scalar
    index_select _pack_padded_sequence
    masked_fill.Scalar masked_fill.Tensor masked_scatter masked_scatter_backward masked_select nan_to_num repeat roll
    scatter.value diagonal_backward select_backward slice_backward stack threshold_backward tril triu where.self
"""
CONSTANTS = """
    empty.memory_format empty_like empty_strided eye eye.m fill_.Scalar fill_.Tensor full full_like new_empty
    new_empty_strided new_full new_ones new_zeros ones ones_like scalar_tensor zero_ zeros zeros_like
"""
EXACT = """
    neg ceil floor round trunc sign _is_all_true _is_any_true isinf isnan isneginf isposinf
    eq.Scalar eq.Tensor ne.Scalar ne.Tensor lt.Scalar lt.Tensor le.Scalar le.Tensor
    gt.Scalar gt.Tensor ge.Scalar ge.Tensor equal all all.dim all.dims any any.dim any.dims argmax argmin
    count_nonzero.dim_IntList nonzero isin.Tensor_Tensor searchsorted.Tensor bucketize.Tensor
    logical_and logical_not logical_or logical_xor bitwise_not bitwise_and.Scalar bitwise_and.Tensor
    bitwise_or.Scalar bitwise_or.Tensor bitwise_xor.Scalar bitwise_xor.Tensor __lshift__.Scalar __rshift__.Scalar
    repeat_interleave.Tensor
"""
ON_REALS = "abs reciprocal sgn"
ON_INTEGERS = """
    bincount div.Tensor_mode floor_divide fmod.Scalar remainder.Scalar remainder.Tensor prod _unique2
    unique_consecutive
"""

OPERATORS = list(map(operator_named, (VIEWS + STORAGE + COPIES + CONSTANTS + EXACT + ON_REALS).split()))
INTEGER_OPERATORS = list(map(operator_named, ON_INTEGERS.split()))
# Optimizers mark their steps for the profiler.
_MARKERS = [
    torch.ops.profiler._record_function_enter_new.default,
    torch.ops.profiler._record_function_exit._RecordFunction,
]


def _on_reals(operator: Any, x: torch.Tensor) -> torch.Tensor:
    if x.is_complex():
        raise unsupported(f"the operator {operator} on {x.dtype}")
    return operator(x)


def _on_integers(operator: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_integral(args) or (kwargs.get("dtype") or torch.int64).is_floating_point:
        raise unsupported(f"the operator {operator} on floats", "Use integers, register a rule with @portable.rule")
    return operator(*args, **kwargs)


RULES.update({operator: operator for operator in OPERATORS + _MARKERS})
RULES.update({operator: partial(_on_reals, operator) for operator in map(operator_named, ON_REALS.split())})
RULES.update({operator: partial(_on_integers, operator) for operator in INTEGER_OPERATORS})
