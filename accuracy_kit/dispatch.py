"""Step outside torch's dispatch modes."""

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


def is_faking() -> bool:
    """Whether operators now run on tensors that have only shapes."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
