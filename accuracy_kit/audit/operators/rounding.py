"""What rounding may do to a call, as random moves of its inputs and of each step of its formula."""

import math
import random
from collections.abc import Iterable

import torch

from accuracy_kit.audit.operators.calls import Call
from accuracy_kit.audit.precision import rounding_of

_FEWEST_ROUNDINGS, _MOST_ROUNDINGS = 8, 1024
_TF32, _BF16 = 2.0**-10, 2.0**-7
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "_addmm_activation", "_grouped_mm", "_trilinear")


class Rounding:
    def __init__(self, call: Call, outputs: Iterable[torch.Tensor]) -> None:
        tensors = [*call.tensors, *outputs]
        dtypes = {item.dtype.to_real() for item in tensors if item.is_floating_point() or item.is_complex()}
        accumulator = torch.finfo(torch.float64 if dtypes == {torch.float64} else torch.float32)
        # The roundings of a sum add up as a random walk. It has no more terms than the largest tensor has elements.
        terms = 1 if call.is_pointwise else max(item.numel() for item in tensors)
        self._accumulated = accumulator.eps * min(max(math.sqrt(terms), _FEWEST_ROUNDINGS), _MOST_ROUNDINGS)
        self._accumulated = max(self._accumulated, _shortcut(call) if torch.float32 in dtypes else 0)
        # FP8 is exact as an input, but its products are summed in few bits.
        stored = _BF16 if call.name == "_scaled_mm" else rounding_of(item for item in dtypes if item.itemsize > 1) / 2
        self.step = max(self._accumulated, stored)
        """A kernel may keep what it computes on the way in its narrowest dtype."""
        self.is_coarse = self.step >= _TF32 / 2
        self._least = max(least_of(torch.float16) * (torch.float16 in dtypes), accumulator.tiny)
        self._keeps_inputs = "softmax" in call.name  # moving a large score would excuse anything
        self._adds_one = "grid_sampler" in call.name  # to its coordinates, before it scales them
        self._numbers = random.Random(0)
        self._generators: dict[torch.device, torch.Generator] = {}

    def of_input(self, wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Moving the terms of a sum stands for rounding its partial sums, as a split reduction does."""
        is_narrow = dtype.itemsize <= 2 and not self._keeps_inputs
        moved = self._moved(wide, self.step if is_narrow else self._accumulated)
        if self._adds_one and wide.is_floating_point():
            return self._moved(wide + 1, self.step) - 1 + (moved - wide)
        # A probability stays one, since some kernels assert that.
        return torch.where(wide.abs() <= 1, moved.clamp(-1, 1), moved) if wide.is_floating_point() else moved

    def of_number(self, number: float) -> float:
        return number * (1 + self._numbers.uniform(-1, 1) * torch.finfo(torch.float32).eps)

    def of_step(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._moved(tensor, self.step)

    def _moved(self, tensor: torch.Tensor, by: float) -> torch.Tensor:
        if tensor.is_complex():
            return torch.view_as_complex(self._moved(torch.view_as_real(tensor.resolve_conj()), by).contiguous())
        if not tensor.is_floating_point() or tensor.element_size() < 4:
            return tensor
        if tensor.device not in self._generators:
            self._generators[tensor.device] = torch.Generator(tensor.device).manual_seed(0)
        draw = torch.empty_like(tensor).uniform_(-1, 1, generator=self._generators[tensor.device])
        size = tensor.abs()
        return draw.mul_(size.mul(by).clamp_min_(self._least).clamp_max_(size).nan_to_num_(0, 0, 0)).add_(tensor)


def least_of(dtype: torch.dtype) -> float:
    """Below it a result may be zero. Kernels may flush the subnormals of the dtypes that have a wide range."""
    facts = torch.finfo(dtype)
    return facts.tiny if facts.tiny < 1e-30 else facts.tiny * facts.eps


def _shortcut(call: Call) -> float:
    """The spacing of the narrower float in which the script lets FP32 be multiplied."""
    work = "conv" if "conv" in call.name else "rnn" if "rnn" in call.name else "matmul"
    is_custom = call.func.namespace != "aten"
    if work == "matmul" and not (
        is_custom or call.name in _PRODUCTS or "attention" in call.name or "dist" in call.name
    ):
        return 0.0
    is_cuda, backends = any(item.is_cuda for item in call.tensors), torch.backends
    if is_custom and is_cuda:  # Triton's products take TF32 unasked
        return _TF32
    if not hasattr(backends, "fp32_precision"):  # before torch 2.9
        if is_cuda:
            return _TF32 * (backends.cudnn.allow_tf32 * (work != "matmul") or backends.cuda.matmul.allow_tf32)
        return _BF16 * (torch.get_float32_matmul_precision() == "medium")
    owners = (
        [backends.cuda.matmul, getattr(backends.cudnn, work, None)] if is_cuda else [getattr(backends.mkldnn, work)]
    )
    return max({"tf32": _TF32, "bf16": _BF16}.get(getattr(owner, "fp32_precision", ""), 0.0) for owner in owners)
