"""Account for every tensor of two taps that no pair has judged whole.

Only a value on the way to a judged one may lack a partner, and only if the other model has none like it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.errors import listed
from accuracy_kit.parity import pairing, views
from accuracy_kit.parity.judging import Judged, Walk
from accuracy_kit.parity.pairing import REORDERED
from accuracy_kit.parity.sides import Tensor, is_named, roles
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
) -> list[list[Tensor]]:
    """Returns the tensors of each side that have no partner."""
    books = [_Book(walks, place) for place in (0, 1)]
    coverage.omit(Ground.asked, "tensors named by --ignore", *(len(book.spared) for book in books))
    if is_red:
        lone = {it for walk in walks for side in walk.unmatched for it in side}
        return [[it for it in book.lone if it in lone] for book in books]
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
        if unsound := [it for it in book.open if not views.is_sound(it.values())]:
            coverage.doubt(f"in {book.path}, {roles(unsound)} is not finite", "Find out why, or pass --ignore")
    unjudged = {*books[0].open, *books[1].open}
    for walk in walks:
        _doubt_ends(coverage, walk)
        _doubt_likely_partners(coverage, walk, unjudged)
        if wide := next((item for item in walk.judged if item.limit > _WIDEST), None):
            coverage.doubt(
                f"by {wide.pair.ours.shown_name}, rounding could explain an error of {wide.limit:.0%}, so it "
                "cannot be told from a bug",
                "Tap both models in a finer precision, or with another batch",
            )
    if not coverage.unjudged:
        what = "inner values that the other model does not give out, judged by what follows from them"
        coverage.omit(Ground.not_held, what, *(len(book.lone) for book in books))
    return [book.lone for book in books]


def excuse_places(coverage: Coverage, walk: Walk) -> None:
    """Padding turns rotary angles and moves attention's columns. What weights take or give must still agree."""
    firm = [it for it in walk.healed if any(end.leaves_weights or end.enters_weights for end in it.pair.ends)]
    excused = [it.pair for it in walk.healed if it not in firm]
    walk.healed, walk.excused = firm, excused
    what = "inner values that depend on where the padding put a sample, judged by what follows from them"
    coverage.omit(Ground.incidental, what, len(excused), len(excused))


class _Book:
    """One tap's tensors, over all the walks that it is in."""

    def __init__(self, walks: Sequence[Walk], place: int) -> None:
        self.sides = list(dict.fromkeys(walk.sides[place] for walk in walks))
        self.path, self.rounding = self.sides[0].path, max(walk.rounding for walk in walks)
        self.has_gradients = any(side.gradients for side in self.sides)
        self.spared = {it for side in self.sides for it in side.kept if it.is_ignored}
        taken, as_result = defaultdict(list), defaultdict(list)
        for walk in walks:
            self.spared |= {pair.ends[place] for pair in walk.spared if not pair.views[place].part}
            for pair in walk.pairs:
                taken[pair.ends[place]].append(view := pair.views[place])
                # That the other model has more columns on its way does not make up for returning fewer.
                if pair.joins_results and len(view.part) == 2:
                    as_result[pair.ends[place]].append(view)
        tensors = [it for side in self.sides for it in side.kept if it not in self.spared]
        self.lone = [it for it in tensors if it not in taken]
        self.open = [it for it in tensors if self._is_open(it, as_result.get(it) or taken.get(it, []))]
        """Those with elements that were not judged."""

    def _is_open(self, tensor: Tensor, taken: Sequence[views.View]) -> bool:
        if any(not view.part for view in taken):
            return False
        if not taken and not tensor.is_gradient:
            return True
        is_left = np.ones(tensor.shape, bool)
        for view in taken:
            is_left.transpose(view.axes)[view.part] = False
        rest = tensor.values()[is_left]
        if tensor.is_gradient:  # none at all is the same as zero
            floor = min(self.rounding, _NEGLIGIBLE) * tensor.side.gradient_sizes[tensor][1]
            return not views.root_mean_square(rest) <= floor or not (taken or floor)
        # What pads a vocabulary is zero, or masked.
        return bool(((rest != 0) & ~(rest <= -_MASKED)).any())


def _doubt_results(coverage: Coverage, book: _Book) -> None:
    if results := [it for it in book.open if it.is_result]:
        shapes = listed(list(dict.fromkeys(str(it.shape) for it in results)))
        coverage.doubt(
            f"what the model of {book.path} returns has no whole partner: {roles(results)}, of shape {shapes}",
            "Have both models return the same, or leave it out with --ignore",
        )


