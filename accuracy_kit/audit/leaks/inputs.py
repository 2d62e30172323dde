"""Where data enter a tape, and where the model's outputs for them can be read."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from accuracy_kit.audit.leaks import layouts
from accuracy_kit.audit.leaks.labels import Labels, Match, matches
from accuracy_kit.audit.leaks.layouts import Layout
from accuracy_kit.audit.sites import ModuleCall
from accuracy_kit.audit.tape.entries import Entry, FunctionCall, Mark, Operation, Value
from accuracy_kit.audit.tape.tape import LOOKUPS

_NOT_TOKENS = ("pos", "type", "segment", "mask", "label", "target", "len")


@dataclass(frozen=True, eq=False)
class Input:
    """Looked-up rows, or floats that the model is given."""

    value: Value
    entry: Entry | None
    call: ModuleCall | None
    ids: torch.Tensor | None
    """As two axes, in the order of the value's."""
    name: str
    """That of the model's argument, if it is one."""

    @property
    def axes(self) -> tuple[int, int]:
        shape = self.value.shape if self.ids is None else (*self.ids.shape, 1)
        return shape[0], shape[1] if len(shape) > 2 else 1

    def layout(self, is_transposed: bool) -> Layout:
        return Layout(*self.axes[::-1], "positions first") if is_transposed else Layout(*self.axes)


class Reading(NamedTuple):
    """One way to understand an input, with the outputs that belong to it."""

    input: Input
    layout: Layout
    output: Value
    after: Entry
    """The output is read once this has run."""
    output_layout: Layout
    first: int = 0
    """The position of the outputs' first column."""
    match: Match | None = None

    @property
    def is_by_token(self) -> bool:
        return self.output_layout.positions > 1

    @property
    def ids(self) -> torch.Tensor | None:
        """Samples x positions."""
        ids = self.input.ids
        return ids.T if ids is not None and self.layout.order == "positions first" else ids


def inputs_of(entries: list[Entry]) -> list[Input]:
    found: dict[Value, Input] = {}
    floats: set[ModuleCall] = set()
    for entry in entries:
        first = entry.uses[0].value if entry.uses else None
        if first and (lookup := _lookup(entry, first)):
            found[lookup.value] = lookup
        elif first and first.data is not None and isinstance(entry, Mark) and not entry.is_exit and entry.call:
            # A model's later floats may be anything, such as angles or a graph's adjacency.
            is_first = entry.call not in floats and (entry.call.outer is None or first.leaf is not None)
            if is_first and len(first.shape) > 1 and not isinstance(first.leaf, nn.Parameter):
                floats.add(entry.call)
                found.setdefault(first, Input(first, None, entry.call, None, _name_of(first.data, entry.call)))
    return list(found.values())


def _lookup(entry: Entry, first: Value) -> Input | None:
    is_lookup = isinstance(entry, FunctionCall) or (isinstance(entry, Operation) and entry.name in LOOKUPS)
    indices = [use.value.data for use in entry.uses if not use.value.dtype.is_floating_point]
    tables = [use.value for use in entry.uses if use.value.dtype.is_floating_point]
    if not is_lookup or len(indices) != 1 or len(tables) != 1 or not entry.outputs or (ids := indices[0]) is None:
        return None
    rows, is_table = entry.outputs[0], len(tables[0].shape) == 2
    is_table &= tables[0].data is not None or (isinstance(entry, Operation) and entry.name == "embedding")
    if not rows or not is_table or not 1 <= ids.ndim <= 2 or rows.shape != (*ids.shape, tables[0].shape[1]):
        return None
    # Under tensor parallelism the lookup has this rank's indices, and its module the tokens.
    own = (
        [item for item in _integers(entry.call).values() if item.shape == ids.shape and not entry.call.module._modules]
        if entry.call
        else []
    )
    ids = (own[0] if len(own) == 1 else ids).cpu()
    name = _name_of(ids, entry.call)
    if ids.ndim == 1:
        given = _integers(entry.call.lineage()[0]).get(name) if entry.call else None
        ids = ids.view(given.shape if given is not None and given.ndim == 2 else (1, -1))
    is_counting = bool((ids.diff(dim=1) == 1).all()) or len(ids.unique()) == 1
    if any(word in name.lower() for word in _NOT_TOKENS[:3]) or (is_counting and not name):
        return None
    return Input(rows, entry, entry.call, ids, name)


def _integers(call: ModuleCall | None) -> dict[str, torch.Tensor]:
    given = call.arguments.items() if call else ()
    return {name: item for name, item in given if isinstance(item, torch.Tensor) and not item.is_floating_point()}


def _name_of(data: torch.Tensor, call: ModuleCall | None) -> str:
    """As the outermost module that is given it calls it. The labels may be the very same tensor."""
    for outer in call.lineage() if call else ():
        given = {name: item for name, item in outer.arguments.items() if isinstance(item, torch.Tensor)}
        for name, item in given.items() if outer.module._modules or outer.outer is None else ():
            is_alike = item.numel() == data.numel() and item.dtype == data.dtype
            forms = [data, data.T] if data.ndim == 2 else [data]
            if (
                is_alike
                and "label" not in name
                and any(torch.equal(item.flatten().cpu(), form.flatten().cpu()) for form in forms)
            ):
                return name
    return ""


