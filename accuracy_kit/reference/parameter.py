"""A layer's handle on a weight that lives in a flat buffer."""

from dataclasses import dataclass, field

import torch

from accuracy_kit.parallel.gtp import Weight
from accuracy_kit.parallel.weight_group import WeightGroup


@dataclass(eq=False)
class Parameter:
    """A layer declares the first fields, and `parallelize` fills in the rest."""

    shape: tuple[int, ...]
    tp_dim: int | None = None
    over_gtp: bool = False
    centre: float = 0.0
    radius: float = 0.0
    """It starts uniform in `centre ± radius`."""

    weight: Weight = field(init=False)
    group: WeightGroup = field(init=False)
    peaks: torch.Tensor = field(init=False)
    """For each copy, the largest term of this step's gradient."""

    @property
    def value(self) -> torch.Tensor:
        """TP-local, with a leading dimension for the copies."""
        return self.group.values[self.weight]

    @property
    def gradient(self) -> torch.Tensor:
        return self.group.gradients[self.weight]
