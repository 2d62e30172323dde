"""What the rules for collectives need to know of a process group, and the dispatcher does not tell them."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from accuracy_kit import patching
from accuracy_kit.errors import PortabilityError

# An older torch hides a collective's operation from Python, or gives FSDP2's operators other arguments.
OLDEST_FOR_RANKS = "2.11"
SUPPORTS_RANKS = torch.__version__ >= f"{OLDEST_FOR_RANKS}.0.dev0"  # it compares as a version, not as text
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


def require_support_for_ranks(what: str) -> None:
    if not SUPPORTS_RANKS:
        raise PortabilityError(
            f"portable numerics need torch {OLDEST_FOR_RANKS} or newer for {what}, and this is torch "
            f'{torch.__version__}. Upgrade torch, or set numerics = "native".'
        )


def changes() -> Iterator[ExitStack]:
    if not dist.is_available():
        return
    for name in _REDUCING_METHODS.split():
        if hasattr(dist.ProcessGroup, name):  # the names depend on torch's version
            yield patching.wrapped(dist.ProcessGroup, name, _noting_factor)
    yield patching.wrapped(dist.ProcessGroup, "_start_coalescing", functools.partial(_noting_batch, True))
    yield patching.wrapped(dist.ProcessGroup, "_end_coalescing", functools.partial(_noting_batch, False))
    yield patching.wrapped(dist.Work, "wait", _untimed_if_done)


def finished_work(results: list[torch.Tensor]) -> Any:
    """Make the `Work` that an operator returns. Whoever waits for it on another stream is ordered after this one."""
    devices = {result.device for result in results if not result.is_cpu}
    future: Any = torch.futures.Future(devices=list(devices))
    future.set_result(results)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def _noting_factor(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for argument in (*args, *kwargs.values()):
        operation: Any = getattr(argument, "reduceOp", argument)
        if type(operation) is dist.ReduceOp:
            state: Any = operation.__getstate__()
            call.factor = state[1]
    try:
        return method(*args, **kwargs)
    finally:
        call.factor = None


def _noting_batch(is_batched: bool, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call.is_batched = False
    result = method(*args, **kwargs)
    call.is_batched = is_batched
    return result


def _untimed_if_done(wait: Callable[..., bool], work: Any, /, *args: Any, **kwargs: Any) -> bool:
    """torch's `Work` around a future rejects a timeout, even when there is nothing left to wait for."""
    return wait(work) if (args or kwargs) and work.is_completed() else wait(work, *args, **kwargs)
