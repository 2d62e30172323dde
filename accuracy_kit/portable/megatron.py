"""Megatron-Core gives its ranks random streams of their own by swapping the states of CUDA's generator.

Portable random numbers come from the CPU's generator, so all of TP's ranks would draw the same weights and dropout
masks. Here Megatron swaps the CPU's states. A lone rank is left as it is, since its baselines hold the one stream.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from accuracy_kit import patching
from accuracy_kit.portable.rules.registry import unsupported

MODULE = "megatron.core.tensor_parallel.random"


class _Overlaid:
    """A module, with some of its attributes changed for one importer."""

    def __init__(self, module: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def changes(module: Any) -> Iterator[ExitStack]:
    cuda = _Overlaid(
        torch.cuda,
        manual_seed=partial(_on_many_ranks, torch.default_generator.manual_seed, torch.cuda.manual_seed),
        get_rng_state=partial(_on_many_ranks, _get_state, torch.cuda.get_rng_state),
    )
    yield patching.replaced(module, "torch", _Overlaid(torch, cuda=cuda))
    yield patching.wrapped(module, "_get_cuda_rng_state", partial(_on_many_ranks, _get_state))
    yield patching.wrapped(module, "_set_cuda_rng_state", partial(_on_many_ranks, _set_state))
    logger = logging.getLogger(MODULE)
    yield patching.replaced(logger, "filters", [*logger.filters, _is_news])


def _on_many_ranks(ours: Callable[..., Any], theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    has_many = dist.is_initialized() and dist.get_world_size() > 1
    return (ours if has_many else theirs)(*args, **kwargs)


def _get_state(*_: Any, graph_safe: bool = False, **__: Any) -> torch.Tensor:
    if graph_safe:
        raise unsupported("Megatron's random state for CUDA graphs", "Turn CUDA graphs off")
    return torch.get_rng_state()


def _set_state(state: torch.Tensor, *_: Any, **__: Any) -> None:
    torch.set_rng_state(state)


def _is_news(record: logging.LogRecord) -> bool:
    """Megatron would warn of every dropout."""
    return "CPU RNG state changed" not in record.getMessage()
