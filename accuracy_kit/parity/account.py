"""Account for every tensor of two taps that no pair has judged whole.

Only a value on the way to a judged one may lack a partner, and only if the other model has none like it.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.errors import listed
from accuracy_kit.parity import pairing, views
from accuracy_kit.parity.judging import Judged, Walk
from accuracy_kit.parity.pairing import REORDERED, Pair
from accuracy_kit.parity.sides import Side, is_named, roles
from accuracy_kit.parity.taps import Tap

_WIDEST, _NEGLIGIBLE, _MASKED = 0.5, 0.05, 1e4
_IF_INTENDED = "If that is intended, leave them out with --ignore"


def absent_from(tap: Tap) -> Iterator[tuple[list[str], str, str]]:
    """What was computed, and is not in the tap: its names for --ignore, the doubt and the remedy."""
    for rank in range(1, tap.contents.ranks):
        if rank not in tap.later_ranks:
            remedy = f"Tap again, on every rank and into one folder, or leave it out with --ignore rank:{rank}"
            yield [f"rank:{rank}"], f"{tap.path} lacks rank {rank} of {tap.contents.ranks}", remedy
    for rank, part in ({0: tap} | tap.later_ranks).items():
        for name in part.contents.unread:
            if name == part.contents.model:
                remedy = f"Call `model(x)`, not `model.forward(x)`, and return plain tensors, or pass --ignore {name}"
                yield [name, f"rank:{rank}"], f"{part.path} lacks what its model returns", remedy
            else:
                what = f"{part.path} lacks the gradient of {name}, which is no plain tensor"
                yield [name, f"grad:{name}", f"rank:{rank}"], what, "Leave it out with --ignore"


def settle(
    coverage: Coverage, walks: Sequence[Walk], taps: Sequence[Tap], ignore: Sequence[str], is_red: bool
) -> list[list[tuple[Side, int]]]:
    """Returns the tensors of each side that have no partner."""
    books = [_Book(walks, place) for place in (0, 1)]
    coverage.omit(Ground.asked, "tensors named by --ignore", *(len(book.spared) for book in books))
    if is_red:
        lone = {(walk.sides[place], at) for walk in walks for place in (0, 1) for at in walk.unmatched[place]}
        return [[key for key in book.lone if key in lone] for book in books]
    for place, tap in enumerate(taps):
        for selectors, what, remedy in absent_from(tap):
            if is_named(selectors, ignore):
                coverage.omit(Ground.asked, "what was not tapped, named by --ignore", 1 - place, place)
            else:
                coverage.doubt(what, remedy)
    for book, other in (books, books[::-1]):
        _doubt_results(coverage, book)
        _doubt_gradients(coverage, book, other)
        _doubt_unlike_ranks(coverage, book)
        if unsound := [(side, at) for side, at in book.open if not views.is_sound(side.values(at))]:
            coverage.doubt(f"in {book.path}, {roles(unsound)} is not finite", "Find out why, or pass --ignore")
    for walk in walks:
        _doubt_ends(coverage, walk)
        _doubt_likely_partners(coverage, walk, books)
        if wide := next((item for item in walk.judged if item.limit > _WIDEST), None):
            coverage.doubt(
                f"by {walk.ours.name_of(wide.pair.ours)}, rounding could explain an error of {wide.limit:.0%}, so it "
                "cannot be told from a bug",
                "Tap both models in a finer precision, or with another batch",
            )
    if not coverage.unjudged:
        what = "inner values that the other model does not give out, judged by what follows from them"
        coverage.omit(Ground.not_held, what, *(len(book.lone) for book in books))
    return [book.lone for book in books]


class _Book:
    """One tap's tensors, over all the walks that it is in."""

    def __init__(self, walks: Sequence[Walk], place: int) -> None:
        sides = [walk.sides[place] for walk in walks]
        self.path, self.rounding = sides[0].path, max(walk.rounding for walk in walks)
        self.sides = list(dict.fromkeys(sides))
        self.has_gradients = any(side.gradients for side in sides)
        self.spared = {(side, at) for side in sides for at in side.ignored}
        taken, as_result = defaultdict(list), defaultdict(list)
        for side, walk in zip(sides, walks, strict=True):
            self.spared |= {(side, pair.ends[place]) for pair in walk.spared if not pair.views[place].part}
            for pair in walk.pairs:
                taken[key := (side, pair.ends[place])].append(view := pair.views[place])
                # That the other model has more columns on its way does not make up for returning fewer.
                if _joins_results(walk, pair) and len(view.part) == 2:
                    as_result[key].append(view)
        tensors = [(side, at) for side in self.sides for at in side.kept if (side, at) not in self.spared]
        self.lone = [key for key in tensors if key not in taken]
        self.open = dict.fromkeys(it for it in tensors if self._is_open(*it, as_result.get(it) or taken.get(it, [])))
        """Those with elements that were not judged."""

    def _is_open(self, side: Side, at: int, taken: Sequence[views.View]) -> bool:
        if any(not view.part for view in taken):
            return False
        if not taken and not side.is_gradient(at):
            return True
        is_left = np.ones(side.entries[at].shape, bool)
        for view in taken:
            is_left.transpose(view.axes)[view.part] = False
        rest = side.values(at)[is_left]
        if side.is_gradient(at):  # none at all is the same as zero
            floor = min(self.rounding, _NEGLIGIBLE) * side.gradient_sizes[at][1]
            return not views.root_mean_square(rest) <= floor or not (taken or floor)
        # What pads a vocabulary is zero, or masked.
        return bool(((rest != 0) & ~(rest <= -_MASKED)).any())


