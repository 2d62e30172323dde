"""A further forward and backward pass that DeepSpeed's engine does not hear of."""

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from accuracy_kit import patching

_OF_THE_TRACE = ("__trace_mode", "_order", "__param_queue", "_fetched_for", "__step_id")


@contextmanager
def beside(engine: Any) -> Iterator[None]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        """The engine's own would have the backward pass begin a reduction."""
        with sys.modules["deepspeed.runtime.engine"].autocast_if_enabled(engine):
            return engine.module(*args, **kwargs)

    # ZeRO 3 keeps a stack of the modules that are running, which an error would leave uneven.
    running = sys.modules["deepspeed.runtime.zero.parameter_offload"].FWD_MODULE_STACK
    with ExitStack() as undo:
        undo.enter_context(patching.replaced(engine, "forward", forward))
        if engine.zero_optimization_partition_weights():
            coordinator = engine.optimizer.parameter_offload.get_param_coordinator()
            undo.callback(_put_back, coordinator, _trace_of(coordinator))
            undo.callback(_release_weights, engine, coordinator)
        undo.callback(running.__delitem__, slice(len(running), None))
        yield


def _release_weights(engine: Any, coordinator: Any) -> None:
    """Or small ones would stay gathered beyond the update."""
    coordinator._clean_inflight_param_registry()
    for weight in engine.module.parameters():
        if (status := getattr(weight, "ds_status", None)) and status.name == "INFLIGHT":  # its gather never began
            weight.ds_status = type(status).NOT_AVAILABLE
    engine.optimizer._partition_all_parameters()


def _trace_of(coordinator: Any) -> dict[str, Any]:
    """The order of the modules, by which it fetches ahead. It must stay the same on ranks that fail at other places."""
    trace = {name: copy.copy(item) for name, item in vars(coordinator).items() if name.endswith(_OF_THE_TRACE)}
    return trace | {name: copy.deepcopy(item) for name, item in trace.items() if name.endswith("module_fetched_for")}


def _put_back(coordinator: Any, trace: dict[str, Any]) -> None:
    coordinator._clear_trace_structures()
    vars(coordinator).update(trace)
