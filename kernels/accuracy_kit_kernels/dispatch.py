"""Step outside torch's dispatch modes, and tell what takes part in them."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def unintercepted(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a function on torch's own operators, even under `portable()`. It answers for its own bits."""

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with torch._C._DisableTorchDispatch():
            return function(*args, **kwargs)

    return wrapper


def is_wrapper(kind: type[torch.Tensor]) -> bool:
    """Whether such tensors handle operators themselves, as DTensors do. They have no memory of their own to read."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_in_memory(tensor: torch.Tensor) -> bool:
    """Whether it holds its elements itself, densely or sparsely."""
    return not (is_wrapper(type(tensor)) or tensor.is_meta or tensor.is_nested)


def is_faking() -> bool:
    """Whether operators now run on tensors that have only shapes."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