def _joins_results(walk: Walk, pair: Pair) -> bool:
    return all(entry.is_result for entry in pair.entries(*walk.sides))


def _doubt_results(coverage: Coverage, book: _Book) -> None:
    if results := [(side, at) for side, at in book.open if side.entries[at].is_result]:
        shapes = listed(list(dict.fromkeys(str(side.entries[at].shape) for side, at in results)))
        coverage.doubt(
            f"what the model of {book.path} returns has no whole partner: {roles(results)}, of shape {shapes}",
            "Have both models return the same, or leave it out with --ignore",
        )


def _doubt_gradients(coverage: Coverage, book: _Book, other: _Book) -> None:
    """A frozen weight, or a backward pass that is cut off, leaves all the other gradients as they were."""
    lone = [(side, at) for side, at in book.open if side.is_gradient(at) and at not in side.between_stages]
    if lone and not other.has_gradients:
        remedy = "Run a backward pass on both sides, or pass --ignore 'grad:*'"
        coverage.doubt(f"only {book.path} has gradients", remedy)
    elif lone:
        remedy = f"Look there for a frozen or missing weight, or for a `detach` after it. {_IF_INTENDED}"
        if not all(side.entries[at].weight_digest for side, at in lone):
            remedy = "This tap has no weights to show how its gradients are arranged. Make both taps again"
        elif all(side.entries[at].shape[1:] and not np.ptp(np.asarray(side.weight(at))) for side, at in lone):
            remedy = "A constant weight cannot show how its gradient is arranged, so tap with other weights"
        names = listed([side.name_of(at) + side.on_rank(at) for side, at in lone])
        coverage.doubt(f"{other.path} has no gradient for all of what {book.path} calls {names}", remedy)


def _doubt_unlike_ranks(coverage: Coverage, book: _Book) -> None:
    """One rank's gradient does not stand in for that of another, which ran the same modules."""
    first, *others = book.sides
    for side in others:
        names = [{it.name_of(at) for at in it.gradients if at not in it.ignored} for it in (first, side)]
        if side.plan == first.plan and (lacking := sorted(names[0] ^ names[1])):
            ranks = f"of the ranks {first.rank_of(0)} and {side.rank_of(0)} in {book.path}"
            coverage.doubt(f"{ranks}, only one has a gradient for {listed(lacking)}", _IF_INTENDED)


