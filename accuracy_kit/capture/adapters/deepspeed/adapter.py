"""Record DeepSpeed's training under the model's own names, whatever its ZeRO stage."""

import math
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from accuracy_kit.capture import exact_norm, launcher, modules, patches
from accuracy_kit.capture.adapters.base import (
    Adapter,
    Events,
    GradientSource,
    Piece,
    Training,
    UnknownInsides,
    flat_shards,
    parameters_of,
    reading_insides,
    state_in,
)
from accuracy_kit.capture.adapters.deepspeed import engines, rehearsal
from accuracy_kit.capture.adapters.deepspeed.fallback import EnginesByRank
from accuracy_kit.capture.adapters.deepspeed.storage import Main, Span, partition_of, shape_of, storage_of
from accuracy_kit.capture.tensors import held_in
from accuracy_kit.errors import CapabilityError
from accuracy_kit.records.schema import AMP_SKIPPED
from accuracy_kit_kernels.dispatch import unintercepted
from accuracy_kit_kernels.sum_squares import root

_PARTITION = "partition."
_STRAY_STEP = (
    "a {name} stepped outside the DeepSpeed engine that is recorded, so its update is in no row. Make every optimizer "
    "before the first forward pass, give all of them to a Recorder if you use one, and step through engine.step()"
)
_TORCH_CLIPPING = (
    (nn.utils.clip_grad, "_clip_grads_with_norm_"),
    (nn.utils, "clip_grads_with_norm_"),
    (nn.utils, "clip_grad_value_"),
)


class _WholeOptimizer:
    """What the recorder follows. DeepSpeed steps torch's optimizer once for each group, and hides the others."""

    def __init__(self, inner: Optimizer, mains: Sequence[Main]) -> None:
        self._inner, self._mains = inner, mains
        self.param_groups: list[dict[str, Any]] = [{"params": []} for _ in inner.param_groups]
        for main in mains:
            self.param_groups[main.group]["params"] += [span.parameter for span in main.spans]

    def read_rates(self) -> None:
        for own, group in zip(self.param_groups, self._inner.param_groups, strict=True):
            own["lr"] = group.get("lr")

    @property
    def state(self) -> dict[int, Any]:
        """The main weights count as state, so that they are not taken for a script's copies of the model."""
        return {id(main): [main.tensor, self._inner.state.get(main.tensor)] for main in self._mains}