def _doubt_gradients(coverage: Coverage, book: _Book, other: _Book) -> None:
    """A frozen weight, or a backward pass that is cut off, leaves all the other gradients as they were."""
    lone = [it for it in book.open if it.is_gradient and it not in it.side.between_stages]
    if lone and not other.has_gradients:
        remedy = "Run a backward pass on both sides, or pass --ignore 'grad:*'"
        coverage.doubt(f"only {book.path} has gradients", remedy)
    elif lone:
        remedy = f"Look there for a frozen or missing weight, or for a `detach` after it. {_IF_INTENDED}"
        if not all(it.weight_digest for it in lone):
            remedy = "This tap has no weights to show how its gradients are arranged. Make both taps again"
        elif all(it.shape[1:] and not np.ptp(np.asarray(it.weight())) for it in lone):
            remedy = "A constant weight cannot show how its gradient is arranged, so tap with other weights"
        names = listed([it.shown_name + it.on_rank for it in lone])
        coverage.doubt(f"{other.path} has no gradient for all of what {book.path} calls {names}", remedy)


def _doubt_unlike_ranks(coverage: Coverage, book: _Book) -> None:
    """One rank's gradient does not stand in for that of another, which ran the same modules."""
    first, *others = book.sides
    for side in others:
        names = [{it.shown_name for it in own.gradients if not it.is_ignored} for own in (first, side)]
        if side.plan == first.plan and (lacking := sorted(names[0] ^ names[1])):
            ranks = f"of the ranks {first.rank} and {side.rank} in {book.path}"
            coverage.doubt(f"{ranks}, only one has a gradient for {listed(lacking)}", _IF_INTENDED)


def _doubt_ends(coverage: Coverage, walk: Walk) -> None:
    """Nothing vouches for what comes after the last pair."""
    outputs = [it.pair for it in walk.judged if not it.is_gradient]
    for place, lone in enumerate(walk.unmatched):
        last = max((pair.ends[place].place for pair in outputs), default=-1)
        if tail := next((it for it in lone if it.place > last and it.is_float and not it.is_gradient), None):
            coverage.doubt(
                f"nothing has a partner from {tail.label} to the end of {tail.side.path}, so an error there would "
                "go unseen",
                "Tap the same part of both models, or leave the rest out with --ignore",
            )
    is_asked = any(not side.results or any(it.is_ignored for it in side.results) for side in walk.sides)
    if not (is_asked or coverage.unjudged or any(pair.joins_results for pair in walk.pairs)):
        told = " and ".join(roles(side.results) for side in walk.sides)
        coverage.doubt(f"the models return different things: {told}", _IF_INTENDED)


def _doubt_likely_partners(coverage: Coverage, walk: Walk, unjudged: set[Tensor]) -> None:
    """That what follows agrees does not excuse two tensors that stand for the same thing."""
    ours, theirs = walk.sides
    anchors = [pair for pair in walk.pairs if not pair.ours.is_gradient]
    explained = [item.pair for item in walk.healed if _is_by_weights(item)]
    lone = [[it for it in side if not it.is_gradient] for side in walk.unmatched]
    found = list(pairing.twins(anchors, *pairing.without(explained, *lone)))
    found += [item.pair.ends for item in walk.healed if _is_of_one_thing(item)]
    if ours.tokens and theirs.tokens:
        tokens = [(it, theirs.tokens) for it in lone[0] if it.place in (0, ours.tokens.place)]
        tokens += [(ours.tokens, it) for it in lone[1] if it.place in (0, theirs.tokens.place)]
        found += [both for both in tokens if _are_like_tokens(*both)]
    # The outputs of weights need not have one size, since they may be fused or sharded.
    own, others = pairing.without(explained, *([it for it in side.landmarks if it in unjudged] for side in walk.sides))
    order = pairing.Order(pair.ends for pair in anchors)
    for one in own:
        found += [
            (one, other)
            for other in order.candidates(one, others, 4 * REORDERED)
            if math.prod(one.shape[:-1]) == math.prod(other.shape[:-1]) > 1
            and order.crossed(one, other) <= REORDERED // 2
        ][:1]
    if found:
        coverage.doubt(
            f"{roles(one for one, _ in found)} in {ours.path} should be "
            f"{roles(other for _, other in found)} in {theirs.path}, and is not, though what follows agrees",
            "If they stand for different things, leave them out with --ignore",
        )


def _are_like_tokens(one: Tensor, other: Tensor) -> bool:
    if one.is_float or other.is_float or one.size != other.size:
        return False
    return views.distance(np.sort(one.values(), None), np.sort(other.values(), None)).error < _NEGLIGIBLE


def _is_of_one_thing(item: Judged) -> bool:
    """Even if one of the two has another partner."""
    are_of_weights = all(it.leaves_weights for it in item.pair.ends)
    return item.pair.ground == pairing.Ground.NAME or (item.is_reordered and are_of_weights)


def _is_by_weights(item: Judged) -> bool:
    """Whether a scale was folded into a module's weights."""
    one, other = item.pair.ends
    if pairing.have_like_weights(one, other):
        return False
    return item.is_scaled and pairing.have_like_weights(one, other, item.distance.factor)
