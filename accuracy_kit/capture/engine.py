"""Hear of every backward pass, however it is started."""

from collections.abc import Callable
from typing import Any

import torch


class Engine:
    """Stands in for autograd's engine, which Megatron calls directly."""

    _ARGUMENTS = ("tensors", "grad_tensors", "keep_graph", "create_graph", "inputs")

    def __init__(self, around: Callable[[dict[str, Any], Callable[..., Any]], Any]) -> None:
        """`around` gets the arguments by name, and what runs the pass. It may give that other ones."""
        self._engine, self._around = torch.autograd.Variable._execution_engine, around

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        request = dict(zip(self._ARGUMENTS, args, strict=False)) | kwargs
        return self._around(request, lambda **changes: self._engine.run_backward(**request | changes))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)
