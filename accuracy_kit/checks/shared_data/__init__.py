"""Do data-parallel ranks, or a loader's workers, get the same samples?

Ranks are data-parallel by what they do, under any framework or none: they exchange something in the step, and autograd
delivers to the same elements of the same weights in each. That leaves out tensor-parallel ranks and pipeline stages.
Ranks that divide one batch between them, as along its sequence, show by getting other gradients from the same data.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain, combinations, islice
from typing import Any, cast

import numpy as np

from accuracy_kit.checks.base import Check, Finding
from accuracy_kit.checks.deliveries.sums import Delivered, by_rank
from accuracy_kit.checks.shared_data.repeats import Overlap, Turns, is_no_coincidence, overlap_among, same_batches
from accuracy_kit.checks.token_weights import TokenWeights
from accuracy_kit.records.steps import Merged, Step

_CODE = "ranks-share-data"
_EQUAL, _ALIKE, _ALIKE_UNDER_DROPOUT = 0.9999, 0.9, 0.3
"""Cosines between two ranks' gradients."""
_RANKS = "the data-parallel ranks {readers[0]} and {readers[1]} "
_WORKERS = "the workers {readers[0]} and {readers[1]} of a DataLoader on rank {rank} "
_PARTLY = "share samples: {shared:,} of the first {among:,} that the second got are repeats. "
_SHARD = "Give each rank a share of its own, as by a DistributedSampler or a seed that includes the rank"
_SPLIT = "Divide the dataset by torch.utils.data.get_worker_info(), and seed its generators in each worker"

_Readers = dict[int, dict[int, list[int]]]


def _readers() -> _Readers:
    return defaultdict(lambda: defaultdict(list))


