"""Checksums of what a pass computes. They are taken from outside the dispatcher, so they change no bit."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from accuracy_kit.capture.tensors import local_floats, tensors_in
from accuracy_kit_kernels.dispatch import unintercepted

_GRID = 16
_WHOLE = 2048
"""A tensor of fewer words is kept as it is."""
_MOST_COPIED = 1 << 24
_WORDS = {1: torch.uint8, 2: torch.int16}
_MOVES_NO_BIT = (
    *("View", "UnsafeView", "Reshape", "TBackward", "Transpose", "Permute", "Unsqueeze", "Squeeze", "Alias", "Clone"),
    *("AddBackward", "torch::autograd::AccumulateGrad"),
)
_MAY_HAVE_GAPS = ("logsumexp", "log_sumexp", "result1", "result2", "result3", "result4", "reserve", "workspace")

OUTPUT, SAVED, GRADIENT = "output", "saved", "gradient"
LOSS = "the loss"
"""It counts as a module's output."""


class Key(NamedTuple):
    """It is the same in every pass of the same code."""

    kind: str
    name: str
    """A module's, or that of a node of autograd's."""
    occurrence: int
    part: str


class Probes:
    def __init__(self, guarded: Callable[[Any], Any], on_probe: Callable[[Key, torch.Tensor], None] | None = None):
        self._guarded, self._on_probe = guarded, on_probe
        self._sums: dict[Key, torch.Tensor] = {}
        self._counts, self._nodes = Counter[str](), Counter[str]()
        self._hooks: list[RemovableHandle] = []

    def after_module(self, name: str, output: Any) -> None:
        self._counts[name] += 1
        for part, tensor in tensors_in("", output):
            self._take(Key(OUTPUT, name, self._counts[name], part), tensor)

    def follow(self, roots: Sequence[torch.Tensor], has_backward: bool = True) -> None:
        """Read what the forward pass has saved for the backward, and then the gradients as they are computed."""
        counts, seen = self._nodes, set[tuple[int, ...]]()
        self.after_module(LOSS, list(roots))
        for node in nodes_of([root.grad_fn for root in roots]):
            if (name := node.name()).startswith(_MOVES_NO_BIT):
                continue
            counts[name] += 1
            for part, tensor in _saved_by(node):
                if (memory := (tensor.data_ptr(), tensor.numel())) not in seen:
                    seen.add(memory)
                    self._take(Key(SAVED, name, counts[name], part), tensor)
            if not has_backward:
                continue
            # A fused kernel adds to `main_grad` itself, and returns memory that was never filled.
            is_real = [not (is_end(end) and hasattr(end.variable, "main_grad")) for end, _ in node.next_functions]
            hook = self._guarded(partial(self._after_node, name, counts[name], is_real))
            self._hooks.append(node.register_hook(hook))

    def follow_within(self, roots: Sequence[torch.Tensor]) -> None:
        """A reentrant checkpoint builds its graph only within the backward pass, and runs a pass of its own."""
        if self._hooks:
            self.follow(roots)

    def stop_following(self) -> None:
        """A node may outlive its pass, as a cast that autocast has cached does."""
        while self._hooks:
            self._hooks.pop().remove()

    def _after_node(self, name: str, occurrence: int, is_real: list[bool], leaving: Sequence[Any], _: Any) -> None:
        for place, (gradient, is_wanted) in enumerate(zip(leaving, is_real, strict=False)):
            if is_wanted and gradient is not None:
                self._take(Key(GRADIENT, name, occurrence, str(place)), gradient)

    @unintercepted
    def _take(self, key: Key, tensor: torch.Tensor) -> None:
        local = local_floats(tensor)
        if local is not None and local.numel() and (sums := _checksums(local.data)) is not None:
            self._sums[key] = sums
            if self._on_probe:
                self._on_probe(key, local)

    @unintercepted
    def on_host(self) -> dict[Key, np.ndarray]:
        """In the order in which they were taken."""
        if not self._sums:
            return {}
        parts = list(self._sums.values())
        if len({part.device for part in parts}) > 1:
            parts = [part.cpu() for part in parts]
        joined, ends = (
            torch._utils._flatten_dense_tensors(parts).cpu().numpy(),
            accumulate(map(torch.Tensor.numel, parts)),
        )
        return {key: joined[start:end] for key, (start, end) in zip(self._sums, pairwise([0, *ends]), strict=True)}


def nodes_of(roots: Sequence[Any]) -> list[Any]:
    """All that a backward pass from these nodes reaches, in the order of the forward pass."""
    found = dict.fromkeys(root for root in roots if root is not None)
    pending = list(found)
    while pending:
        for source, _ in pending.pop().next_functions:
            if source is not None and source not in found:
                found[source] = None
                pending.append(source)
    return sorted(found, key=lambda node: node._sequence_nr())


def is_end(node: Any) -> bool:
    """Whether it delivers a gradient to a leaf."""
    return type(node).__name__ == "AccumulateGrad"


@cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_") and not name.endswith(_MAY_HAVE_GAPS)]


def _saved_by(node: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """One that has a hook stays unread, since that would run a checkpoint's recomputation."""
    for name in _saved_names(node.__class__):
        try:
            held = getattr(node, name)
        except RuntimeError:  # an earlier pass has freed them, which is the script's error to meet
            return
        for place, saved in enumerate(held if isinstance(held, tuple) else [held]):
            tensor = None if saved is None or saved.unpack_hook else local_floats(saved.data)
            if tensor is not None and not isinstance(tensor, torch.nn.Parameter) and not _is_of_a_weight(tensor):
                yield f"{name.removeprefix('_raw_saved_')}.{place}", tensor


def _is_of_a_weight(tensor: torch.Tensor) -> bool:
    """A framework may have released or refilled its memory by now."""
    return isinstance(tensor._base, torch.nn.Parameter)


def _checksums(tensor: torch.Tensor) -> torch.Tensor | None:
    """Integer sums over a grid. Any flipped bit changes one, and they show whether a change is confined."""
    count, size = tensor.numel(), tensor.element_size()
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
        if not tensor.is_contiguous() and count > _MOST_COPIED:
            return None
        tensor = tensor.contiguous()
    is_packed = size >= 4 or (count > _WHOLE and not (count * size % 4 or tensor.storage_offset() * size % 4))
    count = count * size // 4 if is_packed else count
    words = tensor.as_strided((tensor.numel(),), (1,)).view(torch.int32 if is_packed else _WORDS[size])
    if count <= _WHOLE:
        return words.to(torch.int32, copy=True)
    depth, rest = divmod(count, _GRID**2)
    sums = words.as_strided((_GRID, depth, _GRID), (depth * _GRID, _GRID, 1)).sum(1, dtype=torch.int32)
    return torch.cat([sums.view(-1), words[-rest:].to(torch.int32)]) if rest else sums


def is_confined(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether most of a tensor agrees, or it differs by one bit. Other logic or other weights would change it all."""
    if one.shape != other.shape:
        return False
    flipped = (one ^ other)[one != other].view(np.uint32)
    return 2 * len(flipped) <= len(one) or (len(flipped) == 1 and int(flipped[0]).bit_count() == 1)
