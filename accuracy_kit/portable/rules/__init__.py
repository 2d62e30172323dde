"""One portable rule for each torch operator, by family. Importing a family registers its rules."""

from accuracy_kit.portable.rules import arithmetic, indexing, linear, pointwise, reductions, softmax, unchanged
from accuracy_kit.portable.rules.registry import RULES

__all__ = ["RULES", "arithmetic", "indexing", "linear", "pointwise", "reductions", "softmax", "unchanged"]
