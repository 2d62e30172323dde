"""Where data enter a tape, and where the model's outputs for them can be read."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from accuracy_kit.audit.leaks import layouts
from accuracy_kit.audit.leaks.labels import Labels, Match, best_match
from accuracy_kit.audit.leaks.layouts import Layout
from accuracy_kit.audit.sites import ModuleCall
from accuracy_kit.audit.tape.entries import Entry, FunctionCall, Mark, Operation, Value, items_in
from accuracy_kit.audit.tape.tape import LOOKUPS

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "_cdist_forward", "_euclidean_dist")
_NO_DATA = re.compile(r"mask|bias|adj|freq|pos|cos|sin|rope|label|target|weight")
_NOT_TOKENS = ("pos", "type", "segment")


@dataclass(frozen=True, eq=False)
class Input:
    """Looked-up rows, or floats that the model is given."""

    value: Value
    entry: Entry | None
    call: ModuleCall | None
    ids: torch.Tensor | None
    """As two axes, in the order of the value's."""
    name: str = ""
    """That of the model's argument, if it is one."""
    named_in: ModuleCall | None = None
    is_secondary: bool = False
    """It may be anything, such as angles or a graph's adjacency, unless it has a row for each sample of the first."""
    calls: tuple[ModuleCall, ...] = ()
    """All of the pass, if it is the only input."""

    @property
    def axes(self) -> tuple[int, int]:
        shape = self.value.shape if self.ids is None else (*self.ids.shape, 1)
        return shape[0], shape[1] if len(shape) > 2 else 1

    @property
    def is_of_a_causal_model(self) -> bool:
        parts = self.call.lineage()[0].module.modules() if self.call else ()
        return any(word in type(part).__name__ for part in parts for word in ("CausalLM", "LMHead"))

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
    is_foreign: bool = False
    """The outputs are those of another input, as a decoder's are for its encoder's tokens."""
    has_labels: bool = True
    """Whether the loss takes any class numbers at all."""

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
    for entry in entries:
        first = entry.uses[0].value if entry.uses else None
        if first and (lookup := _lookup(entry, first)):
            found[lookup.value] = lookup
        elif first and first.data is not None and isinstance(entry, Mark) and not entry.is_exit and entry.call:
            is_given = entry.call.outer is None or (first.leaf is not None and first.leaf.is_leaf)
            if is_given and first.shape and not isinstance(first.leaf, nn.Parameter):
                given = Input(first, None, entry.call, None, *_name_of(first.data, entry.call))
                is_first = len(first.shape) > 1 and (first.leaf is not None or _is_data(given))
                if is_first or not _NO_DATA.search(given.name):
                    found.setdefault(first, replace(given, is_secondary=not is_first))
    inputs = sorted(found.values(), key=lambda given: given.is_secondary)
    if sum(given.ids is not None and bool(given.name) for given in inputs) == 1:
        calls = tuple(dict.fromkeys(entry.call for entry in entries if entry.call))
        return [replace(given, calls=calls) if given.name else given for given in inputs]
    return inputs


def _is_data(given: Input) -> bool:
    first = next(items_in(given.call.fields if given.call else (), torch.Tensor), None)
    is_named = given.name.startswith(("pixel_values", "image", "input"))
    return first is not None and (
        first.shape == given.value.shape or (is_named and first.shape[:1] == given.value.shape[:1])
    )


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
    name, named_in = _name_of(ids, entry.call)
    if ids.ndim == 1:
        given = _integers(named_in).get(name)
        batch = next(items_in(named_in.fields if named_in else (), torch.Tensor), ids)
        if given is not None and given.ndim == 1 and batch.ndim > 1 and len(batch) == len(ids):  # a class or a timestep
            return Input(rows, entry, entry.call, ids[:, None], name, named_in, is_secondary=True)
        ids = ids.view(given.shape if given is not None and given.ndim == 2 else (1, -1))
    is_counting = bool((ids.diff(dim=1) == 1).all()) or len(ids.unique()) == 1
    if any(word in name.lower() for word in _NOT_TOKENS) or (is_counting and not name):
        return None
    return Input(rows, entry, entry.call, ids, name, named_in)


def _integers(call: ModuleCall | None) -> dict[str, torch.Tensor]:
    given = call.fields.items() if call else ()
    return {name: item for name, item in given if isinstance(item, torch.Tensor) and not item.is_floating_point()}


