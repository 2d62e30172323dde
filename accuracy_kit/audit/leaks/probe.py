"""Change some tokens in a replay, and see which outputs move.

The replay keeps every mask, route and random draw, and has the same shapes. So what does not depend on the change
keeps its bits.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from accuracy_kit.audit.gradients.calls import SAMPLING
from accuracy_kit.audit.gradients.functions import Functions
from accuracy_kit.audit.leaks import layouts
from accuracy_kit.audit.leaks.inputs import Reading
from accuracy_kit.audit.precision import rounding_of, widened
from accuracy_kit.audit.sites import ModuleCall
from accuracy_kit.audit.tape.entries import Entry, FunctionCall, Mark, Operation, Use, Value
from accuracy_kit.audit.tape.replay import Replay, needed_for, roundings_in, wider_than
from accuracy_kit.errors import UnableError

_BATCH_NORMS = (
    "native_batch_norm",
    "_native_batch_norm_legit",
    "cudnn_batch_norm",
    "_batch_norm_with_update",
    "miopen_batch_norm",
)
_EXTREMES = ("amax", "amin", "aminmax", "max", "min")
_MOMENTS = {"mean": 1, "sum": 1, "var": 2, "std": 2, "var_mean": 2, "std_mean": 2}
_LEAST = {torch.float32: 3e-5, torch.float64: 1e-9}
_QUANTIZED = 0.1
"""A tensor's scale follows its largest element, and with it the rounding of all others."""


class BlindError(UnableError):
    """The input does not reach the outputs."""


class Leak(NamedTuple):
    move: float
    sample: int
    position: int
    call: ModuleCall | None
    region: list[Entry]
    """The operations of that call itself."""


