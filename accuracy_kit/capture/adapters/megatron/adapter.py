"""Record Megatron's training under its checkpoint keys, whatever its layout."""

import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, Self

import torch
from torch import nn

from accuracy_kit.capture import dtensors, exact_norm, launcher, modules, patches
from accuracy_kit.capture.adapters.base import (
    Adapter,
    Events,
    GradientSource,
    Piece,
    Training,
    UnknownInsides,
    parameters_of,
    reading_insides,
)
from accuracy_kit.capture.adapters.megatron import norms, rehearsal
from accuracy_kit.capture.adapters.megatron.placement import Cutter, Placement
from accuracy_kit.capture.adapters.megatron.storage import Holding, fsdp_holdings_of, holdings_of, is_a, leaves_of
from accuracy_kit.capture.adapters.megatron.views import Views, cast
from accuracy_kit.capture.tensors import tensors_in
from accuracy_kit.errors import CapabilityError
from accuracy_kit.records.schema import AMP_SKIPPED, LOGGED_RATE

_WRAPPERS = ("_BaseDataParallel", "DistributedDataParallel", "Float16Module", "MegatronFSDP")
_MAIN_LOSS = "lm loss"
_NO_TOKEN_LOSSES = (
    "the model took its loss without compute_language_model_loss, so the tokens' losses were not seen. "
    "Pass it the labels, or record them with Recorder.record_loss"
)


