"""torchao's FP8 layer follows CUDA's autocast alone, so on a CPU it would round an FP32 input where a GPU has BF16."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from accuracy_kit import patching

MODULE = "torchao.float8.float8_linear"


def changes(module: Any) -> Iterator[ExitStack]:
    yield patching.wrapped(module.Float8Linear, "forward", _under_autocast)


def _under_autocast(original: Callable[..., Any], layer: Any, input: torch.Tensor) -> Any:
    device = input.device.type
    return original(layer, input.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else input)
