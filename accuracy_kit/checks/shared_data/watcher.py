"""Hash each sample that the model gets in the first steps, and the first that a loader's workers deliver."""

import math
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import IterableDataset, dataloader
from torch.utils.data._utils import signal_handling

from accuracy_kit import patching
from accuracy_kit.capture import dtensors, modules, patches, pooling
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.tensors import are_dense, has_elements, tensors_in
from accuracy_kit.checks.base import is_sampled
from accuracy_kit_kernels import splitmix
from accuracy_kit_kernels.dispatch import unintercepted
from accuracy_kit_kernels.sample_hashes import sums_by_sample

_STEPS, _RANKS, _LOADERS, _TURNS = 16, 64, 4, 8
_MOST_SAMPLES = 256
"""Of a rank's step, or of a loader's batch."""
_MOST_INTEGERS, _MOST_OTHERS = 1 << 15, 1 << 9
"""A longer sample is read at a stride."""
_LEAST_ELEMENTS = 3
"""A sample with fewer may be one of a handful."""
_WITHOUT_REPEATS = ("SequentialSampler", "RandomSampler", "SeedableRandomSampler", "DistributedSampler")


class Samples(Listener):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._undo = ExitStack()
        self._loaders = weakref.WeakKeyDictionary[Any, int]()
        self._positions: list[float] = []
        self._delivered: list[dict[str, Any]] = []
        self._first_inputs: list[dict[str, Any] | None] = []
        self._awaits_second_batch = signal_handling._SIGCHLD_handler_set  # a loader has started workers
        has_peers = dist.is_available() and dist.is_initialized() and recording.ranks > 1
        self._room = self._room_in_a_step = _MOST_SAMPLES if has_peers and recording.rank < _RANKS else 0
        self._collectives: dict[int, int | None] | None = None
        self._generators: list[Any] | None = None
        if recording.rank < _RANKS:
            fetch = partial(_fetch, self.guarded(self._on_batch))
            patching.unseen_by_compiler(_fetch)
            self._undo.enter_context(patching.wrapped(dataloader._MultiProcessingDataLoaderIter, "_next_data", fetch))

    def close(self) -> None:
        self._undo.close()

    # The ranks.

    def on_inputs(self, inputs: Mapping[str, Any]) -> None:
        if self._awaits_second_batch:
            self._stand_in_for_the_first_batch(inputs)
        if self._room > 0 and (hashed := _hashed(inputs, self._room)):
            self._room -= len(hashed["hashes"])
            self.recording.add_evidence("samples", hashed)
            self._generators = _generator_states()
            if self._collectives is None:
                self._collectives = {id(group): count for group, count in _collectives_by_group().items()}

    def after_forward(self, module: nn.Module, output: Any, is_held: bool) -> None:
        if self._generators is not None and self._generators != _generator_states():
            self.recording.add_evidence("random forward", True)
        self._generators = None

    def before_update(self, optimizer: Optimizer) -> None:
        self._report_batches()
        if (before := self._collectives) is None:
            return
        self._collectives = None
        if is_sampled(self.recording.steps - self.recording.first_step):
            now = _collectives_by_group()
            used = [group for group, count in now.items() if count is None or count != before.get(id(group))]
            peers = {rank for group in used for rank in dist.get_process_group_ranks(group) if rank < _RANKS}
            place = _tensor_parallel_place(self.recording.adapter.models)
            self.recording.add_evidence("peers", {"ranks": sorted(peers), "place": place})

    def after_update(self) -> None:
        if self.recording.steps - self.recording.first_step >= _STEPS:
            self._room_in_a_step = 0
        self._room = self._room_in_a_step

    # A loader's workers.

    def _on_batch(self, loader: Any, batch: Any) -> None:
        if loader not in self._loaders and len(self._positions) < _LOADERS and _should_not_repeat(loader):
            self._loaders[loader] = len(self._positions)
            self._positions.append(0)
        if (number := self._loaders.get(loader)) is None:
            return
        # Persistent workers count anew in each epoch, and only their first is followed.
        is_further = loader._rcvd_idx > self._positions[number]
        self._positions[number] = loader._rcvd_idx if is_further else math.inf
        turn, worker = divmod(loader._rcvd_idx - 1, loader._num_workers)
        if is_further and turn < _TURNS and (hashed := _hashed(batch, _MOST_SAMPLES)):
            self._delivered.append(hashed | {"loader": number, "turn": turn, "worker": worker})

    def _report_batches(self) -> None:
        batches, self._delivered = self._delivered, []
        for batch in batches:
            self.recording.add_evidence("worker samples", batch)

    def _stand_in_for_the_first_batch(self, inputs: Mapping[str, Any]) -> None:
        """It was delivered before the recording began, so what the model got of it and of the second is compared."""
        if not self._first_inputs and not self._positions:
            self._first_inputs.append(_hashed(inputs, _MOST_SAMPLES))
        elif self._positions:
            self._awaits_second_batch = False
            if self._positions == [2] and self._first_inputs:
                self.recording.add_evidence("first inputs", [*self._first_inputs, _hashed(inputs, _MOST_SAMPLES)])


