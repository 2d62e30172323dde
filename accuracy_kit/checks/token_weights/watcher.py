"""Measure each token's weight in the loss: the gradient that arrives at its term in the real backward pass."""

import bisect
import linecache
import math
import sys
import traceback
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from accuracy_kit.capture import graphs, losses
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.tensors import tensors_in
from accuracy_kit.checks.base import is_sampled
from accuracy_kit.checks.token_weights.terms import Term, is_reduced_within, terms_of
from accuracy_kit_kernels.dispatch import unintercepted


class _MicroBatch(NamedTuple):
    start: int
    """Autograd numbers its nodes, and those from this number on belong to it."""
    site: int
    terms: dict[tuple[int, int], dict[str, Any]]


class Weights(Listener):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._hooks = ExitStack()
        self._step = recording.steps
        self._is_on = True
        self._begin_window()

    def _begin_window(self) -> None:
        self.close()
        self._batches: list[_MicroBatch] = []
        self._hears_forwards = False
        self._after_backward = 0

    def close(self) -> None:
        self._hooks.close()

    def on_replay(self) -> None:
        self._is_on = False

    def on_inputs(self, inputs: Mapping[str, Any]) -> None:
        # A head that is called on hidden states goes on with their micro-batch.
        if self._is_on and not any(tensor.requires_grad for _, tensor in tensors_in("", inputs)):
            self._hears_forwards = True
            self._begin_batch(torch.autograd._get_sequence_nr())

    def _begin_batch(self, start: int) -> None:
        self._batches.append(_MicroBatch(start, 0 if self.recording.adapter.accumulates_gradients else _site(), {}))

    def on_token_losses(self, values: torch.Tensor) -> None:
        if self._is_on and "backward" not in self.recording.adapter.torch_calls and values.grad_fn is not None:
            self._follow(Term(values.grad_fn, output=values.output_nr), None)

    def on_backward(self, roots: Sequence[torch.Tensor]) -> None:
        if self._is_on and (roots := [root for root in roots if root.numel() == 1]):
            if not self._hears_forwards:
                self._begin_batch(self._after_backward)
                self._after_backward = torch.autograd._get_sequence_nr()
            for term in terms_of(roots):
                self._follow(term, roots[0].detach())

    def after_backward(self) -> None:
        self.close()

    def _follow(self, term: Term, loss: torch.Tensor | None) -> None:
        place = bisect.bisect(self._batches, term.node._sequence_nr(), key=lambda batch: batch.start)
        if not place or not losses.can_be_hooked():
            return
        # The hook must not hold its own node, or the graph would never be freed.
        facts = {"kind": type(term.node).__name__, "is_by_sequence": term.is_by_sequence}
        keep = partial(self._keep, self._batches[place - 1], term.node._sequence_nr(), facts)
        if loss is not None and is_reduced_within(term):
            hook = term.node.register_hook(self.guarded(partial(_weigh_call, keep, loss)))
        else:
            hook = term.node.register_prehook(self.guarded(partial(_weigh_tokens, keep, term.classes, term.output)))
        self._hooks.enter_context(hook)

    def _keep(self, batch: _MicroBatch, node: int, facts: dict[str, Any], measured: dict[str, Any]) -> None:
        batch.terms[node, len(batch.terms)] = facts | measured

    def before_update(self, optimizer: Optimizer) -> None:
        scored = [batch for batch in self._batches if batch.terms]
        if self._is_on and scored:
            window = [[batch.site, [batch.terms[key] for key in sorted(batch.terms)]] for batch in scored]
            self.recording.add_evidence("token weights", window)
        self._begin_window()

    def after_update(self) -> None:
        if self.recording.steps != self._step:
            self._step = self.recording.steps
            self._is_on = is_sampled(self._step - self.recording.first_step)
            self._begin_window()


def _is_readable(*tensors: Any) -> bool:
    is_plain = all(type(item) is torch.Tensor and item.layout == torch.strided for item in tensors)
    return is_plain and all(item.numel() and not item.is_nested for item in tensors) and not graphs.is_capturing()


@unintercepted
@torch.no_grad()
def _weigh_tokens(keep: Any, classes: int | None, output: int, arriving: Sequence[Any]) -> None:
    if not _is_readable(gradient := arriving[output]) or not gradient.ndim:
        return
    weights = (gradient if classes is None else gradient.sum(classes)).float()
    is_ignored = weights == 0
    least, most = weights.masked_fill(is_ignored, math.inf).amin(), weights.masked_fill(is_ignored, -math.inf).amax()
    keep(
        {
            "classes": None if classes is None else gradient.shape[classes],
            "positions": weights.numel(),
            "rounding": torch.finfo(gradient.dtype).eps,
            "values": torch.stack([(~is_ignored).sum().float(), least, most]),
        }
    )


@unintercepted
@torch.no_grad()
def _weigh_call(keep: Any, loss: torch.Tensor, leaving: Sequence[Any], arriving: Sequence[Any]) -> None:
    """The labelled tokens are those rows of the function's first input that it gives a gradient."""
    rows, weight = next((item for item in leaving if item is not None), None), arriving[0]
    if rows is None or not _is_readable(rows, weight, loss) or rows.ndim < 2:
        return
    count = ((rows.amax(-1) != 0) | (rows.amin(-1) != 0)).sum()
    keep(
        {
            "classes": None,
            "positions": rows.shape[:-1].numel(),
            "rounding": torch.finfo(weight.dtype).eps,
            "values": torch.stack([count.float(), weight.float(), weight.float()]),
            "loss": loss,
        }
    )


def _site() -> int:
    """Tell one loss from another by the script's lines that lead to it.

    They count by their text, which the branches with and without `no_sync` have in common.
    """
    lines = []
    for frame, number in traceback.walk_stack(sys._getframe()):
        path, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
        if "-packages" not in path and package not in ("accuracy_kit", "torch"):
            lines.append(linecache.getline(path, number or 0).strip() or str(number))
    return zlib.crc32("\n".join(lines).encode(errors="replace"))