class SharedData(Check):
    codes = (_CODE,)
    watcher = f"{__name__}.watcher:Samples"
    sentences = {
        "ranks": _RANKS + "get the same samples in each step. " + _SHARD,
        "ranks in part": _RANKS + _PARTLY + _SHARD,
        "workers": _WORKERS + "deliver the same samples, so batches repeat. " + _SPLIT,
        "workers in part": _WORKERS + _PARTLY + _SPLIT,
    }

    def __init__(self) -> None:
        self._inputs: dict[str, _Readers] = defaultdict(_readers)
        """By the form of the call, since a model's parts may be called apart."""
        self._sizes = Counter[str]()
        self._loaders: dict[tuple[int, int], _Readers] = defaultdict(_readers)
        self._loader_steps: dict[tuple[int, int], int] = {}
        self._rich: set[object] = set()
        """The forms and the loaders whose samples have many elements."""
        self._peers: dict[int, set[int]] = {}
        self._places: dict[int, list[int]] = {}
        self._gradients: dict[int, Delivered] = {}
        self._is_random = False

    def add(self, step: Step) -> None:
        for rank, entry in step.on("samples"):
            self._inputs[entry["form"]][rank][step.number] += _hashes(entry)
            self._sizes[entry["form"]] += entry["size"]
            self._rich.update([entry["form"]] * entry["is_rich"])
        for rank, entry in step.on("worker samples"):
            self._loaders[rank, entry["loader"]][entry["worker"]][entry["turn"]] = _hashes(entry)
            self._loader_steps.setdefault((rank, entry["loader"]), step.number)
            self._rich.update([(rank, entry["loader"])] * entry["is_rich"])
        for rank, (first, second) in step.on("first inputs"):
            workers = self._loaders.get((rank, 0), {})
            if first and first == second and 0 in workers.get(1, {}):
                workers[0][0] = workers[1][0]
        self._is_random |= any(step.on("random forward"))
        if peers := dict(step.on("peers")):
            for rank, entry in peers.items():
                self._peers.setdefault(rank, set()).update(entry["ranks"])
                self._places[rank] = entry["place"]
            gradients = {rank: own for rank, own in by_rank(step).items() if rank in peers}
            if all(own.is_finite for own in gradients.values()):  # unlike a step that AMP skips
                self._gradients = gradients or self._gradients

    def findings(self, run: Merged, earlier: Mapping[str, Check]) -> Iterator[Finding]:
        """The largest input counts. Ranks may rightly share a lesser one, such as noise levels or negatives."""
        is_sampled = cast(TokenWeights, earlier["token-weights"]).has_advantages
        among_ranks = (self._among_ranks(form, is_sampled) for form, _ in self._sizes.most_common(1))
        return islice(chain(*among_ranks, self._among_workers()), 1)

    def account(self) -> dict[str, Any]:
        hashed = {rank for inputs in self._inputs.values() for rank in inputs}
        groups = [hashed.intersection(group) for group in self._data_parallel_groups()]
        readers = {"data-parallel ranks": groups, "loader workers": self._loaders.values()}
        counts = {name: sum(len(own) for own in sets if len(own) > 1) for name, sets in readers.items()}
        tried = " and ".join(f"{number} {name}" for name, number in counts.items() if number)
        return {
            "tried": tried or None,
            "unjudged": [] if tried else ["no data-parallel ranks or loader workers were seen"],
        }

    def _among_ranks(self, form: str, is_sampled: bool) -> Iterator[Finding]:
        """Completions that a policy has sampled for one prompt may well be equal."""
        inputs = self._inputs[form]
        for group in self._data_parallel_groups():
            distinct: dict[int, Turns] = {}
            for rank in filter(inputs.__contains__, group):
                twin = next((other for other in distinct if same_batches(inputs[other], inputs[rank])), None)
                if twin is None:
                    distinct[rank] = inputs[rank]
                    continue
                batches = same_batches(inputs[twin], inputs[rank])
                # One batch throughout is a constant input, or is overfitted on purpose.
                is_proven = len(batches) > 1 and is_no_coincidence(batches, form in self._rich, least=3)
                if is_proven and self._do_the_same_work(twin, rank):
                    yield Finding(_CODE, min(inputs[rank]), "ranks", readers=(twin, rank))
            if not is_sampled and (overlap := overlap_among(distinct)):
                yield Finding(_CODE, overlap.turn, "ranks in part", **_facts_of(overlap))

    def _data_parallel_groups(self) -> list[list[int]]:
        groups: list[list[int]] = []
        for rank, own in sorted(self._gradients.items()):
            reached = self._reached_from(rank)
            for group in groups:
                is_beside = group[0] in reached and self._places[group[0]] == self._places[rank]
                if is_beside and own.is_to_the_weights_of(self._gradients[group[0]]):
                    group.append(rank)
                    break
            else:
                groups.append([rank])
        return groups

    def _reached_from(self, rank: int) -> set[int]:
        reached = [rank]
        for known in reached:
            reached += self._peers.get(known, set()).difference(reached)
        return set(reached)

    def _do_the_same_work(self, rank: int, other: int) -> bool:
        ours, theirs = self._gradients[rank].sums, self._gradients[other].sums
        pairs = [(ours[name], theirs[name]) for name in ours.keys() & theirs.keys()]
        cosines = [a @ b / scale for a, b in pairs if (scale := np.linalg.norm(a) * np.linalg.norm(b))]
        if self._is_random and cosines and np.median(cosines) < _EQUAL:  # each rank drops other elements
            return bool(np.median(cosines) > _ALIKE_UNDER_DROPOUT)
        # Tensor parallelism by hand gives equal gradients to its replicas, and others to its shards.
        sizes = [np.linalg.norm(a) for a, b in pairs if np.linalg.norm(a) * np.linalg.norm(b)]
        telling = [cosine for cosine, size in zip(cosines, sizes, strict=True) if size > 1e-3 * np.median(sizes)]
        return bool(telling) and min(telling) > _ALIKE

    def _among_workers(self) -> Iterator[Finding]:
        for (rank, loader), workers in self._loaders.items():
            step = self._loader_steps[rank, loader]
            for first, second in combinations(sorted(workers), 2):
                if _replay_each_other(workers[first], workers[second], (rank, loader) in self._rich):
                    yield Finding(_CODE, step, "workers", rank=rank, readers=(first, second))
            if overlap := overlap_among(dict(sorted(workers.items()))):
                yield Finding(_CODE, step, "workers in part", rank=rank, **_facts_of(overlap))


def _replay_each_other(ours: Turns, theirs: Turns, is_rich: bool) -> bool:
    """A short run ends before the workers have had two turns. In a longer one, the batches must vary."""
    batches = same_batches(ours, theirs)
    is_constant = len({tuple(sorted(own)) for own in (*ours.values(), *theirs.values())}) == 1
    is_constant &= len(ours.keys() | theirs.keys()) > 1
    return not is_constant and is_no_coincidence(batches, is_rich, least=2)


def _hashes(entry: Mapping[str, Any]) -> list[int]:
    return Step.floats(entry["hashes"]).astype(np.int16).view(np.int64).tolist()


def _facts_of(overlap: Overlap) -> dict[str, Any]:
    return {"readers": overlap.readers, "shared": overlap.shared, "among": overlap.among}
