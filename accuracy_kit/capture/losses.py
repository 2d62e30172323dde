"""Read a training's losses, with torch's own operators alone: a function of the script's must never run twice."""

import sys
from typing import Any

import torch
from torch import nn

from accuracy_kit.capture import dtensors
from accuracy_kit_kernels.dispatch import unintercepted

OWN_CROSS_ENTROPY = (
    "the loss comes from a cross-entropy of the script's own, such as Liger's, which gives no loss for each token. "
    'Pass them to Recorder.record_loss, or accept it with allow_unseen = ["token_loss"]'
)
_NO_REDUCTION = 0
_MOST_NODES = 8


def of_tokens(result: torch.Tensor, arguments: dict[str, Any]) -> torch.Tensor:
    """Each token's share of torch's cross-entropy, which may have been reduced."""
    if result.ndim:
        return result
    node: Any = result.grad_fn
    ignored, aten = arguments.get("ignore_index", -100), torch.ops.aten
    # The log-probabilities are kept for the backward anyway, unless a hook such as checkpointing took them.
    has_hook = torch._C._autograd._top_saved_tensors_default_hooks(True)
    with torch.no_grad():
        if type(node).__name__ == "NllLossBackward0" and not has_hook:
            return aten.nll_loss_nd(node._saved_self, node._saved_target, node._saved_weight, _NO_REDUCTION, ignored)
        operands = (arguments["input"], arguments["target"], arguments.get("weight"))
        return aten.cross_entropy_loss(*operands, _NO_REDUCTION, ignored, arguments.get("label_smoothing", 0.0))


def is_from_another_cross_entropy(loss: torch.Tensor) -> bool:
    """Whether torch's has been replaced, or the loss comes straight from a custom function that is named like it."""
    if getattr(nn.functional.cross_entropy, "__globals__", None) is not vars(nn.functional):
        return True
    nodes: list[Any] = [loss.grad_fn]
    for node in nodes:
        if "crossentropy" in type(node).__name__.lower().replace("_", ""):
            return True
        if node is not None and len(nodes) < _MOST_NODES:
            nodes += [source for source, _ in node.next_functions]
    return False


def can_be_hooked() -> bool:
    """Compiled autograd would trace a hook on a loss's graph, and cut its own graph there."""
    return not getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)


@unintercepted
def unscaled(loss: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    if scale is None or dtensors.is_dtensor(loss):
        return loss
    return loss.to(torch.promote_types(loss.dtype, torch.float32)) / scale.to(loss.device, non_blocking=True)
