"""Measure how far rounding can part two passes of a model, in the widest format that it runs in."""

from typing import Any, NamedTuple

import torch
from torch import nn

from accuracy_kit.audit.decoding.driver import CallError, Driver, Text, gaps, largest
from accuracy_kit.audit.precision import is_float, rounding_of

_MARGINS = {torch.float64: 64, torch.float32: 512}
"""Over the effect of one rounding. FP64 is allowed FP32's, since a custom kernel may compute in that anyway."""
_HALF_MARGIN, _USELESS = 8, 0.5


class Rounding(NamedTuple):
    tolerance: float
    quick: torch.dtype | None
    """The cheapest widening that keeps well within the tolerance."""
    widest: torch.dtype | None
    """A gap counts only if it remains in this one."""
    trouble: str | None
    """Why no gap could be told from rounding."""


def measure(driver: Driver, text: Text) -> Rounding:
    outputs = {}
    for dtype in (None, torch.float32, torch.float64):
        driver.dtype = dtype
        try:
            outputs[driver.dtype] = driver.whole(text)
        except (CallError, MemoryError):
            if driver.dtype is None:
                raise
    widest = driver.dtype = list(outputs)[-1]
    own = [outputs[None].dtype, *(item.dtype for item in driver.subject.module.parameters())]
    spacing = max(rounding_of([widest] if widest else own), rounding_of([torch.float32]))
    margin = _MARGINS[widest or torch.float32] if spacing < 1e-6 else _HALF_MARGIN
    # A router may tip for a few tokens.
    tolerance = margin * max(largest(gaps(_nudged(driver, text, spacing), outputs[widest]).median()), spacing)
    generator_state = torch.get_rng_state if text.tokens.is_cpu else torch.cuda.get_rng_state
    before = generator_state()
    again = largest(gaps(driver.whole(text), outputs[widest]).max())
    drew = not torch.equal(before, generator_state())
    trouble = None
    if largest(outputs[widest].isnan().any()):
        trouble = f"the full pass of {driver.subject.name} gives NaN in evaluation mode"
    elif largest(drew and again > margin * spacing):
        trouble = (
            f"{driver.subject.name} draws random numbers in evaluation mode, so that two full passes differ by "
            f"{again:.2g}. Look for dropout that ignores `self.training`"
        )
    elif tolerance > _USELESS:
        trouble = f"rounding alone could move the outputs of {driver.subject.name} by {tolerance:.0%}"
    close = [dtype for dtype, own in outputs.items() if largest(gaps(own, outputs[widest]).max()) <= tolerance / 4]
    return Rounding(tolerance, close[0] if close else widest, widest, trouble)


def _nudged(driver: Driver, text: Text, spacing: float) -> torch.Tensor:
    """With the embeddings off by one rounding."""

    def nudge(module: nn.Module, arguments: Any, output: Any) -> Any:
        if type(output) is not torch.Tensor or not is_float(output):
            return None
        signs = torch.arange(output.numel(), device=output.device).reshape(output.shape) % 3 - 1
        return output + output * signs * spacing

    tables = [part for part in driver.subject.module.modules() if hasattr(part, "num_embeddings")]
    hooks = [table.register_forward_hook(nudge) for table in tables]
    try:
        return driver.whole(text)
    finally:
        for hook in hooks:
            hook.remove()
