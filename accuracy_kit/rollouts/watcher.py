"""In a rank: record the rollouts, and before each update hold those that it trains on against the trainer."""

import math
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit.capture import modules, patches
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.recording import Recording
from accuracy_kit.checks import is_sampled
from accuracy_kit.rollouts import lines, pairing, routing, sampler, spans
from accuracy_kit.rollouts.account import Account, Rounding
from accuracy_kit.rollouts.calls import Chain, Feed, Text, logits_in
from accuracy_kit.rollouts.engines import Engines, Standing
from accuracy_kit.rollouts.mailbox import Inbox, own_name
from accuracy_kit.rollouts.pairing import Pair
from accuracy_kit.rollouts.pool import Pool, Session
from accuracy_kit.rollouts.sampling import Likelihood
from accuracy_kit.rollouts.scoring import FusedPass, LogitsPass, Pass, TrunkPass, log_probs_in
from accuracy_kit.rollouts.sensitivity import Sensitivity
from accuracy_kit.rollouts.temperatures import Slope
from accuracy_kit_kernels.dispatch import unintercepted

_MOST_WAITING = 256
_UNPAIRED = (
    "the training uses rollouts, and none of them was found in its forward passes, so a stale engine would go unnamed. "
    'Hand them to accuracy_kit.rollout before the trainer reads them, or accept that with allow_unseen = ["rollout"]'
)


