"""Weights that stay as they are while the training goes on, though they may be meant to follow it."""

from collections import Counter
from collections.abc import Iterator

from accuracy_kit.records.audit.step import Observation, Step, and_more


class UnreachedWeights:
    """They are trainable and an optimizer holds them, but no gradient ever comes."""

    def __init__(self) -> None:
        self._idle: dict[str, str] | None = None
        self._frozen: set[str] = set()
        self._steps = 0

    def add(self, step: Step) -> None:
        self._frozen.update(name for _, (names, _) in step.on("frozen") for name in names)
        if self._idle is None and (used := step.digests("compute_weight")):
            self._idle = {name: bits for name, bits in used.items() if name not in self._frozen}
        if self._idle and (reached := step.digests("grad")):
            self._steps += 1
            now = step.digests("compute_weight")
            self._idle = {
                name: bits for name, bits in self._idle.items() if name not in reached and now.get(name, bits) == bits
            }

    def observations(self) -> Iterator[Observation]:
        if self._idle and self._steps > 1:
            message = (
                f"{and_more(list(self._idle))} is trainable, but got no gradient in any of {self._steps:,} steps. That "
                "is right for a part that the loss does not use. Otherwise the graph is cut before it"
            )
            yield Observation(None, message, 0)


class UnheldWeights:
    """They get gradients, and no optimizer holds them."""

    def __init__(self) -> None:
        self._unheld: dict[str, None] = {}
        self._held: set[str] = set()

    def add(self, step: Step) -> None:
        self._held.update(step.digests("clipped_grad"))
        self._unheld = dict.fromkeys(name for name in (*self._unheld, *step.digests("grad")) if name not in self._held)

    def observations(self) -> Iterator[Observation]:
        if self._unheld and self._held:
            message = (
                f"no optimizer holds {and_more(list(self._unheld))}, though it gets gradients. That is right where "
                "only a part of the model is trained, as in a probe"
            )
            yield Observation(None, message, 0)


class UnmovedCopies:
    """They are copies of a trained model that run in several steps, as a rollout engine does."""

    def __init__(self) -> None:
        self._bits: dict[tuple[int, int, str], str | None] = {}
        """By rank, copy and the name of one weight. It is None once the weight has moved."""
        self._steps = Counter[tuple[int, int, str]]()

    def add(self, step: Step) -> None:
        ran = {(rank, number, name): bits for rank, (number, name, bits) in step.on("copy_ran")}
        self._steps.update(ran.keys())
        for key, bits in ran.items():
            self._bits[key] = bits if self._bits.get(key, bits) == bits else None

    def observations(self) -> Iterator[Observation]:
        if key := next((key for key, bits in self._bits.items() if bits and self._steps[key] > 1), None):
            message = (
                f"a copy of the model ran in {self._steps[key]:,} steps, and its {key[2]} never moved. That is right "
                "for a teacher or a reference model. If training samples from it, the new weights do not reach it"
            )
            yield Observation(None, message, 0)
