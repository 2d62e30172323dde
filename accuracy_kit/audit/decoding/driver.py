"""Call a model on all tokens at once, or piece by piece with its cache. All ranks do so in step."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from accuracy_kit.audit.decoding.interface import CACHE
from accuracy_kit.audit.decoding.state import State
from accuracy_kit.audit.decoding.subjects import Sample, Subject
from accuracy_kit.audit.decoding.ways import FORM_BY_AXES, Forms, Way
from accuracy_kit.audit.decoding.widening import widening
from accuracy_kit.audit.precision import is_float
from accuracy_kit.audit.tape import ranks

Result = TypeVar("Result")
_MOST_FEATURES = 4096


class CallError(Exception):
    """The model raised on some rank, or returned no outputs for the tokens."""


class NoOutputsError(CallError):
    pass


class Text(NamedTuple):
    tokens: torch.Tensor
    pads: tuple[int, ...]
    """How many tokens at the left of each row are padding."""

    @property
    def is_real(self) -> torch.Tensor:
        places = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        return places >= places.new_tensor(self.pads)[:, None]

    def until(self, end: int) -> "Text":
        return self._replace(tokens=self.tokens[:, :end])


class Piece(NamedTuple):
    end: int
    outputs: torch.Tensor
    """[rows, tokens, features], for the last tokens before `end`. Some models give only the very last."""
    has_cache: bool
    """Whether one was returned or filled."""


class Driver:
    def __init__(self, subject: Subject, sample: Sample, state: State) -> None:
        self.subject, self.sample, self._state = subject, sample, state
        self.dtype: torch.dtype | None = None
        """What the calls are widened to."""
        interface = subject.interface
        positions = {name: form for name, form in interface.positions.items() if interface.is_required(name)}
        positions |= {name: FORM_BY_AXES[min(axes, 2)] for name, axes in sample.positions.items()}
        self.as_trained = Forms(tuple(positions.items()), sample.mask)

    def whole(self, text: Text, forms: Forms | None = None) -> torch.Tensor:
        """The outputs of one pass without a cache."""
        self._begin()
        rows, length = text.tokens.shape
        arguments = self._arguments(text, 0, length, forms or self.as_trained)
        arguments |= dict.fromkeys(self.subject.interface.switches, False)
        return self._in_step(lambda: _outputs_in(self.subject.callee(**arguments), rows, length, True)[1])

    def pieces(self, text: Text, ends: tuple[int, ...], way: Way) -> Iterator[Piece]:
        self._begin()
        interface, (rows, length) = self.subject.interface, text.tokens.shape
        cache = self._in_step(lambda: way.start.make(rows, length))
        for name in interface.resets if cache is None and not interface.setups else ():
            self._in_step(getattr(self.subject.module, name))
        for start, end in zip((0, *ends), ends, strict=False):
            arguments = self._arguments(text, start, end, way.forms) | dict.fromkeys(interface.switches, True)
            if way.start.repeats:
                arguments[interface.tokens] = text.tokens[:, :end].clone()
            if interface.cache:
                arguments[interface.cache] = cache
            if hasattr(cache, "sequence_len_offset"):
                cache.sequence_len_offset = start
            elif hasattr(cache, "seqlen_offset"):
                cache.seqlen_offset = start
            outputs, returned = self._decode(arguments, rows, end - start, way.start.pick)
            cache = cache if returned is None else returned
            yield Piece(end, outputs, _holds_tensors(cache))

    def _decode(self, arguments: dict[str, Any], rows: int, count: int, pick: int) -> tuple[torch.Tensor, Any]:
        def work() -> tuple[torch.Tensor, Any]:
            result = self.subject.callee(**arguments)
            original, outputs = _outputs_in(result, rows, count, False)
            return outputs, _cache_in(result, original, pick) if self.subject.interface.cache else None

        return self._in_step(work)

    def _begin(self) -> None:
        self._state.lend(self.dtype)
        # `eval()` may do more, such as to merge an adapter into the weights.
        for module in (*self.subject.callee.modules(), *self.subject.module.modules()):
            module.training = False

    def _arguments(self, text: Text, start: int, end: int, forms: Forms) -> dict[str, Any]:
        interface, sample, rows = self.subject.interface, self.sample, len(text.pads)
        arguments: dict[str, Any] = {name: None for name in interface.declared if interface.is_required(name)}
        arguments |= sample.constant | {name: item[:rows].clone() for name, item in sample.by_row.items()}
        for name, item in sample.by_token.items():
            arguments[name] = padded(item[:rows], text.pads)[:, start:end].contiguous()
        arguments[interface.tokens] = text.tokens[:, start:end].clone(memory_format=torch.contiguous_format)
        slots = torch.arange(start, end, device=text.tokens.device)
        places = {"offset": start, "slots": slots, "rows": (slots - slots.new_tensor(text.pads)[:, None]).clamp(min=0)}
        arguments |= {name: places[form] for name, form in forms.positions}
        if forms.mask and interface.mask:
            span = {"seen": slice(end), "new": slice(start, end), "all": slice(None)}[forms.span]
            arguments[interface.mask] = forms.mask.built(text.is_real[:, span], start, end)
        if interface.is_megatrons:
            arguments["runtime_gather_output"] = True
        return arguments

    def _in_step(self, work: Callable[[], Result]) -> Result:
        result, failure, is_full = None, None, False
        try:
            with widening(self.subject.callee, self.dtype):
                result = work()
        except Exception as error:
            is_full = isinstance(error, torch.OutOfMemoryError | MemoryError)
            first_line = str(error).strip().partition("\n")[0][:200]
            failure = error if isinstance(error, CallError) else CallError(f"{type(error).__name__}: {first_line}")
        everyone = ranks.gathered((failure, is_full))
        if any(is_full for _, is_full in everyone):
            raise MemoryError
        if failure := next((failure for failure, _ in everyone if failure), None):
            raise failure
        return result  # type: ignore[return-value]


def padded(rows: torch.Tensor, pads: tuple[int, ...]) -> torch.Tensor:
    """Each row's last tokens become its padding. They are valid ones, and show at once if they are attended to."""
    return torch.stack([row.roll(count, 0) for row, count in zip(rows, pads, strict=True)])