class Rollouts(Listener):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._inbox, self._pool, self._rounding = Inbox(recording.out), Pool(), Rounding()
        self._engines = Engines(recording, self._inbox)
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._step = self._updated_to = recording.steps
        """The step whose weights the policy has."""
        self._passes: list[Pass] = []
        self._unrecorded: list[Session] = []
        self._scores: list[tuple[str, list[float]]] = []
        self._paired_updates, self._is_declared, self._has_scores = 0, False, False
        self._likelihood = Likelihood()
        self._has_experts: bool | None = None
        self._trainers_slope = 1.0
        self._sensitivity: Sensitivity | None = None
        self._generators: list[Any] | None = None
        self._undo, self._probe = ExitStack(), ExitStack()
        self._sampler: sampler.Sampler | None = None
        if set(recording.adapter.torch_calls) - {"step"}:
            self._sampler = self._undo.enter_context(sampler.following(recording.out, recording.shield))
            self._undo.enter_context(self._sampler.heard_by(self))

    def close(self) -> None:
        self._probe.close()
        self._undo.close()

    def on_engine(self, called: Sequence[nn.Module]) -> int | None:
        self.recording.engines.update({id(module): module for module in called})
        is_own = os.getpid() == self._process and self._engines.is_policy(map(id, map(modules.unwrapped, called)))
        return self._step if is_own else None

    def is_here(self) -> bool:
        return (os.getpid(), threading.get_ident()) == (self._process, self._thread)

    def _read(self, of_others: bool) -> None:
        if self._sampler:
            self._sampler.flush()
        for process, step, event in self._inbox.events(self._step, of_others):
            session = self._pool.add(process, step, event) if "session" in event else None
            is_in_order = process == own_name() and event["thread"] == self._thread
            self._is_declared |= "completions" in event or "scores" in event
            if is_in_order:
                self._scores += event.get("scores", {}).items()
                self._unrecorded += [session] if session else []

    def _expects_rollouts(self) -> bool:
        """A training that only prints a sample now and then must not pay for this in its other steps."""
        self._read(of_others=False)
        recent = self._step - 2 - self._engines.allowed_lag
        if not any(
            session.used_at >= recent and session.process == own_name() for session in self._pool.sessions.values()
        ):
            self._read(of_others=True)
        sessions = self._pool.sessions.values()
        return any(self._paired_updates or session.used_at >= recent for session in sessions)

    def on_inputs(self, inputs: Mapping[str, Any]) -> None:
        if self._generators is None and self._expects_rollouts():
            self._generators = _generators()
            is_measured = any(own.sensitivity and own.is_trained() for own in self._passes)
            rounding = self._rounding
            if not is_measured and (
                is_sampled(self._paired_updates) or rounding.is_doubted or not rounding.sensitivity
            ):
                self._sensitivity = Sensitivity(self.guarded)
                self._probe.enter_context(patches.hearing_outputs(self.guarded(self._sensitivity.on_output)))

    def _end_pass(self) -> None:
        self._probe.close()
        self._sensitivity = self._generators = None

    def on_any_backward(self) -> None:
        self._end_pass()

    def on_draw(self, feed: Feed) -> None:
        """A sampler that leaves gradients on is no trainer."""
        self._passes = [own for own in self._passes if own.feed is not feed]
        self._end_pass()

    def on_call(self, chain: Chain, output: Any) -> None:
        if not torch.is_grad_enabled():
            self._end_pass()
        elif os.getpid() == self._process and not self.recording.is_muted:
            self.recording.shield.run(self._follow, chain, output)

    @unintercepted
    def _follow(self, chain: Chain, output: Any) -> None:
        if (feed := chain.feed) is None:
            return
        fused = log_probs_in(output, feed)
        scores = logits_in(output, feed) if fused is None else fused
        if scores is None or not scores.requires_grad or (self._generators is None and not self._expects_rollouts()):
            return
        text = feed.text()
        facts = feed, text, routing.routes(*feed.ids.shape), chain.modules
        own: Pass
        session = self._source_of(text, None if fused is not None else scores.shape[-1])
        if session and fused is not None:
            (own := FusedPass(*facts)).follow(scores, self.guarded)
        elif session:
            slope = session.slope or Slope(self._trainers_slope if session.is_handed else 1.0, 0.0)
            (own := LogitsPass(*facts)).follow(scores, slope, session.is_handed, self.guarded)
        elif not self._has_scores and self._source_of(text, None):
            (own := TrunkPass(*facts)).follow(scores, self.guarded)
        else:
            return
        own.sensitivity, own.spacing = self._sensitivity, lines.spacing_of([scores])
        own.has_dropout = self._generators is not None and not all(map(np.array_equal, self._generators, _generators()))
        waiting = [other for other in self._passes if not other.has_gradient][:-_MOST_WAITING]
        self._passes = [other for other in (*self._passes, own) if other.feed is not feed or other is own]
        self._passes = [other for other in self._passes if other not in waiting]
        # Without a known vocabulary, a head may yet follow what only looked like logits.
        if session and (not session.is_handed or fused is not None):
            self._end_pass()

    def _source_of(self, text: Text, vocabulary: int | None) -> Session | None:
        """A session that the pass may be training on, before its gradient says more."""

        def fits(session: Session) -> bool:
            known = session.facts.get("vocabulary")
            return vocabulary is None or (vocabulary == known if known else text.ids.max() < vocabulary)

        def merit(session: Session) -> tuple[float, ...]:
            is_as_before = session.slope is not None and session.slope.value == self._trainers_slope
            return matches[session], session.sampled_at, not session.is_handed, is_as_before

        for of_others in (False, True):
            self._read(of_others)
            matches = pairing.matches_in(text, self._pool)
            if sessions := list(filter(fits, matches)):
                return max(sessions, key=merit)
        return next(filter(fits, reversed(self._pool.sessions.values())), None)

    @unintercepted
    def before_update(self, optimizer: Optimizer) -> None:
        self._end_pass()
        self._updated_to = self.recording.steps + 1
        self._inbox.mark(self._step)
        self._read(of_others=False)
        passes, self._passes = [own for own in self._passes if own.has_gradient], []
        scored = [own for own in passes if not isinstance(own, TrunkPass)]
        if scored and not self._has_scores:  # the trunks so far may have been a critic's
            self._engines = Engines(self.recording, self._inbox)
        passes, self._has_scores = scored or passes, self._has_scores or bool(scored)
        if not (self._pool.sessions or self._scores):
            return
        with torch.no_grad(), np.errstate(all="ignore"):
            pairs, unpaired = self._pair(passes)
            self._engines.remember(self._step, self._pool.sessions.values())
            sessions = dict.fromkeys(pair.rollout.session for pair in pairs)
            standings = {session: self._engines.standing(session, self._step) for session in sessions}
            self._record(pairs, standings)
            if any(pair.length for pair in pairs):
                self._judge(passes, pairs, standings, unpaired)
        if self._is_declared and not self._paired_updates:
            self.recording.adapter.unseen["rollout"] = _UNPAIRED
        self._pool.forget(self._step, self._engines.allowed_lag)

    def after_update(self) -> None:
        self._step = self._updated_to

    def at_the_end(self, recording: Recording, is_final: bool) -> None:
        """No step follows what was sampled after the last, so that counts as an evaluation."""
        self._read(of_others=False)
        for session in (own for own in self._unrecorded if own.has_chances):
            for name, values in _columns_of([rollout.draws for rollout in session.rollouts]):
                recording.add_values("evaluation", f"sampled.{name}", values, per_rank=True)

    def _pair(self, passes: Sequence[Pass]) -> tuple[list[Pair], int]:
        """Also how many tokens in the loss belong to no rollout."""
        sequences, owners = list[pairing.Sequence](), {}
        for own in passes:
            scores = own.scores()
            owners[id(scores)], self._trainers_slope = own, scores.slope or self._trainers_slope
            own.squares = float(np.square(scores.table["weight"]).sum())
            texts = enumerate(pairing.texts_in(own.text), len(sequences))
            sequences += [pairing.Sequence(scores, sample, row, columns) for sample, (row, columns) in texts]
        found = [pairing.pairs_in(sequence, self._pool) for sequence in sequences]
        if any(not pairs or any(pair.is_altered or not self._is_recent(pair) for pair in pairs) for pairs in found):
            self._read(of_others=True)
            found = [pairing.pairs_in(sequence, self._pool) for sequence in sequences]
        pairs = [pair for pairs in found for pair in pairs]
        for pair in pairs:
            pair.rollout.session.used_at = self._step
            self._engines.learn_policy(owners[id(pair.sequence.scores)].modules)
        return pairs, sum(int((sequence.is_trained & ~sequence.is_paired).sum()) for sequence in sequences)

    def _is_recent(self, pair: Pair) -> bool:
        return pair.rollout.session.sampled_at == self._step

    def _record(self, pairs: Sequence[Pair], standings: Mapping[Session, Standing]) -> None:
        """What others sampled arrives at no fixed moment, so it is recorded as it is used."""

        def add(name: str, values: Any) -> None:
            self.recording.add_values("rollout", name, np.asarray(values), per_rank=True)

        heard = [own for own in self._unrecorded if own.is_handed or own.has_chances]
        batches = [[rollout.draws for rollout in session.rollouts] for session in heard]
        for session in heard:
            session.is_recorded = True
        batches.append([pair.rollout.draws[: pair.length] for pair in pairs if not pair.rollout.session.is_recorded])
        for name, values in (*(column for batch in batches for column in _columns_of(batch)), *self._scores):
            add(name, values)
        if steps := sorted({standing.step for standing in standings.values() if standing.step is not None}):
            add("weights_step", np.array(steps, np.int32))
        self._unrecorded, self._scores = [], []

    def _judge(
        self, passes: Sequence[Pass], pairs: Sequence[Pair], standings: Mapping[Session, Standing], unpaired: int
    ) -> None:
        rounding, called = self._rounding, [module for own in passes for module in own.modules]
        if not self._paired_updates:
            self.recording.adapter.unseen.pop("rollout", None)
            self._has_experts = routing.has_experts(called)
            rounding.spacing = lines.spacing_of(
                item for module in called for item in module.parameters() if item.ndim > 1
            )
        self._paired_updates += 1
        rounding.is_current = False
        for own in passes:
            rounding.spacing = max(rounding.spacing, own.spacing, own.sensitivity.spacing if own.sensitivity else 0)
            if own.sensitivity and own.squares and (squares := own.sensitivity.squares(own.vocabulary)):
                rounding.sensitivity, rounding.is_current = math.sqrt(squares / own.squares), True
        account = Account(pairs, standings, rounding, self._step + 1)
        evidence = account.evidence(bool(self._has_experts))
        lags = [standing.lag for standing in standings.values() if standing.lag is not None]
        evidence |= {
            "is_reinforced": self._is_declared or (account.shift is not None and spans.has_advantages(pairs)),
            "is_trained": any(pair.table["weight"].any() for pair in pairs),
            "is_measured": rounding.sensitivity is not None,
            "has_scores": self._has_scores,
            "is_inferred": any(not session.is_handed and not session.has_chances for session in standings),
            "causes": [*account.causes, *filter(None, [self._likelihood.add(pairs)])],
            "lag": max(lags, default=None),
            "age": max(self._step - session.sampled_at for session in standings),
            "unpaired": unpaired,
            "unjudged": next((own.found.unjudged[:1] for own in standings.values() if own.found), []),
        }
        self.recording.add_evidence("rollouts", evidence)


def _columns_of(batch: Sequence[np.ndarray]) -> Iterator[tuple[str, Any]]:
    """The completions end to end. A log-probability that is unknown is 0."""
    if any(map(len, batch)):
        draws = np.concatenate(batch)
        yield "tokens", draws["token"]
        yield "lengths", list(map(len, batch))
        yield "logprobs", np.where(np.isnan(draws["drawn"]), 0, draws["drawn"])


def _generators() -> list[Any]:
    """They move on in a forward pass that has dropout."""
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.get_rng_state().numpy(), [generator.get_offset() for generator in on_gpus]]
