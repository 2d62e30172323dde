"""Apply one autocast policy. torch has one for each device: a softmax, say, is FP32 on CUDA and BF16 on the CPU."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from accuracy_kit.portable.rules import interpolation
from accuracy_kit.portable.rules.registry import operator_named

LOWERED = """
    linear matmul mm bmm mv addmm addmv baddbmm einsum linalg_vecdot linalg_multi_dot scaled_dot_product_attention
    prelu convolution conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input lstm.input lstm.data lstm_cell gru.input gru.data gru_cell
    rnn_tanh.input rnn_tanh.data rnn_tanh_cell rnn_relu.input rnn_relu.data rnn_relu_cell
"""
WIDENED = """
    exp expm1 log log2 log10 log1p erfinv reciprocal rsqrt pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor softplus
    softmax.int log_softmax.int logsumexp sum sum.dim_IntList cumsum linalg_vector_norm norm.Scalar norm.ScalarOpt_dim
    layer_norm native_layer_norm rms_norm cosine_similarity cross_entropy_loss nll_loss nll_loss2d mse_loss l1_loss
    smooth_l1_loss huber_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits group_norm cumprod
""" + " ".join(interpolation.METHODS)
PROMOTED = "addcdiv addcmul dot tensordot index_copy index_put scatter_add"

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(torch._C.DispatchKey.AutocastCUDA)


def kernels(device: str) -> Iterator[tuple[Any, Callable[..., Any]]]:
    """Yield the autocast kernels for "CPU" or "CUDA". Whatever else torch would cast there keeps its dtypes."""
    policies: dict[str, Callable[[list[torch.dtype]], torch.dtype]] = {
        LOWERED: lambda _: torch.get_autocast_dtype(device.lower()),
        WIDENED: lambda _: torch.float32,
        PROMOTED: lambda dtypes: functools.reduce(torch.promote_types, dtypes),
    }
    ours = {name: policy for names, policy in policies.items() for name in names.split()}
    for name, policy in ours.items():
        yield operator_named(name), functools.partial(_call, operator_named(name), policy, device.lower())
    for name in _cast_by_torch(device).difference(ours):
        yield operator_named(name), torch.library.fallthrough_kernel


@functools.cache
def _cast_by_torch(device: str) -> set[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{device}")
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def _call(operator: Any, policy: Callable[..., torch.dtype], device: str, *args: Any, **kwargs: Any) -> Any:
    """Each use of a weight casts it anew, so that its gradients add up in FP32."""

    def is_cast(item: Any) -> bool:
        is_here = isinstance(item, torch.Tensor) and item.device.type == device
        return is_here and item.is_floating_point() and item.dtype != torch.float64

    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        leaves = [leaf for item in args for leaf in (item if isinstance(item, list) else [item])]
        if dtypes := [leaf.dtype for leaf in leaves if is_cast(leaf)]:
            dtype = policy(dtypes)

            def cast(item: Any) -> Any:
                if isinstance(item, list):
                    return list(map(cast, item))
                return item.to(dtype) if is_cast(item) else item

            args = tuple(map(cast, args))
        return operator(*args, **kwargs)