class Megatron(Adapter):
    name = "megatron"
    torch_calls = ("forward",)
    records_initial_optimizer_state = False
    accumulates_gradients = is_sequence_first = True

    def __init__(self, optimizer: Any, wrappers: Sequence[nn.Module]) -> None:
        chunks = sorted(map(_unwrapped, wrappers), key=lambda chunk: getattr(chunk, "vp_stage", None) or 0)
        super().__init__({f"chunk{index}." if len(chunks) > 1 else "": chunk for index, chunk in enumerate(chunks)})
        self._optimizer, self._leaves, self._wrappers = optimizer, leaves_of(optimizer), wrappers
        holdings = _holdings(optimizer, wrappers)
        originals = {id(holding.main): holding.parameter for holding in holdings}
        self._placement = Placement(chunks, lambda parameter: originals.get(id(parameter), parameter))
        self.copies = self._placement.copies
        self.ties = [[weight, copy] for copy, weight in self.copies.items()]
        self._holdings = {id(holding.main): holding for holding in holdings}
        self._mains = {key: self._cutter(item.parameter, item.main, item.start) for key, item in self._holdings.items()}
        if any(id(parameter) not in self._mains for parameter in parameters_of(optimizer)):
            raise UnknownInsides(f"its {type(self._leaves[0]).__name__} updates tensors that belong to no parameter")
        self._views = Views()
        self._wholes: dict[int, Cutter] = {}
        self._compute_dtypes = {
            block.name: item.parameter.dtype
            for item in holdings
            for block in self._placement.blocks[id(item.parameter)]
        }
        self._computing: dict[int, tuple[Cutter, Callable[[], torch.Tensor]]] = {}
        self._frozen: list[tuple[Cutter, torch.Tensor]] = []
        self._follow_parameters(chunks, holdings)
        self._buffers = [
            (module, key, self._cutter(buffer, buffer, 0))
            for chunk in chunks
            for module in chunk.modules()
            for key, buffer in module._buffers.items()
            if buffer is not None and id(buffer) in self._placement.blocks
        ]
        for method in ("step", "prepare_grads", "step_with_ready_grads", "get_grad_norm"):
            getattr(optimizer, method)  # a release that lacks one must fail here, where there is still a fallback
        self._loop = _training_loop()
        self._device = parameters_of(optimizer)[0].device
        self._has_begun_update = self._awaits_log = False
        self._exact: norms.ExactNorm | None = None
        self._fork_norm: Any = None

    @classmethod
    def claim(cls, training: Training) -> Self | None:
        if "megatron.core.optimizer.optimizer" not in sys.modules:
            return None
        with reading_insides():
            found = _find(training)
            return cls(*found) if found else None

    def optimizers(self, training: Training) -> Sequence[Any]:
        return [self._optimizer]

    # Which piece of which logical tensor is this?

    def _cutter(self, parameter: torch.Tensor, held: torch.Tensor, start: int) -> Cutter:
        return Cutter(self._placement.blocks[id(parameter)], start, dtensors.local_or_itself(held).numel())

    def _follow_parameters(self, chunks: Sequence[nn.Module], holdings: Sequence[Holding]) -> None:
        trained = set(map(id, parameters_of(self._optimizer)))
        for holding in holdings:
            if holding.compute:
                cutter = self._cutter(holding.parameter, holding.compute(), holding.compute_start)
                self._computing[id(holding.parameter)] = self._computing[id(holding.main)] = (cutter, holding.compute)
            if id(holding.main) not in trained and not holding.parameter.requires_grad:
                self._frozen.append((self._mains[id(holding.main)], holding.main))
        for item in (parameter for chunk in chunks for parameter in chunk.parameters()):
            parameter = self._holdings[id(item)].parameter if id(item) in self._holdings else item
            if id(item) in self._computing:
                continue
            if type(parameter.data) is not torch.Tensor:
                raise UnknownInsides(f"its model has parameters of the class {type(parameter.data).__name__}")
            cutter = self._cutter(parameter, parameter, 0)
            if parameter.requires_grad:
                self._computing[id(item)] = self._computing[id(parameter)] = (cutter, parameter.detach)
            elif id(item) not in self._holdings:
                self._frozen.append((cutter, parameter))

    def split(self, parameter: torch.Tensor, tensor: torch.Tensor) -> Iterable[Piece]:
        """FSDP's DTensors are cut unevenly, which their placements do not say."""
        return self._mains[id(parameter)](dtensors.local_or_itself(tensor))

    def pieces(self, kind: str, parameters: Sequence[torch.Tensor]) -> Iterator[Piece]:
        if kind == "cast_weight":
            return iter(cast(list(self.pieces("weight", parameters)), self._compute_dtypes))
        tensors = list(map(_gradient_of, parameters)) if kind == "grad" else parameters
        pairs = (pair for pair in zip(parameters, tensors, strict=True) if pair[1] is not None)
        return self._views.of(kind, tensors, (piece for pair in pairs for piece in self.split(*pair)))

    def compute_weights(self, module: nn.Module | None) -> Iterator[Piece]:
        """With `overlap_param_gather`, a chunk's weights are whole only once its forward pass has run."""
        for parameter in module.parameters() if module else ():
            if id(parameter) in self._computing and parameter.requires_grad:
                cutter, read = self._computing[id(parameter)]
                yield from cutter(read())

    def gradient_sources(self, module: nn.Module) -> Iterator[GradientSource]:
        for parameter in module._parameters.values():
            if parameter is not None and id(parameter) in self._placement.blocks and not dtensors.is_dtensor(parameter):
                if id(parameter) not in self._wholes:
                    self._wholes[id(parameter)] = self._cutter(parameter, parameter, 0)
                yield parameter, self._wholes[id(parameter)]

    def optimizer_state(self, optimizer: Any) -> Iterator[tuple[str, Piece]]:
        inner = [leaf.optimizer for leaf in self._leaves]
        values = [value for own in inner for state in own.state.values() for value in state.values()]
        return self._views.of("optimizer", values, chain.from_iterable(map(super().optimizer_state, inner)))

    def untrained(self, optimizers: Sequence[Any]) -> Sequence[Piece]:
        return [piece for cutter, parameter in self._frozen for piece in cutter(dtensors.local_or_itself(parameter))]

    def stranded_gradients(self, optimizers: Sequence[Any]) -> Iterable[Piece]:
        return ()

    def buffers(self) -> Iterable[Piece]:
        return [piece for module, key, cutter in self._buffers for piece in cutter(getattr(module, key))]

    def buffers_are_per_rank(self) -> bool:
        return False

    def names(self) -> Sequence[str]:
        return list(self._placement.positions)

    def positions(self) -> Mapping[str, int]:
        return self._placement.positions

    # How is a step watched, and computed again?

    def gradients_now(self, optimizers: Sequence[Any]) -> tuple[Sequence[Any], Any]:
        return list(map(_gradient_of, parameters_of(self._optimizer))), None

    def loss_scale(self) -> torch.Tensor | None:
        return self._optimizer.get_loss_scale() if self._optimizer.config.fp16 else None

    def why_no_rehearsal(self) -> str | None:
        feature = rehearsal.obstacle(self.models.values(), self._wrappers)
        return feature and f"a step cannot be computed again under Megatron with {feature}"

    def rehearsing(self) -> AbstractContextManager[Any]:
        return rehearsal.beside(self._wrappers)

    def situation(self) -> Callable[[], None]:
        return rehearsal.situation(self.models.values())

    # When do things happen?

    def watch(self, events: Events) -> None:
        self._events, optimizer = events, self._optimizer
        events.wrap(optimizer, "prepare_grads", self._prepare_gradients)
        events.wrap(optimizer, "step_with_ready_grads", self._update)
        events.wrap(optimizer, "step", self._step)
        self._settle_norm()
        for chunk in self.models.values():
            if getattr(chunk, "post_process", False):
                self.unseen["token_loss"] = _NO_TOKEN_LOSSES
            if hasattr(chunk, "compute_language_model_loss"):
                events.wrap(chunk, "compute_language_model_loss", self._token_losses)
        schedules = sys.modules.get("megatron.core.pipeline_parallel.schedules")
        if self._loop:
            events.wrap(self._loop, "training_log", self._log)
        elif hasattr(schedules, "forward_step_calc_loss"):
            events.wrap(schedules, "forward_step_calc_loss", self._micro_batch_loss)

    def _settle_norm(self) -> None:
        """Refuse a float norm before the first step, and tell the findings what they may hold the norms against."""
        optimizer, config = self._optimizer, self._optimizer.config
        asked = float(self._loop.get_args().clip_grad if self._loop else config.clip_grad)
        has_one_norm = norms.has_one_norm(optimizer)
        # Unless they are in BF16, Megatron takes the parameters' norm from the model: rounded, or before its gather.
        is_of_mains = config.bf16 or not (config.fp16 or getattr(config, "overlap_param_gather", False))
        whole = ["grad_norm"] * has_one_norm + ["param_norm"] * is_of_mains
        self._events.declare(clips=asked > 0, clip_grad=asked, norms_of_all=whole)
        if not has_one_norm:
            problem: str | None = "a part of the model is clipped by a norm of its own"
        elif launcher.wants_exact_norm():
            problem = exact_norm.own_failure()
            self._exact = norms.ExactNorm(optimizer, self._device, self._events.wrap)
        elif not (problem := norms.why_not_reproducible(optimizer, self._device)):
            self._events.wrap(optimizer, "get_grad_norm", self._take_fork_norm)
        if problem and asked > 0 and launcher.demands_reproducible_norm():
            remedy = 'Set components.norm = "exact"' if has_one_norm else "Clip all by one norm"
            raise CapabilityError(
                f"Megatron clips to {asked:g}, and the profile demands a reproducible norm, but {problem}. "
                f"{remedy}, or set accuracy_mode = false."
            )

    def _take_fork_norm(self, original: Callable[[], Any]) -> Any:
        self._fork_norm = original()
        return self._fork_norm

    def _token_losses(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        losses = result[0] if isinstance(result, tuple) else result
        if torch.is_grad_enabled() and not patches.is_recomputing():
            self.unseen.pop("token_loss", None)
            self._events.loss(None, losses)
        return result

    def _micro_batch_loss(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Without Megatron-LM's loop nothing sums the losses, so each rank's own are recorded."""
        reports = _arguments(original, args, kwargs).get("forward_data_store", [])
        before = len(reports)
        result = original(*args, **kwargs)
        if len(reports) > before and torch.is_grad_enabled():
            self._add_losses(reports[-1], per_rank=True)
        return result

    def _add_losses(self, report: Any, per_rank: bool) -> None:
        """A loss is reported as one number, or as a sum and a count."""
        losses = {name: loss.detach().flatten() for name, loss in tensors_in("", report, numbers=True)}
        for name, loss in losses.items():
            if loss.numel() in (1, 2):
                value = loss[0] if loss.numel() == 1 else loss[0] / loss[1].clamp(min=1)
                self._events.values("loss", "loss" if name == _MAIN_LOSS or len(losses) == 1 else name, value, per_rank)

    def _prepare_gradients(self, original: Callable[[], bool]) -> bool:
        has_overflowed = original()
        self._events.gradients_ready()
        return has_overflowed

    def _update(self, original: Callable[[], bool]) -> bool:
        self._has_begun_update = True
        self._events.before_update(self._optimizer)
        self._views.forget("grad")
        return original()

    def _step(self, original: Callable[[], Any]) -> Any:
        events, self._has_begun_update = self._events, False
        with patches.clipping():
            result = original()
        norm, threshold = result[1], self._optimizer.config.clip_grad
        is_skipped = not self._has_begun_update
        if is_skipped:
            events.before_update(self._optimizer)
            self._views.forget("grad")
        if is_skipped or self._optimizer.config.fp16:
            events.values("optimizer", AMP_SKIPPED, torch.tensor(float(is_skipped)))
        # An optimizer that does not clip reports 0 or None, unless it is a chain.
        if norm is not None and (threshold > 0 or hasattr(self._optimizer, "chained_optimizers")):
            value = norm.reshape(()) if isinstance(norm, torch.Tensor) else torch.tensor(norm, dtype=torch.float64)
            events.norm(value, threshold or math.inf, norm is (self._exact.latest if self._exact else self._fork_norm))
        self._awaits_log = self._loop is not None
        if not self._awaits_log:
            self._end_step()
        return result

    def _log(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Megatron-LM's loop has now summed the losses, and may have touched the weights again."""
        if self._awaits_log:
            self._awaits_log, logged = False, _arguments(original, args, kwargs)
            self._add_losses(logged.get("loss_dict"), per_rank=False)
            if logged.get("params_norm") is not None:
                self._events.values("param_norm", "param_norm", logged["params_norm"])
            if logged.get("learning_rate") is not None:
                self._events.values("lr", LOGGED_RATE, logged["learning_rate"])
            self._end_step()
        return original(*args, **kwargs)

    def _end_step(self) -> None:
        tracker = rehearsal.generators()
        states = tracker.get_states() if tracker else {}
        read = [state.get_state() if isinstance(state, torch.Generator) else state for state in states.values()]
        self._events.tensors("rng", list(zip(states, read, strict=True)), per_rank=True)
        self._events.after_update(self._optimizer)


def _find(training: Training) -> tuple[Any, list[nn.Module]] | None:
    """Megatron's outermost optimizer for the model that is about to run, and that model's chunks in their wrappers."""
    optimizers = [item for item in training.optimizers if is_a(item, "MegatronOptimizer")]
    wrappers = list(training.visible_models.values())
    if training.models is None:
        base = sys.modules["megatron.core.optimizer.optimizer"].MegatronOptimizer
        live = modules.live_instances(base | nn.Module)
        optimizers = [item for item in live if isinstance(item, base)]
        links = {id(link) for item in optimizers for link in getattr(item, "chained_optimizers", ())}
        optimizers = [item for item in optimizers if id(item) not in links]
        wrappers = [item for item in live if is_a(item, "_BaseDataParallel")] or wrappers
    shown = {id(item) for model in training.visible_models.values() for item in model.parameters()}
    for optimizer in optimizers:
        trained = set(map(id, parameters_of(optimizer)))
        held = [item for item in _holdings(optimizer, wrappers) if id(item.main) in trained]
        own = {id(tensor) for item in held for tensor in (item.parameter, item.main)}
        # A rank may hold no slice of a chunk, which the distributed optimizer still knows.
        known = {id(chunk) for leaf in leaves_of(optimizer) for chunk in getattr(leaf, "model_chunks", ())}
        mine = [item for item in wrappers if id(item) in known or not own.isdisjoint(map(id, item.parameters()))]
        if any(id(item) in shown for wrapper in mine for item in wrapper.parameters()):
            return optimizer, mine
    if optimizers:
        raise UnknownInsides("none of its optimizers is known to train the model that runs")
    return None


def _holdings(optimizer: Any, wrappers: Iterable[nn.Module]) -> list[Holding]:
    holdings = [holding for leaf in leaves_of(optimizer) for holding in holdings_of(leaf)]
    return holdings + [holding for wrapper in wrappers for holding in fsdp_holdings_of(wrapper)]


def _training_loop() -> Any:
    """Megatron-LM's module, if its loop is what runs."""
    loop = sys.modules.get("megatron.training.training")
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    is_running = loop and any(frame.f_globals is vars(loop) and frame.f_code.co_name == "train" for frame in frames)
    return loop if is_running and hasattr(loop, "training_log") else None


def _unwrapped(module: Any) -> nn.Module:
    return _unwrapped(module.module) if is_a(module, *_WRAPPERS) else module


def _gradient_of(parameter: torch.Tensor) -> Any:
    return vars(parameter).get("decoupled_grad", parameter.grad)


def _arguments(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    return inspect.signature(function).bind(*args, **kwargs).arguments
