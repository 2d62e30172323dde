"""Keep real calls of custom autograd functions, with the gradients that went in and came out."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from accuracy_kit.audit.sites import Site
from accuracy_kit.audit.tape import exchanges, ranks
from accuracy_kit.audit.tape.copies import are_equal, copy_if_readable, is_readable
from accuracy_kit.audit.tape.entries import items_in, mapped
from accuracy_kit.audit.tracer import Done, Observer, Tracer
from accuracy_kit.capture.again import Randomness, autocast_now
from accuracy_kit.capture.collectives import is_collective
from accuracy_kit_kernels.dispatch import is_wrapper

_MOST_BYTES, _MOST_ALIKE = 1 << 30, 16
"""Beyond either, only the first call with each set of shapes is kept."""
_COPYING = ("clone", "detach", "empty", "_to_copy", "lift_fresh")
STEPPING = ("round", "floor", "ceil", "trunc", "sign", "sgn", "bucketize", "heaviside", "fake_quantize")
SAMPLING = ("bernoulli", "multinomial", "poisson", "binomial", "_standard_gamma", "_sample_dirichlet")
"""What these draw, and how much, depends on their input."""


def is_stepping(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    name, first = func.overloadpacket.__name__, next(items_in(args, torch.Tensor), None)
    if first is None or not first.is_floating_point():
        return False
    return name.startswith(STEPPING) or (name == "_to_copy" and not kwargs.get("dtype", first.dtype).is_floating_point)


@dataclass
class Traits:
    """What the calls of one function were seen to do."""

    is_structural: bool = False
    """It holds modules, other weights, DTensors or collectives, so it is judged only as a part of the whole step."""
    communicates: bool = False
    computes: bool = False
    has_steps: bool = False
    """It rounds something, which then has no slope."""
    samples: bool = False
    dtypes: set[torch.dtype] = field(default_factory=set)


@dataclass(eq=False)
class Call:
    function: Any
    arguments: list[Any]
    options: dict[str, Any]
    needs: list[int]
    """The places of the arguments that are to get gradients."""
    site: Site
    randomness: Randomness
    autocast: dict[str, torch.dtype]
    results: list[Any] = field(default_factory=list)
    upstream: list[Any] = field(default_factory=list)
    gradients: list[Any] = field(default_factory=list)

    @property
    def is_identity(self) -> bool:
        given, results = ([item for item in side if is_readable(item)] for side in (self.arguments, self.results))
        return bool(results) and all(any(are_equal(result, item) for item in given) for result in results)

    @property
    def passes_gradients_on(self) -> bool:
        given = [item for item in self.upstream if is_readable(item)]
        made = [item for item in self.gradients if is_readable(item)]
        return bool(made) and all(any(are_equal(gradient, item) for item in given) for gradient in made)


class Calls(Observer):
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.traits: dict[Any, Traits] = defaultdict(Traits)
        self.kept: list[Call] = []
        self._counts: dict[Any, int] = defaultdict(int)
        self._bytes = 0
        self._running: list[tuple[Traits, Any, set[int] | None]] = []
        """Each with the module call around it, and in a forward with the identities of its tensors."""

    def before_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Done:
        if not self._running or not hasattr(func, "_schema"):
            return None
        traits, call, given = self._running[-1]
        if call is not self._tracer.call:  # in a backward, that is a checkpoint's recomputation
            traits.is_structural |= given is not None
            return None
        name, tensors = func.overloadpacket.__name__, list(items_in((args, kwargs), torch.Tensor))
        if is_collective(func):
            group = exchanges.described(func, args, kwargs).group
            traits.communicates |= group is not None and group.size() > 1
            traits.is_structural = True
        traits.dtypes.update(tensor.dtype for tensor in tensors)
        if given is not None and tensors:
            weights = (item for item in tensors if isinstance(item, torch.nn.Parameter) and item.requires_grad)
            traits.is_structural |= any(id(weight) not in given for weight in weights)
            traits.computes |= not (func.is_view or name.startswith(_COPYING))
            traits.has_steps |= is_stepping(func, args, kwargs)
            traits.samples |= name in SAMPLING and not isinstance(args[-1], float)  # unlike dropout's mask
        return None

    def before_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Done:
        traits, tensors = self.traits[function], list(items_in((args, kwargs), torch.Tensor))
        traits.is_structural |= any(is_wrapper(type(item)) and item.requires_grad for item in tensors)
        needs = [place for place, item in enumerate(args) if _needs_gradient(item)]
        is_kept = needs and torch.is_grad_enabled() and self._has_room(function, tensors)
        call = self._copied(function, args, kwargs, needs) if is_kept else None
        self._running.append((traits, self._tracer.call, set(map(id, tensors))))
        collectives = _count_of_collectives()

        def done(result: Any) -> None:
            self._running.pop()
            if collectives != _count_of_collectives() and not traits.is_structural:  # past the dispatcher
                traits.is_structural = traits.communicates = True
            results = list(result) if isinstance(result, tuple) else [result]
            traits.is_structural |= any(is_wrapper(type(item)) for item in items_in(results, torch.Tensor))
            nodes = (item.grad_fn for item in items_in(results, torch.Tensor))
            node = next((node for node in nodes if getattr(node, "_forward_cls", None) is function), None)
            if call and node is not None and (traits.communicates or not traits.is_structural):
                call.results, node.audited_call = list(map(copy_if_readable, results)), call

        return done

    def _has_room(self, function: Any, tensors: list[torch.Tensor]) -> bool:
        if self.traits[function].is_structural:
            return False
        is_recomputing = bool(self._tracer.backward_depth)
        kind = (
            function,
            is_recomputing,
            type(self._tracer.call and self._tracer.call.module),
            *(item.shape for item in tensors),
        )
        self._counts[kind] += 1
        is_kept = self._counts[kind] == 1 or (self._counts[kind] <= _MOST_ALIKE and self._bytes < _MOST_BYTES)
        self._bytes += is_kept * 4 * sum(item.numel() * item.element_size() for item in tensors)
        return is_kept

    def _copied(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], needs: list[int]) -> Call:
        def copied(tensor: torch.Tensor) -> torch.Tensor:
            copy = copy_if_readable(tensor)
            vars(copy).update(vars(tensor))  # such as Megatron's `main_grad`
            return copy

        arguments, options = mapped(copied, (list(args), kwargs), torch.Tensor)
        return Call(function, arguments, options, needs, self._tracer.site(), Randomness(), autocast_now())

    def before_function_backward(self, node: Any, upstream: tuple[Any, ...]) -> Done:
        traits, call = self.traits[node._forward_cls], vars(node).pop("audited_call", None)
        self._running.append((traits, self._tracer.call, None))
        if call:
            call.upstream = list(map(copy_if_readable, upstream))

        def done(result: Any) -> None:
            self._running.pop()
            if call:
                call.gradients = list(map(copy_if_readable, result if isinstance(result, tuple) else [result]))
                self.kept.append(call)

        return done


def _count_of_collectives() -> int:
    groups: Any = dist.distributed_c10d._world.pg_map if ranks.count() > 1 else ()
    return sum(group._get_sequence_number_for_group() for group in groups if group.size() > 1)


def _needs_gradient(item: Any) -> bool:
    """With fused accumulation, Megatron's weights get theirs past autograd."""
    return is_readable(item) and item.requires_grad and not getattr(item, "grad_added_to_main_grad", False)
