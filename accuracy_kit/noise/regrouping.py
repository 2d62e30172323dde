"""Give two runs the same rows, although they spread their data over other ranks and micro-batches.

A row that only one side has stays, and is a difference, unless the account of coverage is told why it goes.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.compare.pairing import Row, equal_digests, of_kinds, partners, positions_of, rows_of
from accuracy_kit.noise import derived, pooling
from accuracy_kit.noise.distances import LIMIT, distances, numbers, with_columns
from accuracy_kit.noise.pooling import Sides, name_of, ranks_of
from accuracy_kit.records.kinds import Is, kinds_that
from accuracy_kit.records.schema import SCHEMA, Record

_OF_DATA = kinds_that(Is.of_data)
_COPIES = kinds_that(Is.derived)
_OF_FRAMEWORK = (*_COPIES, "input", "token_loss", "loss", "lr", "grad_norm", "optimizer", "exit_weight")
"""Each adapter records its own."""
_GENERATORS = {("uint8", 5056), ("uint32", 624), ("int64", 625)}
"""How torch, NumPy and Python save their states."""
_IGNORE = "Make both runs alike in that, or leave it out with --ignore '{name}*'"


def has_same_samples(run: Record, reference: Record, step: int) -> bool:
    """Whether a step's inputs are divided or padded otherwise, and are the same but for that."""
    own, others = (rows_of(side.rows, step, "input").to_pylist() for side in (run, reference))
    inputs = list(_by_name((own, others)).values())
    if not all(map(all, inputs)) or all(_forms(ours) == _forms(theirs) for ours, theirs in inputs):
        return False
    pooled = [_pooled_inputs(*named) for named in inputs]
    return all(pair and _are_near(pair, 1, least=derived.RESOLUTION) for pair in pooled)


