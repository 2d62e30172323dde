"""Which weights drew each batch of rollouts, and is that as far behind as the profile allows?"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import nn

from accuracy_kit.capture import modules
from accuracy_kit.capture.adapters.base import parameters_of
from accuracy_kit.capture.recording import Recording
from accuracy_kit.rollouts import policy, sync
from accuracy_kit.rollouts.mailbox import Inbox, own_name
from accuracy_kit.rollouts.pool import Session
from accuracy_kit.rollouts.spans import Cause
from accuracy_kit.rollouts.sync import Sync


class Standing(NamedTuple):
    step: int | None
    """That of the oldest weights that drew it, if it is known."""
    lag: int | None
    is_fresh: bool
    """Whether it was drawn with the weights that the policy has now, as far as can be told."""
    stale: Cause | None = None
    found: Sync | None = None


class Engines:
    def __init__(self, recording: Recording, inbox: Inbox) -> None:
        self._recording, self._inbox = recording, inbox
        self.allowed_lag: int = recording.settings.get("rollout_lag", 0)
        self._history = policy.History(self.allowed_lag)
        self._called: set[int] = set()
        self._parts: dict[str, nn.Module] = {}
        """The policy's modules, by prefix."""
        self._prefixes: tuple[str, ...] = ()
        self._ids: set[int] = set()
        self._places: dict[bytes, sync.Places] = {}
        self._compared: dict[str, Sync | None] = {}

    def learn_policy(self, called: Iterable[nn.Module]) -> None:
        """It is what the trainer runs on the rollouts, and not a critic or a reference model beside that."""
        if new := [module for module in called if id(module) not in self._called]:
            self._called |= set(map(id, new))
            inner = {id(part) for module in new for _, part in modules.modules_of({"": module})}
            held = modules.modules_of(self._recording.adapter.models)
            self._parts |= {prefix: part for prefix, part in held if id(part) in inner}
            self._ids = set(map(id, self._parts.values()))
            tops = (prefix for prefix in self._parts if prefix[:-1].rpartition(".")[0] + "." not in self._parts)
            self._prefixes = ("",) if "" in self._parts or not self._parts else tuple(tops)

    def is_policy(self, ids: Iterable[int]) -> bool:
        return self._ids.issuperset(ids)

    def _is_separate(self, session: Session) -> bool:
        is_own = session.process == own_name() and self.is_policy(session.facts.get("modules", [0]))
        return bool(session.facts.get("weights")) and not is_own

    def remember(self, step: int, sessions: Iterable[Session]) -> None:
        """The policy's weights, which are those of this step, as long as an engine may have to be held against them."""
        self._compared = {}
        if self._prefixes and any(map(self._is_separate, sessions)):
            adapter, optimizers = self._recording.adapter, self._recording.optimizers
            trained, frozen = (
                [
                    piece
                    for piece in pieces
                    if piece[0].startswith(self._prefixes) and not piece[0].startswith(adapter.unhanded)
                ]
                for pieces in (adapter.pieces("weight", parameters_of(*optimizers)), adapter.untrained(optimizers))
            )
            # An optimizer may be given the frozen weights too.
            held = modules.parameters_of(adapter.models)
            is_frozen = {name: name in held and not held[name].requires_grad for name, _ in trained}
            frozen += [piece for piece in trained if is_frozen[piece[0]]]
            trained = [piece for piece in trained if not is_frozen[piece[0]]]
            self._history.add(step, policy.state_of(trained, frozen, self._parts, adapter.ties))

    def standing(self, session: Session, step: int) -> Standing:
        stated, then = session.facts.get("step"), session.sampled_at
        found = self._compare(session.facts["weights"]) if self._is_separate(session) else None
        if found and found.steps:
            oldest = min(found.steps.values())
            lag = max(then - oldest, 0)
            stale = self._stale(found, then) if lag > self.allowed_lag else None
            return Standing(min(oldest, then), lag, oldest == step, stale, found)
        if stated is not None and session.is_handed:
            lag = max(then - stated, 0)
            stale = Cause("stated", {"lag": lag, "since": stated, "allowed": self.allowed_lag})
            return Standing(stated, lag, stated >= step, stale if lag > self.allowed_lag else None, found)
        if not session.is_handed and (
            stated is not None or (session.facts["weights"] and not self._is_separate(session))
        ):
            stated = then if stated is None else stated
            return Standing(stated, 0, stated == step)
        is_fresh = then == step and (not self.allowed_lag or step == self._recording.first_step)
        return Standing(None, None, is_fresh, None, found)

    def _compare(self, key: str) -> Sync | None:
        if key not in self._compared:
            self._compared[key] = None
            if self._history.states and (edges := self._inbox.weights(key)):
                known = self._places.setdefault(key.partition("-")[0].encode() + edges.names.tobytes(), {})
                if max(self._history.states.items())[1].weights:
                    comparison = sync.Comparison(sync.Engine(edges), self._history, known)
                    self._compared[key] = comparison.result(self._recording.adapter.names())
        return self._compared[key]

    def _stale(self, found: Sync, then: int) -> Cause:
        old = {name: step for name, step in found.steps.items() if step < then - self.allowed_lag}
        since = min(old.values())
        # Weights that have not moved since are from any step.
        moved = [name for name in found.steps if self._history.has_moved(name, since, then - self.allowed_lag)]
        facts = {"since": max(since, 0), "lag": then - since, "allowed": self.allowed_lag}
        if unmerged := [name for name in old if name in found.unmerged]:
            return Cause("unmerged", facts | {"names": unmerged})
        if any(name not in old for name in moved):
            return Cause("left out", facts | {"names": list(old)})
        return Cause("behind", facts | {"names": list(old)})


def suspects(standings: Sequence[Standing]) -> Cause | None:
    """What in the weights would explain a gap."""
    found = [standing.found for standing in standings if standing.found and standing.is_fresh]
    if own := next((own for own in found if own.misplaced), None):
        return Cause("misplaced", {"names": own.misplaced})
    return next((Cause("missing", {"names": own.missing}) for own in found if own.missing), None)