class Probe:
    def __init__(
        self,
        reading: Reading,
        entries: list[Entry],
        functions: Functions,
        announce: Callable[[Any], None] | None,
    ) -> None:
        """With `announce` the other ranks replay along, so nothing may be left out."""
        self.reading, self._announce = reading, announce
        self._own = needed_for([reading.output], entries[: entries.index(reading.after) + 1], [reading.after])
        self._entries, self._wide = entries if announce else self._own, wider_than(self._own)
        self._held: dict[Any, dict[Entry, Callable[..., Any]]] = {}
        self._bases: dict[Any, tuple[torch.Tensor, float]] = {}
        closed = [entry for entry in self._own if isinstance(entry, FunctionCall)]
        narrow = 2 * rounding_of(roundings_in(closed)) + _QUANTIZED * any(map(functions.quantizes, closed))
        self._drawn = {entry for entry in closed if functions.samples(entry)}
        self._draws: dict[Any, torch.Tensor] = {}
        self.sensitivity = max(_LEAST[self._wide], narrow)

    def has(self, *names: str) -> bool:
        return any(
            isinstance(entry, FunctionCall)
            or (isinstance(entry, Operation) and any(name in entry.name for name in names))
            for entry in self._own
        )

    def _outputs(
        self, changed: torch.Tensor | None, wide: Any, marks: dict[Mark, torch.Tensor] | None = None
    ) -> torch.Tensor:
        reading, found = self.reading, []
        replay = Replay(self._entries, [reading.output], wide)
        replay.substitutes = self._held.setdefault(wide, _holding(self._own))

        def change(values: dict[Value, torch.Tensor]) -> None:
            if changed is not None:
                values[reading.input.value] = _changed(values[reading.input.value], changed, reading.layout)

        def visit(entry: Entry, values: dict[Value, torch.Tensor]) -> None:
            if entry is reading.input.entry:
                change(values)
            for value in filter(None, entry.outputs if entry in self._drawn else ()):
                values[value] = self._draws.setdefault((value, wide), values[value]).clone()
            if marks is not None and isinstance(entry, Mark) and len(entry.uses[0].value.shape) <= 4:
                marks[entry] = values[entry.uses[0].value].detach().clone()
            if entry is reading.after:
                found.append(values[reading.output].detach().clone())

        if reading.input.entry is None:
            replay.tensor_for(Use(reading.input.value))
            change(replay.values)
        if self._announce:
            self._announce([wide])
        replay.run(visit=visit)
        return reading.output_layout.rows(found[0])

    def _base(self, wide: Any) -> tuple[torch.Tensor, float]:
        """The outputs, and how far they move by themselves, as with atomic sums."""
        if wide not in self._bases:
            outputs = self._outputs(None, wide)
            self._bases[wide] = outputs, 8 * float(_moves(self._outputs(None, wide), outputs).max())
            self.sensitivity = max(self.sensitivity, self._bases[wide][1])
        return self._bases[wide]

    def moves(self, changed: torch.Tensor, is_wide: bool = False) -> torch.Tensor:
        """Relative to a typical output's size, for samples x the outputs' positions."""
        wide = self._wide if is_wide else None
        base, noise = self._base(wide)
        moves = _moves(self._outputs(changed, wide), base)
        return moves * (moves > noise)

    def leak(self, changed: torch.Tensor, guarded: torch.Tensor) -> Leak | None:
        """A convolution by FFT, for one, rounds otherwise after the change. That goes away in wider numbers."""
        if not guarded.any() or not changed.any() or not self.moves(changed)[guarded].any():
            return None
        moves = self.moves(changed, is_wide=True) * guarded
        if moves.max() <= self.sensitivity:
            return None
        sample, column = divmod(int(moves.argmax()), moves.shape[1])
        call = self._first_to_leak(changed, guarded)
        region = [entry for entry in self._own if entry.call is call]
        return Leak(float(moves.max()), sample, column + self.reading.first, call, region)

    def require_effect(self) -> None:
        everything = torch.ones(self.reading.layout[:2], dtype=torch.bool)
        if not self.moves(everything).any():
            raise BlindError("no input moves an output, as while a last layer is zero. Try a later --step")

    @property
    def has_batch_norm(self) -> bool:
        return any(isinstance(held, _HeldNorm) for held in _holding(self._own).values())

    def _first_to_leak(self, changed: torch.Tensor, guarded: torch.Tensor) -> ModuleCall | None:
        """What has leaked as it enters a module is the doing of the module around that one."""
        before, after, own = dict[Mark, torch.Tensor](), dict[Mark, torch.Tensor](), set(self._own)
        self._outputs(None, self._wide, before)
        self._outputs(changed, self._wide, after)
        for mark in (mark for mark in before if mark in own):
            ways = self._guarded_in(before[mark].shape, changed, guarded)
            moves = [_moves(layout.rows(after[mark]), layout.rows(before[mark])) * rows for layout, rows in ways]
            if moves and all(move.max() > _LEAST[self._wide] for move in moves):
                return mark.call if mark.is_exit or not mark.call else mark.call.outer
        return None

    def _guarded_in(
        self, shape: torch.Size, changed: torch.Tensor, guarded: torch.Tensor
    ) -> list[tuple[layouts.Layout, torch.Tensor]]:
        """Each way to read a tensor of this shape, with the rows that must not move."""
        reading, (samples, positions), tokens = self.reading, changed.shape, ~changed
        if reading.is_by_token and not reading.is_foreign:
            tokens = tokens & functional.pad(guarded, (reading.first, positions - guarded.shape[1] - reading.first))
        if positions > 1 and (own := layouts.of_tokens(shape, samples, positions)):
            return [(layout, tokens) for layout in own]
        lengths = (guarded.shape[1] + more for more in (0, 1) if reading.is_foreign)
        others = [layout for length in lengths for layout in layouts.of_tokens(shape, samples, length)]
        is_pooled = bool((changed == changed[:, :1]).all()) or (len(shape) == 2 and not reading.is_by_token)
        others = others or (layouts.of_samples(shape, samples) if is_pooled else [])
        return [(layout, guarded.any(1, keepdim=True)) for layout in others]


def _changed(tensor: torch.Tensor, changed: torch.Tensor, layout: layouts.Layout) -> torch.Tensor:
    """Other rows of the same size stand for other tokens. Floats move by half, and so keep their sign."""
    generator = torch.Generator(tensor.device).manual_seed(0)
    noise = torch.rand(tensor.shape, generator=generator, device=tensor.device, dtype=torch.float32).sub_(0.5)
    typical = float(widened(tensor.detach(), torch.float32).nan_to_num(0, 0, 0).square().mean().sqrt()) or 1.0
    is_signed = bool((tensor < 0).any()) or not tensor.any()
    moved = tensor + noise * (3 * typical if is_signed else tensor.detach())
    return torch.where(layout.spread(changed, tensor), moved.to(tensor.dtype), tensor)


