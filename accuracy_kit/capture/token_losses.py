"""Each token's share of a cross-entropy that was reduced."""

from typing import Any

import torch
from torch.nn import functional


def token_losses(result: torch.Tensor, arguments: dict[str, Any]) -> torch.Tensor:
    if result.ndim:
        return result
    node: Any = result.grad_fn
    # The log-probabilities are kept for the backward anyway, unless a hook such as checkpointing took them.
    is_kept = type(node).__name__ == "NllLossBackward0" and not torch._C._autograd._top_saved_tensors_default_hooks(
        True
    )
    with torch.no_grad():
        if is_kept:
            options = {"ignore_index": arguments.get("ignore_index", -100), "reduction": "none"}
            return functional.nll_loss(node._saved_self, node._saved_target, node._saved_weight, **options)
        unreduced: dict[str, Any] = {"size_average": None, "reduce": None, "reduction": "none"}
        return functional.cross_entropy(**arguments | unreduced)
