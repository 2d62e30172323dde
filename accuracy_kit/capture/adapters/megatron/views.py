"""Make a whole model's pieces with few calls into torch, since the GPU is idle while Megatron's optimizer steps."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from accuracy_kit.capture import dtensors
from accuracy_kit.capture.adapters.base import Piece
from accuracy_kit.capture.tensors import held_in
from accuracy_kit_kernels.digest import Shard


class Views:
    """Pieces are views, so they hold for as long as their tensors stay where they are."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[list[Any], list[Any]]] = {}

    def of(self, key: str, sources: Sequence[Any], pieces: Iterable[Any]) -> Iterator[Any]:
        """`pieces` is run only if one of the `sources` has moved."""
        places = list(map(_place_of, sources))
        if key not in self._kept or self._kept[key][0] != places:
            self._kept[key] = places, list(pieces)
        return iter(self._kept[key][1])

    def forget(self, key: str) -> None:
        """So that the memory can be freed."""
        self._kept.pop(key, None)


def _place_of(source: Any) -> Any:
    if type(source) in (torch.Tensor, torch.nn.Parameter):
        # Flattening a strided tensor copies it, and a copy would go stale.
        return source.data_ptr() if source.is_contiguous() else object()
    if dtensors.is_dtensor(source):
        return _place_of(dtensors.local_of(source))
    return None if source is None else object()


@torch.no_grad()
def cast(pieces: Sequence[Piece], dtypes: Mapping[str, torch.dtype]) -> list[Piece]:
    """The pieces rounded to the dtypes of their names, in one buffer for each dtype."""
    tensors = [held_in(piece) for _, piece in pieces]
    groups = defaultdict(list)
    for place, ((name, _), tensor) in enumerate(zip(pieces, tensors, strict=True)):
        if tensor.dtype != dtypes[name]:
            groups[dtypes[name], tensor.device].append(place)
    for (dtype, device), places in groups.items():
        mains = [tensors[place] for place in places]
        buffer = torch.empty(sum(map(torch.Tensor.numel, mains)), dtype=dtype, device=device)
        copies = list(torch._utils._unflatten_dense_tensors(buffer, mains))
        torch._foreach_copy_(copies, mains)
        for place, copy in zip(places, copies, strict=True):
            tensors[place] = copy
    return [
        (name, piece._replace(local=tensor) if isinstance(piece, Shard) else tensor)
        for (name, piece), tensor in zip(pieces, tensors, strict=True)
    ]
