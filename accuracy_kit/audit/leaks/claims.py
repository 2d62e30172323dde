"""What the training says must not matter, by its labels, masks, positions and lengths."""

import re
from collections.abc import Iterator
from itertools import chain

import torch
from torch.nn import functional

from accuracy_kit.audit.leaks.inputs import Reading

_MASK = re.compile(r"mask")
_OTHER_MASK = re.compile(r"loss|label|completion|prompt|response|assistant|special|global|type|image|modal|mlm")
_SURE_MASK = re.compile(r"attention_mask|attn_mask")
_POSITIONS = re.compile(r"(^|_)pos(itions?)?(_ids?)?$")
_DOCUMENTS = re.compile(r"(^|_)(doc(ument)?s?|seq(uence)?)_(ids?|idx|index)$|^doc(ument)?s?$")
_ENDS = re.compile(r"cu_?seq|offsets")
_LENGTHS = re.compile(r"(^|_)(seq_?)?len(gth)?s$")
_DESCRIBING = re.compile(r"mask|len|pos|label|type")
_PREFIX = re.compile(r"^(decoder|encoder|src|source|tgt|target|memory|query|doc|text|chosen|rejected)(?=_|$)")


def _arguments(reading: Reading) -> Iterator[tuple[str, torch.Tensor]]:
    """Those that were given beside its tokens. An encoder's mask is not the decoder's."""
    own = reading.input
    calls = own.call.lineage() if own.call else []
    for call in calls[calls.index(own.named_in) :] if own.named_in in calls else ():
        tensors = {name: item for name, item in call.fields.items() if isinstance(item, torch.Tensor)}
        others = {_side(name) for name in tensors if name != own.name and not _DESCRIBING.search(name)}
        for name, tensor in tensors.items():
            is_anothers = _side(name) != _side(own.name) and _side(name) in {*others, "decoder", "tgt", "target"}
            if name != own.name and not (is_anothers and call is own.named_in):
                yield name, tensor.cpu()


def _made_within(reading: Reading) -> Iterator[tuple[str, torch.Tensor]]:
    """The masks that a model makes for its layers."""
    found = {name: item for call in reading.input.calls for name, item in call.fields.items() if _MASK.search(name)}
    return ((name, item.cpu()) for name, item in found.items() if isinstance(item, torch.Tensor))


def _side(name: str) -> str:
    found = _PREFIX.match(name)
    return found[0] if found and not _DOCUMENTS.search(name) else name.rpartition(".")[0].removeprefix("args")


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
    is_unlabelled = not reading.has_labels or (reading.match and not reading.match.labels.is_exact)
    if is_unlabelled and reading.input.ids is not None and reading.input.is_of_a_causal_model:
        return "the model is a causal language model"  # it is distilled, or its fused loss shifts the labels itself
    arguments = reading.input.named_in.fields if reading.input.named_in else {}
    if arguments.get("is_causal") is True or arguments.get("causal") is True:
        return "the model is told to be causal"
    square = (reading.layout.positions,) * 2
    for name, mask in _arguments(reading):
        is_by_token = mask.ndim == 2 and reading.layout.samples == square[0]
        if _MASK.search(name) and mask.shape[-2:] == square and not is_by_token:
            later = mask[..., torch.ones(square, dtype=torch.bool).triu(1)].unique()
            if len(later) == 1 and (mask[..., -1, :] != later).any():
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
    """The padded positions, and what tells so. Where a name leaves doubt, they must all hold one token."""
    ids = reading.ids
    for name, tensor in chain(_arguments(reading), _made_within(reading)):
        for pads, is_sure in sorted(_paddings(reading, name, tensor), key=lambda found: found[1]):
            is_uniform = ids is not None and len(ids[pads].unique()) == 1 < int(pads.sum())
            if _lies_at_the_ends(pads) and (is_uniform or is_sure):
                return pads, f"`{name}`"
    return _unmasked_padding(reading)


