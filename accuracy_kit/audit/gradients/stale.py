"""Find a tensor that stands in for a weight, and holds it as it was at an earlier step."""

from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from accuracy_kit.audit.results import Fault
from accuracy_kit.audit.sites import Site
from accuracy_kit.audit.tape.copies import is_readable, quietly
from accuracy_kit.audit.tape.entries import items_in
from accuracy_kit.audit.tracer import Done, Observer, Tracer
from accuracy_kit.capture.adapters.base import parameters_of
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.tensors import held_in

_SAMPLES, _LEAST_ELEMENTS, _MOST_STEPS = 4096, 16, 5


class _StandIn(NamedTuple):
    samples: list[np.ndarray]
    """As it lies, and transposed."""
    site: Site


class History(Observer):
    def __init__(self, tracer: Tracer, recording: Recording) -> None:
        self._tracer, self._recording = tracer, recording
        self._weights: dict[int, dict[str, dict[int, np.ndarray]]] = defaultdict(lambda: defaultdict(dict))
        """Samples by count of elements, name and step."""
        self._stand_ins: dict[int, list[_StandIn]] = defaultdict(list)
        self._known = WeakIdKeyDictionary()
        self._depth = 0

    def add(self) -> None:
        """It keeps the first step and the latest few."""
        recording = self._recording
        for name, piece in recording.adapter.pieces("weight", parameters_of(*recording.optimizers)):
            if (
                is_readable(weight := held_in(piece))
                and weight.numel() >= _LEAST_ELEMENTS
                and weight.is_floating_point()
            ):
                steps = self._weights[weight.numel()][name]
                steps[recording.steps] = _sampled(weight)
                if len(steps) > _MOST_STEPS:
                    del steps[sorted(steps)[1]]

    def before_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Done:
        """What a function is handed without a gradient, such as a teacher's weight, stands in for nothing."""
        self._known.update({item: True for item in items_in((args, kwargs), torch.Tensor) if not item.requires_grad})
        return self.before_function_backward(None, ())

    def before_function_backward(self, node: Any, upstream: tuple[Any, ...]) -> Done:
        def done(_: Any) -> None:
            self._depth -= 1

        self._depth += 1
        return done

    def before_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Done:
        is_in_function = (
            self._depth > 0
            and not self._tracer.context().is_recomputed
            and not (self._tracer.backward_depth and self._tracer.call)
        )
        for tensor in items_in(args, torch.Tensor):
            if tensor.numel() in self._weights and tensor not in self._known and is_readable(tensor):
                self._known[tensor] = True
                own = tensor if tensor._base is None else tensor._base
                if tensor.grad_fn is not None or (is_in_function and not isinstance(own, torch.nn.Parameter)):
                    forms = [tensor, *([_transposed(tensor)] if tensor.ndim > 1 else [])]
                    if tensor.layout == torch.strided and not tensor.is_complex():
                        self._stand_ins[tensor.numel()].append(
                            _StandIn(list(map(_sampled, forms)), self._tracer.site())
                        )
        return None

    def faults(self) -> list[Fault]:
        for elements, stand_ins in self._stand_ins.items():
            samples = np.array([sample for stand_in in stand_ins for sample in stand_in.samples])
            sites = [stand_in.site for stand_in in stand_ins for _ in stand_in.samples]
            with np.errstate(all="ignore"):
                directions = samples / np.linalg.norm(samples, axis=1, keepdims=True)
                for name, steps in self._weights[elements].items():
                    now = steps[max(steps)]
                    for index in np.flatnonzero(directions @ now > 0.5 * np.linalg.norm(now)):
                        if (step := _step_of(samples[index], steps)) is not None:
                            return [_fault(name, step, max(steps), sites[index])]
        return []


def _fault(name: str, step: int, latest: int, site: Site) -> Fault:
    when = f"after step {step}" if step else "before training"
    told = f"the {'backward' if site.is_backward else 'forward'} pass of step {latest + 1} computes on a stale copy of {name}, as it was {when}"
    return Fault(
        "gradient-wrong",
        f"{told}{f' ({site.line})' if site.line else ''}. Renew that cache after each update",
        site.module or name.rpartition(".")[0] or None,
    )


def _step_of(copy: np.ndarray, steps: dict[int, np.ndarray]) -> int | None:
    """A copy may be rounded and scaled. So it is fitted as a multiple of now plus a share of the way back to then."""
    *earlier, latest = steps
    now, best = steps[latest], (np.inf, None)
    for step in earlier:
        basis = np.stack([now, steps[step] - now], 1)
        if not np.isfinite(basis).all() or np.linalg.cond(gram := basis.T @ basis) > 1e14:
            continue
        scale, way = np.linalg.solve(gram, basis.T @ copy)
        rest = np.linalg.norm(copy - basis @ (scale, way))
        spread = rest / np.sqrt(len(copy) - 2) * np.sqrt(np.linalg.inv(gram)[1, 1]) / abs(scale)
        if abs(way / scale - 1) < 0.2 and spread < 0.1 and rest < min(0.2 * np.linalg.norm(copy), best[0]):
            best = rest, step  # type: ignore[assignment]
    exact = np.linalg.norm(copy - now * (copy @ now) / (now @ now))
    return best[1] if best[0] < exact else None


@quietly
def _transposed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().mT if tensor.layout == torch.strided else tensor


@quietly
def _sampled(tensor: torch.Tensor) -> np.ndarray:
    places = torch.unravel_index(_places(tensor.numel(), tensor.device), tensor.shape)
    return (tensor.detach().float() if tensor.element_size() == 1 else tensor.detach())[places].double().cpu().numpy()


@lru_cache(maxsize=256)
def _places(elements: int, device: torch.device) -> torch.Tensor:
    chosen = np.arange(elements) if elements <= _SAMPLES else np.random.default_rng(0).integers(elements, size=_SAMPLES)
    return torch.from_numpy(chosen).to(device)