def _fetch(on_batch: Callable[[Any, Any], None], original: Callable[[Any], Any], loader: Any) -> Any:
    batch = original(loader)
    if not patches.is_rehearsing():
        on_batch(loader, batch)
    return batch


def _should_not_repeat(loader: Any) -> bool:
    """A sampler of the script's own may repeat on purpose, as GRPO's does."""
    if loader._num_workers < 2 or not getattr(loader, "_in_order", True):
        return False
    sampler = loader._index_sampler
    for name in ("batch_sampler", "sampler"):
        sampler = getattr(sampler, "__dict__", {}).get(name, sampler)
    return isinstance(loader._dataset, IterableDataset) or type(sampler).__name__ in _WITHOUT_REPEATS


@unintercepted
def _hashed(inputs: Any, most: int) -> dict[str, Any] | None:
    """A sample is a row of all the tensors together, so a constant mask beside the data makes no two alike."""
    named = [(name, tensor) for name, tensor in tensors_in("", inputs) if not tensor.is_nested and tensor.ndim]
    if not any(tensor.numel() for _, tensor in named) or not all(_is_data(tensor) for _, tensor in named):
        return None
    names, tensors = zip(*named, strict=True)
    largest = max(tensors, key=_claim_to_be_the_batch)
    total = torch.zeros(min(len(largest), most), dtype=torch.int64, device=largest.device)
    for tensor, mask in zip(tensors, pooling.masks_of(names, tensors), strict=True):
        if tensor.numel() and tensor.device == total.device:
            # What has no row for each sample belongs to them all.
            is_by_sample = len(tensor) == len(largest)
            rows = tensor.detach()[:most] if is_by_sample else tensor.detach()[None]
            own_mask = mask[:most] if is_by_sample and mask is not None and mask.device == total.device else None
            total = splitmix.outputs(2, total + _sums(rows, own_mask))
    form = " ".join(f"{name}:{tensor.dtype}:{tensor.ndim}" for name, tensor in named)
    hashes = total.view(torch.int16).view(-1, 4)  # exact in FP32
    is_rich = largest.shape[1:].numel() >= _LEAST_ELEMENTS
    return {"form": form, "size": largest.numel(), "is_rich": is_rich, "hashes": hashes}


def _claim_to_be_the_batch(tensor: torch.Tensor) -> tuple[bool, int]:
    """Token ids come before a larger mask or an image's patches, whose first dimension may count something else."""
    return tensor.ndim == 2 and tensor.dtype == torch.int64 and tensor.numel() > 0, tensor.numel()


def _is_data(tensor: torch.Tensor) -> bool:
    is_plain = are_dense([tensor]) and has_elements(tensor) and tensor.grad_fn is None
    return is_plain and (tensor.dtype in pooling.INTEGERS or (tensor.is_floating_point() and tensor.itemsize > 1))


def _sums(rows: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    limit = _MOST_INTEGERS if rows.ndim == 2 and not rows.is_floating_point() else _MOST_OTHERS
    while rows.shape[1:].numel() > limit:
        longest = max(range(1, rows.ndim), key=rows.size)
        rows, mask = rows[(*[slice(None)] * longest, slice(None, None, 2))], None
    return sums_by_sample(rows.float().view(torch.int32) if rows.is_floating_point() else rows, mask)[0]


@unintercepted
def _generator_states() -> list[Any]:
    """A GPU's generator counts on the host."""
    offsets = [item.get_offset() for item in torch.cuda.default_generators] if torch.cuda.is_initialized() else []
    return [torch.default_generator.get_state().numpy().tobytes(), *offsets]


def _collectives_by_group() -> dict[Any, int | None]:
    """How many each of this rank's groups has run, if its back end counts them."""
    counts: dict[Any, int | None] = dict.fromkeys(dist.distributed_c10d._world.pg_map)
    for group in counts:
        with suppress(RuntimeError, AttributeError):
            counts[group] = sum(
                group._get_backend(kind)._get_sequence_number_for_group() for kind in group._device_types
            )
    return counts


def _tensor_parallel_place(models: Mapping[str, nn.Module]) -> list[int]:
    """Gradients show which ranks compute on other shards, unless the sharded weights are frozen."""
    megatron = sys.modules.get("megatron.core.parallel_state")
    if megatron and megatron.model_parallel_is_initialized():
        return [megatron.get_tensor_model_parallel_rank()]
    gathered = {id(gatherer.sharded_param) for gatherer in modules.gatherers_of(models).values()}
    for weight in modules.parameters_of(models).values():
        if dtensors.is_dtensor(weight) and not weight.requires_grad:
            mesh = weight.device_mesh
            names = mesh.mesh_dim_names or [None] * mesh.ndim
            axes = zip(names, weight.placements, mesh.get_coordinate() or (), strict=False)
            is_fsdps = id(weight) in gathered
            if place := [at for name, way, at in axes if name == "tp" or not (is_fsdps or way.is_replicate())]:
                return place
    return []