class Regrouping:
    def __init__(self, run: Record, reference: Record, coverage: Coverage) -> None:
        self._sides, self._coverage = (run, reference), coverage
        self._is_one_framework = run.metadata.adapter == reference.metadata.adapter
        self._is_one_layout = self._is_one_framework and _roles(run) == _roles(reference)
        self.left_out = Counter[str](), Counter[str]()
        """Of the run and of the reference, by kind."""
        self.rearranged: int | None = None
        """The first step whose data are divided or padded otherwise."""
        distinct = (side.rows.group_by(["kind", "name"]).aggregate([]).to_pylist() for side in self._sides)
        self._held = [{(row["kind"], name_of(row)) for row in rows} for rows in distinct]
        states = [self._state(place) for place in (0, 1)]
        states = [_for_each_rank(states[0], states[1]), _for_each_rank(states[1], states[0])]
        states = [self._in_common(place, states[place], states[1 - place]) for place in (0, 1)]
        copies, pairs = derived.copies(*states), list(self._data())
        data = [pa.Table.from_pylist([row for pair in pairs for row in pair[at]], SCHEMA) for at in (0, 1)]
        joined = map(pa.concat_tables, zip(states, copies, data, strict=True))
        self.run, self.reference = (rows.take(np.argsort(positions_of(rows), kind="stable")) for rows in joined)

    def _omit(self, ground: Ground, what: str, place: int, kinds: Iterable[str]) -> None:
        counts = Counter(kinds)
        self.left_out[place].update(counts)
        self._coverage.omit(ground, what, *(counts.total() * (at == place) for at in (0, 1)))

    def _doubt(self, row: Row, why: str) -> None:
        self._coverage.doubt(f"The {row['kind']} {name_of(row)} {why}", _IGNORE.format(name=name_of(row)))

    def _state(self, place: int) -> pa.Table:
        side = self._sides[place]
        is_generator = side.is_of("rng")
        saved = np.flatnonzero(side.is_of("saved", "checkpoint"))
        forms = side.rows.select(["dtype", "shape"]).take(saved).to_pylist()
        is_generator[saved] = [(row["dtype"], *(row["shape"] or ())) in _GENERATORS for row in forms]
        skipped = np.intersect1d(*(it.skipped_steps.to_numpy() for it in self._sides))
        has_overflowed = side.is_of(*kinds_that(Is.scaled)) & np.isin(side.rows["step"].to_numpy(), skipped)
        for unwanted, what in (
            (is_generator, "generators' states, which count through what is drawn from them"),
            (has_overflowed, "gradients that both runs' loss scalers threw away"),
        ):
            self._omit(Ground.incidental, what, place, side.rows["kind"].filter(unwanted).to_pylist())
        return side.rows.filter(~(side.is_of(*_OF_DATA) | is_generator | has_overflowed))

    def _in_common(self, place: int, rows: pa.Table, other: pa.Table) -> pa.Table:
        is_lone, is_kept = partners(rows, other) < 0, np.ones(len(rows), bool)
        is_kept[is_lone & derived.are_updates(rows)] = False  # the weights' own rows tell
        # An optimizer counts the steps once for each expert that a rank holds. Each count stands against the first.
        repeats = np.flatnonzero(is_lone & of_kinds(rows, "optimizer"))
        numbered = rows.take(repeats)
        numbered = with_columns(numbered, name=pc.replace_substring_regex(numbered["name"], r"#\d+$", ""))
        is_kept[repeats[equal_digests(numbered, other, partners(numbered, other))]] = False
        indices = np.flatnonzero(is_lone & is_kept)
        lone = rows.select(["kind", "name", "norm"]).take(indices).to_pylist()
        # An unused weight's gradient is None in one layout, and zeros in another, of which the optimizer keeps a state.
        unused = {row["name"] for row in lone if row["kind"] == "grad" and row["norm"] == 0}
        for index, row in zip(indices, lone, strict=True):
            is_state = row["kind"] == "optimizer" and row["name"].rpartition(".")[0] in unused
            if is_state or (row["kind"] in ("grad", "clipped_grad") and row["norm"] == 0):
                self._omit(Ground.not_held, "zeros where the other side has no gradient", place, [row["kind"]])
                is_kept[index] = False
            else:
                is_kept[index] = self._is_a_difference(place, [row])
        return rows.filter(is_kept)

    def _is_a_difference(self, place: int, lone: Sequence[Row]) -> bool:
        """Of rows of one name that the other side lacks. If they are none, they are accounted for."""
        kind, other = lone[0]["kind"], self._sides[1 - place]
        is_beyond_it = kind not in other.kinds and kind in (*_COPIES, *(gap["kind"] for gap in other.metadata.unseen))
        is_unknown = not self._is_one_framework and (kind, name_of(lone[0])) not in self._held[1 - place]
        if is_beyond_it or (is_unknown and kind in _OF_FRAMEWORK):
            self._omit(Ground.not_held, "what the other side's layout does not have", place, [kind] * len(lone))
        elif kind in ("saved", "checkpoint", "evaluation", "activation") and not self._is_one_layout:
            self._doubt(lone[0], "has no counterpart in the other layout")
        else:
            return True
        return False

    def _data(self) -> Iterator[Sides]:
        by_step: dict[int, dict[str, Sides]] = defaultdict(lambda: defaultdict(lambda: ([], [])))
        for place, side in enumerate(self._sides):
            for row in side.of_kind(*_OF_DATA).to_pylist():
                by_step[row["step"]][row["kind"]][place].append(row)
        losses: dict[tuple[str, bool], list[Sides]] = defaultdict(list)
        for step in sorted(by_step):
            named = {kind: _by_name(by_step[step][kind]) for kind in _OF_DATA}
            has_same_calls, is_in_order = self._likeness(named["input"].values(), named["token_loss"].values())
            if not is_in_order and self.rearranged is None:
                self.rearranged = step
            for kind in _OF_DATA:
                for name, sides in named[kind].items():
                    is_direct = _forms(sides[0]) == _forms(sides[1]) and (is_in_order or kind in ("lr", "evaluation"))
                    if not all(sides):
                        place = int(not sides[0])
                        yield from [sides] * self._is_a_difference(place, sides[place])
                    elif is_direct or (has_same_calls and _lacks_a_row(sides)):
                        yield sides
                    elif kind == "loss":
                        losses[name, has_same_calls].append(sides)
                    else:
                        yield from self._pooled(kind, sides)
        for (_, has_same_calls), steps in losses.items():
            yield from _step_losses(steps, pooling.DIVISORS[:1] if has_same_calls else pooling.DIVISORS)

    def _likeness(self, inputs: Iterable[Sides], tokens: Iterable[Sides]) -> tuple[bool, bool]:
        """Whether the model is called as often, and whether on the same samples in the same order."""
        inputs, tokens = list(filter(all, inputs)), list(filter(all, tokens))
        are_alike = [_forms(ours) == _forms(theirs) for ours, theirs in inputs]
        others = sum(_forms(ours).keys() != _forms(theirs).keys() for ours, theirs in inputs)
        has_same_calls = self._is_one_layout and others < min(len(inputs), 2)
        if not all(are_alike):
            return has_same_calls, False
        # Samples in another order would move their tokens' losses too.
        is_in_order = all(map(_are_near, inputs))
        return has_same_calls, is_in_order or (bool(tokens) and all(map(_are_near, tokens)))

    def _pooled(self, kind: str, sides: Sides) -> Iterator[Sides]:
        if kind != "lr" and Counter(map(_content, sides[0])) == Counter(map(_content, sides[1])):
            yield sides[1], sides[1]
            return
        pool = {"input": _pooled_inputs, "token_loss": pooling.token_losses, "lr": pooling.rates}
        pooled = pool.get(kind, pooling.sketches)(*sides)
        is_mean = kind in ("evaluation", "activation") and not sides[0][0]["shape"]
        if pooled is None:
            self._doubt(sides[0][0], "has other shapes in the two runs, which cannot be pooled")
        elif is_mean and not _are_near(pooled):
            self._doubt(sides[0][0], "is one number for each batch, and the two runs form other batches")
        else:
            yield pooled