def _doubt_ends(coverage: Coverage, walk: Walk) -> None:
    """Nothing vouches for what comes after the last pair."""
    sides, outputs = walk.sides, [it.pair for it in walk.judged if not walk.is_gradient(it)]
    for place, side in enumerate(sides):
        last = max((pair.ends[place] for pair in outputs), default=-1)
        lone = (at for at in walk.unmatched[place] if at > last and not side.is_gradient(at))
        if tail := [at for at in lone if side.is_float(at)]:
            coverage.doubt(
                f"nothing has a partner from {side.label(tail[0])} to the end of {side.path}, so an error there would "
                "go unseen",
                "Tap the same part of both models, or leave the rest out with --ignore",
            )
    is_asked = any(side.ignored.intersection(side.results) or not side.results for side in sides)
    if not (is_asked or coverage.unjudged or any(_joins_results(walk, pair) for pair in walk.pairs)):
        told = " and ".join(roles((side, at) for at in side.results) for side in sides)
        coverage.doubt(f"the models return different things: {told}", _IF_INTENDED)


def _doubt_likely_partners(coverage: Coverage, walk: Walk, books: Sequence[_Book]) -> None:
    """That what follows agrees does not excuse two tensors that stand for the same thing."""
    ours, theirs = walk.ours, walk.theirs
    anchors = [pair for pair in walk.pairs if not ours.is_gradient(pair.ours)]
    explained = [item.pair for item in walk.healed if _is_by_weights(walk, item)]
    lone = [[at for at in walk.unmatched[place] if not side.is_gradient(at)] for place, side in enumerate(walk.sides)]
    found = list(pairing.twins(ours, theirs, anchors, *pairing.without(explained, *lone)))
    found += [item.pair.ends for item in walk.healed if _is_of_one_thing(walk, item)]
    if ours.tokens is not None and theirs.tokens is not None:
        tokens = [(at, theirs.tokens) for at in {0, ours.tokens}.intersection(lone[0])]
        tokens += [(ours.tokens, at) for at in {0, theirs.tokens}.intersection(lone[1])]
        found += [both for both in tokens if _are_like_tokens(ours, theirs, *both)]
    # The outputs of weights need not have one size, since they may be fused or sharded.
    unjudged = ([at for at in it.landmarks if (it, at) in books[place].open] for place, it in enumerate(walk.sides))
    own, others = pairing.without(explained, *unjudged)
    order = pairing.Order(pair.ends for pair in anchors)
    for one in own:
        start = bisect_left(others, order.start(one))
        found += [
            (one, other)
            for other in others[start : start + 4 * REORDERED]
            if _rows(ours, one) == _rows(theirs, other) > 1 and order.crossed(one, other) <= REORDERED // 2
        ][:1]
    if found:
        coverage.doubt(
            f"{roles((ours, one) for one, _ in found)} in {ours.path} should be "
            f"{roles((theirs, other) for _, other in found)} in {theirs.path}, and is not, though what follows agrees",
            "If they stand for different things, leave them out with --ignore",
        )


def _are_like_tokens(ours: Side, theirs: Side, one: int, other: int) -> bool:
    if ours.is_float(one) or theirs.is_float(other) or ours.size(one) != theirs.size(other):
        return False
    return views.distance(np.sort(ours.values(one), None), np.sort(theirs.values(other), None)).error < _NEGLIGIBLE


def _rows(side: Side, at: int) -> int:
    return math.prod(side.entries[at].shape[:-1])


def _is_of_one_thing(walk: Walk, item: Judged) -> bool:
    """Even if one of the two has another partner."""
    are_of_weights = all(entry.leaves_weights for entry in item.pair.entries(*walk.sides))
    return item.pair.ground == pairing.Ground.NAME or (item.is_reordered and are_of_weights)


def _is_by_weights(walk: Walk, item: Judged) -> bool:
    """Whether a scale was folded into a module's weights."""
    one, other = item.pair.entries(*walk.sides)
    if pairing.have_like_weights(one, other):
        return False
    return item.is_scaled and pairing.have_like_weights(one, other, item.distance.factor)
