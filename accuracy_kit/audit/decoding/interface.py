"""What a model's `forward` offers for decoding, by the names of its arguments."""

import inspect
import re
from dataclasses import dataclass
from typing import Any, Literal, TypeGuard

import torch
from torch import nn

Form = Literal["offset", "slots", "rows"]
"""Of positions: how many tokens the cache holds, the new tokens' places in it, or their places in each row's text."""

CACHE = re.compile(
    r"(past|prev)_?(key_?values?|kvs?|states?)?|(\w+_)?caches?(_params|_list)?|kvs?|presents?|layer_pasts?"
    r"|inference_(context|params)|(incremental|decoder?|kv|recurrent|ssm)_states?|states?"
)
LABELS = re.compile(r"(\w+_)?(labels?|targets?)(_ids)?|ys?|tgt")
TOKENS = re.compile(r"(in(put)?_|token_)?(ids|idx|tokens?|toks)|inputs?|x|seq|text")
_SWITCH = re.compile(r"(use|return|output|with|update|need)_(kv_?)?(caches?|kvs?|past\w*|states?|presents?)|decode")
_SETUP = re.compile(
    r"(setup|set|init|initialize|new|make|create|build|empty|alloc|allocate|enable)_(\w+_)?(cache|state)s?"
)
_RESET = re.compile(r"(reset|clear)_(kv_?)?caches?|reset_kv")
_DECODERS = re.compile(r"(decoder|dec|tgt|trg|target)(_in|_inputs?)?(_ids|_tokens)?")
_SOURCE = re.compile(r"(src|source|enc|encoder|memory|audio|mel|cross)(_\w+)?")
_OF_DECODER = re.compile(r"^(decoder|dec|tgt|trg|target)_")
_MASK = re.compile(r"((attention|attn|att|pad|padding|key_padding|key|kv|input|valid|keep|causal)_)?mask")
_FORMS: dict[Form, re.Pattern[str]] = {
    "offset": re.compile(
        r"(\w+_)?offset|start(_\w+)?|(pos|position)_?(start|0)|(past|cache|kv)_(\w+_)?len(gth)?|n_past|step|t0"
        r"|(cur|curr|current)_pos(ition)?|cache_(index|idx)"
    ),
    "slots": re.compile(r"input_pos(itions?)?|cache_pos(itions?)?"),
    "rows": re.compile(r"(token_|tok_)?pos(ition)?(s|_ids?|_idx)?"),
}


@dataclass(frozen=True)
class Interface:
    declared: dict[str, inspect.Parameter]
    tokens: str
    has_encoder: bool
    cache: str | None
    switches: tuple[str, ...]
    positions: dict[str, Form]
    mask: str | None
    setups: tuple[str, ...]
    """Methods that make a cache, and return it or keep it."""
    resets: tuple[str, ...]

    def is_required(self, name: str) -> bool:
        return self.declared[name].default is inspect.Parameter.empty

    def is_context(self, name: str) -> bool:
        """Whether it is an input that all tokens attend to."""
        return self.has_encoder or bool(_SOURCE.fullmatch(name))

    @property
    def names_a_cache(self) -> bool:
        """A `state`, a `start_pos` or an `init_state` may be anything."""
        return any(
            re.search("cache|past|kv|inference", name) for name in (self.cache or "", *self.switches, *self.setups)
        )

    @property
    def may_have_cache(self) -> bool:
        is_placed = bool(self.positions) and bool(self.setups or self.resets or set(self.positions) != {"position_ids"})
        return bool(self.cache or self.switches) or is_placed

    @property
    def is_megatrons(self) -> bool:
        return self.cache == "inference_context" and "runtime_gather_output" in self.declared


def parameters_of(function: Any) -> dict[str, inspect.Parameter]:
    try:
        declared = inspect.signature(function).parameters
    except (TypeError, ValueError):  # a scripted module has no signature
        return {}
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {name: item for name, item in declared.items() if item.kind in kinds and name != "self"}


def are_tokens(item: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(item, torch.Tensor) and item.ndim == 2 and item.dtype in (torch.int32, torch.int64)


def interface_of(module: nn.Module) -> Interface | None:
    # A library may have put a `forward(*args, **kwargs)` of its own on the instance.
    if isinstance(module, torch.jit.ScriptModule):
        return None
    declared = parameters_of(module.forward) or parameters_of(type(module).forward)
    if not declared:
        return None
    has_source = any(map(_SOURCE.fullmatch, declared))
    decoders = [name for name in declared if _DECODERS.fullmatch(name)]
    decoders = [name for name in decoders if name == "decoder_input_ids" or (has_source and name != "decoder_input")]
    tokens = decoders[0] if decoders else "input_ids" if "input_ids" in declared else next(iter(declared))
    others = [name for name in declared if name != tokens]
    flags = [name for name in others if _SWITCH.fullmatch(name) or _is_cache_flag(declared[name])]
    bare = {name: _OF_DECODER.sub("", name) for name in others}
    positions: dict[str, Form] = {}
    for name in others:
        form = next((form for form, pattern in _FORMS.items() if pattern.fullmatch(bare[name])), None)
        is_encoders = form == "rows" and "decoder_input_ids" in declared and name == bare[name]
        if form and not is_encoders and name != "start_positions":  # those are the labels of a question's answer
            positions[name] = "offset" if _is_number(declared[name]) else form
    masks = [name for name in others if _MASK.fullmatch(bare[name]) and (name != bare[name] or not decoders)]
    methods = [name for name in dir(type(module)) if callable(getattr(type(module), name, None))]
    return Interface(
        declared=declared,
        tokens=tokens,
        has_encoder=bool(decoders),
        cache=next((name for name in others if CACHE.fullmatch(name) and name not in flags), None),
        switches=tuple(flags),
        positions=positions,
        mask=min(masks, key=lambda name: "causal" in name, default=None),
        setups=tuple(name for name in methods if _SETUP.fullmatch(name) and "extra" not in name),
        resets=tuple(filter(_RESET.fullmatch, methods)),
    )


def _is_cache_flag(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.default, bool) and bool(CACHE.fullmatch(parameter.name))


def _is_number(parameter: inspect.Parameter) -> bool:
    return type(parameter.default) is int or parameter.annotation in (int, "int")
