"""Arguments for every operator that is let through, as a function of two 12 x 12 tensors."""

import torch

from accuracy_kit.portable.rules import unchanged
from accuracy_kit.portable.rules.registry import operator_named
from cases import distinct, index, rows

CALLS = {
    """alias detach squeeze t lift_fresh t_ clone tril triu nan_to_num zero_ ones_like zeros_like abs neg reciprocal
    ceil floor round trunc sgn sign isinf isnan isneginf isposinf all any argmax argmin nonzero logical_not diagonal
    diag_embed diagonal_copy is_pinned""": lambda x, y: [x],
    "squeeze.dim squeeze_.dim unsqueeze unsqueeze_ unbind.int all.dim any.dim": lambda x, y: [x, 1],
    "squeeze.dims flip all.dims any.dims count_nonzero.dim_IntList": lambda x, y: [x, [0]],
    "split.Tensor unsafe_split.Tensor fill_.Scalar full_like": lambda x, y: [x, 5],
    "eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar ge.Scalar": lambda x, y: [x.round(), 1.0],
    """eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor equal is_same_size logical_and logical_or
    logical_xor isin.Tensor_Tensor set_.source_Tensor""": lambda x, y: [x.round(), y.round()],
    "view _unsafe_view resize_ new_zeros new_ones": lambda x, y: [x, [6, 24]],
    "select.int transpose.int transpose_": lambda x, y: [x, 0, 1],
    "as_strided as_strided_": lambda x, y: [x, [3, 4], [2, 5]],
    "expand repeat": lambda x, y: [x[:1], [3, 12]],
    "permute constant_pad_nd": lambda x, y: [x, [1, 0]],
    "slice.Tensor unfold": lambda x, y: [x, 1, 2, 5],
    "split_with_sizes": lambda x, y: [x, [5, 7]],
    "view.dtype": lambda x, y: [x, x.dtype],
    "set_.source_Storage": lambda x, y: [x, y.untyped_storage()],
    "set_.source_Storage_storage_offset": lambda x, y: [x, y.untyped_storage(), 3, [4], [2]],
    "_local_scalar_dense": lambda x, y: [x.nan_to_num(0, 0, 0)[0, 0]],
    "_assert_async.msg": lambda x, y: [x.new_ones(()), "never"],
    "cat stack": lambda x, y: [[x, y]],
    "_is_all_true _is_any_true": lambda x, y: [x > 0],
    "view_as_complex": lambda x, y: [x.double().view(-1, 2)],
    "view_as_real _conj": lambda x, y: [torch.view_as_complex(x.double().view(-1, 2))],
    "embedding": lambda x, y: [x, rows(x)],
    "gather": lambda x, y: [x, 1, index(x)],
    "index.Tensor": lambda x, y: [x, [rows(x)]],
    "index_select": lambda x, y: [x, 1, rows(x)],
    "index_fill.int_Scalar scatter.value": lambda x, y: [x[0], 0, distinct(x), 0.3],
    "masked_fill.Scalar": lambda x, y: [x, y > 0, 0.3],
    "masked_fill.Tensor": lambda x, y: [x, y > 0, y[0, 0]],
    "masked_scatter": lambda x, y: [x, y > 0, y],
    "masked_scatter_backward": lambda x, y: [x, y > 0, [12, 12]],
    "masked_select": lambda x, y: [x, y > 0],
    "roll": lambda x, y: [x, [2], [0]],
    "diagonal_backward": lambda x, y: [x[0], [12, 12], 0, 0, 1],
    "select_backward": lambda x, y: [x[0], [3, 12], 0, 1],
    "slice_backward": lambda x, y: [x[:2], [5, 12], 0, 1, 3, 1],
    "threshold_backward": lambda x, y: [x, y, 0],
    "where.self": lambda x, y: [x > 0, x, y],
    "fill_.Tensor": lambda x, y: [x, y[0, 0]],
    "new_full": lambda x, y: [x, [3], 0.3],
    "new_empty": lambda x, y: [x, [0]],
    "new_empty_strided": lambda x, y: [x, [0], [1]],
    "empty_like": lambda x, y: [x[:0]],
    "searchsorted.Tensor": lambda x, y: [torch.arange(-3, 3).to(x), y.nan_to_num(0)],
    "bucketize.Tensor": lambda x, y: [y.nan_to_num(0), torch.arange(-3, 3).to(x)],
    "bitwise_not repeat_interleave.Tensor bincount prod _unique2 unique_consecutive": lambda x, y: [rows(x)],
    """bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar __lshift__.Scalar __rshift__.Scalar fmod.Scalar
    remainder.Scalar""": lambda x, y: [rows(x) - 5, 3],
    """bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor floor_divide remainder.Tensor
    div.Tensor_mode""": lambda x, y: [rows(x) - 5, rows(x).flip(0) + 1],
    "_pack_padded_sequence": lambda x, y: [x.view(4, 3, 12), torch.tensor([4, 2, 1]), False],
    "cumprod": lambda x, y: [rows(x) + 1, 0],
}
FACTORIES = {
    "empty.memory_format": [[0]],
    "empty_strided": [[0], [1]],
    "eye": [3],
    "eye.m": [3, 4],
    "full": [[3], 0.3],
    "ones": [[3]],
    "zeros": [[3]],
    "scalar_tensor": [0.3],
}
NEED_A_GPU = {"_pin_memory": lambda x, y: [x.cpu()], "record_stream": lambda x, y: [x, torch.Stream(x.device)]}
OPTIONS = {"div.Tensor_mode": {"rounding_mode": "floor"}}


def _case(name, arguments):
    def call(x, y):
        options = {"dtype": x.dtype, "device": x.device} if name in FACTORIES else OPTIONS.get(name, {})
        result = operator_named(name)(*(FACTORIES.get(name) or arguments(x, y)), **options)
        results = [] if result is None else result if isinstance(result, list | tuple) else [result]
        flat = [torch.as_tensor(item).cpu().flatten() for item in results]
        flat = [item.resolve_conj().view(torch.float64) if item.is_complex() else item.double() for item in flat]
        return torch.cat([torch.zeros(0, dtype=torch.float64), *flat])

    return call


UNCHANGED = {name: _case(name, arguments) for names, arguments in CALLS.items() for name in names.split()}
UNCHANGED |= {name: _case(name, None) for name in FACTORIES}
ON_A_GPU = {name: _case(name, arguments) for name, arguments in NEED_A_GPU.items()}
LISTED = {*unchanged.OPERATORS, *unchanged.INTEGER_OPERATORS}
LISTED.add(operator_named("cumprod"))  # its rule lets integers through
