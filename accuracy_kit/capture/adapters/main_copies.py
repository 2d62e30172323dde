"""A loop whose optimizer updates wider copies of the model's weights, such as FP32 for BF16, and copies them back."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit.capture import modules
from accuracy_kit.capture.adapters.base import Adapter, Events, Piece, Training, parameters_of
from accuracy_kit.capture.adapters.plain_torch import Named, PlainTorch
from accuracy_kit.capture.tensors import are_dense, digest, is_freed, likeness
from accuracy_kit_kernels.dispatch import unintercepted

_SAME_GRADIENT = 0.99
_Twins = tuple[list[torch.Tensor], list[torch.Tensor]]
"""Main copies, and the weights whose bits they all round to."""


class MainCopies(PlainTorch):
    """A main copy takes the name of the model's weight that it rounds to."""

    name = "main copies"
    keeps_plain_record = True

    def __init__(self, training: Training, twins: list[_Twins]) -> None:
        self._weight_of = {
            id(main): weight for mains, weights in twins for main, weight in zip(mains, weights, strict=False)
        }
        self._mains = {id(main): main for mains, _ in twins for main in mains}
        self._doubtful = [(mains, weights) for mains, weights in twins if len(weights) > 1]
        self._first_gradients: dict[int, torch.Tensor] = {}
        super().__init__(training)

    @classmethod
    def claim(cls, training: Training) -> Self | None:
        if not all(isinstance(optimizer, Optimizer) for optimizer in training.optimizers):
            return None
        trained = {id(item): item for optimizer in training.optimizers for item in parameters_of(optimizer)}
        shown = modules.parameters_of(training.visible_models).values()
        if not any(item.requires_grad and id(item) not in trained for item in shown):
            return None
        models = training.models or {"": modules.owners_of(shown)[0]}
        held = {id(item): item for item in modules.parameters_of(models).values()}
        twins = _twins(
            [item for key, item in trained.items() if key not in held],
            [item for key, item in held.items() if key not in trained and item.requires_grad],
        )
        if not twins:
            return None
        adapter = cls(training._replace(models=models), twins)
        if training.models is None:
            adapter._searches = True
            adapter._adopt_copies()
            adapter._walk()
        return adapter

    def _walk(self) -> None:
        super()._walk()
        self._names |= {key: name for key, weight in self._weight_of.items() if (name := self._names.get(id(weight)))}

    def compute_dtype(self, parameter: torch.Tensor) -> torch.dtype | None:
        return self._weight_of[id(parameter)].dtype if id(parameter) in self._weight_of else None

    def compute_weights(self, module: nn.Module | None) -> Iterable[Piece]:
        # A loop may refresh each part just before it calls it.
        used = self._parameters.values() if module is None else module.parameters()
        return self._named(parameter for parameter in used if parameter.requires_grad)

    def pieces(self, kind: str, parameters: Sequence[torch.Tensor]) -> Iterator[Piece]:
        if kind == "grad" and self._doubtful and any(id(item) in self._mains for item in parameters):
            self._settle_doubts()
        return Adapter.pieces(self, kind, parameters)

    def untrained(self, optimizers: Sequence[Optimizer]) -> Sequence[Named]:
        copied = set(map(id, self._weight_of.values()))
        return [(name, weight) for name, weight in super().untrained(optimizers) if id(weight) not in copied]

    def stranded_gradients(self, optimizers: Sequence[Optimizer]) -> Iterable[Piece]:
        pairs = ((self._mains[key], weight) for key, weight in self._weight_of.items())
        uncopied = super().pieces("grad", [weight for main, weight in pairs if main.grad is None])
        return [*uncopied, *super().stranded_gradients(optimizers)]

    def watch(self, events: Events) -> None:
        events.wrap(torch.autograd, "backward", self._keep_first_gradients)

    def _keep_first_gradients(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        backward(*args, **kwargs)
        for _, weights in self._doubtful:
            self._first_gradients |= {id(item): item.grad.clone() for item in weights if item.grad is not None}

    def _settle_doubts(self) -> None:
        """Weights that start equal, as biases do, were paired in order. Their first gradients tell them apart."""
        for mains, weights in self._doubtful:
            for main in (main for main in mains if main.grad is not None and id(main) in self._weight_of):
                scores = [likeness(main.grad, self._first_gradients.get(id(item))) for item in weights]
                own = self._weight_of[id(main)]
                best = weights[scores.index(max(scores))]
                if max(scores) > _SAME_GRADIENT > likeness(main.grad, self._first_gradients.get(id(own))):
                    self._weight_of |= {key: own for key, weight in self._weight_of.items() if weight is best}
                    self._weight_of[id(main)] = best
        self._doubtful, self._first_gradients = [], {}
        self._walk()


@unintercepted
def _twins(mains: list[torch.Tensor], weights: list[torch.Tensor]) -> list[_Twins]:
    by_digest = defaultdict(list)
    for weight in filter(_is_readable, weights):
        by_digest[digest(weight)].append(weight)
    dtypes = dict.fromkeys(weight.dtype for weight in weights)
    found = defaultdict(list)
    for main in filter(_is_readable, mains):
        rounded = (digest(main.detach().to(dtype)) for dtype in dtypes if dtype.itemsize < main.dtype.itemsize)
        if match := next(filter(by_digest.__contains__, rounded), None):
            found[match].append(main)
    return [(copies, by_digest[match]) for match, copies in found.items()]


def _is_readable(tensor: torch.Tensor) -> bool:
    return are_dense([tensor]) and not is_freed(tensor)
