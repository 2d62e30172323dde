"""Learn the trainer's log-probability for each token, however its script computes it.

The gradient that arrives at the logits is w (one_hot - p) / T. It gives away the token that was scored, its weight w,
the temperature T, and the tokens that were ruled out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from accuracy_kit.rollouts import temperatures
from accuracy_kit.rollouts.calls import Feed, Text, by_position, field_of, is_plain
from accuracy_kit.rollouts.sensitivity import Sensitivity, hook_on
from accuracy_kit.rollouts.temperatures import GRID, LEADERS, Slope, centred
from accuracy_kit_kernels.dispatch import unintercepted

SCORE = np.dtype(
    [
        ("target", "<i8"),  # the token that the position was scored on
        ("weight", "<f8"),  # the loss's slope in its log-probability
        ("is_plain", "?"),  # whether nothing but that log-probability made the gradient
        ("actual", "<f8"),  # the trainer's log-probability of the next token
        ("raw", "<f8"),  # the same at the sampler's temperature, with nothing ruled out
        ("raw_before", "<f8"),  # that of the position's own token
        ("raw_after", "<f8"),  # and of the token after the next
        ("route", "<f8"),
        ("slope", "<f8"),  # its own, where the gradient is plain at that
        ("size", "<f8"),  # of the next token's logit over the temperature
    ]
)
_AT_ONCE = 1 << 24
_CURVED = 512


@dataclass
class Scores:
    """One forward pass, by row and position."""

    text: Text
    table: np.ndarray
    curves: dict[tuple[int, int], np.ndarray]
    raw_slope: float | None
    """That of the `raw` columns. None if the model returned no logits."""
    slope: float | None
    """The trainer's own, where the gradient shows it."""
    choices: int
    """How many choices of experts each token met."""
    has_dropout: bool


def log_probs_in(output: Any, feed: Feed) -> torch.Tensor | None:
    """A head that is fused with the loss returns those of the next tokens, and no logits."""
    (rows, length), found = feed.ids.shape, field_of(output, "log_probs")
    return found if is_plain(found) and found.shape in ((rows, length - 1), (rows, length)) else None


class Pass:
    """A forward pass on sampled tokens, which awaits its gradient."""

    _pulls: torch.Tensor
    vocabulary: int | None = None

    def __init__(
        self, feed: Feed, text: Text, routes: tuple[torch.Tensor | None, int], modules: list[nn.Module]
    ) -> None:
        self.feed, self.text, self.routes, self.modules = feed, text, routes, modules
        self.sensitivity: Sensitivity | None = None
        self.has_dropout = self.has_gradient = False
        self.spacing = self.squares = 0.0

    def is_trained(self) -> bool:
        """Whether a gradient other than zero has come."""
        return self.has_gradient and bool(self._pulls.any())

    def scores(self) -> Scores:
        raise NotImplementedError

    def _blank(self) -> np.ndarray:
        table = np.zeros(self.text.ids.shape, SCORE)
        for name in ("actual", "raw", "raw_before", "raw_after", "route", "slope"):
            table[name] = np.nan
        table["target"] = -1
        if self.routes[0] is not None:
            table["route"] = self.routes[0].cpu().numpy()
        return table


class FusedPass(Pass):
    def follow(self, log_probs: torch.Tensor, guarded: Callable[..., Any]) -> None:
        self._values = log_probs.detach().to(torch.float64, copy=True)
        labels = self.feed.others.get("labels")
        labels = self.feed.others.get("shift_labels", None if labels is None else labels[..., 1:])
        self._labels = labels.clone() if labels is not None and labels.shape == log_probs.shape else None
        hook_on(log_probs, guarded(self._on_gradient))

    @unintercepted
    def _on_gradient(self, gradient: Any) -> None:
        if is_plain(gradient):
            self._pulls, self.has_gradient = gradient.detach().to(torch.float64, copy=True), True

    def scores(self) -> Scores:
        table, values = self._blank(), self._values.cpu().numpy()
        part, following = table[:, : values.shape[1]], np.roll(self.text.ids, -1, 1)[:, : values.shape[1]]
        part["target"] = following if self._labels is None else self._labels.cpu().numpy()
        part["weight"] = np.nan_to_num(self._pulls.cpu().numpy().reshape(values.shape), posinf=0, neginf=0)
        part["actual"], part["is_plain"] = np.where(part["target"] >= 0, values, np.nan), True
        return Scores(self.text, table, {}, None, None, self.routes[1], self.has_dropout)


