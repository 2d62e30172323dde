"""Weights and shards that start as copies of each other, and ties that come apart."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow.compute as pc

from accuracy_kit.checks.base import Check, Finding, some
from accuracy_kit.compare.pairing import equal_digests, partners
from accuracy_kit.records.rows import Piece
from accuracy_kit.records.schema import Record
from accuracy_kit.records.steps import Merged, Step

_LEAST_ELEMENTS = 4
_SAME_SEED = "as when every rank draws from the same seed"
_UNTIED = (
    "{name} starts equal to {original}, as a tied embedding does, but they differ at step {parted}: each copy is "
    "updated by its own gradient"
)
_LAYERS = "{name} starts as a copy of {original}{more}, and they differ at step {parted}"
_SHARDS = "the shards of {weights:some} start as copies of each other"


class Twins(Check):
    codes = ("tied-weights-differ", "weights-start-equal")
    watcher = f"{__name__}.watcher:Tables"
    sentences = {
        "declared tie": "{name} should be tied to {original}, but they differ at step {step}",
        "tie across ranks": _UNTIED,
        "tie within a rank": _UNTIED + ". That is right only if they were untied on purpose",
        "stages": _LAYERS + ": one rank's layers repeat another's, " + _SAME_SEED,
        "layers": _LAYERS + ". That is right for a teacher, a reference model, a moving average or upcycled experts",
        "most shards": _SHARDS + ", " + _SAME_SEED,
        "some shards": _SHARDS + ". That is right for upcycled experts or a fixed pattern",
        "ranks": "{weights:some} starts equal on all ranks, and then differs. If the ranks hold shards, they were "
        "drawn from one seed",
    }
    _start: "_Start | None" = None

    @classmethod
    def words(cls, finding: Finding) -> str:
        others = finding.facts.get("pairs", 1) - 1
        more = f" (and {others:,} more pair{'s' * (others > 1)})" if others else ""
        return super().words(Finding(finding.code, finding.step, finding.sign, more=more, **finding.facts))

    def add(self, step: Step) -> None:
        if step.number == 0 and "weight" in step.columns:
            self._start = _Start(step)
        if self._start:
            self._start.add(step)

    def findings(self, run: Merged, earlier: Mapping[str, Check]) -> Iterator[Finding]:
        yield from self._start.findings() if self._start else ()

    def read(self, window: Record) -> Iterator[Finding]:
        """A tied weight has a row under its first name only. Its other names get rows once they come apart."""
        if not window.metadata.ties:
            return
        rows = window.of_kind("compute_weight", "weight", columns=("kind", "step", "name", "rank", "digest"))
        for first, *others in window.metadata.ties:
            original, copies = rows.filter(pc.field("name") == first), rows.filter(pc.field("name").isin(others))
            partner = partners(copies, original, ("step", "kind", "rank"))
            parted = copies.filter((partner >= 0) & ~equal_digests(copies, original, partner))
            for row in parted.slice(0, 1).to_pylist():
                yield Finding("tied-weights-differ", row["step"], "declared tie", name=row["name"], original=first)


class _Start:
    """It is made from the initial weights, and follows those that are equal."""

    def __init__(self, step: Step) -> None:
        pieces, numbers = step.pieces_of("weight")
        self._tables = {name for _, names in step.on("tables") for name in names}
        by_name = defaultdict(list)
        for piece, (squares, largest, _) in zip(pieces, numbers.statistics.tolist(), strict=True):
            by_name[piece.box.name].append((piece, squares, largest))
        self._holders = {name: {piece.rank for piece, *_ in held} for name, held in by_name.items()}
        self._initial = step.digests("weight")
        varied = {
            name: held[0][0].box
            for name, held in by_name.items()
            if name in self._initial and any(_is_varied(piece.box.size, *sizes) for piece, *sizes in held)
        }
        self._matrices = [name for name, box in varied.items() if len(box.shape) > 1]
        self._sharded = {name: _has_equal_shards(by_name[name]) for name in self._matrices}
        declared = {
            name for line in step.lines for _, *others in line["ties"] for name in others
        }  # the rows show these
        by_digest = defaultdict(list)
        for name in (name for name in self._initial if name in varied and name not in declared):
            by_digest[self._initial[name]].append(name)
        self._original = {name: names[0] for names in by_digest.values() for name in names[1:]}
        self._parted: dict[str, int] = {}
        self._alike_on_all_ranks = [name for name in _alike_on_all_ranks(step) if name in varied]
        self._parted_on_ranks: set[str] = set()
        self._unmoved = {*self._original, *self._original.values(), *filter(self._sharded.get, self._sharded)}

    def add(self, step: Step) -> None:
        if not self._unmoved and not self._alike_on_all_ranks and len(self._parted) == len(self._original):
            return
        now = step.digests("weight")
        self._unmoved -= {name for name in self._unmoved if name in now and now[name] != self._initial[name]}
        for name, original in self._original.items():
            if name in now and original in now and now[name] != now[original]:
                self._parted.setdefault(name, step.number)
        if now and self._alike_on_all_ranks:
            self._parted_on_ranks |= now.keys() - _alike_on_all_ranks(step)

    def findings(self) -> Iterator[Finding]:
        pairs = [(self._original[name], name) for name in self._original if name in self._parted]
        ties = [pair for pair in pairs if self._should_be_tied(*pair)]
        for original, name in ties[:1]:
            facts: dict[str, Any] = {"name": name, "original": original, "parted": self._parted[name]}
            # Within a rank, a tie takes one assignment, so two tensors may well be meant.
            if self._holders[original] & self._holders[name]:
                yield Finding(None, 0, "tie within a rank", **facts)
            else:
                yield Finding("tied-weights-differ", self._parted[name], "tie across ranks", **facts)
        if pairs := [pair for pair in pairs if pair not in ties]:
            yield self._of_layers(pairs)
        yield from self._of_shards()

    def _should_be_tied(self, original: str, name: str) -> bool:
        """An embedding with a trained twin, unless their neighbours are twins too, as in a model's two towers."""
        both = {original, name}
        if not both & self._tables or both & self._unmoved or any(re.match(r"copy\d+\.", own) for own in both):
            return False
        prefixes = _distinct_prefixes(original, name)
        pairs = ((first, other) for other, first in self._original.items() if other != name)
        return all(_distinct_prefixes(*pair) != prefixes for pair in pairs)

    def _of_layers(self, pairs: list[tuple[str, str]]) -> Finding:
        trained = [pair for pair in pairs if not set(pair) & self._unmoved]
        original, name = (trained or pairs)[0]
        is_stage = trained and self._repeats_a_stage(trained)
        code, sign = ("weights-start-equal", "stages") if is_stage else (None, "layers")
        return Finding(code, 0, sign, name=name, original=original, pairs=len(pairs), parted=self._parted[name])

    def _repeats_a_stage(self, pairs: list[tuple[str, str]]) -> bool:
        """Layers that a script copies on purpose are copies within a rank too."""
        for original, name in pairs:
            has_its_role = re.sub(r"\d+", "", name) == re.sub(r"\d+", "", original)
            if self._holders[original] & self._holders[name] or "expert" in name or not has_its_role:
                return False
        copies = {name for _, name in pairs}
        beside = [name for name in self._matrices if self._holders[name] == self._holders[pairs[0][1]]]
        return 2 * sum(name in copies for name in beside) > len(beside)

    def _of_shards(self) -> Iterator[Finding]:
        dense = {name: equal for name, equal in self._sharded.items() if equal is not None and "expert" not in name}
        names = [name for name, equal in self._sharded.items() if equal and name not in self._unmoved]
        # A fixed pattern may repeat within one weight, but a shared seed shows in most of them.
        if 2 * sum(name in dense for name in names) > len(dense):
            yield Finding("weights-start-equal", 0, "most shards", weights=some(names))
        elif names:
            yield Finding(None, 0, "some shards", weights=some(names))
        if own := [name for name in self._alike_on_all_ranks if name in self._parted_on_ranks]:
            yield Finding(None, 0, "ranks", weights=some(own))


