"""Put the ranks' files of a DeepSpeed checkpoint together into whole tensors, under the model's names.

The weights and buffers keep their names. The rest is named `optimizer:ENTRY` and `engine:ENTRY`. What should only
repeat another entry has one of its own where it does not: `module:NAME` for the model's copy of a main weight, and
`rankN:ENTRY` for what each rank saves.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from accuracy_kit.capture.adapters.base import flat_shards
from accuracy_kit.checkpoints.stored import Stored, entries_of, refusing
from accuracy_kit.errors import RecordError

State = Mapping[str, Any]
Entries = dict[str, Any]

OTHER_STATE = ["optimizer:*", "engine:*", "rank[0-9]*:*"]
_FLAT_WEIGHTS = ("single_partition_of_fp32_groups", "fp32_flat_groups")
_INNER_STATE = ("base_optimizer_state", "optimizer_state_dict")
# The threshold repeats a setting, and the others are used up in putting the whole tensors together.
_LEFT_OUT = (
    *("clip_grad", "zero_stage", "dp_world_size", "mp_world_size", "partition_count"),
    *("buffer_names", "param_shapes", "shared_params", "frozen_param_shapes", "frozen_param_fragments"),
    *("group_paddings", "param_alignment_paddings", "param_slice_mappings", "checkpoint_parallel_dimensions"),
    "universal_checkpoint_info",
)


class _Place(NamedTuple):
    shape: tuple[int, ...]
    spans: Sequence[tuple[int, int, int, int]]
    """Each is a rank, the start and the count of its elements in the tensor, and their offset in its flat one."""

    def within(self, flats: Sequence[torch.Tensor]) -> Stored:
        """The tensor that lies here, given each rank's flat one."""
        if len({flat.dtype for flat in flats}) > 1:
            raise ValueError("its ranks hold one tensor in different dtypes")
        if not math.prod(self.shape):
            return Stored.whole(flats[0].new_empty(self.shape))
        held = ((flats[rank].detach().narrow(0, offset, count), start) for rank, start, count, offset in self.spans)
        shards = [shard for part, start in held for shard in flat_shards(part, self.shape, start)]
        return Stored(flats[0].dtype, self.shape, shards)


def put_together(tag: Path, models: Sequence[State], optimizers: Sequence[State], is_stage_3: bool) -> Entries:
    """`models` and `optimizers` are what the ranks' files hold."""
    problem = f"the DeepSpeed checkpoint {tag} is damaged, or of a kind that is not known"
    with refusing(problem, "Save or copy it again, or compare its files one by one"):
        _require_all_ranks(tag, models, optimizers, is_stage_3)
        optimizers = [saved["optimizer_state_dict"] for saved in optimizers]
        groups = list(_groups(models[0], optimizers, is_stage_3))
        mains = {name: place.within(flats) for places, flats in groups for name, place in places.items()}
        weights = mains | (_frozen(models) if is_stage_3 else {})
        shared = models[0].get("shared_params") or {}
        weights = {name: weights[first] for name, first in shared.items() if first in weights} | weights
        entries: Entries = {}
        of_models = (_of_model(model, weights) for model in models)
        of_optimizers = (_of_optimizer(optimizer, groups, rank) for rank, optimizer in enumerate(optimizers))
        for rank, own in chain(enumerate(of_models), enumerate(of_optimizers)):
            for name, entry in own.items():
                if not rank or name not in entries or not _is_same(entries[name], entry):
                    entries[f"rank{rank}:{name}" if rank else name] = entry
        return entries | dict(_moments(optimizers, groups))


def _require_all_ranks(tag: Path, models: Sequence[State], optimizers: Sequence[State], is_stage_3: bool) -> None:
    """Two copies that lack the same rank would otherwise pass as whole."""
    first = models[0]
    if first.get("mp_world_size", 1) != 1 or first["module"] is None:
        raise RecordError(f"{tag} holds only one part of a model that was cut over ranks. Copy all of its files.")
    due = first["dp_world_size"]
    counts = {"model": len(models)} if is_stage_3 else {}
    counts |= {"optim": len(optimizers)} if optimizers or is_stage_3 else {}
    for kind, count in counts.items():
        if count != due:
            raise RecordError(
                f"{tag} has {count} {kind}_states.pt files, and was saved by {due!r:.20} ranks. Copy all the files "
                "of one save, and no others."
            )
    for optimizer in (saved["optimizer_state_dict"] for saved in optimizers):
        if set(np.ravel(optimizer["partition_count"])) != {due} or optimizer.get("ds_zero_partition_groups"):
            raise ValueError("some of its tensors are cut over only a part of the ranks")


_Group = tuple[dict[str, _Place], list[torch.Tensor]]
"""Where the parameters lie in a group's flat tensors, and each rank's flat main weights."""


def _groups(model: State, optimizers: Sequence[State], is_stage_3: bool) -> Iterator[_Group]:
    if not optimizers:
        return
    by_group = zip(*(optimizer[_FLAT_WEIGHTS[is_stage_3]] for optimizer in optimizers), strict=True)
    paddings = optimizers[0].get("param_alignment_paddings")
    for index, (shapes, flats) in enumerate(zip(model["param_shapes"], by_group, strict=True)):
        lengths = [len(flat) for flat in flats]
        if is_stage_3:
            yield _each_cut(shapes, lengths), list(flats)
        else:
            yield _cut_as_one(shapes, lengths, paddings[index] if paddings else [0] * len(shapes)), list(flats)


