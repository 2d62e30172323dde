"""What the training says must not matter, by its labels, masks, positions and lengths."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from accuracy_kit.audit.leaks.inputs import Reading
from accuracy_kit.audit.sites import ModuleCall

_MASK = re.compile(r"mask")
_OTHER_MASK = re.compile(r"loss|label|completion|prompt|response|assistant|special|global|type|image|modal|mlm")
_SURE_MASK = re.compile(r"attention|attn|pad")
_POSITIONS = re.compile(r"(^|_)pos(itions?)?(_ids?)?$")
_DOCUMENTS = re.compile(r"(^|_)(doc(ument)?s?|seq(uence)?)_(ids?|idx|index)$|^doc(ument)?s?$")
_ENDS = re.compile(r"cu_?seq|offsets")
_LENGTHS = re.compile(r"(^|_)(seq_?)?len(gth)?s$")
_PREFIX = re.compile(r"^(decoder|encoder|src|source|tgt|target|memory|query|doc|text)(?=_|$)")


def _arguments(reading: Reading) -> Iterator[tuple[str, torch.Tensor]]:
    """Those that were given beside its tokens. An encoder's mask is not the decoder's."""
    own = reading.input
    side = _side(own.name)
    calls: list[ModuleCall] = own.call.lineage() if own.call else []
    start = next((index for index, call in enumerate(calls) if own.name in call.arguments), None)
    for call in [] if start is None else calls[start:]:
        for name, item in call.arguments.items():
            is_beside = _side(name) == side or (not _side(name) and side in ("src", "source", "text"))
            for field, tensor in _tensors(name, item) if is_beside or call is not calls[start or 0] else ():
                yield field, tensor.cpu()


def _tensors(name: str, item: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Megatron keeps a packed batch's lengths in an object."""
    if isinstance(item, torch.Tensor):
        yield name, item
    elif isinstance(item, list | tuple) and item and all(type(number) is int for number in item):
        yield name, torch.tensor(item)
    elif isinstance(item, dict) or "packed" in name:
        fields = item if isinstance(item, dict) else getattr(item, "__dict__", {})
        yield from ((str(key), value) for key, value in fields.items() if isinstance(value, torch.Tensor))


def _side(name: str) -> str:
    found = _PREFIX.match(name)
    return found[0] if found and not _DOCUMENTS.search(name) else ""


def _by_token(reading: Reading, tensor: torch.Tensor) -> torch.Tensor | None:
    shape = reading.layout.samples, reading.layout.positions
    if tensor.shape in (shape, (1, shape[1]), shape[1:]):
        return tensor.expand(shape)
    if (
        tensor.ndim > 2
        and tensor.shape[0] == shape[0]
        and tensor.numel() == shape[0] * shape[1] == shape[0] * tensor.shape[-1]
    ):
        return tensor.view(shape)
    return tensor.T if tensor.shape == shape[::-1] else None


def is_causal(reading: Reading) -> str | None:
    """Why no output may depend on a later token, or None."""
    if reading.match and reading.match.offset:
        return "the labels are the next tokens"
    calls = reading.input.call.lineage()[:1] if reading.input.call else []
    if reading.match and not reading.match.labels.is_exact:  # a fused loss may shift them itself
        if any(re.search("CausalLM|LMHead", type(part).__name__) for call in calls for part in call.module.modules()):
            return "the model is a causal language model"
    if any(call.arguments.get(name) is True for call in calls for name in ("is_causal", "causal")):
        return "the model is told to be causal"
    for name, mask in _arguments(reading):
        if (
            _MASK.search(name)
            and mask.shape[-2:] == (reading.layout.positions,) * 2
            and mask.shape[0] != reading.layout.samples != 1
            or (_MASK.search(name) and mask.ndim > 2 and mask.shape[-2:] == (reading.layout.positions,) * 2)
        ):
            above = torch.ones(mask.shape[-2:], dtype=torch.bool).triu(1)
            if len(mask[..., above].unique()) == 1 and mask[..., above].flatten()[0] != mask[..., -1, -1].flatten()[0]:
                return f"`{name}` is causal"
    return None


def labelled(reading: Reading) -> torch.Tensor:
    """Of the outputs. A prefix model's other positions may read ahead."""
    layout, match = reading.output_layout, reading.match
    rows = torch.ones(layout.samples, layout.positions, dtype=torch.bool)
    if match:
        start = match.offset - 1 - reading.first if match.offset or not match.labels.is_exact else 0
        known = match.labelled[:, max(-start, 0) :][:, : layout.positions - max(start, 0)]
        rows[:] = False
        rows[:, max(start, 0) : max(start, 0) + known.shape[1]] = known
    return rows


