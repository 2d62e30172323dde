"""Know a weight by its content, whatever its name, and however it is cut, fused or transposed.

A line is the first eight elements of a row or a column, or any eight neighbours in a vector. A fixed sum turns it into
one number, which is the same on any device and, being linear, also shows what was added to the weight.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from accuracy_kit.capture import dtensors
from accuracy_kit.capture.tensors import local_floats

WIDTH = 8
# Products with these are exact in FP64, so a fused multiply-add changes nothing.
_FACTORS = np.array([914_237, -671_299, 829_133, 553_877, -987_391, 743_513, -611_953, 876_619]) / 2**20


class Edges(NamedTuple):
    """All lines of an engine's weights."""

    names: np.ndarray
    counts: np.ndarray
    """For each weight, how many rows and how many columns it has among the sums."""
    sums: np.ndarray


def sides_of(weight: torch.Tensor) -> list[torch.Tensor]:
    """The lines of its rows and of its columns. The last dimension runs along a line."""
    if weight.ndim < 2:
        flat = weight.reshape(-1)
        return [_padded(flat).unfold(0, WIDTH, 1), flat.new_zeros(0, WIDTH)]
    is_stack = weight.ndim == 3 and weight.shape[-1] >= WIDTH  # of experts
    matrix = weight if weight.ndim == 2 or is_stack else weight.flatten(1)
    return [_padded(side[..., :WIDTH]).reshape(-1, WIDTH) for side in (matrix, matrix.mT)]


def _padded(lines: torch.Tensor) -> torch.Tensor:
    lacking = WIDTH - lines.shape[-1]
    return torch.nn.functional.pad(lines, (0, lacking)) if lacking > 0 else lines


def gathered(lines: Sequence[torch.Tensor]) -> torch.Tensor:
    device = lines[0].device
    return torch.cat([item if item.device == device else item.to(device) for item in lines]).float()


def sums_of(lines: torch.Tensor) -> np.ndarray:
    total = torch.zeros(len(lines), dtype=torch.float64, device=lines.device)
    for column, factor in zip(lines.unbind(1), _FACTORS.tolist(), strict=True):
        total += column.double() * factor
    return total.cpu().numpy()


def readable(tensor: Any) -> torch.Tensor | None:
    local = local_floats(tensor)
    return local.detach() if local is not None and local.numel() and local.dtype.itemsize > 1 else None


def edges_of(weights: Iterable[tuple[str, Any]]) -> Edges | None:
    found = {name: sides_of(local) for name, item in weights if (local := readable(item)) is not None}
    if not found:
        return None
    counts = np.array([[len(side) for side in sides] for sides in found.values()])
    return Edges(np.array(list(found)), counts, sums_of(gathered([side for own in found.values() for side in own])))


def spacing_of(tensors: Iterable[Any]) -> float:
    """At 1, of the narrowest format among them. Integer weights count as having four bits."""
    forms = {(local.dtype, local.is_cuda) for local in map(dtensors.local_or_itself, tensors)}
    spacings = [torch.finfo(dtype).eps if dtype.is_floating_point else 2.0**-3 for dtype, _ in forms]
    if (torch.float32, True) in forms and _multiplies_in_tf32():
        spacings.append(2.0**-10)
    return max(spacings, default=0.0)


def _multiplies_in_tf32() -> bool:
    """torch has two sets of switches, and refuses to read the older if the newer was used."""
    try:
        return bool(torch.backends.cuda.matmul.allow_tf32)
    except RuntimeError:
        return True
