"""Find a tensor that stands in for a weight, and holds it as it was at an earlier step."""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from accuracy_kit.audit.results import Fault
from accuracy_kit.audit.tape.copies import is_readable, leaves_behind, quietly
from accuracy_kit.audit.tape.entries import items_in
from accuracy_kit.audit.tracer import Done, Observer, Tracer
from accuracy_kit.capture import modules
from accuracy_kit.capture.recording import Recording

_SAMPLES, _LEAST_ELEMENTS, _MOST_STEPS = 4096, 16, 5
_MOST_NODES = 12
"""What takes more to compute from a weight is no copy of it."""


class History(Observer):
    """A stand-in passes its gradient to the weight, or is read by a custom function that is given the weight."""

    def __init__(self, tracer: Tracer, recording: Recording) -> None:
        self._tracer, self._recording = tracer, recording
        self._earlier: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
        """Samples by a weight's identity, and by step."""
        self._weights: dict[int, tuple[str, torch.Tensor]] = {}
        self._sizes: set[int] = set()
        self._known = WeakIdKeyDictionary()
        self._functions: list[tuple[Any, Callable[[], list[torch.Tensor]]]] = []
        """Those that are running, each with the module call around it and a way to its weights."""
        self.faults: list[Fault] = []

    def add(self) -> None:
        """It keeps the first step and the latest few."""
        for name, weight in modules.untied(modules.parameters_of(self._recording.adapter.models)).items():
            if weight.requires_grad and is_readable(weight) and weight.numel() >= _LEAST_ELEMENTS and _is_plain(weight):
                self._weights[id(weight)], steps = (name, weight), self._earlier[id(weight)]
                self._sizes.add(weight.numel())
                steps[self._recording.steps] = _sampled(weight)
                if len(steps) > _MOST_STEPS:
                    del steps[sorted(steps)[1]]

    def before_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Done:
        given = list(items_in((args, kwargs), torch.Tensor))
        return self._within(lambda: [leaf for item in given for leaf in _weights_of(item)])

    def before_function_backward(self, node: Any, upstream: tuple[Any, ...]) -> Done:
        return self._within(
            lambda: [leaf for source, _ in node.next_functions for leaf in leaves_behind(source, _MOST_NODES)]
        )

    def _within(self, weights: Callable[[], list[torch.Tensor]]) -> Done:
        def done(_: Any) -> None:
            self._functions.pop()

        self._functions.append((self._tracer.call, weights))
        return done

    def before_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Done:
        for tensor in items_in(args, torch.Tensor) if not self.faults else ():
            if (
                tensor.numel() in self._sizes
                and tensor not in self._known
                and is_readable(tensor)
                and _is_plain(tensor)
            ):
                self._known[tensor] = True
                weights = [] if tensor.is_leaf else _weights_of(tensor)
                if tensor.is_leaf and self._functions and self._functions[-1][0] is self._tracer.call:
                    weights = self._functions[-1][1]()
                # A teacher's weight may start as the student's, and stands in for nothing.
                if isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
                    weights = []
                for weight in weights:
                    if id(weight) in self._weights and weight.numel() == tensor.numel() and is_readable(weight):
                        self._hold_against(weight, tensor)
        return None

    def _hold_against(self, weight: torch.Tensor, tensor: torch.Tensor) -> None:
        earlier, now = dict(list(self._earlier[id(weight)].items())[:-1]), _sampled(weight)
        forms = [_sampled(tensor, is_transposed) for is_transposed in (False, True)[: tensor.ndim]]
        if not self.faults and (step := _step_of(max(forms, key=now.dot), now, earlier)) is not None:
            name, site = self._weights[id(weight)][0], self._tracer.site()
            when, line = f"after step {step}" if step else "before training", f" ({site.line})" if site.line else ""
            told = (
                f"the {'backward' if site.is_backward else 'forward'} pass of step {self._recording.steps + 1} "
                f"computes on a stale copy of {name}, as it was {when}{line}. Renew that cache after each update"
            )
            self.faults.append(Fault("gradient-wrong", told, site.module or name.rpartition(".")[0] or None))


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_complex()


def _weights_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    return [tensor] if tensor.is_leaf else leaves_behind(tensor.grad_fn, _MOST_NODES)


def _step_of(copy: np.ndarray, now: np.ndarray, earlier: dict[int, np.ndarray]) -> int | None:
    """A copy may be rounded and scaled. So it is fitted as a multiple of now plus a share of the way back to then."""
    rests: dict[int, float] = {}
    is_rounded = (
        len(np.unique(copy)) <= min(256, len(copy) // 2) or not (copy.astype(np.float32).view(np.int32) & 0x1FFF).any()
    )
    for step, then in earlier.items():
        basis = np.stack([now, then - now], 1)
        if (
            not np.isfinite(basis).all()
            or not np.isfinite(copy).all()
            or np.linalg.cond(gram := basis.T @ basis) > 1e14
        ):
            continue
        scale, way = np.linalg.solve(gram, basis.T @ copy)
        rest = float(np.linalg.norm(copy - basis @ (scale, way)))
        spread = rest * np.sqrt(np.linalg.inv(gram)[1, 1] / (len(copy) - 2))
        is_near = rest < 0.5 * scale * np.linalg.norm(then - now) or is_rounded
        if is_near and abs(way - scale) < 0.2 * scale and spread < 0.1 * scale and rest < 0.2 * np.linalg.norm(copy):
            rests[step] = rest
    return min(rests, key=rests.__getitem__, default=None)


@quietly
def _sampled(tensor: torch.Tensor, is_transposed: bool = False) -> np.ndarray:
    tensor = tensor.detach().mT if is_transposed else tensor.detach()
    places = torch.unravel_index(_places(tensor.numel(), tensor.device), tensor.shape)
    return (tensor.float() if tensor.element_size() == 1 else tensor)[places].double().cpu().numpy()


@lru_cache(maxsize=256)
def _places(elements: int, device: torch.device) -> torch.Tensor:
    chosen = np.arange(elements) if elements <= _SAMPLES else np.random.default_rng(0).integers(elements, size=_SAMPLES)
    return torch.from_numpy(chosen).to(device)
