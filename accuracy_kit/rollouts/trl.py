"""Take from TRL's trainers what only they know: rewards, advantages, and the log-probabilities of a remote engine."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

import torch

from accuracy_kit import patching
from accuracy_kit.capture.shield import Shield
from accuracy_kit.rollouts import handed
from accuracy_kit.rollouts.calls import is_plain
from accuracy_kit.rollouts.mailbox import Outbox
from accuracy_kit_kernels.dispatch import unintercepted

_TRAINERS = {"trl.trainer.grpo_trainer": "GRPOTrainer", "trl.trainer.rloo_trainer": "RLOOTrainer"}


def follow(outbox: Outbox, shield: Shield, undo: ExitStack) -> None:
    def wrap(name: str, module: ModuleType) -> None:
        for method, take in (
            ("_calculate_rewards", _rewards),
            ("_generate_and_score_completions", _completions),
            ("compute_loss", _advantages),
        ):
            if hasattr(trainer := getattr(module, name, None), method):
                undo.enter_context(
                    patching.wrapped(trainer, method, partial(_after, partial(shield.run, take, outbox)))
                )

    for path, name in _TRAINERS.items():
        undo.enter_context(patching.once_imported(path, partial(wrap, name)))


def _after(take: Callable[..., None], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    take(result, [*args, *kwargs.values()])
    return result


@unintercepted
def _post_scores(outbox: Outbox, name: str, values: Any) -> None:
    if is_plain(values):
        outbox.post({"scores": {name: values.detach().double().reshape(-1).tolist()}})


def _rewards(outbox: Outbox, result: Any, _: list[Any]) -> None:
    _post_scores(outbox, "rewards", result)


def _advantages(outbox: Outbox, _: Any, arguments: list[Any]) -> None:
    """As the loss gets them, whatever a subclass has done to them."""
    for inputs in (item for item in arguments if isinstance(item, Mapping)):
        _post_scores(outbox, "advantages", inputs.get("advantages"))


@unintercepted
def _completions(outbox: Outbox, batch: Any, _: list[Any]) -> None:
    if isinstance(batch, Mapping) and isinstance(logprobs := batch.get("sampling_per_token_logps"), torch.Tensor):
        mask = batch["completion_mask"] * batch.get("tool_mask", 1)
        prompts = [ids[kept.bool()] for ids, kept in zip(batch["prompt_ids"], batch["prompt_mask"], strict=True)]
        outbox.post(handed.session_of(batch["completion_ids"], logprobs, mask, prompts))
