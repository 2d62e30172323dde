"""Does a token's output depend on a later token, another document, the padding or another sample?"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from accuracy_kit.audit.gradients import Gradients
from accuracy_kit.audit.gradients.reference import Reference
from accuracy_kit.audit.leaks import experiments, inputs
from accuracy_kit.audit.leaks.inputs import Input, Reading
from accuracy_kit.audit.leaks.labels import Labels, best_match, labels_in
from accuracy_kit.audit.leaks.probe import BlindError, Probe
from accuracy_kit.audit.results import Outcome
from accuracy_kit.audit.tape import ranks
from accuracy_kit.audit.tape.entries import Entry
from accuracy_kit.audit.tape.replay import Replay, needed_for
from accuracy_kit.audit.tape.tape import Tape
from accuracy_kit.errors import UnableError

_NOT_CLAIMED = {
    "samples": "no input has several samples with outputs of their own",
    "future": "no labels are the next tokens, and no mask is causal",
    "documents": "no positions, lengths or mask show packed documents",
    "padding": "no mask or length shows a padded position",
}
_TELLING = ("inapplicable", "unable", "passed", "failed")
"""Of the outcomes for several inputs, the last of these stands."""
_MOST_PASSES, _MOST_INPUTS, _MOST_LEADERS = 16, 4, 4


class Leaks:
    names = tuple(_NOT_CLAIMED)

    def __init__(self, tape: Tape, gradients: Gradients, draws: bool) -> None:
        self._tape, self._gradients, self._draws = tape, gradients, draws
        self._found: dict[str, Outcome] = {}
        self._tried: set[tuple[str, frozenset[int]]] = set()

    def outcomes(self) -> list[Outcome]:
        passes, obstacle = list[list[Entry]](), None
        try:
            passes = list(self._passes())
        except UnableError as error:
            obstacle = error
        first = passes[0] if passes else []
        elsewhere = self._from_other_stages([entry for entries in passes for entry in entries])
        if any(ranks.gathered(bool(ranks.exchanges_in(first)))):
            if not ranks.agree_on(None if obstacle else first):
                raise obstacle or UnableError("the ranks cannot all replay the same collectives")
            self._in_turns(first, elsewhere)
        elif obstacle:
            raise obstacle
        else:
            for entries in passes:
                if not ranks.exchanges_in(entries):
                    self._examine(entries, elsewhere, None)
        return [self._found.get(name) or Outcome(name, "inapplicable", reason) for name, reason in _NOT_CLAIMED.items()]

    def _passes(self) -> Iterator[list[Entry]]:
        """A later micro-batch may be the first to have padding."""
        gradients = self._gradients
        gradients.passes.require_any()
        for backward in gradients.passes.all[:_MOST_PASSES]:
            reference = Reference(self._tape, gradients.passes, gradients.functions, backward)
            if any(value.leaf is not None and not value.leaf.is_leaf for value in reference.roots):
                raise UnableError("the loss was computed before the recording began. Choose a later step with --step")
            yield needed_for(reference.roots, reference.entries)

    def _from_other_stages(self, entries: list[Entry]) -> tuple[list[torch.Tensor], list[Labels]]:
        """A pipeline's first stage has the tokens, and its last the labels."""
        if not any(ranks.gathered(self._tape.has_stages)):
            return [], []
        given = inputs.inputs_of(entries)
        labels = labels_in(entries, inputs.downstream([item.value for item in given], entries))
        everyone = ranks.gathered(
            ([item.ids for item in given if item.ids is not None], [item.values for item in labels])
        )
        return [ids for told in everyone for ids in told[0]], [
            Labels(values, None, False) for told in everyone for values in told[1]
        ]

    def _in_turns(self, entries: list[Entry], elsewhere: Any) -> None:
        """A sequence may be cut across ranks, so one changes its tokens at a time, and the others replay along."""
        everyone, obstacle = range(ranks.count()), None
        for leader in dict.fromkeys([*everyone[: _MOST_LEADERS - 1], everyone[-1]]):
            if leader != ranks.own():
                while order := ranks.told_by(leader):
                    Replay(entries, [], order[0]).run()
                continue
            try:
                self._examine(entries, elsewhere, partial(ranks.told_by, leader))
            except UnableError as error:
                obstacle = error
            finally:
                ranks.told_by(leader, None)
        if obstacle:
            raise obstacle

    def _examine(self, entries: list[Entry], elsewhere: Any, announce: Callable[[Any], None] | None) -> None:
        models = frozenset(id(entry.call.lineage()[0].module) for entry in entries if entry.call)
        wanted = {name for name in self.names if (name, models) not in self._tried}
        sizes: set[int] = set()
        for readings in _readings(entries, *elsewhere)[:_MOST_INPUTS] if wanted else ():
            is_secondary = readings[0].input.is_secondary
            if is_secondary:
                readings = [item for item in readings[:1] if item.layout.samples in sizes]
            probes = [Probe(reading, entries, self._gradients.functions, announce) for reading in readings]
            for name in self.names[: 1 if is_secondary else None] if probes else ():
                known = self._found.get(name)
                if name in wanted and not (known and known.faults) and (outcome := self._outcome(name, probes)):
                    self._tried.add((name, models))
                    if name == "samples" and not outcome.notes and readings[0].layout.order == "samples first":
                        sizes.add(readings[0].layout.samples)
                    self._found[name] = max(known or outcome, outcome, key=lambda own: _TELLING.index(own.result))

    def _outcome(self, name: str, probes: list[Probe]) -> Outcome | None:
        try:
            if name == "samples":
                return experiments.samples(probes)
            for probe in probes:
                if outcome := getattr(experiments, name)(probe):
                    if self._draws and probe.reading.is_by_token and not probe.reading.is_foreign:
                        outcome.picture = experiments.picture(probe, name)
                    return outcome
        except BlindError as error:
            return None if probes[0].reading.input.is_secondary else Outcome(name, "unable", str(error))
        return None


def _readings(entries: list[Entry], tokens: list[torch.Tensor], labels: list[Labels]) -> list[list[Reading]]:
    """For each input. Those that the labels come from are first."""
    given = [_as_tokens(item, tokens, labels) for item in inputs.inputs_of(entries)]
    from_data = inputs.downstream([item.value for item in given], entries)
    labels = [*labels_in(entries, from_data), *labels]
    found = {item: inputs.readings_of(item, entries, labels, from_data) for item in given}
    # A source may resemble its target. The decoder's tokens are those that are looked up last.
    shifted = [own for own in found.values() if own and own[0].match and own[0].match.offset]
    matched = list({own[0].match and (own[0].match.labels.entry or own[0].input): own for own in shifted}.values())
    others = [
        next(filter(None, (inputs.beside(item, first[0], entries) for first in matched)), own)
        for item, own in found.items()
        # What a model looks up by itself, such as a bias for each distance, is no data.
        if not any(own is first for first in matched) and (item.name or item.ids is None or item.call is None)
    ]
    return [own for own in (*matched, *others) if own]


def _as_tokens(given: Input, tokens: list[torch.Tensor], labels: list[Labels]) -> Input:
    for ids in tokens if given.ids is None and given.value.leaf is not None else ():
        if best_match(labels, ids):
            return inputs.with_tokens(given, ids) or given
    return given
