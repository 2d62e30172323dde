"""Read the training's tensors without its noticing."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

from accuracy_kit.capture.tensors import has_elements, is_freed
from accuracy_kit_kernels.digest import Shard, summarize
from accuracy_kit_kernels.digest.keys import STATISTICS
from accuracy_kit_kernels.dispatch import is_wrapper

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def quietly(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Outside every mode, and unknown to autograd."""

    @functools.wraps(function)
    def quiet(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.set_grad_enabled(False):
            return function(*args, **kwargs)

    return quiet


def inner(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that holds a wrapper's elements, as a DTensor's local one does."""
    if not is_wrapper(type(tensor)) or not hasattr(tensor, "__tensor_flatten__"):
        return tensor
    return inner(getattr(tensor, tensor.__tensor_flatten__()[0][0]))


def is_readable(item: Any) -> bool:
    if not isinstance(item, torch.Tensor) or is_wrapper(type(item)) or not has_elements(item):
        return False
    return not item.is_quantized and not is_freed(item)


@quietly
def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def copy_if_readable(item: Any) -> Any:
    return copy_of(item) if is_readable(item) else item


@quietly
def are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    if (one.shape, one.dtype, one.device, one.layout) != (other.shape, other.dtype, other.device, other.layout):
        return False
    if one.layout != torch.strided:
        return torch.equal(one.to_dense(), other.to_dense())
    return torch.equal(*(item.view(torch.uint8) if item.element_size() == 1 else item for item in (one, other)))


@quietly
def sketch_of(piece: torch.Tensor | Shard) -> np.ndarray:
    """32 signed sums, which are linear in the tensor and add up over its shards. They are NaN unless it is finite."""
    if isinstance(piece, torch.Tensor):
        piece = piece.detach() if piece.layout == torch.strided else piece.detach().to_dense()
        piece = Shard.whole(torch.view_as_real(piece.resolve_conj()) if piece.is_complex() else piece)
    elif piece.local.layout != torch.strided:
        piece = piece._replace(local=piece.local.to_dense())
    statistics = summarize([piece], sketch=True).statistics
    assert statistics is not None
    numbers = statistics[0].cpu().numpy()
    return numbers[STATISTICS:] * (np.nan if numbers[STATISTICS - 1] else 1.0)


def leaves_behind(node: Any, most_nodes: float = math.inf) -> list[torch.Tensor]:
    """Those that autograd reaches from a node. There are none if it takes more than so many nodes."""
    nodes, seen = [node], {node}
    for known in nodes:
        new = {source for source, _ in known.next_functions if source is not None} - seen if known else set()
        seen |= new
        nodes += new
        if len(nodes) > most_nodes:
            return []
    return [known.variable for known in nodes if type(known).__name__ == "AccumulateGrad"]