def downstream(values: Iterable[Value], entries: list[Entry]) -> set[Value]:
    reached = set(values)
    written = set()
    for entry in entries:
        reached.update(use.value for use in entry.uses if use.value.memory in written)
        if any(use.value in reached for use in entry.uses):
            reached.update(value for value in entry.outputs if value)
            written.update(entry.writes)
    return reached


def readings_of(given: Input, entries: list[Entry], labels: list[Labels], from_data: set[Value]) -> list[Reading]:
    """One if the axes are known. Otherwise each that the shapes admit."""
    reached = downstream([given.value], entries)
    # A contrastive loss sets the samples against each other, so what comes of that is no sample's output.
    paired = [entry.outputs[0] for entry in entries if _pairs_samples(entry, from_data)]
    reached -= downstream(filter(None, paired), entries)
    own = [item for item in labels if item.entry is None or any(use.value in reached for use in item.entry.uses)]
    found = [] if given.ids is None else [match for item in own for match in matches(item, given.ids)]
    match = max(found, key=lambda match: match.merit, default=None)
    if match and (reading := _at_the_loss(given, match, entries)):
        return [reading]
    end = entries.index(match.labels.entry) if match and match.labels.entry else len(entries)
    marks = [entry for entry in entries[:end] if isinstance(entry, Mark) and entry.uses[0].value in reached]
    if not match and given.call and given.call.lineage()[0].module._modules:
        marks = [mark for mark in marks if mark.call and mark.call.lineage()[0] is given.call.lineage()[0]]
    for mark in reversed(marks):
        if readings := list(_at(mark, given, match)):
            return readings
    return []


def _pairs_samples(entry: Entry, from_data: set[Value]) -> bool:
    if not isinstance(entry, Operation) or entry.name not in (
        "mm",
        "bmm",
        "_cdist_forward",
        "_euclidean_dist",
        "mul",
        "sub",
    ):
        return False
    if len(entry.uses) != 2 or not all(use.value in from_data for use in entry.uses):
        return False
    one, other = (use.value.shape for use in entry.uses)
    if entry.name in ("mul", "sub"):  # as in a cosine of each with each
        return len(one) == len(other) == 3 and {one[:2].count(1), other[:2].count(1)} == {1} and one[0] != other[0]
    is_attention = entry.call is not None and entry.call.outer is not None
    return (
        not is_attention
        and (len(one) == 2 or one[0] == 1)
        and entry.name != "bmm"
        or (entry.name == "bmm" and one[0] == 1 and entry.call is None)
    )


def _at_the_loss(given: Input, match: Match, entries: list[Entry]) -> Reading | None:
    entry, (samples, columns) = match.labels.entry, match.labelled.shape
    if entry is None or not match.labels.is_exact:
        return None
    output = entry.uses[0].value
    fitting = layouts.of_tokens(output.shape, samples, columns)
    order = "positions last" if isinstance(entry, Operation) and entry.name == "nll_loss2d_forward" else match.order
    layout = next((layout for layout in fitting if layout.order == order), None)
    after = entries[entries.index(entry) - 1]
    return layout and Reading(
        given, given.layout(match.is_transposed), output, after, layout, max(match.offset - 1, 0), match
    )


def _at(mark: Mark, given: Input, match: Match | None) -> Iterator[Reading]:
    output = mark.uses[0].value
    for is_transposed in [match.is_transposed] if match else _orders_of(given):
        own = given.layout(is_transposed)
        fitting = layouts.of_tokens(output.shape, own.samples, own.positions) if own.positions > 1 else []
        usual = match.order if match else own.order
        fitting.sort(key=lambda layout: layout.order != usual)
        for layout in (fitting or ([] if match else layouts.of_samples(output.shape, own.samples)))[:1]:
            yield Reading(given, own, output, mark, layout, 0, match)


def _orders_of(given: Input) -> list[bool]:
    """Hugging Face's names promise that samples come first."""
    if given.axes[1] == 1 or len(given.value.shape) > 3:
        return [False]
    if given.name.endswith(("input_ids", "inputs_embeds", "input_features", "input_values")) and given.call:
        named = next(call.arguments[given.name] for call in given.call.lineage() if given.name in call.arguments)
        return [
            given.ids is not None
            and named.ndim == 2
            and not torch.equal(named.cpu(), given.ids)
            and named.shape == given.ids.T.shape
        ]
    return [False, True]


def with_tokens(given: Input, ids: torch.Tensor) -> Input | None:
    """A later stage of a pipeline gets activations, which stand for the first stage's tokens."""
    fitting = [form for form in (ids, ids.T) if given.value.shape[:2] == form.shape and len(given.value.shape) == 3]
    return replace(given, ids=fitting[0]) if len(fitting) == 1 else None
