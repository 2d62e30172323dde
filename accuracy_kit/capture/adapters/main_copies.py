"""A loop whose optimizer updates wider copies of the model's weights, such as FP32 for BF16, and copies them back."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit.capture import modules
from accuracy_kit.capture.adapters.base import Adapter, Events, Piece, Training, parameters_of
from accuracy_kit.capture.adapters.plain_torch import Named, PlainTorch
from accuracy_kit.capture.graphs import is_capturing
from accuracy_kit.capture.memory import Memory
from accuracy_kit.capture.tensors import are_dense, digest, is_freed, likeness
from accuracy_kit.errors import listed
from accuracy_kit_kernels.dispatch import unintercepted

_SAME_GRADIENT = 0.99
_MARGIN = 1e-4
_IN_DOUBT = (
    "the weights {names} started equal, and their gradients do not show which main copy belongs to which. So their "
    "names may be exchanged, and stale ones would go unnoticed. Write an accuracy_kit.Adapter that pairs them, or "
    'accept it with allow_unseen = ["names"]'
)
_Twins = tuple[list[torch.Tensor], list[torch.Tensor]]
"""Main copies, and the weights whose bits they all round to."""


class MainCopies(PlainTorch):
    """A main copy takes the name of the model's weight that it rounds to."""

    name = "main copies"

    def __init__(self, training: Training, twins: list[_Twins]) -> None:
        self._weight_of = {
            id(main): weight for mains, weights in twins for main, weight in zip(mains, weights, strict=False)
        }
        self._mains = {id(main): main for mains, _ in twins for main in mains}
        self._doubtful = [(list(mains), list(weights)) for mains, weights in twins if len(weights) > 1]
        self._unsure: set[int] = set()
        self._doubt: str | None = None
        # A loop may let them accumulate in the model, or move them out after each backward: the last, and the sum.
        self._gradients: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        super().__init__(training)

    @classmethod
    def claim(cls, training: Training) -> Self | None:
        if not training.has_only_torch_optimizers:
            return None
        trained = {id(item): item for item in parameters_of(*training.optimizers)}
        shown = modules.parameters_of(training.visible_models).values()
        if not any(item.requires_grad and id(item) not in trained for item in shown):
            return None
        models = training.models or {"": modules.owners_of(shown)[0]}
        twins = _twins_in(models, trained)
        if twins and training.models is None and (others := _other_models(models[""], trained, twins)):
            models = {f"model{index}.": model for index, model in enumerate([models[""], *others])}
            twins = _twins_in(models, trained)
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
        is_paired = id(parameter) in self._weight_of and id(parameter) not in self._unsure
        return self._weight_of[id(parameter)].dtype if is_paired else None

    def compute_weights(self, module: nn.Module | None) -> Iterable[Piece]:
        # A loop may refresh each part just before it calls it.
        used = self._parameters.values() if module is None else module.parameters()
        return self._named(parameter for parameter in used if parameter.requires_grad)

    def rounded_by_script(self, parameters: Sequence[torch.Tensor]) -> Sequence[tuple[str, torch.Tensor, torch.Tensor]]:
        paired = (main for main in parameters if self.compute_dtype(main))
        return [(name, main, self._weight_of[id(main)]) for name, main in self._named(paired)]

    def pieces(self, kind: str, parameters: Sequence[torch.Tensor]) -> Iterator[Piece]:
        may_settle = kind == "grad" and self._doubtful and not is_capturing()
        if may_settle and any(id(item) in self._mains for item in parameters):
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
        events.wrap(torch.autograd, "backward", self._keep_gradients)

    def _keep_gradients(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        backward(*args, **kwargs)
        if not is_capturing():
            self._add_gradients()

    @unintercepted
    def _add_gradients(self) -> None:
        for weight in (weight for _, weights in self._doubtful for weight in weights):
            if weight.grad is not None:
                last = weight.grad.detach().to(torch.float32, copy=True)
                earlier = self._gradients.get(id(weight))
                self._gradients[id(weight)] = last, last + earlier[1] if earlier else last

    def _settle_doubts(self) -> None:
        """Weights that start equal, as biases do, were paired in order. Their gradients tell them apart."""
        for mains, weights in self._doubtful if self._gradients else ():
            for main in list(mains):
                if (match := self._match(main, weights)) is not None:
                    self._pair(main, match)
                    mains[:], weights[:] = _without(mains, main), _without(weights, match)
        self._doubtful = [(mains, weights) for mains, weights in self._doubtful if mains and len(weights) > 1]
        self._gradients = {}
        self._walk()
        unsure = [main for mains, _ in self._doubtful for main in mains if id(main) in self._weight_of]
        self._unsure = set(map(id, unsure))
        if self.unseen.get("names") == self._doubt:
            self.unseen.pop("names", None)
        if names := [self._names[id(main)] for main in unsure if main.grad is not None]:
            self._doubt = _IN_DOUBT.format(names=listed(names))
            self.unseen.setdefault("names", self._doubt)

    @unintercepted
    def _match(self, main: torch.Tensor, weights: list[torch.Tensor]) -> torch.Tensor | None:
        own = self._weight_of.get(id(main))
        gradients = {id(item): self._gradients[id(item)] for item in weights if id(item) in self._gradients}
        scores = {key: max(likeness(main.grad, way) for way in ways) for key, ways in gradients.items()}
        best = max(scores.values(), default=0.0)
        close = [item for item in weights if scores.get(id(item), 0.0) > best - _MARGIN]
        # Weights with the very same gradient stay equal, so either will do.
        if best < _SAME_GRADIENT or len({digest(gradients[id(item)][1]) for item in close}) > 1:
            return None
        return own if any(item is own for item in close) else close[0]

    def _pair(self, main: torch.Tensor, weight: torch.Tensor) -> None:
        """The main copy that had this weight gets the other's."""
        own = self._weight_of.pop(id(main), None)
        for key in [key for key, other in self._weight_of.items() if other is weight]:
            del self._weight_of[key]
            if own is not None:
                self._weight_of[key] = own
        self._weight_of[id(main)] = weight


def _without(tensors: list[torch.Tensor], unwanted: torch.Tensor) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor is not unwanted]


def _twins_in(models: Mapping[str, nn.Module], trained: dict[int, torch.Tensor]) -> list[_Twins]:
    held = {id(item): item for item in modules.parameters_of(models).values()}
    mains = [item for key, item in trained.items() if key not in held]
    return _twins(mains, [item for key, item in held.items() if key not in trained and item.requires_grad])


def _other_models(first: nn.Module, trained: dict[int, torch.Tensor], twins: list[_Twins]) -> list[nn.Module]:
    """The modules that the remaining main copies belong to, as in `head(encoder(x))`."""
    held = set(map(id, modules.parameters_of({"": first}).values()))
    paired = {id(main) for mains, weights in twins if len(mains) <= len(weights) for main in mains}
    left = [item for key, item in trained.items() if key not in held | paired]
    if not left:
        return []
    taken = held | trained.keys()
    free = [item for item in modules.live_parameters() if item.requires_grad and id(item) not in taken]
    free = list(filter(Memory().holds, free))
    matched = {id(weight): weight for _, weights in _twins(left, free) for weight in weights}
    # A zero bias alone does not make a module a part of this training.
    return [
        owner
        for owner in modules.owners_of(matched.values())
        if all(id(item) in matched or id(item) in trained for item in owner.parameters() if item.requires_grad)
    ]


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