def gaps(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """For each token, relative to its outputs."""
    if found.shape != expected.shape:
        raise CallError(f"its outputs have the shape {list(found.shape)} in place of {list(expected.shape)}")
    found, expected = found.double(), expected.double()
    # A token that can never be chosen has a logit of minus infinity, or one so low that it would hide the others.
    is_shut = (found == expected) & (expected <= -1e4)
    difference, size = (torch.where(is_shut, 0, item).norm(dim=-1) for item in (found - expected, expected))
    return (difference / size.clamp(min=1e-30)).nan_to_num(math.inf, math.inf)


def largest(number: torch.Tensor | float) -> float:
    """Over the ranks, which must all decide alike."""
    return max(ranks.gathered(float(number)))


def _parts_of(result: Any) -> list[tuple[str, Any]]:
    if isinstance(result, Mapping):
        return [(str(name), item) for name, item in result.items()]
    if isinstance(result, tuple | list):
        return list(zip(getattr(result, "_fields", [""] * len(result)), result, strict=True))
    return [("", result)] if isinstance(result, torch.Tensor) else list(getattr(result, "__dict__", {}).items())


def _outputs_in(result: Any, rows: int, count: int, is_whole: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """As they were returned, and as [rows, tokens, features]."""
    for _, original in sorted(_parts_of(result), key=lambda part: part[0] != "logits"):
        if not is_float(original) or original.ndim < 2:
            continue
        item = original.full_tensor() if hasattr(original, "full_tensor") else original
        if item.ndim == 2 and len(item) in (rows * count, *(() if is_whole else (rows,))):
            item = item.reshape(rows, -1, item.shape[-1])
        elif item.ndim > 2 and item.shape[:2] == (count, rows) and count != rows:
            item = item.transpose(0, 1)
        if item.ndim > 2 and item.shape[:2] in ((rows, count), (rows, 1)):
            item = item.flatten(2)
            return original, item[..., :: -(-item.shape[-1] // _MOST_FEATURES)].clone()
    raise NoOutputsError("it returns no outputs for each token")


def _cache_in(result: Any, outputs: torch.Tensor, pick: int) -> Any:
    parts = [(name, item) for name, item in _parts_of(result) if item is not outputs and _holds_tensors(item)]
    if named := [item for name, item in parts if CACHE.fullmatch(name)]:
        return named[0]
    others = [item for name, item in parts if not _names_an_output(name)]
    return others[pick] if others else None


def _names_an_output(name: str) -> bool:
    return any(word in name for word in ("logits", "loss", "hidden_state", "attentions", "pooler"))


def _holds_tensors(item: Any, depth: int = 6) -> bool:
    """A loss is no cache."""
    if isinstance(item, torch.Tensor):
        return item.ndim > 1
    return depth > 0 and any(_holds_tensors(part, depth - 1) for _, part in _parts_of(item))
