"""Count each window's micro-batches, and read what their losses were divided by."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from accuracy_kit.capture.adapters.base import parameters_of
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.losses import READS_DIVISORS
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.tensors import local_floats
from accuracy_kit_kernels.dispatch import unintercepted

_PASSED_THROUGH = ("ToCopyBackward0", "ViewBackward0", "CloneBackward0", "AddBackward0", "MeanBackward0")
_MOST_NODES = 8
_SAMPLES = 16


class _Window(NamedTuple):
    step: int
    divisors: set[float]
    """The numbers that every micro-batch's loss was divided by."""
    samples: tuple[torch.Tensor | None, torch.Tensor | None]
    """Of one gradient, after the last backward pass and on entry to clipping or the update."""


class Windows(Listener):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._first: dict[int, dict[int, _Window]] = {}
        """By optimizer, the first window of each count."""
        self._has_observed = False
        self._begin_window()

    def _begin_window(self) -> None:
        self._count, self._divisors, self._is_whole = 0, set[float](), True
        self._witness: torch.Tensor | None = None
        self._delivered: torch.Tensor | None = None
        self._ready: torch.Tensor | None = None

    def on_replay(self) -> None:
        self._is_whole = False

    def on_backward(self, roots: Sequence[torch.Tensor]) -> None:
        for loss in (root for root in roots if root.numel() == 1):
            found = _divisors_of(loss.grad_fn) if READS_DIVISORS else set()
            self._divisors = self._divisors & found if self._count else found
            self._count += 1

    def after_backward(self) -> None:
        if not any(divisor.is_integer() and divisor > 1 for divisor in self._divisors) or self._has_observed:
            return
        if self._witness is None:
            parameters = (item for optimizer in self.recording.optimizers for item in parameters_of(optimizer))
            self._witness = next((item for item in reversed(list(parameters)) if item.grad is not None), None)
        self._delivered, self._ready = self._sample(), None

    def on_clip(self, *_: Any) -> None:
        if self._ready is None:
            self._ready = self._sample()

    @unintercepted
    def _sample(self) -> torch.Tensor | None:
        gradient = None if self._witness is None else local_floats(self._witness.grad)
        return None if gradient is None else gradient.detach().reshape(-1)[:_SAMPLES].clone()

    def before_update(self, optimizer: Optimizer) -> None:
        self._ready = self._sample() if self._ready is None else self._ready
        windows = self._first.setdefault(id(optimizer), {})
        if self._is_whole and self._count and self._count not in windows and not self._has_observed:
            windows[self._count] = _Window(self.recording.steps + 1, self._divisors, (self._delivered, self._ready))
            for count in windows.keys() - {self._count}:
                self._judge(windows, full=count, odd=self._count)
                self._judge(windows, full=self._count, odd=count)
        self._begin_window()

    def _judge(self, windows: dict[int, _Window], full: int, odd: int) -> None:
        usual, other = windows[full], windows[odd]
        if self._has_observed or full == 1 or full not in usual.divisors or full not in other.divisors:
            return
        if any(math.isclose(divisor, odd / full, rel_tol=1e-4) for divisor in other.divisors - usual.divisors):
            return
        # The script may make up for it by scaling the gradients.
        rescaled = _factor(*other.samples) / _factor(*usual.samples)
        if math.isclose(rescaled, full / odd, rel_tol=0.02):
            return
        self._has_observed = True
        facts = {"odd_step": other.step, "count": odd, "usual_step": usual.step, "divisor": full}
        self.recording.add_evidence("windows", (math.isfinite(rescaled), facts))


def _divisors_of(node: Any) -> set[float]:
    """The plain numbers that a loss was divided or multiplied by last, read from the graph without touching a GPU."""
    found = set()
    for _ in range(_MOST_NODES):
        kind = type(node).__name__
        if kind in ("DivBackward0", "MulBackward0"):
            if number := _operand_of(node):
                found.add(round(number if kind == "DivBackward0" else 1 / number, 5))
        elif kind not in _PASSED_THROUGH:
            break
        node = next((source for source, _ in node.next_functions if source is not None), None)
    return found


@unintercepted
def _operand_of(node: Any) -> float | None:
    # Unpacking through a hook could repeat a checkpointed forward pass.
    if node.next_functions[1][0] is not None or node._raw_saved_other.unpack_hook is not None:
        return None
    try:
        other = node._saved_other
    except RuntimeError:  # the graph was freed, which the backward pass itself will say
        return None
    is_number = type(other) is torch.Tensor and other.is_cpu and not other.ndim and not other.is_complex()
    return float(other) if is_number else None


@unintercepted
def _factor(before: torch.Tensor | None, after: torch.Tensor | None) -> float:
    """What a gradient was multiplied by, or NaN if it changed in another way."""
    if before is None or after is None:
        return 1.0
    old, new = before.cpu().double(), after.cpu().double()
    factor = float(old @ new / (old @ old))
    return factor if factor and (new - factor * old).norm() <= 0.02 * new.norm() else math.nan
