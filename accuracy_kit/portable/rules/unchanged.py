"""Operators that only move, make or compare values, which every device does alike."""

import torch

from accuracy_kit.portable.rules.registry import RULES, aten

VIEWS = """
    alias.default as_strided.default detach.default expand.default permute.default select.int slice.Tensor
    split.Tensor split_with_sizes.default squeeze.dim t.default transpose.int unbind.int unsqueeze.default
    view.default _unsafe_view.default lift_fresh.default
"""
COPIES = """
    cat.default clone.default flip.default gather.default index.Tensor index_select.default masked_fill.Scalar
    select_backward.default slice_backward.default stack.default tril.default triu.default where.self
    _local_scalar_dense.default
"""
CONSTANTS = """
    empty.memory_format empty_like.default fill_.Scalar full.default full_like.default new_zeros.default
    ones.default ones_like.default scalar_tensor.default zero_.default zeros.default zeros_like.default
"""
EXACT = """
    abs.default neg.default reciprocal.default bitwise_and.Tensor bitwise_not.default bitwise_or.Tensor
    eq.Scalar eq.Tensor ne.Scalar ne.Tensor lt.Scalar lt.Tensor le.Scalar le.Tensor
    gt.Scalar gt.Tensor ge.Scalar ge.Tensor
"""

OPERATORS = [
    getattr(getattr(aten, name), overload)
    for name, overload in (entry.split(".") for entry in (VIEWS + COPIES + CONSTANTS + EXACT).split())
]
# Optimizers mark their steps for the profiler.
_MARKERS = [
    torch.ops.profiler._record_function_enter_new.default,
    torch.ops.profiler._record_function_exit._RecordFunction,
]

RULES.update({operator: operator for operator in OPERATORS + _MARKERS})
