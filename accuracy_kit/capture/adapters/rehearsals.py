"""A further forward and backward pass under DDP and FSDP2, of which their books show nothing afterwards."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import DistributedDataParallel

from accuracy_kit import patching
from accuracy_kit.capture import modules


@contextmanager
def in_torchs_wrappers(models: Mapping[str, nn.Module]) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(patching.wrapped(DistributedDataParallel, "_pre_forward", _only_move_inputs))
        undo.enter_context(patching.replaced(DistributedDataParallel, "_post_forward", lambda _, output: output))
        for model in map(modules.unwrapped, models.values()):
            for name in ("log", "log_dict") if hasattr(type(model), "log_dict") else ():  # Lightning's
                undo.enter_context(patching.replaced(model, name, lambda *_, **__: None))
        try:
            yield
        finally:
            for _, module in modules.modules_of(models):
                if hasattr(type(module), "_get_fsdp_state"):
                    _end_open_pass(module._get_fsdp_state())  # type: ignore[operator]


def _only_move_inputs(original: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """DDP would also broadcast buffers, rebuild its buckets and count an iteration."""
    if not wrapper.device_ids:
        return args, kwargs
    moved_args, moved_kwargs = _to_kwargs(args, kwargs, torch.device(wrapper.device_type, wrapper.device_ids[0]), False)
    return moved_args[0], moved_kwargs[0]


def _end_open_pass(state: Any) -> None:
    """Where the backward pass has not come to its end, FSDP2 would keep gathered weights beyond the update."""
    context = state._state_ctx
    is_open = context.iter_forward_root is not None or context.post_backward_final_callback_queued
    if state._is_root and (is_open or state._comm_ctx.post_forward_order):
        state._root_post_backward_final_callback()
