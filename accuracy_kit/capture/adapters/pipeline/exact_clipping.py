"""Put the reproducible norm in place of the one that a script adds up over the stages in floats."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from accuracy_kit.capture import dtensors, exact_norm, launcher
from accuracy_kit.capture.adapters.base import Events
from accuracy_kit_kernels.dispatch import unintercepted
from accuracy_kit_kernels.sum_squares import root

# A script's sum may pass through BF16.
_SAME_NORM = 0.01


class ExactClipping:
    """It counts the gradients that the script gave to `get_total_norm`, so a tied weight counts as it did there."""

    def __init__(self, events: Events, stages: Sequence[Any]) -> None:
        self._stages = stages
        self._counted: set[int] = set()
        self._latest: tuple[torch.Tensor, torch.Tensor] | None = None
        """The script's norm and ours. A script may clip by one norm in several calls."""
        events.wrap(torch.nn.utils, "get_total_norm", self._count)
        events.wrap(torch.nn.utils, "clip_grads_with_norm_", self._clip)

    def begin_step(self) -> None:
        self._counted, self._latest = set(), None

    def _gradients(self) -> dict[int, torch.Tensor]:
        parameters = (item for stage in self._stages for item in stage.submod.parameters())
        return {id(item.grad): item.grad for item in parameters if item.grad is not None}

    def _count(self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        self._counted |= self._gradients().keys() & set(map(id, tensors))
        return original(tensors, *args, **kwargs)

    def _clip(
        self, original: Callable[..., Any], parameters: Any, max_norm: float, total_norm: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if exact_norm.substitute.gave(total_norm):
            return original(parameters, max_norm, total_norm, *args, **kwargs)
        if self._latest is None or self._latest[0] is not total_norm:
            self._latest = total_norm, self._exact_for(total_norm)
        return original(parameters, max_norm, exact_norm.substitute.offer(self._latest[1]), *args, **kwargs)

    def _exact_for(self, theirs: torch.Tensor) -> torch.Tensor:
        gradients = [item for key, item in self._gradients().items() if key in self._counted or not self._counted]
        stage = self._stages[0]
        group = stage.group or torch.distributed.group.WORLD
        ours = unintercepted(root)(exact_norm.sum_of_squares(gradients, group, torch.device(stage.device)))
        expected, found = ours.item(), dtensors.local_or_itself(theirs).item()
        # Replacing another quantity would hide a fault of the script's.
        if math.isfinite(found) and not math.isclose(found, expected, rel_tol=_SAME_NORM):
            launcher.refuse_norm(
                f"the script clips by the norm {found:.7g}, but the gradients of all stages have the 2-norm "
                f'{expected:.7g}, so components.norm = "exact" cannot stand in for it. Correct the script\'s sum, '
                "or clip with accuracy_kit.clip_grad_norm_ and the pipeline's group."
            )
        return ours
