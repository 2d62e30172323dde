"""The reproducible norm of a user's tensors, and its use in place of torch's own."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist

from accuracy_kit.capture import dtensors, norm_probe
from accuracy_kit.capture.groups import sum_over
from accuracy_kit.capture.norm_probe import AllReduce
from accuracy_kit.errors import CapabilityError
from accuracy_kit_kernels.dispatch import is_in_memory, unintercepted
from accuracy_kit_kernels.sum_squares import DTYPES, root, sum_squares

Groups = tuple[dist.ProcessGroup, ...]


def reproducible_norm(
    tensors: torch.Tensor | Iterable[torch.Tensor], *, group: dist.ProcessGroup | None = None
) -> torch.Tensor:
    """The 2-norm as a 0-d FP32 tensor, with the same bits for any order, sharding or device.

    A plain tensor counts as whole, as under DDP. With DTensors, all ranks of their meshes must make
    the call. The ranks of `group` hold different tensors, as pipeline stages do, and get the norm of all.
    """
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    return unintercepted(root)(sum_of_squares(tensors, group, torch.device("cpu")))


def sum_of_squares(tensors: list[torch.Tensor], group: dist.ProcessGroup | None, device: torch.device) -> torch.Tensor:
    """In integers, which add exactly. `device` is where the sum of no tensors lies."""
    if wrong := set(map(attrgetter("dtype"), tensors)).difference(DTYPES):
        raise CapabilityError(
            f"the reproducible norm takes float32, bfloat16 and float16, not {wrong.pop()}. Cast the tensor."
        )
    forms = set(zip(map(type, tensors), map(attrgetter("layout", "device", "is_nested"), tensors), strict=True))
    if len(forms) == 1 and is_in_memory(tensors[0]) and tensors[0].layout == torch.strided:
        return _sum({((), tensors[0].device): tensors}, group)
    buckets: dict[tuple[Groups, torch.device], list[torch.Tensor]] = defaultdict(list)
    for tensor in tensors:
        groups: Groups = ()
        if dtensors.is_dtensor(tensor):
            if tensor.device_mesh.get_coordinate() is None:
                continue
            tensor = _without_partials(tensor)
            groups = dtensors.sharding_groups(tensor)
        local = local_values(tensor)
        buckets[groups, local.device].append(local.coalesce().values() if local.is_sparse else local)
    return _sum(buckets or {((), device): []}, group)


def local_values(tensor: torch.Tensor) -> torch.Tensor:
    local = dtensors.local_of(tensor) if dtensors.is_dtensor(tensor) else dtensors.awaited(tensor)
    if not is_in_memory(local) or local.layout not in (torch.strided, torch.sparse_coo):
        raise CapabilityError(
            f"this {local.layout} {type(local).__name__} on {local.device} does not hold its elements in plain memory, "
            "so it has no reproducible norm. Pass dense or COO tensors, or DTensors of them."
        )
    return local


@unintercepted
def _sum(
    buckets: dict[tuple[Groups, torch.device], list[torch.Tensor]], group: dist.ProcessGroup | None
) -> torch.Tensor:
    total = None
    for (groups, _), local in buckets.items():
        partial = sum_over(sum_squares(local), *groups)
        total = partial if total is None else total + partial.to(total.device)
    assert total is not None
    return total if group is None else sum_over(total, group)


def _without_partials(tensor: "dtensors.DTensor") -> "dtensors.DTensor":
    if not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    return tensor.redistribute(placements=[Replicate() if place.is_partial() else place for place in tensor.placements])


def exact_norm(tensors: Sequence[torch.Tensor], all_reduce: AllReduce) -> torch.Tensor:
    return root(all_reduce(sum_squares(tensors)))


@cache
@unintercepted
def own_failure() -> str | None:
    """A record claims a reproducible norm only on evidence, even for our own."""
    with torch.device("cpu"):
        return norm_probe.failure_of(exact_norm, torch.device("cpu"))


def require_finite(norm: torch.Tensor) -> None:
    if not math.isfinite(norm.item()):
        raise RuntimeError(
            f"the gradients' norm is non-finite ({norm.item()}), so they cannot be clipped. "
            "Pass error_if_nonfinite=False to scale them by it anyway."
        )


class Substitute:
    """Stands in for torch's `get_total_norm`, and recognises its result when that comes back to be clipped by."""

    _latest: torch.Tensor | None = None

    def total_norm(
        self,
        original: Callable[..., torch.Tensor],
        tensors: Any,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> torch.Tensor:
        if float(norm_type) != 2:
            return original(tensors, norm_type, error_if_nonfinite, foreach)
        norm = self.offer(reproducible_norm(tensors))
        if error_if_nonfinite:
            require_finite(norm)
        return norm

    def offer(self, norm: torch.Tensor) -> torch.Tensor:
        """An adapter has taken the reproducible norm in its framework's way, and is about to clip by it."""
        self._latest = norm.clone()
        return self._latest

    def gave(self, norm: torch.Tensor) -> bool:
        """A script may have gone on to sum it over pipeline stages, in floats and in place."""
        return norm is self._latest and not norm._version and own_failure() is None


substitute = Substitute()
