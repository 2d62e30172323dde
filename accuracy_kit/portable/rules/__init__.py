"""One portable rule for each torch operator, by family. Importing a family registers its rules."""

from accuracy_kit.portable.rules import (  # noqa: F401
    activations,
    arithmetic,
    collectives,
    indexing,
    linear,
    losses,
    norms,
    ordering,
    pointwise,
    random,
    ranges,
    reductions,
    scaling,
    softmax,
    unchanged,
)
from accuracy_kit.portable.rules.registry import RULES

__all__ = ["RULES"]
