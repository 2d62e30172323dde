"""Under tensor-core numerics, have TRL's trainers score a token exactly as `generate` does.

TRL's fused head is a kernel of its own, with another formula. Its trainers also count positions from the padding, which
a rotary embedding tolerates only up to rounding.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from accuracy_kit import patching
from accuracy_kit.portable.rules.registry import Optional

_LOGITS_AT_ONCE = 1 << 27


def of_the_head(module: Any) -> Iterator[ExitStack]:
    if hasattr(module, "_ChunkedLogProbFunction"):
        yield patching.replaced(module, "_ChunkedLogProbFunction", _Head)
        # On a GPU it would take the ignored tokens out, and so give the gradient's sums other blocks.
        yield patching.replaced(module, "_use_triton", lambda _: False)


def of_a_trainer(name: str, module: Any) -> Iterator[ExitStack]:
    trainer = getattr(module, name)
    for method, wrapper in (
        ("_get_per_token_logps_and_entropies", _with_positions),
        ("_generate_single_turn", _autocast),
    ):
        if hasattr(trainer, method):
            yield patching.wrapped(trainer, method, wrapper)


def _autocast(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Accelerate gives autocast to the outermost `forward` alone, which a PEFT model's `generate` goes past."""
    with trainer.accelerator.autocast():
        return original(trainer, *args, **kwargs)


CHANGES: dict[str, Callable[[Any], Iterator[ExitStack]]] = {
    "trl.trainer.utils": of_the_head,
    "trl.trainer.grpo_trainer": partial(of_a_trainer, "GRPOTrainer"),
    "trl.trainer.rloo_trainer": partial(of_a_trainer, "RLOOTrainer"),
}


def _with_positions(original: Callable[..., Any], trainer: Any, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Other embeddings would change by more than rounding, which would hide a real fault."""
    config = getattr(trainer.model, "config", None)
    is_rotary = getattr(config, "rope_parameters", None) or getattr(config, "rope_theta", None)
    if not is_rotary or hasattr(config, "vision_config"):
        return original(trainer, model, *args, **kwargs)
    with model.register_forward_pre_hook(_add_positions, with_kwargs=True):
        return original(trainer, model, *args, **kwargs)


def _add_positions(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if "position_ids" in kwargs or (mask := kwargs.get("attention_mask")) is None:
        return None
    return args, kwargs | {"position_ids": (mask.long().cumsum(-1) - 1).clamp(min=0)}


class _Head:
    @staticmethod
    def apply(
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: Optional,
        targets: torch.Tensor,
        temperature: float,
        _chunk_size: int,
        cap: float | None = None,
        scale: float = 1.0,
        outputs: Collection[str] = (),
        support: Optional = None,
        scored: Optional = None,
    ) -> tuple[Optional, ...]:
        def score(rows: slice) -> tuple[Optional, ...]:
            logits = nn.functional.linear(hidden[rows], weight, bias)
            logits = logits if scale == 1 else logits * scale
            logits = logits if cap is None else (logits / cap).tanh() * cap
            some = (None if ids is None else ids[rows] for ids in (support, scored))
            return _statistics(logits.float() / temperature, targets[rows, None], outputs, *some)

        count = max(_LOGITS_AT_ONCE // len(weight), 1)
        if len(hidden) <= count:
            return score(slice(None))
        strips = (slice(start, start + count) for start in range(0, len(hidden), count))
        parts = [checkpoint(score, rows, use_reentrant=False) for rows in strips]
        return tuple(None if column[0] is None else torch.cat(column) for column in zip(*parts, strict=True))


def _statistics(
    logits: torch.Tensor, targets: torch.Tensor, outputs: Collection[str], support: Optional, scored: Optional
) -> tuple[Optional, ...]:
    logs = within = logits.log_softmax(-1)
    if support is not None:  # its padding is -1
        is_out = torch.ones(len(logits), logits.shape[1] + 1, dtype=torch.bool, device=logits.device)
        within = logits.masked_fill(is_out.scatter(1, support + 1, False)[:, 1:], -torch.inf).log_softmax(-1)
    return (
        within.gather(1, targets)[:, 0],
        -(logs.exp() * logs).sum(-1) if "entropy" in outputs else None,
        (2 * logs.detach()).logsumexp(-1) if "log_sum_sq_probs" in outputs else None,
        logits.detach().mean(-1) if "mean_logits" in outputs else None,
        logits.argmax(-1) == targets[:, 0] if "is_top1" in outputs else None,
        None if scored is None else within.gather(1, scored.clamp(min=0)).masked_fill(scored < 0, 0),
    )
