"""Sample weights, gradients and state on both sides of an optimizer's arithmetic, in the first steps and then rarely.

The hooks lie within all others, so that a hook which clips gradients or clamps weights is no part of the update.
"""

import functools
import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from accuracy_kit.capture import dtensors, graphs
from accuracy_kit.capture.adapters.base import Piece, parameters_of
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.tensors import dtype_name, held_in, local_floats
from accuracy_kit.checks.base import is_sampled
from accuracy_kit.checks.updates import claims, introspection
from accuracy_kit.checks.updates.samples import STATE, TOPIC, UNJUDGED, WIDTH
from accuracy_kit_kernels.dispatch import is_faking, unintercepted

_HALF = WIDTH // 2
_MOST_STATES = 6


class _Part(NamedTuple):
    """The `size` elements from `start` on, of a tensor that the optimizer updates, belong to one weight."""

    name: str
    weight: torch.Tensor
    start: int
    size: int


class _Batch(NamedTuple):
    group: Mapping[str, Any]
    parts: list[_Part]
    entry: dict[str, Any]


class Steps(Listener):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._undo = ExitStack()
        self._hooks: dict[Optimizer, int] = {}
        self._depths = Counter[Optimizer]()
        self._deferred: list[Callable[[], None]] = []
        self._open: dict[Optimizer, list[_Batch]] = {}
        self._is_closed = False
        self._looked_at = -1
        self._attach()

    @property
    def _is_on(self) -> bool:
        done = self.recording.steps - self.recording.first_step
        is_aside = self._is_closed or graphs.is_capturing() or is_faking()
        return is_sampled(done) and not is_aside

    def _attach(self) -> None:
        for outer in self.recording.optimizers:
            for optimizer in introspection.innermost(outer):
                if optimizer not in self._hooks:
                    before = optimizer.register_step_pre_hook(self._hook(functools.partial(self._before, outer)))
                    after = optimizer.register_step_post_hook(self._hook(self._after))
                    optimizer._optimizer_step_post_hooks.move_to_end(after.id, last=False)  # type: ignore[attr-defined]
                    self._hooks[optimizer] = self._undo.enter_context(before).id
                    self._undo.enter_context(after)
                if self._hooks[optimizer] in (hooks := optimizer._optimizer_step_pre_hooks):
                    hooks.move_to_end(self._hooks[optimizer])  # type: ignore[attr-defined]

    def _hook(self, work: Callable[..., None]) -> Callable[..., None]:
        # Keeping the compiler out imports it, which the reference training has no other need for.
        if set(self.recording.adapter.torch_calls) == {"step"}:
            return functools.partial(self.recording.shield.run, work)
        return self.guarded(work)

    def on_any_backward(self) -> None:
        """The script may have added optimizers or hooks."""
        if self._looked_at != self.recording.steps and self._is_on and not _is_within_a_hook():
            self._looked_at = self.recording.steps
            self._attach()

    def after_write(self, step: int) -> None:
        """Forget a step that raised."""
        if not self._open and not self._deferred:
            return
        self._depths, self._open, self._deferred = Counter(), {}, []

    def close(self) -> None:
        self._is_closed = True
        if not _is_within_a_hook():
            self._undo.close()

    def _before(self, outer: Any, optimizer: Optimizer, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not self._is_on:
            return
        self._depths[optimizer] += 1
        if self._depths[optimizer] > 1:  # a subclass calls its base's step
            return
        self._open[optimizer] = []
        given = {key: value for key, value in (*enumerate(args[1:]), *kwargs.items()) if value is not None}
        others = {key: value for key, value in given.items() if key not in (0, "closure") or not callable(value)}
        read = functools.partial(self._read_before, outer, optimizer, others)
        if len(others) < len(given):
            self._deferred.append(read)  # the closure has yet to make the gradients
        else:
            read()

    def before_update(self, optimizer: Optimizer) -> None:
        while self._deferred:
            self._deferred.pop()()

    @unintercepted
    @torch.no_grad()
    def _read_before(self, outer: Any, optimizer: Optimizer, arguments: Mapping[Any, Any]) -> None:
        identity = introspection.identity_of(optimizer)
        if identity["claim"] == "other" or arguments.keys() - {"grad_scale", "bf16_copy"}:
            self._give_up(optimizer, "other" if identity["claim"] == "other" else "arguments")
            return
        weights = parameters_of(optimizer)
        copies, parts_of = Counter(map(id, weights)), self._parts_of(outer, optimizer, weights)
        # A fused optimizer unscales for AMP, and DeepSpeedCPUAdam is handed a factor.
        scaling = {key: vars(optimizer).get(key) for key in ("grad_scale", "found_inf")}
        scaling["factor"] = arguments.get("grad_scale")
        common = identity | {
            "scaling": {key: value for key, raw in scaling.items() if (value := introspection.number(raw)) is not None},
            "elsewhere": {key: introspection.values_elsewhere(optimizer, key) for key in ("lr", "decay")},
        }
        for group in optimizer.param_groups:
            alike = defaultdict[tuple[Any, ...], list[_Part]](list)
            for weight in group["params"]:
                alike[dtensors.local_or_itself(weight).device, weight.dtype] += parts_of.pop(id(weight), ())
            for parts in filter(None, alike.values()):
                settings = introspection.settings_of(optimizer, group)
                if not settings.keys() >= ({"lr"} if identity["formula"] == "sgd" else {"lr", "beta1", "beta2", "eps"}):
                    self._give_up(optimizer, "settings")
                    continue
                entry = common | {
                    "settings": settings,
                    "foreign": tuple(introspection.foreign_settings(optimizer, group, [part.weight for part in parts])),
                    "parts": tuple(
                        (name, size, copies[id(weight)], dtensors.local_or_itself(weight).is_contiguous())
                        for name, weight, _, size in parts
                    ),
                    "before": _read(optimizer, group, parts, with_gradients=True),
                }
                self._open.setdefault(optimizer, []).append(_Batch(group, parts, entry))

    @unintercepted
    @torch.no_grad()
    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer not in self._open:
            return
        self._depths[optimizer] -= 1
        if self._depths[optimizer] > 0:
            return
        self._deferred = []
        for group, parts, entry in self._open.pop(optimizer):
            after = _read(optimizer, group, parts, with_gradients=False)
            rate = introspection.settings_of(optimizer, group).get("lr")
            self.recording.add_evidence(TOPIC, entry | {"after": after, "later_lr": rate})

    def _give_up(self, optimizer: Optimizer, reason: str) -> None:
        self.recording.add_evidence(UNJUDGED, (type(optimizer).__name__, reason))

    def _parts_of(self, outer: Any, optimizer: Optimizer, weights: Sequence[torch.Tensor]) -> dict[int, list[_Part]]:
        due = [weight for weight in weights if _gradient_of(weight) is not None and weight.numel()]
        held = {id(weight): local for weight in due if (local := _like(weight, weight)) is not None}
        places = Counter(local.data_ptr() for local in held.values())
        # Another process may write to shared memory meanwhile, as in Hogwild.
        readable = {
            key
            for key, local in held.items()
            if not local.numel() or (places[local.data_ptr()] == 1 and not (local.is_cpu and local.is_shared()))
        }
        readable -= {id(weight) for weight in due if _like(weight, _gradient_of(weight)) is None}
        found = {
            id(weight): list(_parts_in(weight, held[id(weight)], self.recording.chosen(pieces)))
            for weight, pieces in self.recording.adapter.updated_pieces(outer, readable)
        }
        if any(id(weight) not in found for weight in due):
            self._give_up(optimizer, "tensors")
        return found


def _is_within_a_hook() -> bool:
    """Whether torch is going through a step's hooks, which must not change meanwhile. In a closure it is not."""
    frame: Any = inspect.currentframe()
    callee = None
    while frame:
        is_step = frame.f_code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper"
        if is_step and callee is not getattr(frame.f_locals.get("func"), "__code__", None):
            return True
        frame, callee = frame.f_back, frame.f_code
    return False


def _gradient_of(weight: torch.Tensor) -> Any:
    return vars(weight).get("decoupled_grad", weight.grad)


def _like(weight: torch.Tensor, tensor: Any) -> torch.Tensor | None:
    """This rank's elements of a tensor, if they are plain floats that match those of the weight one for one."""
    if not isinstance(tensor, torch.Tensor) or getattr(tensor, "placements", 0) != getattr(weight, "placements", 0):
        return None
    local = local_floats(tensor)
    fits = local is not None and local.element_size() > 1 and local.shape == dtensors.local_or_itself(weight).shape
    return local if fits else None


def _parts_in(weight: torch.Tensor, local: torch.Tensor, pieces: Iterable[Piece]) -> Iterator[_Part]:
    """A flat buffer has many weights, whose pieces are views of it."""
    spans: dict[str, tuple[int, int]] = {}
    for name, piece in pieces:
        view = dtensors.local_or_itself(held_in(piece))
        start = (view.data_ptr() - local.data_ptr()) // local.element_size()
        end = start + view.numel()
        if not local.is_contiguous() or not 0 <= start <= end <= local.numel():
            start, end = 0, local.numel()
        if view.numel():
            low, high = spans.get(name, (start, end))
            spans[name] = min(low, start), max(high, end)
    return (_Part(name, weight, start, end - start) for name, (start, end) in spans.items())


def _read(optimizer: Optimizer, group: Mapping[str, Any], parts: list[_Part], with_gradients: bool) -> dict[str, Any]:
    weights = [part.weight for part in parts]
    states = [introspection.state_of(optimizer, weight) for weight in weights]
    keys = dict.fromkeys(key for state in states for key, value in state.items() if value is not None)
    columns: dict[str, list[Any]] = {"weight": weights}
    if with_gradients:
        columns["grad"] = list(map(_gradient_of, weights))
    foreign = []
    for key in [key for key in keys if key not in claims.COUNTERS][:_MOST_STATES]:
        columns[f"{STATE}{key}"] = [state.get(key) for state in states]
    samples, dtypes = {}, {}
    for column, tensors in columns.items():
        held = list(map(_like, weights, tensors))
        if found := {dtype_name(local.dtype) for local in held if local is not None}:
            samples[column], dtypes[column] = _gathered(held, parts), tuple(sorted(found))
        else:
            foreign.append(column.removeprefix(STATE))
    counters = introspection.counters_of(optimizer, group, weights)
    return {"samples": samples, "dtypes": dtypes, "foreign": tuple(foreign), "counters": counters}


def _gathered(tensors: Sequence[torch.Tensor | None], parts: Sequence[_Part]) -> torch.Tensor:
    """A row for each part, of NaN if it has no such tensor. Most rows are views, so that one launch copies them all."""
    first = next(tensor for tensor in tensors if tensor is not None)
    missing = first.new_full((1, 2, _HALF), math.nan)
    rows = [
        missing if tensor is None or tensor.device != first.device else _row(tensor, part.start, part.size)
        for tensor, part in zip(tensors, parts, strict=True)
    ]
    return torch.cat(rows).float()


def _row(tensor: torch.Tensor, start: int, size: int) -> torch.Tensor:
    """Half of the samples count on from the first element, and half back from the last."""
    if size >= WIDTH and tensor.is_contiguous():
        return tensor.as_strided((1, 2, _HALF), (0, *_strides(size)), tensor.storage_offset() + start)
    indices = _indices(start, size, tensor.device)
    # Apple's MPS has no `take`, which elsewhere spares a strided tensor the copy.
    return tensor.reshape(-1)[indices] if tensor.is_mps else tensor.take(indices)


@functools.lru_cache(maxsize=4096)
def _strides(size: int) -> tuple[int, int]:
    """A stride that shared a factor with a matrix's width would miss most of its columns."""
    stride = next(stride for stride in range((size - 1) // (WIDTH - 1), 0, -1) if math.gcd(stride, size) == 1)
    return size - 1 - (_HALF - 1) * stride, stride


@functools.lru_cache(maxsize=4096)
def _indices(start: int, size: int, device: torch.device) -> torch.Tensor:
    order = torch.arange(WIDTH, device=device).view(1, 2, _HALF)
    if size < WIDTH:
        return start + order * size // WIDTH
    leap, stride = _strides(size)
    return start + order // _HALF * leap + order % _HALF * stride
