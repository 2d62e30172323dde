"""Each sample's share in a replay: in its loss, and in what every layer gives and gets back."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from accuracy_kit.capture import modules
from accuracy_kit.capture.tensors import local_floats, tensors_in
from accuracy_kit.watch.replay.tape import Pass
from accuracy_kit_kernels.dispatch import unintercepted

aten = torch.ops.aten
_SUMS = (aten.sum.default, aten.mean.default)
_PLACE_OF_REDUCTION = {
    aten.nll_loss_forward.default: 3,
    aten.nll_loss2d_forward.default: 3,
    aten.mse_loss.default: 2,
    aten.smooth_l1_loss.default: 2,
    aten.huber_loss.default: 2,
    aten.binary_cross_entropy.default: 3,
    aten.binary_cross_entropy_with_logits.default: 4,
}


class Axes:
    """Finds the samples in a tensor, from the shape of the batch."""

    def __init__(self, taped: Pass, is_sequence_first: bool) -> None:
        """A framework's activations may be `is_sequence_first` although its batches are not."""
        self.count, batch = taped.samples, taped.batch
        self._is_time_major, self._is_sequence_first = taped.sample_axis == 1, is_sequence_first
        length = 1 if batch is None or batch.ndim < 2 else batch.shape[not self._is_time_major]
        self._flattened = (self.count * length, self.count * (length - 1))

    def rows(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """One for each sample."""
        if not self.count or not tensor.ndim or not tensor.numel():
            return None
        tensor = tensor.detach()
        is_second = self._is_time_major or (self._is_sequence_first and tensor.ndim == 3)
        for axis in (1, 0) if is_second else (0, 1)[: 1 + (tensor.ndim > 2)]:
            is_tokens = axis and self._is_time_major and len(tensor) in self._flattened
            if axis < tensor.ndim and tensor.shape[axis] == self.count and not is_tokens:
                return tensor.movedim(axis, 0)
        if len(tensor) not in self._flattened or (self._is_sequence_first and tensor.ndim > 1):
            return None
        if self._is_time_major:
            return tensor.unflatten(0, (-1, self.count)).movedim(1, 0)
        return tensor.unflatten(0, (self.count, -1))

    @unintercepted
    def not_finite(self, tensor: torch.Tensor) -> list[int] | None:
        if (rows := self.rows(tensor)) is None:
            return None
        is_finite = (rows if rows.element_size() > 1 else rows.float()).isfinite().reshape(self.count, -1).all(1)
        return (~is_finite).nonzero().flatten().tolist()

    @unintercepted
    def sizes(self, tensor: Any) -> torch.Tensor | None:
        """Each sample's root mean square."""
        if (local := local_floats(tensor)) is None or local.element_size() < 2 or (rows := self.rows(local)) is None:
            return None
        norms = [torch.linalg.vector_norm(row, dtype=torch.promote_types(row.dtype, torch.float32)) for row in rows]
        return torch.stack(norms).double().cpu() / rows[0].numel() ** 0.5


class Shares:
    def __init__(self, axes: Axes, guarded: Callable[[Any], Any]) -> None:
        self._axes, self._guarded = axes, guarded
        self.losses: list[float] | None = None
        self._has_labels = False
        self.outputs: dict[str, torch.Tensor] = {}
        self.gradients: dict[str, torch.Tensor] = {}
        """Both by module, in the order of computing."""
        self._squares: dict[bool, torch.Tensor] = defaultdict(lambda: torch.zeros(axes.count, dtype=torch.float64))

    @property
    def pulls(self) -> list[float] | None:
        """An estimate of the norm of each sample's own gradient, from the layers that have weights if any are known."""
        return self._squares[max(self._squares)].sqrt().tolist() if self._squares else None

    def after_module(self, name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        results = [item for _, item in tensors_in("", output) if item.requires_grad and item.ndim]
        if not results or (sizes := self._axes.sizes(results[0])) is None:
            return
        self.outputs[name] = torch.maximum(sizes, self.outputs.get(name, sizes))
        given = self._axes.sizes(args[0]) if args and isinstance(args[0], torch.Tensor) else None
        reach = results[0].numel() ** 0.5 * (1 if given is None else given * args[0].shape[-1] ** 0.5)
        results[0].register_hook(self._guarded(partial(self._on_gradient, name, modules.has_weights(module), reach)))

    @unintercepted
    def _on_gradient(self, name: str, has_weights: bool, reach: Any, gradient: Any) -> None:
        if (sizes := self._axes.sizes(gradient)) is not None:
            self.gradients[name] = torch.maximum(sizes, self.gradients.get(name, sizes))
            self._squares[has_weights] += (sizes * reach) ** 2

    @unintercepted
    def on_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The terms are those that the last reduction to one number takes, unless there is a cross-entropy."""
        place = _PLACE_OF_REDUCTION.get(func)
        if (place is None and func not in _SUMS) or local_floats(args[0]) is None or not args[0].requires_grad:
            return
        has_labels = "nll_loss" in func.__name__
        if (self._has_labels and not has_labels) or self._axes.rows(args[0]) is None:
            return
        terms = args[0]
        if place is not None:
            with torch.no_grad():
                terms = func(*[*args, *[None] * place][:place], 0, *args[place + 1 :])
        if (rows := self._axes.rows(terms[0] if has_labels else terms)) is not None:
            rows = rows.reshape(self._axes.count, -1).double()
            self.losses = (rows.sum(1) / (rows != 0).sum(1).clamp(min=1)).tolist()
            self._has_labels = has_labels