def _roles(side: Record) -> tuple[int, set[int | None], set[int | None]]:
    """How many ranks there are, which of them get data, and which have a loss."""
    fed, last = (set(side.of_kind(kind, columns=["rank"])["rank"].to_pylist()) for kind in ("input", "loss"))
    return side.metadata.ranks, fed, last


def _for_each_rank(rows: pa.Table, other: pa.Table) -> pa.Table:
    """Where the other side has a value on more ranks, as with a buffer, ours stands against each of them.

    Our first rank stands only for ranks that we have nothing of.
    """
    lone = other.filter((partners(other, rows) < 0) & other["rank"].is_valid().to_numpy())
    if not len(lone):
        return rows
    leading = np.flatnonzero(pc.equal(rows["rank"].fill_null(0), 0).to_numpy())
    partner = partners(lone, rows.take(leading), ("step", "kind", "name"))
    is_shared = np.append(rows["rank"].is_null().to_numpy()[leading], False)[partner]
    is_found = (partner >= 0) & (is_shared | ~pc.is_in(lone["rank"], pc.unique(rows["rank"])).to_numpy())
    sources = leading[partner[is_found]]
    copies = with_columns(rows.take(sources), rank=lone["rank"].filter(is_found))
    is_replaced = np.isin(np.arange(len(rows)), sources) & rows["rank"].is_null().to_numpy()
    return pa.concat_tables([rows.filter(~is_replaced), copies])


def _by_name(sides: Sides) -> dict[str, Sides]:
    """The rows of each name, from all ranks and calls."""
    found: dict[str, Sides] = defaultdict(lambda: ([], []))
    for place, rows in enumerate(sides):
        for row in rows:
            found[name_of(row)][place].append(row)
    # Groups of parameters have other numbers, and a fused head gives the tokens' losses another name.
    kinds = {row["kind"] for rows in sides for row in rows[:1]}
    if all(sides) and (kinds == {"lr"} or (kinds == {"token_loss"} and not any(map(all, found.values())))):
        return {"": sides}
    return found


def _forms(rows: Sequence[Row]) -> dict[tuple[str, int | None], list[int]]:
    return {(row["name"], row["rank"]): row["shape"] for row in rows}


def _content(row: Row) -> tuple[Any, ...]:
    return row["digest"], *row["shape"]


def _lacks_a_row(sides: Sides) -> bool:
    """A loss may go backward in parts, and an evaluation have other batches, but on every rank."""
    fewer, more = sorted(map(_forms, sides), key=len)
    is_subset = len(fewer) < len(more) and all(more.get(key) == shape for key, shape in fewer.items())
    may_be_more = sides[0][0]["kind"] in ("loss", "lr", "evaluation")
    return is_subset and (not may_be_more or ranks_of(sides[0]) != ranks_of(sides[1]))


def _are_near(sides: Sides, limit: float = LIMIT, least: float = 0.0) -> bool:
    if [row["digest"] for row in sides[0]] == [row["digest"] for row in sides[1]]:
        return True
    ours, theirs = (pa.Table.from_pylist(rows, SCHEMA) for rows in sides)
    if len(ours) != len(theirs):
        return False
    floors = np.fmax(numbers(theirs["floor"]), least * numbers(theirs["norm"]))
    return bool((distances(ours, theirs) <= limit * np.nan_to_num(floors)).all())


def _pooled_inputs(ours: list[Row], theirs: list[Row]) -> Sides | None:
    is_float = any("float" in row["dtype"] or "complex" in row["dtype"] for row in (*ours, *theirs))
    if not is_float and not all(row["dtype"] in ("bool", "uint8") or row["dtype"][:3] == "int" for row in ours):
        return None
    return (pooling.sketches if is_float else pooling.hashes)(ours, theirs)


def _step_losses(steps: Sequence[Sides], divisors: Sequence[tuple[bool, bool]]) -> list[Sides]:
    """Each run divides its losses in one way throughout, and a wrong way shows in its gradients."""
    ours, theirs = ([[pooling.step_loss(sides[at], by) for sides in steps] for by in divisors] for at in (0, 1))

    def misfit(pair: tuple[list[Row], list[Row]]) -> float:
        one, other = (np.array([row["value"] for row in rows]) for rows in pair)
        with np.errstate(all="ignore"):
            return float(np.nansum(np.abs(one - other) / (np.abs(one) + np.abs(other))))

    return [([one], [other]) for one, other in zip(*min(itertools.product(ours, theirs), key=misfit), strict=True)]
