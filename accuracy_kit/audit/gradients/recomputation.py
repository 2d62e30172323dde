"""What a checkpoint computes again must be what it computed first."""

from collections import defaultdict

import numpy as np
import torch

from accuracy_kit.audit.gradients.errors import size
from accuracy_kit.audit.precision import rounding_of
from accuracy_kit.audit.results import Fault, Outcome, judged
from accuracy_kit.audit.sites import ModuleCall
from accuracy_kit.audit.tape.copies import inner, is_readable, sketch_of
from accuracy_kit.audit.tape.entries import Mark
from accuracy_kit.audit.tracer import Observer
from accuracy_kit.reports.layout import count, share


class Recomputation(Observer):
    def __init__(self) -> None:
        self._first: dict[tuple[int, torch.Size], list[np.ndarray]] = defaultdict(list)
        """By module and shape. A module may be called several times, and a recomputation may be of any call."""
        self._dtypes: set[torch.dtype] = set()
        self._gaps: list[tuple[str, float]] = []

    def on_module(self, call: ModuleCall, tensor: torch.Tensor, is_exit: bool, mark: Mark | None) -> None:
        local = inner(tensor)
        if not is_exit or not is_readable(local):
            return
        key = id(call.module), local.shape
        if mark and mark.is_recomputed:
            self._first[key].append(sketch_of(local))
            self._dtypes.add(local.dtype)
        elif (
            mark is None
            and key in self._first
            and torch._C._current_graph_task_id() != -1
            and local.requires_grad | tensor.requires_grad
        ):
            again = sketch_of(local)
            self._gaps.append((call.name, min(size(again - first) / (size(first) or 1) for first in self._first[key])))

    def outcome(self, from_gradients: list[Fault], gradients: Outcome) -> Outcome:
        """A checkpoint stops as soon as it has what it needs, so its last module shows only in the gradients."""
        if not self._first and not from_gradients:
            return Outcome("recomputation", "inapplicable", "no module is recomputed in the backward pass")
        limit = max(4 * rounding_of(self._dtypes), 1e-3)
        faults = [
            Fault(
                "recompute-differs",
                f"the output of {name} is about {share(gap)} off the first pass's when it is recomputed",
                name,
            )
            for name, gap in self._gaps
            if gap > limit
        ]
        if not faults and not from_gradients and not self._gaps and gradients.result == "unable":
            return Outcome("recomputation", "unable", gradients.reason)
        tried = f"{count(len(self._gaps), 'recomputed output')}, and the gradients that come of them"
        return judged("recomputation", tried, limit, faults[:1] or from_gradients, [])