def _each_cut(shapes: Mapping[str, Sequence[int]], lengths: Sequence[int]) -> dict[str, _Place]:
    """ZeRO 3 cuts each parameter evenly, with padding at its end, and lays a rank's parts end to end."""
    places, offset = {}, 0
    for name, shape in shapes.items():
        size = math.prod(shape)
        part = -(-size // len(lengths))
        starts = enumerate(range(0, size, part or 1))
        places[name] = _Place(tuple(shape), [(rank, at, min(part, size - at), offset) for rank, at in starts])
        offset += part
    if set(lengths) != {offset}:
        raise ValueError(f"a group has {lengths[:8]} elements on its ranks, and its parameters {offset} on each")
    return places


def _cut_as_one(
    shapes: Mapping[str, Sequence[int]], lengths: Sequence[int], paddings: Sequence[int]
) -> dict[str, _Place]:
    """ZeRO 1 and 2 lay a group's parameters end to end, and cut that."""
    places, start, bounds = {}, 0, list(accumulate(lengths, initial=0))
    for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
        end = start + math.prod(shape)
        overlaps = ((rank, max(start, bounds[rank]), min(end, bounds[rank + 1])) for rank in range(len(lengths)))
        spans = [(rank, low - start, high - low, low - bounds[rank]) for rank, low, high in overlaps if low < high]
        places[name], start = _Place(tuple(shape), spans), end + padding
    # The whole is padded to an even length for each rank.
    if min(paddings, default=0) < 0 or not 0 <= bounds[-1] - start < 2 * len(lengths):
        raise ValueError(f"a group has {bounds[-1]} elements, and its parameters {start}")
    return places


def _frozen(models: Sequence[State]) -> dict[str, Stored]:
    frozen = {}
    for name, shape in (models[0].get("frozen_param_shapes") or {}).items():
        parts = [model["frozen_param_fragments"][name] for model in models]
        frozen[name] = _each_cut({name: shape}, list(map(len, parts)))[name].within(parts)
    return frozen


def _of_model(model: State, weights: Mapping[str, Stored]) -> Entries:
    entries: Entries = {}
    for name, entry in entries_of("", model["module"]):
        entries[name] = weights.get(name, entry)
        is_placeholder = isinstance(entry, Stored) and not entry.size  # as under ZeRO 3
        if name in weights and not is_placeholder and not _is_same(weights[name], entry, may_round=True):
            entries[f"module:{name}"] = entry
    rest = {key: value for key, value in model.items() if key not in ("module", "optimizer", *_LEFT_OUT)}
    if isinstance(settings := rest.get("ds_config"), dict):  # those of ZeRO describe the layout too
        rest["ds_config"] = {key: value for key, value in settings.items() if not str(key).startswith("zero_")}
    for prefix, state in (("optimizer", model.get("optimizer") or {}), ("engine", rest)):
        entries |= {f"{prefix}:{name}": entry for name, entry in entries_of("", state)}
    return {**entries, **weights}


def _inner(optimizer: State) -> tuple[Mapping[int, State], Sequence[State]]:
    """The state of torch's optimizer by flat tensor, and its groups. An elastic checkpoint has only a list."""
    (saved,) = (optimizer[key] for key in _INNER_STATE if key in optimizer)
    return (dict(enumerate(saved)), ()) if isinstance(saved, list) else (saved["state"], saved["param_groups"])


def _is_elementwise(value: Any, flat: torch.Tensor) -> bool:
    """The weights may be saved without their padding, and the state with it."""
    return isinstance(value, torch.Tensor) and value.ndim == 1 and len(value) >= len(flat)


def _moments(optimizers: Sequence[State], groups: Sequence[_Group]) -> Iterator[tuple[str, Stored]]:
    parts = defaultdict(list)
    for rank, optimizer in enumerate(optimizers):
        for index, state in _inner(optimizer)[0].items():
            for key, value in state.items():
                if _is_elementwise(value, groups[index][1][rank]):
                    parts[index, key].append(value)
    for (index, key), flats in parts.items():
        if len(flats) != len(optimizers):
            raise ValueError(f"only {len(flats)} ranks have the optimizer's {key}")
        yield from ((f"optimizer:{name}.{key}", place.within(flats)) for name, place in groups[index][0].items())


def _of_optimizer(optimizer: State, groups: Sequence[_Group], rank: int) -> Entries:
    """All but the weights and the moments. A flat tensor's count of steps is that of each parameter in it."""
    states, settings = _inner(optimizer)
    repeated = (*_FLAT_WEIGHTS, *_INNER_STATE, *_LEFT_OUT, "ds_version")
    rest = {key: value for key, value in optimizer.items() if key not in repeated}
    rest["param_groups"] = [{key: value for key, value in group.items() if key != "params"} for group in settings]
    for index, state in states.items():
        places, flats = groups[index]
        own = {key: value for key, value in state.items() if not _is_elementwise(value, flats[rank])}
        rest |= dict.fromkeys(places, own)
    return {f"optimizer:{name}": entry for name, entry in entries_of("", rest)}


def _is_same(one: Any, other: Any, may_round: bool = False) -> bool:
    are_tensors = isinstance(one, Stored) and isinstance(other, Stored)
    return one.is_same(other, may_round) if are_tensors else repr(one) == repr(other)