def _paddings(reading: Reading, name: str, tensor: torch.Tensor) -> Iterator[tuple[torch.Tensor, bool]]:
    """What an argument may mean, and whether its name vouches for that."""
    samples, positions, _ = reading.layout
    if _LENGTHS.search(name) and tensor.shape == (samples,) and tensor.max() <= positions:
        yield torch.arange(positions) >= tensor[:, None], False
    elif (
        (_MASK.search(name) or _is_nameless(name, tensor))
        and not _OTHER_MASK.search(name)
        and (mask := _by_token(reading, tensor)) is not None
    ):
        is_additive = bool((mask < 0).any())
        yield mask != 0, is_additive or name.endswith("key_padding_mask")
        yield mask == 0, not is_additive and bool(_SURE_MASK.search(name))


def _is_nameless(name: str, tensor: torch.Tensor) -> bool:
    """A mask within a tuple."""
    return name[-1].isdigit() and bool(((tensor == 0) | (tensor == 1)).all())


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
        leading, trailing = same.cumprod(1).bool(), same.flip(1).cumprod(1).flip(1).bool()
        # The start and the end token may be the padding's, so the innermost of a run is left alone.
        pads = functional.pad(leading[:, 1:], (0, 1)) | functional.pad(trailing[:, :-1], (1, 0))
        lengths = pads.sum(1)
        if lengths.max() > 1 and lengths.min() != lengths.max() and _lies_at_the_ends(pads):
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
    if _MASK.search(name) and tensor.ndim > 2 and tensor.shape[-2:] == (shape[1],) * 2 and len(tensor) in (1, shape[0]):
        return _blocks(tensor.flatten(1, -3)[:, 0] if tensor.ndim > 3 else tensor).expand(shape)
    if tensor.is_floating_point() or not tensor.numel():
        return None
    if (own := _by_token(reading, tensor)) is not None and not _ENDS.search(name) and not _LENGTHS.search(name):
        changes = torch.cat([torch.zeros(shape[0], 1, dtype=torch.bool), own[:, 1:] != own[:, :-1]], 1)
        if _POSITIONS.search(name):
            # A position that only repeats is padding's, or that of an image's patches.
            return changes & (own == own.min(1, keepdim=True).values) & (own < own.roll(1, 1))
        is_numbered = name.endswith("attention_mask") and tensor.max() > 1
        is_segment = name.startswith("segment") and (tensor.max() > 2 or bool(is_causal(reading)))  # unlike BERT's two
        return changes if is_numbered or is_segment or _DOCUMENTS.search(name) else None
    if not _ENDS.search(name) and not _LENGTHS.search(name):
        return None
    ends = tensor if _ENDS.search(name) else tensor.cumsum(-1)
    starts = torch.zeros(shape[0] * shape[1] + 1, dtype=torch.bool)
    if ends.ndim == 1 and ends[-1] == shape[0] * shape[1]:
        starts[ends.long()] = True
    elif ends.ndim <= 2 and (ends[..., -1] == shape[1]).all() and ends.shape[:-1] in ((), shape[:1]):
        starts[(ends + shape[1] * torch.arange(shape[0])[:, None]).long()] = True
    return starts[:-1].view(shape)


def _blocks(mask: torch.Tensor) -> torch.Tensor:
    """A document starts where no later token may see an earlier one. A token that sees nothing else is padding."""
    own = mask.diagonal(dim1=1, dim2=2).flatten().mode().values
    is_seen = mask > -1e3 if mask.is_floating_point() and mask.min() < 0 else mask == own
    positions = torch.arange(mask.shape[1])
    earliest = torch.where(is_seen, positions, positions[:, None]).amin(2)
    is_cut = earliest.flip(1).cummin(1).values.flip(1) == positions
    return is_cut & ~functional.pad(is_cut[:, 1:], (0, 1), value=True)
