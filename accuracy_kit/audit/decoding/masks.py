"""The forms in which models take a mask."""

import math
from typing import Any, Literal, NamedTuple

import torch


class MaskForm(NamedTuple):
    axes: Literal["keys", "square", "rows", "heads"]
    """[batch, keys], [queries, keys], [batch, queries, keys] or [batch, 1, queries, keys]."""
    dtype: torch.dtype
    keep: float
    drop: float

    def built(self, is_real: torch.Tensor, start: int, end: int) -> torch.Tensor:
        """For the queries from `start` to `end`."""
        allowed = is_real
        if self.axes != "keys":
            keys = torch.arange(is_real.shape[1], device=is_real.device)
            queries = torch.arange(start, end, device=is_real.device)[:, None]
            # A padded query sees itself, since a softmax over nothing is NaN.
            allowed = (is_real[:, None] & (keys <= queries)) | (keys == queries)
            allowed = {"square": allowed[0], "rows": allowed, "heads": allowed[:, None]}[self.axes]
        return torch.where(allowed, self.keep, self.drop).to(self.dtype)


USUAL = (
    MaskForm("keys", torch.int64, 1, 0),
    MaskForm("keys", torch.bool, 1, 0),
    MaskForm("keys", torch.bool, 0, 1),
    MaskForm("keys", torch.float32, 0, -math.inf),
    MaskForm("heads", torch.bool, 1, 0),
    MaskForm("heads", torch.bool, 0, 1),
    MaskForm("heads", torch.float32, 0, -math.inf),
    MaskForm("rows", torch.bool, 1, 0),
    MaskForm("square", torch.bool, 1, 0),
    MaskForm("square", torch.float32, 0, -math.inf),
)


def form_of(name: str, mask: Any, shape: torch.Size) -> MaskForm | None:
    """That of the mask which the training gave for tokens of this shape."""
    if not isinstance(mask, torch.Tensor) or not 2 <= mask.ndim <= 4 or mask.shape[-1] != shape[1]:
        return None
    lowest = float(mask.min())
    is_square = mask.ndim == 2 and mask.shape[0] == shape[1]
    if mask.shape == shape and not (is_square and _is_triangular(mask)):
        if lowest < 0:
            return MaskForm("keys", mask.dtype, 0, lowest)
        if float(mask.max()) > 1:  # it numbers packed documents
            return MaskForm("keys", mask.dtype, 1, 0)
        # No row is all padding, and the longest usually has none.
        marks_padding = not mask.any(1).all() or (not mask.all(1).any() and _starts_unmarked(name, mask))
        return MaskForm("keys", mask.dtype, int(not marks_padding), int(marks_padding))
    if mask.shape[-2] != shape[1]:
        return None
    axes: Any = ("square", "rows", "heads")[mask.ndim - 2]
    if lowest < 0:
        return MaskForm(axes, mask.dtype, 0, lowest)
    hidden = int(mask[..., 0, -1].flatten()[0])  # the first token does not see the last
    return MaskForm(axes, mask.dtype, 1 - hidden, hidden)


def _is_triangular(mask: torch.Tensor) -> bool:
    above = torch.ones_like(mask, dtype=torch.bool).triu(1)
    return torch.equal(mask != mask[0, 0], above)


def _starts_unmarked(name: str, mask: torch.Tensor) -> bool:
    return "pad" in name and not mask[:, 0].any()
