"""Hold a compiled region against its graph run eagerly. Rounding is how far eager is from eager in a wider dtype."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from accuracy_kit.audit.compiled import graphs
from accuracy_kit.audit.compiled.calls import Call, Key, Results
from accuracy_kit.audit.precision import gap, is_float, rounding_of, size_of
from accuracy_kit.audit.regions import copy_of_graph
from accuracy_kit.audit.tape.copies import inner

_MARGINS = np.array([4.0, 8.0])
"""For the norm of a difference, and for its largest element, which shows one wrong row in a large tensor."""
_DRAWS = 8
_TELLING = 64
"""An output with fewer elements, such as a loss, may agree by chance."""
_ALL_ROUNDING = 0.25


@dataclass
class Comparison:
    errors: dict[Key, float] = field(default_factory=dict)
    """Relative, of the results that rounding does not explain."""
    sensitivity: float = 0.0
    output_limit: float = 0.0
    """The relative error that rounding may give an output."""
    is_random: bool = False
    note: str | None = None

    @property
    def is_forward_wrong(self) -> bool:
        return any(kind != "gradient" for kind, _ in self.errors)


def judge(call: Call) -> Comparison:
    graph, backend = call.region.graph, call.region.backend
    eager = _Eager(call, graph)
    found = eager.compared(call.again(call.region.compiled) | call.outputs)
    is_alone = not graphs.communicates(graph)  # or else the ranks must all take the same way
    if not eager.is_random or (is_alone and eager.settles(found)):
        return found
    with torch._inductor.config.patch(fallback_random=True):
        if is_alone:
            found = eager.compared(call.again(_compiled(graph, backend)))
            found.note = "was compiled again with eager's random numbers, and judged so"
            if eager.settles(found):
                return found
        del eager
        calm = graphs.without_dropout(graph)
        found = _Eager(call, calm).compared(call.again(_compiled(calm, backend)))
    found.note, found.is_random = "draws other random numbers than eager, so it was judged without dropout", True
    return found


def _compiled(graph: fx.GraphModule, backend: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(copy_of_graph(graph), backend=backend, dynamic=False)


def _distance(one: Tensor | None, other: Tensor | None) -> np.ndarray:
    if one is not None and other is not None and one.shape != other.shape:
        return np.full(2, math.inf)
    norm, sides = gap(one, other), [item for item in (one, other) if item is not None]
    if not 0 < norm < math.inf:
        return np.full(2, norm)
    dense = [
        item.to_dense() if item.is_complex() or item.element_size() == 8 else item.to_dense().float() for item in sides
    ]
    difference = dense[0] - dense[1] if len(dense) == 2 else dense[0]
    return np.array([norm, float(difference.abs().nan_to_num(0, 0, 0).max())])


class _Eager:
    def __init__(self, call: Call, graph: fx.GraphModule) -> None:
        self._call, self._graph = call, graph
        dtypes = graphs.dtypes_in(graph) or {torch.float32}
        self._eps = rounding_of(dtypes)
        self.is_random = False
        self._narrow = call.again(self._noting_draws)
        self._noises: dict[Key, np.ndarray] = {}
        self._wide: Results | None = None
        self._draws = 0
        dtype = torch.float32 if self._eps > 1e-4 else torch.float64
        try:
            if not self.is_random:  # a kernel draws otherwise for each dtype
                wide = graphs.widened_graph(graph, dtype)
                self._wide = call.again(wide, lambda _, item: graphs.wide(item, dtype), is_wide=True)
                self._add_noise(self._wide)
        except Exception:  # an operator has no wider form, or there is no room for it. The draws must do
            self._wide = None
        # The ranks must make the same calls, whatever each finds.
        while graphs.communicates(graph) and self._draw():
            pass

    def settles(self, found: Comparison) -> bool:
        """Gradients that differ are a fault only if the outputs show that both sides drew the same numbers."""
        if not found.errors or found.is_forward_wrong:
            return not found.errors

        def with_other_numbers(*inputs: Any) -> Any:
            for device in {item.device for item in self._narrow.values()}:
                torch.rand(1, device=device)
            return self._graph(*inputs)

        moved = self.compared(self._call.again(with_other_numbers)).errors
        return any(key[0] == "output" and self._narrow[key].numel() >= _TELLING for key in moved)

    def _noting_draws(self, *inputs: Any) -> Any:
        generators = [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]
        before = [generator.get_state() for generator in generators]
        result = self._graph(*inputs)
        self.is_random = not all(map(torch.equal, before, (generator.get_state() for generator in generators)))
        return result

    def _apart(self, key: Key, one: Results, other: Results) -> np.ndarray:
        start = self._call.start_of(key)
        return _distance(one.get(key, start), other.get(key, start))

    def _add_noise(self, other: Results, weight: float = 1.0) -> None:
        for key in self._narrow:
            noise = weight * np.nan_to_num(self._apart(key, self._narrow, other), posinf=0.0)
            self._noises[key] = np.maximum(self._noises.get(key, 0.0), noise)

    def _draw(self) -> bool:
        """Inputs that move by their rounding tip a router or a ReLU, as a compiler's other order of work may."""
        if self._draws == _DRAWS:
            return False
        self._draws += 1

        def moved(place: int, item: Any) -> Any:
            if is_float(item) and item.element_size() > 1 and item.layout == torch.strided and item.is_contiguous():
                # Constants, such as a rotary embedding's frequencies, are not rounded to the graph's narrowest dtype.
                own, local = rounding_of([item.dtype]), inner(item)
                by = (
                    max(self._eps / 2, 16 * own * (own < 1e-4))
                    if place in self._call.needs
                    else own * (not self._call.needs)
                )
                generator = torch.Generator(local.device).manual_seed(self._draws << 20 | place)
                draw = torch.empty(local.shape, device=local.device).uniform_(-by, by, generator=generator)
                local.copy_(local + local * draw)
            return item

        self._add_noise(self._call.again(self._graph, moved), 0.5)  # the largest of many needs less margin
        return True

    def compared(self, real: Results) -> Comparison:
        keys = sorted(real.keys() | self._narrow.keys(), key=lambda key: (key[0] == "gradient", key))
        sides = [self._narrow, *([self._wide] if self._wide else [])]
        errors = {key: np.min([self._apart(key, real, side) for side in sides], 0) for key in keys}
        sizes = {key: _distance(_finite(self._narrow.get(key, self._call.start_of(key))), None) for key in keys}
        while True:
            limits = self._limits(sizes)
            wrong = [key for key in keys if (errors[key] > limits[key]).any()]
            if not wrong or not self._draw():
                break
        shares = {key: float(limits[key][0] / sizes[key][0]) for key in keys if sizes[key][0]}
        return Comparison(
            {key: errors[key][0] / sizes[key][0] if sizes[key][0] else math.inf for key in wrong},
            max((share for share in shares.values() if share < _ALL_ROUNDING), default=_ALL_ROUNDING * bool(shares)),
            max((share for key, share in shares.items() if key[0] == "output"), default=0.0),
            self.is_random,
        )

    def _limits(self, sizes: dict[Key, np.ndarray]) -> dict[Key, np.ndarray]:
        # The noise of a small tensor is a draw of few numbers, and may be small by chance.
        shares = [noise[0] / sizes[key][0] for key, noise in self._noises.items() if sizes[key][0]]
        usual, limits = min(float(np.median(shares or [0])), 8 * self._eps), {}
        for key, size in sizes.items():
            result = self._narrow.get(key)
            is_whole = result is not None and not (result.is_floating_point() or result.is_complex())
            least = 0.0 if is_whole else max(usual, self._eps / 4 if self._eps > 1e-4 else 4 * self._eps)
            limits[key] = _MARGINS * np.maximum(self._noises.get(key, 0.0), least * size)
        return limits


def _finite(tensor: Tensor | None) -> Tensor | None:
    """A mask's numbers stand for infinity, and would excuse any error beside them."""
    if tensor is None or not tensor.is_floating_point() or tensor.element_size() == 1 or not size_of(tensor):
        return tensor
    tensor = tensor.to_dense()
    return tensor.masked_fill(~(tensor.abs() < torch.finfo(tensor.dtype).max / 2), 0)
