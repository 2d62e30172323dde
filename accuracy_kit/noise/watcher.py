"""Round a training a little otherwise, for `calibrate`: move each value that a module with weights gives out.

The noise is a function of the value alone. So replicas stay equal, a checkpointed block is recomputed as it first ran,
and no generator is drawn from.
"""

import contextlib
import os
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from accuracy_kit.capture import dtensors
from accuracy_kit.capture.modules import has_weights
from accuracy_kit.launch.protocol import NOISE_VARIABLE
from accuracy_kit_kernels import splitmix
from accuracy_kit_kernels.dispatch import is_faking, unintercepted

# Half precision is rounded once, from wider sums. FP32 and FP64 also round each term of a sum.
_AMPLITUDES = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11, torch.float32: 2.0**-19, torch.float64: 2.0**-48}


def if_asked() -> contextlib.AbstractContextManager[None]:
    rerun = os.environ.get(NOISE_VARIABLE)
    return rounding_noise(int(rerun)) if rerun else contextlib.nullcontext()


@contextlib.contextmanager
def rounding_noise(rerun: int) -> Iterator[None]:
    """Reruns 2k and 2k + 1 get opposite noise, so one of them tips what is near a tie, as in a ReLU or a top-k."""
    with (
        torch.compiler.set_stance("force_eager"),
        nn.modules.module.register_module_forward_pre_hook(partial(_before, rerun)),
        nn.modules.module.register_module_forward_hook(partial(_after, rerun)),
    ):
        yield


def _before(rerun: int, module: nn.Module, args: tuple[Any, ...]) -> Any:
    """Data have passed no module, and the first one's sums would have no noise in their terms."""
    if args and not module._modules and has_weights(module) and not getattr(args[0], "requires_grad", True):
        return _moved(args[0], rerun), *args[1:]
    return None


def _after(rerun: int, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    if not has_weights(module):
        return None
    return tuple(_moved(item, rerun) for item in output) if type(output) is tuple else _moved(output, rerun)


def _moved(value: Any, rerun: int) -> Any:
    if not isinstance(value, torch.Tensor) or value.dtype not in _AMPLITUDES or is_faking():
        return value
    if dtensors.is_dtensor(value) and not any(placement.is_partial() for placement in value.placements):
        factors = _factors(dtensors.local_of(value), rerun)
        place: dict[str, Any] = {"shape": value.shape, "stride": value.stride(), "run_check": False}
        return (value * type(value).from_local(factors, value.device_mesh, value.placements, **place)).to(value.dtype)
    is_plain = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested
    return (value * _factors(value, rerun)).to(value.dtype) if is_plain else value


@unintercepted
def _factors(tensor: torch.Tensor, rerun: int) -> torch.Tensor:
    # Only the leading bits choose the noise, so that opposite reruns stay opposite from layer to layer.
    leading = tensor.detach().to(torch.bfloat16).view(torch.int16).int() & 0xFFFF
    return _table(rerun, tensor.dtype, tensor.device)[leading]


@cache
def _table(rerun: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    uniform = splitmix.outputs(rerun // 2, torch.arange(1 << 16, device="cpu")).double() * 2.0**-63
    return (1 + (-1) ** rerun * _AMPLITUDES[dtype] * uniform).to(device, torch.promote_types(dtype, torch.float32))
