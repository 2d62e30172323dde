"""The norm of a rank's gradients, which is waited for as late as can be."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from accuracy_kit.capture.tensors import local_floats
from accuracy_kit_kernels.dispatch import unintercepted


class Norm:
    @unintercepted
    def __init__(self, parts: Sequence[torch.Tensor]) -> None:
        """They set out for the host at once, so what a GPU is given later keeps it busy during the wait."""
        self._parts = [part.detach().to("cpu", non_blocking=part.is_cuda, copy=True) for part in parts]
        self._arrivals = [torch.cuda.current_stream(part.device).record_event() for part in parts if part.is_cuda]

    @classmethod
    @unintercepted
    @torch.no_grad()
    def of(cls, tensors: Sequence[torch.Tensor]) -> "Norm":
        alike = defaultdict(list)
        for tensor in tensors:
            alike[tensor.device, tensor.dtype].append(tensor)
        wide = {dtype: torch.promote_types(dtype, torch.float32) for _, dtype in alike}
        norms = (torch._foreach_norm(own, 2, dtype=wide[dtype]) for (_, dtype), own in alike.items())
        return cls([torch.linalg.vector_norm(torch.stack(own)) for own in norms])

    @unintercepted
    def total(self) -> float:
        for arrival in self._arrivals:
            arrival.synchronize()
        values = [part.item() for part in self._parts]
        return math.nan if any(map(math.isnan, values)) else math.hypot(*values)


def values_of(gradient: torch.Tensor) -> torch.Tensor | None:
    if gradient.is_sparse:
        gradient = gradient._values()
    elif gradient.is_complex() and type(gradient) is torch.Tensor:
        gradient = torch.view_as_real(gradient.resolve_conj())
    local = local_floats(gradient)
    return local if local is not None and local.numel() and local.element_size() > 1 else None
