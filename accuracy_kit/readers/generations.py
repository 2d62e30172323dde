"""Read the golden values of Megatron's inference tests: for each request, its tokens, text and log-probabilities."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from accuracy_kit import checkpoints, text
from accuracy_kit.records.schema import Record

_OUTPUTS = {"generated_tokens", "generated_text"}
# How fast the engine was and how it batched the requests, which differs between equal runs.
_NOT_RESULTS = {
    "latency",
    "ttft",
    "tpot",
    "throughput",
    "mem-max-allocated-bytes",
    "step_count",
    "cuda_graph_request_count_map",
    "lifetime_prefill_token_count",
    "async_sched_step_count",
    "async_sched_compaction_step_count",
}


def read(path: Path) -> Record | None:
    document = text.parse_json(path) if text.is_json(path) and text.contains(path, '"generated_t') else {}
    # The oldest layout has one request, whose fields stand at the top.
    if not any(isinstance(part, dict) and _OUTPUTS & part.keys() for part in (document, *document.values())):
        return None
    skipped: set[str] = set()
    entries = {
        name: _results(value, skipped) if isinstance(value, dict) else value
        for name, value in _results(document, skipped).items()
    }
    notes = [f"timing, memory and scheduling are not results: {', '.join(sorted(skipped))}"] if skipped else []
    description = "a file of golden values for inference"
    return checkpoints.tensor_record(
        path, entries, form="golden", description=description, notes=notes, needs_tensors=False
    )


def _results(fields: Mapping[str, Any], skipped: set[str]) -> dict[str, Any]:
    skipped |= fields.keys() & _NOT_RESULTS
    return {name: _as_array(value) for name, value in fields.items() if name not in skipped and value is not None}


def _as_array(value: Any) -> Any:
    """An array's report names the first token that differs. Uneven lists are compared item by item."""
    if not isinstance(value, list):
        return value
    try:
        array = np.array(value)
    except ValueError:
        return value
    return array if array.dtype.kind in "if" else value
