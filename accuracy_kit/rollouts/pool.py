"""The rollouts that a rank knows of, put together from the samplers' events."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from accuracy_kit.rollouts.draws import DRAW
from accuracy_kit.rollouts.temperatures import GRID, Slope

OPENING = 16
"""A completion without a known prompt is looked up by so many of its tokens."""
_KEPT_STEPS, _KEPT_TOKENS = 64, 1 << 23


@dataclass(eq=False)
class Rollout:
    session: "Session"
    prompt: np.ndarray
    draws: np.ndarray
    curve: np.ndarray
    """For its first tokens, or for none."""
    pads: int = 0
    spare: int | None = None
    """The token that was drawn after its end, and not fed. It is -1 if it is unknown."""
    is_open: bool = False
    """Whether its last token was never fed, so that the sampler may have put padding in its place."""
    was_used_whole: bool = False

    def __post_init__(self) -> None:
        self.tokens = self.draws["token"].astype(np.int64)
        self.prompt_hash = int(prefix_hashes(self.prompt)[-1]) if len(self.prompt) else None


@dataclass(eq=False)
class Session:
    """One batch that an engine generated."""

    process: str
    sampled_at: int
    """The step that the policy had finished by then."""
    facts: dict[str, Any]
    events: list[dict[str, Any]] = field(default_factory=list)
    used_at: int = 0
    slope: Slope | None = None
    is_recorded: bool = False
    _rollouts: list[Rollout] | None = None

    @property
    def is_handed(self) -> bool:
        return "completions" in self.facts

    @property
    def has_chances(self) -> bool:
        """Whether a draw was heard, and not only inferred."""
        return any(np.isfinite(rollout.draws["drawn"]).any() for rollout in self.rollouts)

    def add(self, event: dict[str, Any]) -> None:
        self.events.append(event)
        self.slope = Slope(*event["slope"]) if event["slope"] else None
        self.facts |= {"spacing": max(self.facts["spacing"], event["spacing"]), "choices": event["choices"]}
        self._rollouts = None

    @property
    def rollouts(self) -> list[Rollout]:
        if self._rollouts is None:
            prompts = [np.array(prompt, np.int64) for prompt in self.facts["prompts"]]
            self._rollouts = self._handed(prompts) if self.is_handed else self._observed(prompts)
        return self._rollouts

    def _handed(self, prompts: list[np.ndarray]) -> list[Rollout]:
        rows = [_unpacked(row, DRAW) for row in self.facts["completions"]]
        return [Rollout(self, prompt, row, np.zeros((0, len(GRID)))) for prompt, row in zip(prompts, rows, strict=True)]

    def _observed(self, prompts: list[np.ndarray]) -> list[Rollout]:
        table = np.zeros((len(prompts), len(self.events)), DRAW)
        curves = np.full((len(prompts), sum("curve" in event for event in self.events), len(GRID)), np.nan)
        rows, lengths = np.arange(len(prompts)), np.zeros(len(prompts), int)
        for place, event in enumerate(self.events):
            rows = rows[event["rows"]] if "rows" in event else rows
            table[rows, place], lengths[rows] = _unpacked(event["draw"], DRAW), place + 1
            if "curve" in event:
                curve = _unpacked(event["curve"], np.dtype("<f4")).reshape(-1, len(GRID))
                curves[rows[: len(curve)], place] = curve
            if self.slope and not event["slope"]:  # it was described before the temperature showed
                table["raw"][:, place] = np.nan
        found = []
        for prompt, row, length, curve, pads in zip(prompts, table, lengths, curves, self.facts["pads"], strict=True):
            tokens, fed = row["token"][:length], row["fed"][1:length]
            tokens[:-1] = np.where(tokens[:-1] < 0, fed, tokens[:-1])
            end = int(np.argmax(np.append(tokens[:-1] != fed, True))) if length else 0
            is_open = bool(length > 0 and end == length - 1 and tokens[-1] >= 0)
            spare, end = None if is_open or not length else int(tokens[end]), end + is_open
            # Tokens that were fed one by one before the first draw belong to the prompt.
            start = int(np.isfinite(row["drawn"][:end]).argmax()) if end else 0
            prompt = np.concatenate([prompt, tokens[:start]])
            found.append(Rollout(self, prompt, row[start:end], curve[start:end], pads, spare, is_open))
        return found


def _unpacked(text: str, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(text), dtype)


@lru_cache(maxsize=4)
def _factors(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 2**64, count, np.uint64) | np.uint64(1)


def prefix_hashes(tokens: np.ndarray) -> np.ndarray:
    factors = _factors(1 << max(len(tokens).bit_length(), 14))[: len(tokens)]
    return np.cumsum((tokens + 2).astype(np.uint64) * factors)


class Pool:
    def __init__(self) -> None:
        self.sessions: dict[tuple[str, int], Session] = {}
        self._index: tuple[dict[int, list[Rollout]], dict[bytes, list[Rollout]]] | None = None

    def add(self, process: str, step: int, event: dict[str, Any]) -> Session | None:
        """Return the session, if the event begins one."""
        key, self._index = (process, event["session"]), None
        if "prompts" in event:
            self.sessions[key] = Session(process, step, event, used_at=step)
            return self.sessions[key]
        if key in self.sessions:
            self.sessions[key].add(event)
        return None

    def forget(self, step: int, lag: int) -> None:
        """The newest are always kept, however many they are."""
        tokens = 0
        for key, session in sorted(self.sessions.items(), key=lambda item: -item[1].used_at):
            tokens += sum(len(rollout.prompt) + len(rollout.tokens) for rollout in session.rollouts)
            if step - session.used_at > lag + (_KEPT_STEPS if tokens < _KEPT_TOKENS else 1):
                del self.sessions[key]
                self._index = None

    def _indexed(self) -> tuple[dict[int, list[Rollout]], dict[bytes, list[Rollout]]]:
        if self._index is None:
            self._index = defaultdict(list), defaultdict(list)
            by_prompt, by_opening = self._index
            for session in self.sessions.values():
                for rollout in (rollout for rollout in session.rollouts if len(rollout.tokens)):
                    if rollout.prompt_hash is not None and not session.facts.get("lacks_context"):
                        by_prompt[rollout.prompt_hash].append(rollout)
                    by_opening[rollout.tokens[:OPENING].tobytes()].append(rollout)
        return self._index

    def with_prompts_in(self, tokens: np.ndarray) -> dict[int, list[Rollout]]:
        """Those whose prompt the tokens begin with, by its length."""
        by_prompt, hashes = self._indexed()[0], prefix_hashes(tokens).tolist()
        return {length: by_prompt[key] for length, key in enumerate(hashes, 1) if key in by_prompt}

    def opening_with(self, tokens: np.ndarray) -> list[Rollout]:
        by_opening = self._indexed()[1]
        lengths = range(1, min(len(tokens), OPENING) + 1)
        return [rollout for length in lengths for rollout in by_opening.get(tokens[:length].tobytes(), ())]
