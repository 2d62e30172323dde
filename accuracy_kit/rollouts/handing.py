"""Take rollouts from an engine that cannot be observed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from accuracy_kit.capture import modules
from accuracy_kit.errors import UsageError
from accuracy_kit.rollouts import handed, lines, sampler
from accuracy_kit_kernels.dispatch import unintercepted


def rollout(
    tokens: Any,
    logprobs: Any,
    *,
    mask: Any = None,
    prompts: Any = None,
    weights: nn.Module | Mapping[str, torch.Tensor] | None = None,
    step: int | None = None,
    dtype: torch.dtype | None = None,
    rewards: Any = None,
    advantages: Any = None,
) -> None:
    """Hand in sampled tokens and their log-probabilities, before the trainer's forward pass on them.

    Both have one row for each completion: lists of any lengths, or arrays whose padding `mask` hides. Where a row
    has more tokens than log-probabilities, the first are its prompt. `weights` are the engine's, `step` is the step
    that it has its weights from, and `dtype` is what it computes in. It does nothing unless the process is recorded.
    """
    if (active := sampler.active) is None:
        return
    event = handed.session_of(tokens, logprobs, mask, prompts)
    event["scores"] = {
        name: np.concatenate(handed.rows_of(name, values)).tolist()
        for name, values in (("rewards", rewards), ("advantages", advantages))
        if values is not None
    }
    if step is not None and (not isinstance(step, int | np.integer) or step < 0):
        raise UsageError(f"rollout: step = {step!r:.40} is no count of steps. Give a whole number, from 0.")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise UsageError(f"rollout: dtype = {dtype!r:.40} is no float format. Give one such as torch.bfloat16.")
    if not isinstance(weights, nn.Module | Mapping | None):
        raise UsageError(f"rollout: weights is a {type(weights).__name__}. Give the engine's module or its state dict.")
    event |= {"step": None if step is None else int(step), "spacing": torch.finfo(dtype).eps if dtype else 0.0}
    active.shield.run(_post, active, event, weights)


@unintercepted
def _post(active: sampler.Sampler, event: dict[str, Any], weights: Any) -> None:
    if isinstance(weights, nn.Module):
        active.on_engine([weights])
    named = modules.parameters_of({"": weights}) if isinstance(weights, nn.Module) else weights or {}
    named = {str(name): item for name, item in named.items() if isinstance(item, torch.Tensor)}
    if edges := lines.edges_of(named.items()):
        event["weights"] = active.outbox.post_weights(edges)
    matrices = [item for item in named.values() if item.ndim > 1 and (item.is_floating_point() or item.itemsize == 1)]
    event["spacing"] = event["spacing"] or lines.spacing_of(item for item in matrices if item.dtype != torch.bool)
    active.outbox.post(event)