def _name_of(data: torch.Tensor, call: ModuleCall | None) -> tuple[str, ModuleCall | None]:
    """As the outermost module that has a name for it calls it. The labels may be the very same tensor."""
    forms = [form.flatten().cpu() for form in ([data, data.T] if data.ndim == 2 else [data])]
    found = [
        (name, outer)
        for outer in (call.lineage() if call else ())
        if outer.module._modules or outer.outer is None
        for name, item in outer.fields.items()
        if isinstance(item, torch.Tensor) and (item.numel(), item.dtype) == (data.numel(), data.dtype)
        if "label" not in name and any(torch.equal(item.flatten().cpu(), form) for form in forms)
    ]
    return min(found, key=lambda named: named[0].startswith("args."), default=("", None))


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
    reached -= _contrasted(entries, from_data)
    own = [item for item in labels if item.entry is None or any(use.value in reached for use in item.entry.uses)]
    match = None if given.ids is None else best_match(own, given.ids, given.is_of_a_causal_model)
    if match and (reading := _at_the_loss(given, match, entries)):
        return [reading]
    end = entries.index(match.labels.entry) if match and match.labels.entry else len(entries)
    marks = [entry for entry in entries[:end] if isinstance(entry, Mark) and entry.uses[0].value in reached]
    if not match and given.call and given.call.lineage()[0].module._modules:
        marks = [mark for mark in marks if mark.call and mark.call.lineage()[0] is given.call.lineage()[0]]
    for mark in reversed(marks):
        if readings := list(_at(mark, given, match)):
            readings = [reading._replace(has_labels=any(item.is_direct for item in own)) for reading in readings]
            return [reading for reading in readings if _has_its_positions(reading, entries, from_data)] or readings
    return []


def _has_its_positions(reading: Reading, entries: list[Entry], from_data: set[Value]) -> bool:
    """Whether padding, or a table of positions that is added to the input, bears this reading of the axes out."""
    ids, (samples, positions, order) = reading.ids, reading.layout
    if ids is not None and positions > 2:
        runs = (ids == ids[:, -1].mode().values).flip(1).cumprod(1).sum(1)
        if runs.max() > 2 and runs.min() != runs.max():
            return True
    for entry in entries:
        if isinstance(entry, Operation) and entry.name in ("add", "add_") and len(entry.uses) == 2:
            rows, table = sorted((use.value for use in entry.uses), key=lambda value: value not in from_data)
            if rows.shape == reading.input.value.shape and len(rows.shape) == 3 and table not in from_data:
                shape = (1, 1, 1, *table.shape)[-3:-1]
                if shape == ((positions, 1) if order == "positions first" else (1, positions)) and samples > 1:
                    return True
    return False


def _contrasted(entries: list[Entry], from_data: set[Value]) -> set[Value]:
    """A contrastive loss sets samples against each other. Unlike attention's, that product is the last."""
    used_in_products: set[Value] = set()
    paired = []
    for entry in reversed(entries):
        name, given = entry.name if isinstance(entry, Operation) else "", [use.value for use in entry.uses]
        is_used = not used_in_products.isdisjoint([*entry.outputs, *(given[:1] if entry.writes else ())])
        if not is_used and len(given) == 2 and from_data.issuperset(given) and _pairs(name, *given):
            paired += [value for value in entry.outputs if value]
        elif is_used or name in _PRODUCTS or isinstance(entry, FunctionCall):
            used_in_products.update(given)
    return downstream(paired, entries)


def _pairs(name: str, one: Value, other: Value) -> bool:
    """By a product, or by broadcasting, as in a cosine of each with each."""
    is_crossed = (
        len(one.shape) == len(other.shape) == 3 and one.shape[0] != other.shape[0] and one.shape[1] != other.shape[1]
    )
    return name in _PRODUCTS or (name in ("mul", "sub") and is_crossed)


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
    if given.named_in and given.name.endswith(("input_ids", "inputs_embeds", "input_features", "input_values")):
        named = given.named_in.fields[given.name].cpu()
        return [given.ids is not None and torch.equal(named, given.ids.T) and not torch.equal(named, given.ids)]
    return [False, True]


def beside(given: Input, matched: Reading, entries: list[Entry]) -> list[Reading]:
    """Of an input that the labels do not come from, and that reaches the same loss."""
    if matched.output not in downstream([given.value], entries):
        return []
    fitting = (given.layout(is_transposed) for is_transposed in _orders_of(given))
    own = (layout for layout in fitting if layout.samples == matched.layout.samples)
    return [matched._replace(input=given, layout=layout, match=None, is_foreign=True) for layout in own]


def with_tokens(given: Input, ids: torch.Tensor) -> Input | None:
    """A later stage of a pipeline gets activations, which stand for the first stage's tokens."""
    fitting = [form for form in (ids, ids.T) if given.value.shape[:2] == form.shape and len(given.value.shape) == 3]
    return replace(given, ids=fitting[0]) if len(fitting) == 1 else None
