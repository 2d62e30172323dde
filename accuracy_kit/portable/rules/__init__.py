"""One portable rule for each torch operator, by family. Importing a family registers its rules."""

from accuracy_kit.portable.rules import (  # noqa: F401
    activations,
    arithmetic,
    channel_norms,
    collectives,
    convolutions,
    fsdp,
    indexing,
    interpolation,
    linear,
    losses,
    norms,
    ordering,
    pointwise,
    pooling,
    random,
    ranges,
    rearranging,
    reductions,
    running_product,
    scaling,
    softmax,
    unchanged,
    windows,
)
from accuracy_kit.portable.rules.registry import RULES

__all__ = ["RULES"]