def _moves(after: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
    moves, sizes = [], []
    for new, old in zip(after, before, strict=True):  # all logits at once would be gigabytes
        new, old = widened(new, torch.float32), widened(old, torch.float32)
        moves.append((new - old).nan_to_num(0, 0, 0).norm(dim=-1))
        # Log-probabilities lie far from zero, and masked logits further still.
        finite = old.nan_to_num(0, 0, 0).clamp(-1e4, 1e4)
        sizes.append((finite - finite.mean(-1, keepdim=True) * (old.shape[-1] > 1)).norm(dim=-1))
    return (torch.stack(moves) / (float(torch.stack(sizes).square().mean().sqrt()) or 1.0)).cpu()


def _holding(entries: list[Entry]) -> dict[Entry, Callable[..., Any]]:
    """Batch norm and a tensor's scale couple samples by design. They keep the statistics of the first replay."""
    operations = [entry for entry in entries if isinstance(entry, Operation) and entry.outputs and entry.outputs[0]]
    moments: Counter[Any] = Counter()
    for entry in filter(_is_moment_of_batch, operations):
        moments[entry.call] += _MOMENTS[entry.name]
    held: dict[Entry, Callable[..., Any]] = {}
    for entry in operations:
        is_named = bool(entry.call) and "batch" in type(entry.call and entry.call.module).__name__.lower()
        is_scale = (
            entry.name in _EXTREMES
            and len(entry.uses) == 1
            and all(value is None or value.shape.numel() == 1 for value in entry.outputs)
        )
        if entry.name in _BATCH_NORMS and (is_named or entry.uses[0].value.shape[0] > 1):
            held[entry] = _HeldNorm()
        elif "fake_quant" in entry.name or "_fq_" in entry.name:
            held[entry] = lambda tensor, *_, **__: tensor.clone()
        elif entry.name in ("topk", "sort"):
            held[entry] = _HeldOrder(entry)
        elif (
            is_scale
            or entry.name in SAMPLING
            or entry.name == "batch_norm_stats"
            or (_is_moment_of_batch(entry) and (is_named or moments[entry.call] > 1))
        ):
            held[entry] = _Held(entry.operator)
    return held


def _is_moment_of_batch(entry: Operation) -> bool:
    if (
        entry.name not in _MOMENTS
        or len(entry.arguments[0]) < 2
        or not isinstance(axes := entry.arguments[0][1], list | tuple)
    ):
        return False
    return 0 in axes and entry.outputs[0] is not None and entry.outputs[0].shape.numel() > 1


class _Held:
    def __init__(self, operator: Callable[..., Any]) -> None:
        self._operator, self._result = operator, None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._result is None:
            self._result = self._operator(*args, **kwargs)
        results = self._result if isinstance(self._result, tuple) else (self._result,)
        return [item.detach().clone() for item in results]


class _HeldOrder:
    """The tape keeps which elements were chosen, and so must their values."""

    def __init__(self, entry: Operation) -> None:
        self._entry, self._indices = entry, None

    def __call__(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._indices is None:
            self._indices = self._entry.operator(tensor, *args, **kwargs)[1]
        later = args[1:] if self._entry.name == "topk" else args
        assert self._indices is not None
        return tensor.gather(kwargs.get("dim", later[0] if later else -1), self._indices)


class _HeldNorm:
    def __init__(self) -> None:
        self._moments: tuple[torch.Tensor, torch.Tensor] | None = None

    def __call__(self, tensor: torch.Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
        wide, shape = widened(tensor, torch.float32), (-1, *[1] * (tensor.ndim - 2))
        self._moments = self._moments or torch.var_mean(wide.detach(), [0, *range(2, tensor.ndim)], correction=0)
        scale = (self._moments[0] + rest[-1]).rsqrt()
        result = (wide - self._moments[1].view(shape)) * (scale if weight is None else scale * weight).view(shape)
        return (result if bias is None else result + bias.view(shape)).to(tensor.dtype), self._moments[1], scale
