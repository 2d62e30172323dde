"""Describe one draw: how probable the tokens were, and what had been done to the logits."""

import math
from typing import NamedTuple

import numpy as np
import torch

from accuracy_kit.rollouts import temperatures
from accuracy_kit.rollouts.temperatures import LEADERS, Slope

DRAW = np.dtype(
    [
        ("token", "<i4"),  # -1 where only the next call can tell
        ("fed", "<i4"),  # the last token that the model was given
        ("position", "<f4"),  # that token's, if the model was told
        ("route", "<f4"),
        ("drawn", "<f4"),  # the log-probability that it was drawn with
        ("raw", "<f4"),  # the same from the temperature alone
        ("size", "<f4"),  # of its logit over the temperature
        ("slope", "<f4"),  # its own, if it is bent only by having another temperature than its batch
        ("lost", "<f4"),  # the probability of the tokens that were ruled out
        ("kept", "<f4"),  # how many were not
        ("is_bent", "?"),  # whether logits were changed, or a greater one ruled out before a smaller
    ]
)


class Manner(NamedTuple):
    """How a sampler turns logits into chances. It is taken to hold for the whole generation."""

    slope: Slope | None
    is_sorted: bool
    """Whether the chances come in the order of the logits' size, as in many a top-k or top-p."""


def blank(rows: int) -> np.ndarray:
    draw = np.zeros(rows, DRAW)
    for name in ("position", "route", "drawn", "raw", "kept", "slope"):
        draw[name] = math.nan
    return draw


def _spacing(*tensors: torch.Tensor) -> float:
    return max(torch.finfo(tensor.dtype).eps for tensor in tensors)


def _logs(chances: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """Subnormal chances have too few bits to tell anything."""
    return np.log(np.where(chances >= torch.finfo(dtype).tiny, chances, np.nan))


def manner_of(logits: torch.Tensor, chances: torch.Tensor) -> Manner | None:
    """None if the chances do not come from these logits."""
    leaders, ids = logits.float().topk(min(LEADERS, chances.shape[1]))
    is_sorted = bool((chances[:, 1:] <= chances[:, :-1]).all() & (logits[:, 1:] > logits[:, :-1]).any())
    if chances.shape[1] != logits.shape[1] and not is_sorted:
        return None
    theirs = (chances[:, : ids.shape[1]] if is_sorted else chances.gather(1, ids)).double().cpu().numpy()
    slope = temperatures.slope_of(
        leaders.double().cpu().numpy(), _logs(theirs, chances.dtype), _spacing(logits, chances)
    )
    is_related = (theirs > 0).any(1).mean() > 0.5 and (slope is None or slope.value > 4 * slope.error)
    return Manner(slope, is_sorted) if is_related else None


def place_of(logits: torch.Tensor, chances: torch.Tensor, usual: np.ndarray) -> np.ndarray:
    """For each row, the position whose logits the chances follow. A sampler may fill a buffer of a fixed length."""
    leading, ids = chances.float().topk(min(8, chances.shape[1]))
    at = logits.gather(2, ids[:, None].expand(-1, logits.shape[1], -1)).double().cpu().numpy()
    logs = np.broadcast_to(_logs(leading.double().cpu().numpy(), chances.dtype)[:, None], at.shape)
    across, up = (temperatures.centred(np.ma.array(side, mask=np.isnan(logs))) for side in (at, logs))
    fits = ((across * up).sum(-1) / np.ma.sqrt((across**2).sum(-1) * (up**2).sum(-1))).filled(0)
    best, as_usual = fits.max(1), fits[np.arange(len(usual)), usual]
    is_elsewhere = (np.isfinite(logs[:, 0]).sum(-1) > 5) & (1 - best < (1 - as_usual - 1e-4) / 100)
    return np.where(is_elsewhere, fits.argmax(1), usual)


def described(
    logits: torch.Tensor, chances: torch.Tensor | None, picks: torch.Tensor, manner: Manner
) -> tuple[np.ndarray, torch.Tensor]:
    """One entry for each row, and the tokens. Without chances, the tokens are only known to have been chosen."""
    slope = manner.slope.value if manner.slope else 1.0
    wide, picks, draw = logits.float(), picks[:, None], blank(len(logits))
    raw = (wide * slope).log_softmax(1)
    if chances is None:
        draw["token"], draw["raw"] = picks[:, 0].cpu().numpy(), raw.gather(1, picks)[:, 0].cpu().numpy()
        return draw, picks[:, 0]
    spacing, dtype, chances, named = _spacing(logits, chances), chances.dtype, chances.float(), picks
    if manner.is_sorted:
        order = wide.topk(chances.shape[1]).indices
        chances, picks = torch.zeros_like(wide).scatter_(1, order, chances), order.gather(1, picks)
        is_tied = (wide == wide.gather(1, picks)) | (chances == chances.gather(1, picks))
        named = picks.masked_fill(is_tied.sum(1, keepdim=True) > 1, -1)
    count, is_out = min(LEADERS, wide.shape[1]), chances == 0
    ids = torch.cat([wide.topk(count).indices, picks], 1)
    sums = [chances.sum(1), (raw.exp() * is_out).sum(1), is_out.sum(1), named[:, 0]]
    columns = [wide.gather(1, ids), raw.gather(1, ids), chances.gather(1, ids), torch.stack(sums, 1)]
    fetched = torch.cat(columns, 1).cpu().numpy().astype(np.float64)
    leaders, raws, theirs, (total, lost, out, token) = *np.split(fetched[:, :-4], 3, 1), fetched[:, -4:].T
    with np.errstate(all="ignore"):
        moved = _logs(theirs, dtype) - raws
        spread = np.fmax.reduce(moved, 1) - np.fmin.reduce(moved, 1)
        draw["drawn"] = np.log(theirs[:, -1] / total)
    greatest_out = np.where(theirs == 0, leaders, -np.inf).max(1)
    least_in = np.where(theirs > 0, leaders, np.inf).min(1)
    doubt = 4 * manner.slope.error * np.ptp(np.nan_to_num(leaders, neginf=0), axis=1) if manner.slope else np.inf
    draw["is_bent"] = (spread > 2 * temperatures.leeway(leaders, slope, spacing) + doubt) | (greatest_out > least_in)
    if draw["is_bent"].any():
        slopes = temperatures.own_slopes(leaders, np.ma.masked_invalid(_logs(theirs, dtype)), spacing)
        draw["slope"] = np.where(draw["is_bent"] & (greatest_out <= least_in), slopes, np.nan)
    draw["size"] = np.abs(leaders[:, -1] * slope)
    draw["token"], draw["raw"], draw["lost"], draw["kept"] = token, raws[:, -1], lost, wide.shape[1] - out
    return draw, picks[:, 0]
