"""Find the step's models that may decode, and the real tokens and other inputs to try them on."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from accuracy_kit.audit.decoding.interface import LABELS, TOKENS, Interface, are_tokens, interface_of
from accuracy_kit.audit.decoding.masks import MaskForm, form_of
from accuracy_kit.audit.sites import ModuleCall
from accuracy_kit.audit.tape import ranks
from accuracy_kit.audit.tape.entries import mapped
from accuracy_kit.capture import modules

ROWS = 2
_MOST_TOKENS, _WIDEST_WINDOW, _PAST_WINDOW = 256, 8192, 16
_WINDOW = re.compile("window|chunk")
_OF_TRAINING = re.compile(r".*(loss|logits|output_|return_|num_items|cu_seq|max_seqlen|packed|train).*")


@dataclass
class Subject:
    name: str
    module: nn.Module
    interface: Interface
    arguments: dict[str, Any]
    tokens: torch.Tensor
    outermost: nn.Module

    @property
    def callee(self) -> nn.Module:
        """Wrappers are passed by, except FSDP's, which gathers the weights as it is called."""
        outer = self.outermost
        gathers = any(hasattr(type(outer), name) for name in ("_get_fsdp_state", "summon_full_params"))
        inner = modules.unwrapped(outer)
        return outer if gathers and (inner is self.module or hasattr(inner, "peft_config")) else self.module


@dataclass
class Sample:
    tokens: torch.Tensor
    """`ROWS` rows, without padding."""
    by_row: dict[str, Any]
    by_token: dict[str, Any]
    constant: dict[str, Any]
    dropped: list[str]
    """Tensors of the training's call that are not given."""
    mask: MaskForm | None
    positions: dict[str, int]
    """Those that the training gave as tensors, with their number of axes."""
    windows: list[int]


def subjects_in(calls: Sequence[ModuleCall], models: Mapping[str, nn.Module]) -> list[Subject]:
    """Each comes before those within it."""
    first = {id(modules.unwrapped(call.module)): call for call in reversed(calls)}
    roots = {f"{call.name}.": call.module for call in calls if call.outer is None}
    named = {id(module): (prefix[:-1], module) for prefix, module in modules.modules_of(models)}
    for prefix, module in modules.modules_of(roots):
        named.setdefault(id(module), (prefix[:-1], module))
    found = []
    for name, module in named.values():
        interface = interface_of(module) if module._modules else None
        if not interface or not interface.may_have_cache:
            continue
        own = first.get(id(module))
        # A module whose `forward` or other method was called directly has only its parts' calls.
        call = own or next((first[id(part)] for part in module.modules() if id(part) in first), None)
        if call is None or (own is None and not any(isinstance(part, nn.Embedding) for part in module.modules())):
            continue
        outermost = call.lineage()[0]
        arguments = dict(_flattened(outermost.arguments)) | (own.arguments if own else {})
        tokens = _tokens_in(arguments, interface, own)
        if tokens is not None:
            found.append(Subject(name or type(module).__name__, module, interface, arguments, tokens, outermost.module))
    return found


def _flattened(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for item in arguments.values():
        yield from item.items() if isinstance(item, Mapping) else ()
    yield from arguments.items()


def _tokens_in(arguments: Mapping[str, Any], interface: Interface, own: ModuleCall | None) -> torch.Tensor | None:
    if are_tokens(tokens := (own.arguments if own else arguments).get(interface.tokens)):
        return tokens
    if interface.tokens == "decoder_input_ids":  # the model makes them from the labels
        return labels if are_tokens(labels := arguments.get("labels")) else None
    if interface.tokens == "input_ids" and are_tokens(tokens := arguments.get("input_ids")):
        return tokens  # a wrapper has embedded them
    return (
        next(filter(are_tokens, arguments.values()), None) if not own and TOKENS.fullmatch(interface.tokens) else None
    )


def sample_of(subject: Subject) -> Sample:
    """All ranks take the first one's, so that they make the same calls."""
    own = _sample_of(subject)
    if ranks.count() == 1:
        return own
    tensors = mapped(torch.Tensor.cpu, [own.tokens, own.by_row, own.by_token], torch.Tensor)
    tensors, *rest = ranks.told_by(0, (tensors, own.mask, own.positions, own.windows))
    tokens, by_row, by_token = mapped(lambda item: item.to(own.tokens.device), tensors, torch.Tensor)
    return replace(
        own, tokens=tokens, by_row=by_row, by_token=by_token, mask=rest[0], positions=rest[1], windows=rest[2]
    )


def _sample_of(subject: Subject) -> Sample:
    interface, tokens = subject.interface, subject.tokens
    given = {name: item for name, item in subject.arguments.items() if name in interface.declared and item is not None}
    mask = given.get(interface.mask or "")
    form = None if interface.is_megatrons else form_of(interface.mask or "", mask, tokens.shape)
    is_real = tokens >= 0
    if form and form.axes == "keys":
        is_real &= torch.as_tensor(mask, device=tokens.device) == form.keep
    positions = {name: given[name] for name in interface.positions if isinstance(given.get(name), torch.Tensor)}
    counts = is_real.sum(1)
    # A packed row may be longer than the model has positions.
    longest = min([int(counts.max()), *(int(item.max()) + 1 for item in positions.values() if item.ndim == 2)])
    windows = sorted({size for size in _windows_in(subject.module) if size < min(longest, _WIDEST_WINDOW + 1)})
    length = min(longest, max([_MOST_TOKENS, *(size + _PAST_WINDOW for size in windows)]))
    filled = [row for row in counts.argsort(descending=True, stable=True).tolist() if counts[row]] or [0]
    rows = (filled * ROWS)[:ROWS]
    # A shorter row repeats its tokens. A lone row is also taken from its second token on, so that the two differ.
    steps = torch.arange(length, device=tokens.device)
    columns = torch.stack(
        [is_real[row].nonzero()[:, 0][(steps + rows[:at].count(row)) % counts[row]] for at, row in enumerate(rows)]
    )
    sample = Sample(
        tokens[rows].gather(1, columns), {}, {}, {}, [], form, {k: v.ndim for k, v in positions.items()}, windows
    )
    if getattr(vars(subject.module).get("config"), "output_router_logits", False):  # it adds a loss even without labels
        sample.constant["output_router_logits"] = False
    driven = {interface.tokens, interface.cache, interface.mask, *interface.switches, *interface.positions}
    for name, item in given.items():
        is_needed = interface.is_required(name)
        if name in driven or (not is_needed and (LABELS.fullmatch(name) or _OF_TRAINING.fullmatch(name))):
            continue
        is_context = interface.is_context(name) and not LABELS.fullmatch(name)
        if not isinstance(item, torch.Tensor):
            sample.constant[name] = item
        elif not is_needed and not is_context:
            sample.dropped.append(name)
        elif item.shape[:2] == tokens.shape and not is_context:
            sample.by_token[name] = torch.stack([item[row][own] for row, own in zip(rows, columns, strict=True)])
        elif item.shape[:1] == tokens.shape[:1]:
            sample.by_row[name] = item[rows]
        else:
            sample.constant[name] = item
    return sample


def _windows_in(model: nn.Module) -> Iterable[int]:
    """Sizes that may be those of sliding windows or chunks. They only choose where to decode."""
    holders = {id(item): item for part in model.modules() for item in (part, vars(part).get("config"))}
    for holder in holders.values():
        for name, size in getattr(holder, "__dict__", {}).items():
            if type(size) is int and size > 1 and _WINDOW.search(name):
                yield size
