"""Weights that change between one update and the next forward pass."""

from collections.abc import Iterator

from accuracy_kit.records.audit.step import Observation, Step, and_more


class WeightChanges:
    """Only where the model computes on the optimizer's own tensors. A copy that is wrong is `stale-weights`."""

    def __init__(self) -> None:
        self.changed: set[str] = set()
        self._updated: dict[str, str] = {}
        self._used: dict[str, str] = {}
        self._first: tuple[int, list[str]] | None = None
        self._changed_steps = self._steps = 0
        self._undone: list[tuple[int, list[str]]] = []

    def add(self, step: Step) -> None:
        used, updated = _whole(step, "compute_weight"), _whole(step, "weight")
        # Where optimizers take turns, the first forward pass of a step may follow one of its updates.
        names = [
            name
            for name, digest in used.items()
            if digest != self._updated.get(name, digest)
            and (digest != updated.get(name) or digest == self._used.get(name))
        ]
        self._steps += bool(used and self._updated)
        if names:
            self.changed.update(names)
            self._changed_steps += 1
            self._first = self._first or (step.number, names)
        if len(self._undone) < 2:
            undone = [name for name in names if used[name] == self._used.get(name)]
            self._undone = [*self._undone, (step.number, undone)] if undone else []
        copied = step.digests("cast_weight")
        self._used = used
        self._updated = {name: digest for name, digest in updated.items() if name not in copied} if copied else updated

    def observations(self) -> Iterator[Observation]:
        if not self._first:
            return
        # One weight may be clamped at its bound, and one update rejected, but not most weights time after time.
        if len(self._undone) > 1 and all(2 * len(names) > len(self._used) for _, names in self._undone):
            step, names = self._undone[0]
            message = (
                f"the optimizer moved the weights in step {step - 1}, but step {step} ran on the old ones again: "
                f"something puts back {and_more(names)}"
            )
            yield Observation("stale-weights", message, step)
            return
        step, names = self._first
        after = f"the update of step {step - 1}" if step > 1 else "the start"
        message = (
            f"{and_more(names)} changed between {after} and the forward pass of step {step}. Weights changed so in "
            f"{self._changed_steps:,} of {self._steps:,} steps, as when a script clamps or loads them"
        )
        yield Observation(None, message, step)


def _whole(step: Step, kind: str) -> dict[str, str]:
    """Without those on which replicas disagree, which are a finding of their own."""
    digests = step.digests(kind)
    if digests and any(step.columns[kind]["replica"]):
        pairs = zip(step.columns[kind]["name"], step.columns[kind]["replica"], strict=True)
        disputed = {name for name, is_replica in pairs if is_replica}
        return {name: digest for name, digest in digests.items() if name not in disputed}
    return digests
