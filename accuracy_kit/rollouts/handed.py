"""Turn completions, in the forms that engines return them in, into an event."""

from typing import Any

import numpy as np
import torch

from accuracy_kit.errors import UsageError
from accuracy_kit.rollouts import draws
from accuracy_kit.rollouts.mailbox import new_session


def session_of(tokens: Any, logprobs: Any, mask: Any, prompts: Any) -> dict[str, Any]:
    ids, values = rows_of("tokens", tokens), rows_of("logprobs", logprobs)
    masks = [np.ones(len(row)) for row in values] if mask is None else rows_of("mask", mask)
    contexts = [np.zeros(0)] * len(ids) if prompts is None else rows_of("prompts", prompts)
    for name, rows in (("logprobs", values), ("mask", masks), ("prompts", contexts)):
        if len(rows) != len(ids):
            raise UsageError(f"rollout: tokens has {len(ids)} rows and {name} has {len(rows)}. Give one for each.")
    completions = []
    for number, (row, own, kept) in enumerate(zip(ids, values, masks, strict=True)):
        if len(own) > len(row) or len(kept) not in (len(own), len(row)):
            raise UsageError(
                f"rollout: row {number} has {len(row)} tokens, {len(own)} log-probabilities and a mask of {len(kept)}. "
                "Give one log-probability and one entry of the mask for each sampled token."
            )
        is_sampled = np.concatenate([np.zeros(len(row) - len(own), bool), kept[len(kept) - len(own) :] != 0])
        own = np.concatenate([np.full(len(row) - len(own), np.nan), own])
        if (row[is_sampled] % 1 != 0).any() or (own[is_sampled] > 1e-3).any():
            raise UsageError(
                f"rollout: row {number} has a token that is no whole number, or a log-probability above 0. "
                "Give the token ids first, and then the logarithms of their probabilities."
            )
        # What is masked between two sampled tokens, such as a tool's answer, stays as their context.
        start, end = (np.flatnonzero(is_sampled)[[0, -1]] + [0, 1]) if is_sampled.any() else (0, 0)
        draw = draws.blank(end - start)
        draw["token"], draw["drawn"] = row[start:end], np.where(is_sampled, own, np.nan)[start:end]
        completions.append(draw)
        contexts[number] = np.concatenate([contexts[number], row[:start]])
    known = [row.astype(np.int64).tolist() for row in contexts]
    return {"session": new_session(), "prompts": known, "completions": completions, "spacing": 0.0}


def rows_of(name: str, given: Any) -> list[np.ndarray]:
    """A flat list is one row."""

    def as_array(row: Any) -> np.ndarray:
        return np.array(row.detach().cpu().double().numpy() if isinstance(row, torch.Tensor) else row, np.float64)

    try:
        given = as_array(given) if isinstance(given, torch.Tensor) else given
        rows = [as_array(row) for row in given]
    except (TypeError, ValueError):
        rows = None
    if rows and all(row.ndim == 0 for row in rows):
        return [np.array(rows)]
    if rows is None or any(row.ndim == 0 or row.size != len(row) for row in rows):
        raise UsageError(f"rollout: {name} is {given!r:.60}. Give a row of numbers for each completion.")
    return [row.reshape(-1) for row in rows]
