"""What the rules for collectives need to know of a process group, and the dispatcher does not tell them."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_REDUCING_METHODS = """
    allreduce allreduce_coalesced reduce reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced
    reduce_scatter_single reduce_scatter_single_coalesced
"""


class _Call(threading.local):
    factor: torch.Tensor | float | None = None
    """That of the pre-multiplied sum which is being called. The operator's own argument hides it from Python."""
    is_batched: bool = False
    """The back end now holds all collectives back, to start them together."""


call = _Call()


def install(replace: Callable[[Any, str, Any], None]) -> None:
    if not dist.is_available():
        return
    group: Any = dist.ProcessGroup
    for name in _REDUCING_METHODS.split():
        if hasattr(group, name):  # the names depend on torch's version
            replace(group, name, _noting_factor(getattr(group, name)))
    replace(group, "_start_coalescing", _noting_batch(group._start_coalescing, True))
    replace(group, "_end_coalescing", _noting_batch(group._end_coalescing, False))
    replace(dist.Work, "wait", _untimed_if_done(dist.Work.wait))


def finished_work(results: list[torch.Tensor]) -> Any:
    """Make the `Work` that an operator returns. Whoever waits for it on another stream is ordered after this one."""
    devices = {result.device for result in results if not result.is_cpu}
    future: Any = torch.futures.Future(devices=list(devices))
    future.set_result(results)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def _noting_factor(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def reduce(*args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            operation: Any = getattr(argument, "reduceOp", argument)
            if type(operation) is dist.ReduceOp:
                state: Any = operation.__getstate__()
                call.factor = state[1]
        try:
            return method(*args, **kwargs)
        finally:
            call.factor = None

    return reduce


def _noting_batch(method: Callable[..., Any], is_batched: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def switch(*args: Any, **kwargs: Any) -> Any:
        call.is_batched = False
        result = method(*args, **kwargs)
        call.is_batched = is_batched
        return result

    return switch


def _untimed_if_done(method: Callable[..., bool]) -> Callable[..., bool]:
    """torch's `Work` around a future rejects a timeout, even when there is nothing left to wait for."""

    @functools.wraps(method)
    def wait(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
        return method(work) if (args or kwargs) and work.is_completed() else method(work, *args, **kwargs)

    return wait
