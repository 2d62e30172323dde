"""The sensible ways of driving a model's cache, the likeliest first."""

import re
import sys
import typing
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from accuracy_kit.audit.decoding.interface import Form, Interface, parameters_of
from accuracy_kit.audit.decoding.masks import USUAL, MaskForm
from accuracy_kit.audit.decoding.subjects import Sample, Subject

Maker = Callable[[int, int], Any]
"""It makes an empty cache for so many rows and tokens."""
FORM_BY_AXES: tuple[Form, ...] = ("offset", "slots", "rows")


class Start(NamedTuple):
    make: Maker
    pick: int = -1
    """Which is the cache, where several things are returned beside the outputs."""
    repeats: bool = False
    """Whether each call gets all tokens so far, and the model cuts off those that it has seen."""


class Forms(NamedTuple):
    positions: tuple[tuple[str, Form], ...]
    mask: MaskForm | None
    span: Literal["seen", "new", "all"] = "seen"
    """The tokens that the mask covers."""

    def names(self, interface: Interface) -> set[str]:
        return {name for name, _ in self.positions} | ({interface.mask} if self.mask and interface.mask else set())


class Way(NamedTuple):
    start: Start
    forms: Forms


def forms_of(interface: Interface, sample: Sample) -> list[Forms]:
    natural = interface.positions | {name: FORM_BY_AXES[min(axes, 2)] for name, axes in sample.positions.items()}
    choices = [natural, *(dict.fromkeys(natural, form) for form in FORM_BY_AXES[::-1])]
    choices += [{name: form for name, form in natural.items() if name != left} for left in natural]
    positions = dict.fromkeys(tuple(choice.items()) for choice in [*choices, {}])
    masks: list[tuple[MaskForm | None, Any]] = [(None, "seen")]
    if interface.mask and not interface.is_megatrons:
        known = [sample.mask] if sample.mask else USUAL
        masks.insert(0 if sample.mask else 1, (known[0], "seen"))
        masks += [(form, "seen") for form in known[1:]]
        masks += [(form, span) for span in ("new", "all") for form in known if span == "all" or form.axes == "keys"]
    return [Forms(own, *mask) for mask in masks for own in positions]


def starts_of(subject: Subject) -> list[Start]:
    makers = list(_makers(subject))
    others = ({}, {"pick": 0}, {"repeats": True}) if subject.interface.cache else ({},)
    return [Start(make, **other) for other in others for make in makers]


def _makers(subject: Subject) -> Iterator[Maker]:
    model, interface = subject.module, subject.interface
    if interface.is_megatrons:
        yield _megatrons
        return
    for name in interface.setups:
        yield _by_names(getattr(model, name), subject)
    yield lambda *_: None
    if not interface.cache:
        return
    layers = _layers_in(model)
    yield lambda *_: []
    yield lambda *_: {}
    yield lambda *_: [None] * layers
    yield lambda *_: [{} for _ in range(layers)]
    yield lambda *_: [[] for _ in range(layers)]
    for kind in _classes_for(model, interface):
        make = _by_names(kind, subject)
        yield make
        yield lambda *sizes, make=make: [make(*sizes) for _ in range(layers)]


def _megatrons(rows: int, length: int) -> Any:
    from megatron.core.inference.contexts import StaticInferenceContext  # type: ignore[import-untyped]

    context = StaticInferenceContext(rows, length)
    context.materialize_only_last_token_logits = False
    return context


def _layers_in(model: nn.Module) -> int:
    stacks = [part for part in model.modules() if isinstance(part, nn.ModuleList | nn.Sequential)]
    return len(stacks[0]) if stacks else 1


def _classes_for(model: nn.Module, interface: Interface) -> list[type]:
    """The caches that the model's own file defines, or that its argument is annotated with."""
    home = type(model).__module__
    annotation = interface.declared[interface.cache or ""].annotation
    own = [item for item in getattr(sys.modules.get(home), "__dict__", {}).values() if isinstance(item, type)]
    kinds = [annotation, *typing.get_args(annotation), *(kind for kind in own if kind.__module__ == home)]
    named = (kind for kind in kinds if isinstance(kind, type) and re.search("Cache|State|KV|Inference", kind.__name__))
    return list(dict.fromkeys(kind for kind in named if not hasattr(kind, "forward") or "Cache" in kind.__name__))


def _by_names(function: Callable[..., Any], subject: Subject) -> Maker:
    model, device = subject.module, subject.tokens.device

    def make(rows: int, length: int) -> Any:
        known = {
            "batch|bsz|^bs?$": rows,
            "layers?$": _layers_in(model),
            "len|seq|tokens|positions|capacity|max_size|^t$": length,
            "device": device,
            "dtype": next(item.dtype for item in model.parameters() if item.is_floating_point()),
            "^(config|cfg|args)$": next(
                (vars(model)[key] for key in ("config", "cfg", "args") if key in vars(model)), 0
            ),
            "^model$": model,
        }
        given = {}
        for name, parameter in parameters_of(function).items():
            fitting = [item for pattern, item in known.items() if re.search(pattern, name.lower())]
            if fitting and (parameter.default is parameter.empty or re.search("batch|device|dtype", name)):
                given[name] = fitting[0]
        with torch.device(device):
            made = function(**given)
        return None if made is model else made

    return make
