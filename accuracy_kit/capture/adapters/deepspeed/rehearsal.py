"""A further forward and backward pass that DeepSpeed's engine does not hear of."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accuracy_kit import patching


@contextmanager
def beside(engine: Any) -> Iterator[None]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        """The engine's own would have the backward pass begin a reduction."""
        with sys.modules["deepspeed.runtime.engine"].autocast_if_enabled(engine):
            return engine.module(*args, **kwargs)

    # ZeRO 3 keeps a stack of the modules that are running, which an error would leave uneven.
    running = sys.modules["deepspeed.runtime.zero.parameter_offload"].FWD_MODULE_STACK
    depth = len(running)
    with patching.replaced(engine, "forward", forward):
        try:
            yield
        finally:
            del running[depth:]
            if engine.zero_optimization_partition_weights():
                engine.optimizer._partition_all_parameters()  # or small ones would stay gathered beyond the update