def _is_varied(size: Sequence[int], squares: float, largest: float) -> bool:
    """Constants and identity matrices are equal by design."""
    count = math.prod(size)
    if count < _LEAST_ELEMENTS or not 0 < squares < math.inf:
        return False
    return not any(math.isclose(squares, filled * largest**2, rel_tol=1e-6) for filled in (count, min(size), size[0]))


def _has_equal_shards(held: list[tuple[Piece, float, float]]) -> bool | None:
    """None without shards. A digest depends on the position, so the FP64 statistics stand in for it."""
    boxes = {
        tuple(piece.box.offset): (tuple(piece.box.size), squares, largest)
        for piece, squares, largest in held
        if not piece.per_rank
    }
    varied = [sizes for sizes in boxes.values() if _is_varied(*sizes)]
    return len(set(varied)) < len(varied) if len(varied) > 1 else None


def _alike_on_all_ranks(step: Step) -> list[str]:
    """Of the weights of which each rank has its own."""
    columns, digests = step.columns["weight"], defaultdict(list)
    for name, rank, digest in zip(columns["name"], columns["rank"], columns["digest"], strict=True):
        if rank is not None:
            digests[name].append(digest)
    return [name for name, own in digests.items() if len(own) > 1 and len(set(own)) == 1]


def _distinct_prefixes(one: str, other: str) -> tuple[tuple[str, ...], ...]:
    """What is left of both names without their common end."""
    parts = [name.split(".") for name in (one, other)]
    ends = zip(*map(reversed, parts), strict=False)
    common = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], ends))
    return tuple(tuple(own[: len(own) - common]) for own in parts)