class TrunkPass(Pass):
    """The logits are computed out of sight. The hidden states' gradient still shows which positions are scored."""

    def follow(self, hidden: torch.Tensor, guarded: Callable[..., Any]) -> None:
        self._shape = by_position(hidden).shape
        hook_on(hidden, guarded(self._on_gradient))

    @unintercepted
    def _on_gradient(self, gradient: Any) -> None:
        if is_plain(gradient):
            self._pulls, self.has_gradient = gradient.detach().reshape(self._shape).any(2), True

    def scores(self) -> Scores:
        table = self._blank()
        table["weight"][:, -self._shape[1] :] = self._pulls.cpu().numpy()
        return Scores(self.text, table, {}, None, None, self.routes[1], self.has_dropout)


class LogitsPass(Pass):
    """The logits are summed up at once, since keeping them would cost the training its memory."""

    def follow(self, logits: torch.Tensor, slope: Slope, wants_curves: bool, guarded: Callable[..., Any]) -> None:
        whole = by_position(logits.detach())
        self._shape, self._slope, self._is_against_values = whole.shape, slope, wants_curves
        rows, length, vocabulary = whole.shape
        self.vocabulary = vocabulary
        ids = self.feed.ids.to(whole.device, torch.int64)
        near = torch.stack([ids.roll(-shift, 1)[:, -length:] for shift in (1, 0, 2)], 2).clamp(0, vocabulary - 1)
        self._near, self._last = whole.gather(2, near), whole[:, -1].clone()
        self._leaders, self._ids = whole.topk(min(LEADERS, vocabulary))
        stretch = max(_AT_ONCE // (rows * vocabulary), 1)
        self._totals = torch.cat([(part.float() * slope.value).logsumexp(2) for part in whole.split(stretch, 1)], 1)
        places = np.argwhere(self.text.kept[:, -length:-1]) if wants_curves else np.zeros((0, 2), int)
        self._curved = places[:: len(places) // _CURVED + 1]
        self._curves = [
            temperatures.curves(whole[tuple(part.T.tolist())], near[(*part.T.tolist(), 0)])
            for part in np.array_split(self._curved, len(self._curved) * len(GRID) * vocabulary // _AT_ONCE + 1)
            if len(part)
        ]
        hook_on(logits, guarded(self._on_gradient))

    @unintercepted
    def _on_gradient(self, gradient: Any) -> None:
        if is_plain(gradient):
            gradient = gradient.detach().reshape(self._shape)
            most, least = gradient.max(2), gradient.min(2)
            self._pulls = torch.stack([most.values, least.values], 2)
            self._extreme_ids = torch.stack([most.indices, least.indices], 2)
            self._at_leaders = gradient.gather(2, self._ids)
            stretch = max(_AT_ONCE // gradient[:, 0].numel(), 1)
            self._rules_out = torch.cat([(part == 0).any(2) for part in gradient.split(stretch, 1)], 1)
            self.has_gradient = True

    @np.errstate(all="ignore")
    def scores(self) -> Scores:
        table, length, dtype = self._blank(), self._shape[1], self._at_leaders.dtype
        part = table[:, -length:]
        leaders, pulls, extremes, near, totals = (
            tensor.double().cpu().numpy()
            for tensor in (self._leaders, self._at_leaders, self._pulls, self._near, self._totals)
        )
        # The scored token pulls one way as hard as all others pull the other.
        sizes = np.abs(extremes)
        is_close = np.abs(sizes[..., 0] - sizes[..., 1]) < 0.02 * sizes.max(2)
        side = np.where(is_close, np.sign(pulls).sum(2) > 0, sizes[..., 1] > sizes[..., 0]).astype(int)[..., None]
        target = np.take_along_axis(self._extreme_ids.cpu().numpy(), side, 2)
        pull = np.nan_to_num(np.take_along_axis(extremes, side, 2), posinf=0, neginf=0)
        last = self._last.gather(1, torch.from_numpy(target[:, -1]).to(self._last.device))
        near[:, -1, 0] = last[:, 0].double().cpu().numpy()
        following = np.concatenate([self.text.ids[:, 1:], target[:, -1]], 1)[:, -length:]
        is_other = (self._ids.cpu().numpy() != target) & (np.abs(pulls) >= torch.finfo(dtype).tiny) & (pull != 0)
        shares = np.ma.array(-pulls / pull, mask=~is_other)
        spacing = torch.finfo(dtype).eps
        slope, is_plain_here = self._slope_in(leaders, shares, pull[..., 0], spacing)
        part["slope"] = temperatures.own_slopes(leaders, np.ma.log(shares), spacing)

        raws = near * self._slope.value - totals[..., None]
        part["size"] = np.abs(near[..., 0] * self._slope.value)
        part["raw"], part["raw_before"], part["raw_after"] = np.moveaxis(raws, 2, 0)
        part["target"], part["is_plain"] = np.where(pull != 0, target, -1)[..., 0], is_plain_here
        # One other token's share of the rest gives the rest's size against the scored token.
        rival = shares.filled(-np.inf).argmax(2)[..., None]
        rival_logit, rival_share = (np.take_along_axis(item, rival, 2)[..., 0] for item in (leaders, shares.filled(1)))
        is_alike = slope == self._slope.value
        actual = -np.logaddexp(0, (slope or np.nan) * (rival_logit - near[..., 0]) - np.log(rival_share))
        # With another term in the loss it is only about right, which does to show how far a temperature has moved it.
        is_told = is_plain_here | (not is_alike and not self._is_against_values)
        is_told &= (target[..., 0] == following) & is_other.any(2)
        is_trained = pull[..., 0] != 0
        rules_out = self._rules_out.cpu().numpy() & is_trained
        is_changed = rules_out | (~is_trained & rules_out.any()) | (not is_alike)
        part["actual"] = np.where(is_changed, np.where(is_told, actual, np.nan), part["raw"])
        rest = -np.expm1(np.where(np.isfinite(part["actual"]), part["actual"], part["raw"]))
        part["weight"] = pull[..., 0] / (slope or self._slope.value) / np.maximum(np.nan_to_num(rest), 0.01)
        curves = torch.cat(self._curves).double().cpu().numpy() if self._curves else ()
        start = table.shape[1] - length
        by_place = {(int(row), int(at) + start): curve for (row, at), curve in zip(self._curved, curves, strict=True)}
        return Scores(self.text, table, by_place, self._slope.value, slope, self.routes[1], self.has_dropout)

    def _slope_in(
        self, leaders: np.ndarray, shares: np.ma.MaskedArray, pulls: np.ndarray, spacing: float
    ) -> tuple[float | None, Any]:
        """It is the sampler's very number unless the gradient shows another. Also where the gradient is plain."""
        expected, agrees = self._slope.value, (shares > 0).filled(True).all(2)
        up = centred(np.ma.log(shares))
        across = centred(np.ma.array(leaders, mask=np.ma.getmaskarray(up)))
        slopes = (across * up).sum(2) / (across * across).sum(2)
        is_usable = agrees & (up.count(2) > 2) & ~np.ma.getmaskarray(slopes)
        usable = slopes.data[is_usable]
        found = float(np.median(usable)) if len(usable) else expected
        leeway = temperatures.leeway(leaders, found, spacing)
        is_plain_here = agrees & (np.ma.abs(up - found * across).max(2).filled(0) <= 2 * leeway)
        is_near = abs(found / expected - 1) < 0.03
        if len(usable) < 4 or found <= 0:
            return (expected if len(usable) and is_near else None), is_plain_here
        scatter = float(np.median(np.abs(usable - found)))
        doubt = 5 * (2 * scatter / np.sqrt(len(usable)) + self._slope.error)
        # Another term of the loss bends the slope one way where a token is raised, and the other where it is lowered.
        sides = [np.median(own) for sign in (1, -1) if len(own := usable[np.sign(pulls[is_usable]) == sign]) > 3]
        bend = abs(sides[0] - sides[1]) if len(sides) == 2 else 0.1 * expected
        if is_plain_here[is_usable].mean() > 0.5:
            # In a narrow format, such a term can hide in the rounding.
            least = 0.002 * expected if spacing < 1e-6 else bend + 0.02 * expected * (not self._is_against_values)
            is_alike = abs(found - expected) <= doubt + least
            return (expected if is_alike else temperatures.as_chosen(found, doubt)), is_plain_here
        # The loss has another term. An entropy bonus leaves a form that tells the temperature too.
        nearby = (100 / np.arange(max(int(90 / found), 1), min(110 / found + 1, 500))).tolist()
        places = tuple(axis[:: len(usable) // _CURVED + 1] for axis in np.nonzero(is_usable))
        misfits = {
            own: _misfit_with_entropy(leaders[places], shares[places], own, spacing) for own in (expected, *nearby)
        }
        best = min(misfits, key=misfits.__getitem__)
        is_plain_here[:] = False
        if misfits[expected] <= 4 or misfits[best] <= 4:
            return (expected if misfits[expected] <= 4 else best), is_plain_here
        if self._is_against_values:  # which would need it exactly
            return None, is_plain_here
        is_far = abs(found - expected) > max(bend + doubt, 4 * scatter, 0.1 * expected)
        return (found if is_far else expected), is_plain_here


def _misfit_with_entropy(leaders: np.ndarray, shares: np.ma.MaskedArray, slope: float, spacing: float) -> float:
    """An entropy term multiplies each probability by a straight line in the logit. Rounding leaves about 1."""
    ratios = shares / np.exp(slope * (leaders - leaders[:, :1]))
    up, across = centred(ratios), centred(np.ma.array(leaders, mask=np.ma.getmaskarray(ratios)))
    left = up - across * ((across * up).sum(1) / (across * across).sum(1))[:, None]
    misfits = np.ma.abs(left).max(1) / np.ma.abs(ratios).max(1) / temperatures.leeway(leaders, slope, spacing)
    return float(np.median(misfits.filled(0)))