class DeepSpeed(Adapter):
    name = "deepspeed"
    accumulates_gradients = True

    def __init__(self, engine: Any, models: Mapping[str, nn.Module]) -> None:
        super().__init__(models)
        self._engine, self._storage = engine, storage_of(engine)
        self._mains = self._storage.mains
        self.torch_calls = ["forward", "cross_entropy", "backward", *([] if self._storage.is_sharded else ["clip"])]
        whole: Any = _WholeOptimizer(self._storage.inner, self._mains)
        self._optimizer = whole
        names = {id(item): name for name, item in reversed(modules.parameters_of(self.models).items())}
        trained = parameters_of(whole)
        if not trained or any(id(item) not in names for item in trained):
            raise UnknownInsides("its optimizer does not train the model's parameters, or not only those")
        self._names = {id(item): names[id(item)] for item in trained}
        """Of the trained parameters."""
        self._trained = set(self._names.values())
        getattr(*self._storage.first_use())  # a release that lacks it must fail here, where there is still a fallback
        self._scale = 1.0
        """What the open step's losses were really multiplied by."""
        self._is_stepping = self._is_due = self._has_begun_update = self._has_script_clipped = False
        self._received: dict[int, torch.Tensor | None] | None = None
        """From clipping on: the gradients that torch's optimizer has been given, by their main tensors."""
        self._exact_norm: torch.Tensor | None = None

    @classmethod
    def claim(cls, training: Training) -> Any:
        found = engines.engines_of(training)
        if not found:
            return None
        try:
            with reading_insides():
                engine, *others = found
                if others or engines.other_optimizers(training, [engine]):
                    raise UnknownInsides("it has several engines, or optimizers beside its engine")
                if features := list(engines.unknown_features(engine)):
                    raise UnknownInsides(f"it uses {' and '.join(features)}")
                given = training.models or {"": engine}
                return cls(engine, {prefix: engines.model_in(model) for prefix, model in given.items()})
        except UnknownInsides as error:
            return EnginesByRank(training, found, str(error))

    def optimizers(self, training: Training) -> Sequence[Any]:
        return [self._optimizer]

    # Which piece of which logical tensor is this?

    def split(self, parameter: torch.Tensor, tensor: torch.Tensor) -> Iterable[Piece]:
        return [(self._names[id(parameter)], tensor)]

    def _cut(self, main: Main, tensor: torch.Tensor) -> Iterator[Piece]:
        """For a tensor that is laid out like a main one."""
        if tensor.shape == shape_of(main.spans[0].parameter) and not self._storage.is_sharded:
            return iter(self.split(main.spans[0].parameter, tensor))
        flat = tensor.detach().reshape(-1)
        return (piece for span in main.spans for piece in _pieces_of(self._names[id(span.parameter)], span, flat))

    def pieces(self, kind: str, parameters: Sequence[torch.Tensor]) -> Iterator[Piece]:
        tensors: Sequence[torch.Tensor | None] = [main.tensor for main in self._mains]
        if kind == "grad":
            tensors = self._gradients()
        elif kind == "cast_weight":
            tensors = [_cast(main) if self._storage.has_copies else None for main in self._mains]
        names = {self._names.get(id(parameter)) for parameter in parameters}
        for main, tensor in zip(self._mains, tensors, strict=False):
            if tensor is not None:
                yield from (piece for piece in self._cut(main, tensor) if piece[0] in names)
        if kind == "grad" and self._received is None:
            yield from self._stranded()

    @unintercepted
    def _gradients(self) -> Sequence[torch.Tensor | None]:
        """In the main weights' dtype, and without the loss scale."""
        if self._received is not None:
            return [self._received.get(id(main.tensor)) for main in self._mains]
        if not self._is_stepping:  # the script itself is about to clip
            if self._storage.is_sharded:
                return []
            self._has_script_clipped = True
        self._is_due = True
        gradients = zip(self._mains, self._storage.gradients(), strict=True)
        return [_scaled(gradient, 1 / self._scale, main.tensor.dtype) for main, gradient in gradients]

    def _stranded(self) -> list[Piece]:
        """Without main copies, the engine sums and clips even the gradients of parameters that no optimizer holds."""
        untrained = () if self._storage.has_copies else self._untrained()
        return [(name, item.grad) for name, item in untrained if item.grad is not None]

    def stranded_gradients(self, optimizers: Sequence[Any]) -> Iterable[Piece]:
        return ()

    def compute_weights(self, module: nn.Module | None) -> Iterator[Piece]:
        for name, parameter in modules.parameters_of(self.models).items():
            if name in self._trained:
                yield from _as_held(name, parameter)

    def gradient_sources(self, module: nn.Module) -> Iterable[GradientSource]:
        """Autograd delivers this rank's gradient of the whole parameter, which carries the loss scale."""
        own = (item for item in module._parameters.values() if id(item) in self._names)
        return [(item, partial(self.split, item)) for item in own if item is not None]

    def updated_pieces(self, optimizer: Any, wanted: Collection[int]) -> Iterator[tuple[torch.Tensor, Iterable[Piece]]]:
        return ((main.tensor, self._cut(main, main.tensor)) for main in self._mains if id(main.tensor) in wanted)

    def optimizer_state(self, optimizer: Any) -> Iterator[tuple[str, Piece]]:
        for index, main in enumerate(self._mains):
            for key, value in state_in(self._storage.inner.state.get(main.tensor, {})):
                if value.shape == main.tensor.shape:
                    yield from ((key, piece) for piece in self._cut(main, value))
                elif key == "step" or not self._storage.is_sharded:
                    yield from ((key, (self._names[id(span.parameter)], value)) for span in main.spans)
                else:  # such as a factored moment, which describes this rank's slice and no parameter
                    yield key.replace(".", "_"), (f"{_PARTITION}{index}", value)

    def is_per_rank(self, name: str) -> bool:
        return name.startswith(_PARTITION) and name.removeprefix(_PARTITION).isdigit()

    def _untrained(self) -> list[tuple[str, torch.Tensor]]:
        parameters = modules.parameters_of(self.models)
        seen = {id(item) for name, item in parameters.items() if name in self._trained}
        return [(name, item) for name, item in modules.untied(parameters).items() if id(item) not in seen]

    def untrained(self, optimizers: Sequence[Any]) -> Sequence[Piece]:
        return [piece for name, item in self._untrained() for piece in _partition_or_whole(name, item)]

    def elements_of(self, parameter: torch.Tensor) -> torch.Tensor:
        partition = vars(parameter).get("ds_tensor")
        return parameter if partition is None else partition

    # How is a step watched, and computed again?

    def gradients_now(self, optimizers: Sequence[Any]) -> tuple[Sequence[Any], Any]:
        return self._storage.gradients() if self._is_stepping or not self._storage.is_sharded else [], self._scale

    def why_no_rehearsal(self) -> str | None:
        return None

    def rehearsing(self) -> AbstractContextManager[Any]:
        return rehearsal.beside(self._engine)

    def gathers_weights(self) -> bool:
        return self._engine.zero_optimization_partition_weights()

    # When do things happen?

    def watch(self, events: Events) -> None:
        self._events, optimizer = events, self._storage.optimizer
        events.wrap(*self._storage.first_use(), self._gradients_are_summed)
        events.wrap(self._engine, "_take_model_step", self._step)
        for method in ("scale_if_loss", "backward"):
            if self._storage.has_copies and hasattr(optimizer, method):
                events.wrap(optimizer, method, self._scale_loss)
        for owner, name in _TORCH_CLIPPING if self._storage.is_sharded else ():
            events.wrap(owner, name, self._clip_beside_zero)
        hook = register_optimizer_step_pre_hook(partial(_on_any_step, weakref.ref(self)))
        weakref.finalize(self, hook.remove)
        self._settle_norm()

    def _settle_norm(self) -> None:
        """Refuse a float norm before the first step, and tell the findings what they may hold the norm against."""
        asked = float(self._engine.gradient_clipping())
        self._events.declare(clips=asked > 0, clip_grad=asked, norms_of_all=["grad_norm"])
        self._wants_exact_norm = launcher.wants_exact_norm()
        problem = exact_norm.own_failure() if self._wants_exact_norm else "it is a float norm"
        if problem and asked > 0 and launcher.demands_reproducible_norm():
            raise CapabilityError(
                f"DeepSpeed clips to {asked:g}, and the profile demands a reproducible norm, but {problem}. "
                'Set components.norm = "exact", or set accuracy_mode = false.'
            )

    def _clip_beside_zero(self, original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        """torch's clipping reads `.grad`, which under ZeRO is gone, or is not the sum over the ranks."""
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        own = [item for item in parameters if id(item) in self._names]
        limit = float(args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value", math.inf)))
        if own and limit < math.inf:
            has_gradients = any(item.grad is not None for item in own)
            if has_gradients:
                launcher.refuse_float_norm(f"the script clips to {limit:g} beside ZeRO")
            facts = {"has_gradients": has_gradients, "is_covered": self._storage.threshold() > 0}
            self._events.evidence("clipping beside ZeRO", facts)
        return original(parameters, *args, **kwargs)

    def _scale_loss(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """An optimizer may have a loss scale that the engine never applies, so only this call counts."""
        self._scale = self._storage.loss_scale()
        if self._scale != 1 or self._engine.fp16_enabled():
            self._events.loss_scale(self._scale)
        return original(*args, **kwargs)

    def _step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        events, storage = self._events, self._storage
        scale_before = storage.loss_scale()
        self._optimizer.read_rates()
        self._is_stepping, self._is_due, self._has_begun_update = True, False, False
        try:
            with (
                patches.clipping(),
                storage.taking_norm(self._give_exact_norm if self._wants_exact_norm else None),
                storage.inner.register_step_pre_hook(events.guarded(self._before_inner_step)),
            ):
                result = original(*args, **kwargs)
            is_skipped = not self._received
            self._begin_update()
        finally:
            self._is_stepping, self._received = False, None
        # Without a loss scale, a step that was skipped for its gradients is a fault, which nothing should excuse.
        if self._engine.fp16_enabled():
            events.values("optimizer", AMP_SKIPPED, torch.tensor(float(is_skipped)))
        applied, removed = self._scale, storage.loss_scale()  # the gradients were divided by the one that it has now
        if not is_skipped and not scale_before == applied == removed:
            events.evidence("loss scale", {"due": scale_before, "applied": applied, "removed": removed})
        self._report_norm(scale_before, 1.0 if is_skipped else applied / removed)
        self._scale = 1.0
        events.after_update(self._optimizer)
        return result

    def _gradients_are_summed(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_stepping and self._received is None:
            self._events.gradients_ready()
            self._exact_norm = self._take_exact_norm() if self._wants_exact_norm else None
            self._received = {}
        return original(*args, **kwargs)

    @unintercepted
    def _take_exact_norm(self) -> torch.Tensor:
        """Of the gradients as DeepSpeed's own norm sees them, with the loss scale in them."""
        pairs = zip(self._mains, self._storage.gradients(), strict=True)
        pieces = [piece for main, gradient in pairs if gradient is not None for piece in self._cut(main, gradient)]
        tensors = [held_in(piece) for _, piece in (*pieces, *self._stranded())]
        group = dist.group.WORLD if self._storage.is_sharded else None
        return root(exact_norm.sum_of_squares(tensors, group, self._mains[0].tensor.device))

    def _give_exact_norm(self) -> torch.Tensor:
        assert self._exact_norm is not None
        norm, self._exact_norm = self._exact_norm, None
        return norm

    @unintercepted
    def _before_inner_step(self, inner: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        """A group's gradients are freed after its step, which may also change them. So all but the last are copied."""
        if self._received is None or self._has_begun_update:
            return
        stepped = parameters_of(inner)
        self._received |= dict.fromkeys(map(id, stepped))
        is_last = all(id(main.tensor) in self._received for main in self._mains)
        factor = kwargs.get("grad_scale", 1.0)  # DeepSpeedCPUAdam unscales and clips as it reads
        for main in stepped if self._is_due else ():
            gradient = _scaled(main.grad, factor, main.dtype)
            self._received[id(main)] = gradient if gradient is None or is_last else gradient.clone()
        if is_last:
            self._begin_update()

    def _begin_update(self) -> None:
        if not self._has_begun_update:
            self._has_begun_update = True
            self._received = self._received or {}
            self._events.before_update(self._optimizer)
            self._received = dict.fromkeys(self._received)

    @unintercepted
    def _report_norm(self, scale_before: float, leftover: float) -> None:
        """`leftover` is what scaling and unscaling leave in the gradients. It counts as a part of the factor."""
        norm, threshold = self._storage.norm(scale_before), self._storage.threshold()
        if norm is None:
            if threshold > 0:
                self._events.evidence("clipping", {"sign": "no norm", "threshold": threshold})
            return
        if self._has_script_clipped:
            self._events.declare(norms_of_all=[])  # the engine's norm is of what that left
        # After an overflow, DeepSpeed takes no norm at all.
        is_exact = self._wants_exact_norm and (self._exact_norm is None or not math.isfinite(norm.item()))
        coefficient = self._storage.coefficient(norm) * leftover if threshold > 0 else None
        self._events.norm(norm / leftover, threshold if threshold > 0 else math.inf, is_exact, coefficient)


def _on_any_step(reference: "weakref.ref[DeepSpeed]", optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling() and (adapter := reference()) and not adapter._is_stepping:
        adapter.unseen["framework"] = _STRAY_STEP.format(name=type(optimizer).__name__)


def _pieces_of(name: str, span: Span, flat: torch.Tensor) -> list[Piece]:
    if not span.count:
        return []
    held = flat[span.offset : span.offset + span.count]
    return [(name, shard) for shard in flat_shards(held, shape_of(span.parameter), span.start)]


def _partition_or_whole(name: str, parameter: Any) -> list[Piece]:
    if vars(parameter).get("ds_tensor") is None:
        return [(name, parameter)]
    return _pieces_of(name, partition_of(parameter), parameter.ds_tensor.detach())


def _as_held(name: str, parameter: Any) -> list[Piece]:
    """ZeRO 3 keeps small parameters gathered, and the model then computes on those and not on the partitions."""
    is_gathered = vars(parameter).get("ds_persist") and parameter.ds_status.name == "AVAILABLE"
    return [(name, parameter.detach())] if is_gathered else _partition_or_whole(name, parameter)


def _cast(main: Main) -> torch.Tensor:
    return main.tensor.detach().to(main.spans[0].parameter.dtype)


def _scaled(tensor: torch.Tensor | None, factor: float, dtype: torch.dtype) -> torch.Tensor | None:
    """With the operations that DeepSpeed unscales by, so that an unclipped gradient has the same bits."""
    if tensor is None:
        return None
    wide = tensor.detach().to(dtype)
    return wide if factor == 1 else wide * factor
