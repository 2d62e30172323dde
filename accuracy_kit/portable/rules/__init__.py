"""One portable rule for each torch operator, by family. Importing a family registers its rules."""

from accuracy_kit.portable.rules import (  # noqa: F401
    activations,
    arithmetic,
    collectives,
    convolutions,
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
    scaling,
    unchanged,
    windows,
)
