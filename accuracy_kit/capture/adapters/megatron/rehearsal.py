"""A further forward and backward pass of a Megatron model, which reaches none of its buffers."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from accuracy_kit import patching

_HIDDEN_STATE = ("fp8", "fp4", "cpu_offloading", "delay_wgrad_compute", "defer_embedding_wgrad_compute")
"""Settings under which a pass leaves state behind that cannot be put back."""


def generators() -> Any:
    return getattr(sys.modules.get("megatron.core.tensor_parallel.random"), "_CUDA_RNG_STATE_TRACKER", None)


def obstacle(chunks: Iterable[Any], wrappers: Sequence[Any]) -> str | None:
    if any("FullySharded" in type(wrapper).__name__ for wrapper in wrappers):
        return "its own FSDP"
    return next((name for chunk in chunks for name in _HIDDEN_STATE if getattr(chunk.config, name, None)), None)


@contextmanager
def beside(wrappers: Sequence[nn.Module]) -> Iterator[None]:
    with ExitStack() as undo:
        # With `overlap_param_gather`, a pass would use up the gather that has to follow the update.
        for group in {id(item): item for wrapper in wrappers for item in _bucket_groups(wrapper)}.values():
            undo.enter_context(patching.replaced(group, "finish_param_sync", lambda *_, **__: None))
        # Fused kernels add a weight's gradient straight to its `main_grad`.
        weights: list[Any] = [item for wrapper in wrappers for item in wrapper.parameters()]
        weights = [item for item in weights if hasattr(item, "main_grad")]
        if weights:
            largest = max(item.main_grad.nbytes for item in weights)
            scratch = torch.zeros(largest, dtype=torch.uint8, device=weights[0].main_grad.device)
        for weight in weights:
            real = weight.main_grad
            stand_in = scratch[: real.nbytes].view(real.dtype).view(real.shape)
            undo.enter_context(patching.replaced(weight, "main_grad", stand_in))
        yield


def _bucket_groups(wrapper: Any) -> Iterable[Any]:
    return getattr(wrapper, "param_to_bucket_group", {}).values()


def situation(chunks: Iterable[nn.Module]) -> Callable[[], None]:
    """Its generators, and what the stage before has sent."""
    parts: list[Any] = [part for chunk in chunks for part in chunk._modules.values()]
    sent = [(part, _apart(part.input_tensor)) for part in parts if hasattr(part, "input_tensor")]
    tracker = generators()
    states = dict(tracker.get_states()) if tracker else {}
    bits = {name: state.get_state() for name, state in states.items() if isinstance(state, torch.Generator)}

    def put_back() -> None:
        for part, tensor in sent:
            part.input_tensor = _apart(tensor)
        for name, state in bits.items():
            states[name].set_state(state)
        if tracker:
            tracker.set_states(dict(states))

    return put_back


def _apart(tensor: Any) -> Any:
    return tensor.detach().requires_grad_(tensor.requires_grad) if isinstance(tensor, torch.Tensor) else tensor