def padding(reading: Reading) -> tuple[torch.Tensor, str] | None:
    """The padded positions, and what tells so."""
    ids, positions = reading.ids, reading.layout.positions
    for name, tensor in _arguments(reading):
        if _LENGTHS.search(name) and tensor.shape == (reading.layout.samples,) and tensor.max() <= positions:
            candidates, is_sure = [torch.arange(positions) >= tensor[:, None]], False
        elif _MASK.search(name) and not _OTHER_MASK.search(name) and (mask := _by_token(reading, tensor)) is not None:
            is_additive = mask.is_floating_point() and bool((mask < 0).any())
            candidates = (
                [mask < 0] if is_additive else [mask != 0, mask == 0] if "pad" in name else [mask == 0, mask != 0]
            )
            is_sure = bool(_SURE_MASK.search(name))
        else:
            continue
        candidates = [pads for pads in candidates if _lies_at_the_ends(pads)]
        uniform = [pads for pads in candidates if ids is not None and len(ids[pads].unique()) == 1 < int(pads.sum())]
        is_plain = (
            is_sure
            and candidates
            and (not "pad" in name and not mask[candidates[0]].any() or "pad" in name or is_additive)
        )
        if uniform or is_plain:
            return (uniform or candidates)[0], f"`{name}`"
    return _unmasked_padding(reading)


def _lies_at_the_ends(pads: torch.Tensor) -> bool:
    real = ~pads
    runs = (real[:, 1:] & ~real[:, :-1]).sum(1) + real[:, 0]
    return bool(pads.any() and (runs == 1).all())


def _unmasked_padding(reading: Reading) -> tuple[torch.Tensor, str] | None:
    """Runs of one token without labels, of lengths that vary, are padding even if the mask was forgotten."""
    ids = reading.ids
    if ids is None or not reading.match or not reading.is_by_token:
        return None
    has_label = torch.zeros(ids.shape[0], ids.shape[1] + reading.match.offset + 1, dtype=torch.bool)
    has_label[:, reading.match.offset : reading.match.offset + reading.match.labelled.shape[1]] = reading.match.labelled
    for token in torch.cat([ids[:, 0], ids[:, -1]]).unique():
        same = (ids == token) & ~has_label[:, : ids.shape[1]]
        pads = (same.cumprod(1) + same.flip(1).cumprod(1).flip(1)).bool()
        lengths = pads.sum(1)
        if lengths.max() > 2 and lengths.min() != lengths.max() and _lies_at_the_ends(pads):
            return pads, f"the unlabelled runs of token {int(token)}"
    return None


def documents(reading: Reading, pads: torch.Tensor | None) -> tuple[torch.Tensor, str] | None:
    """Each token's document within its sample, counted from 0, and what tells so. Padding has -1."""
    for name, tensor in _arguments(reading):
        if (starts := _starts(reading, name, tensor)) is not None:
            real = torch.ones_like(starts) if pads is None else ~pads
            starts = starts & real & (real.cumsum(1) > 1)
            if starts.any():
                return starts.cumsum(1).masked_fill(~real, -1), f"`{name}`"
    return None


def _starts(reading: Reading, name: str, tensor: torch.Tensor) -> torch.Tensor | None:
    shape = reading.layout.samples, reading.layout.positions
    if tensor.is_floating_point() or not tensor.numel():
        return None
    if (own := _by_token(reading, tensor)) is not None and not _ENDS.search(name) and not _LENGTHS.search(name):
        changes = torch.cat([torch.zeros(shape[0], 1, dtype=torch.bool), own[:, 1:] != own[:, :-1]], 1)
        if _POSITIONS.search(name):
            # A position that only repeats is padding's, or that of an image's patches.
            return changes & (own == own.min(1, keepdim=True).values) & (own < own.roll(1, 1))
        is_numbered = name.endswith("attention_mask") and tensor.max() > 1
        return changes if is_numbered or _DOCUMENTS.search(name) else None
    if not _ENDS.search(name) and not _LENGTHS.search(name):
        return None
    ends = tensor if _ENDS.search(name) else tensor.cumsum(-1)
    starts = torch.zeros(shape[0] * shape[1] + 1, dtype=torch.bool)
    if ends.ndim == 1 and ends[-1] == shape[0] * shape[1]:
        starts[ends.long()] = True
    elif ends.ndim <= 2 and (ends[..., -1] == shape[1]).all() and ends.shape[:-1] in ((), shape[:1]):
        starts[(ends + shape[1] * torch.arange(shape[0])[:, None]).long()] = True
    return starts[:-1].view(shape)
