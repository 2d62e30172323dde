"""Does a token's output depend on a later token, another document, the padding or another sample?"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from accuracy_kit.audit import ranks
from accuracy_kit.audit.gradients import Gradients
from accuracy_kit.audit.gradients.reference import Reference
from accuracy_kit.audit.leaks import experiments, inputs
from accuracy_kit.audit.leaks.inputs import Input, Reading
from accuracy_kit.audit.leaks.labels import Labels, labels_in, matches
from accuracy_kit.audit.leaks.probe import Probe
from accuracy_kit.audit.results import Outcome
from accuracy_kit.audit.tape.entries import Entry, Value, items_in
from accuracy_kit.audit.tape.replay import Replay, UnableError, needed_for
from accuracy_kit.audit.tape.tape import Tape

_NOT_CLAIMED = {
    "samples": "no input has several samples with outputs of their own",
    "future": "no labels are the next tokens, and no mask is causal",
    "documents": "no positions, lengths or mask show packed documents",
    "padding": "no mask or length shows a padded position",
}
_MOST_PASSES, _MOST_INPUTS, _MOST_LEADERS = 8, 4, 4


class Leaks:
    names = tuple(_NOT_CLAIMED)

    def __init__(self, tape: Tape, gradients: Gradients, draws: bool) -> None:
        self._tape, self._gradients, self._draws = tape, gradients, draws
        self._found: dict[str, Outcome] = {}

    def outcomes(self) -> list[Outcome]:
        passes, obstacle = list[list[Entry]](), None
        try:
            passes = list(self._passes())
        except UnableError as error:
            obstacle = error
        first = passes[0] if passes else []
        elsewhere = self._from_other_stages(first)
        if any(ranks.gathered(bool(ranks.exchanges_in(first)))):
            if not ranks.agree_on(None if obstacle else first):
                raise obstacle or UnableError("the ranks cannot all replay the same collectives")
            self._in_turns(first, elsewhere)
        elif obstacle:
            raise obstacle
        else:
            for entries in passes:
                if not ranks.exchanges_in(entries):
                    self._examine(entries, elsewhere if entries is first else ([], []), None)
        return [self._found.get(name) or Outcome(name, "inapplicable", reason) for name, reason in _NOT_CLAIMED.items()]

    def _passes(self) -> Iterator[list[Entry]]:
        """A later micro-batch may be the first to have padding."""
        gradients = self._gradients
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
        everyone.sort(key=lambda told: told is not everyone[ranks.own()])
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
        wanted = {name for name in self.names if name not in self._found}
        all_readings = list(_readings(entries, *elsewhere))[:_MOST_INPUTS] if wanted else []
        matched = [own[0] for own in all_readings if own[0].match and own[0].match.offset]
        for readings in all_readings:
            probes = [Probe(reading, entries, self._gradients.functions.quantizes, announce) for reading in readings]
            # An encoder's tokens may be the labels too, and its decoder's come first.
            is_aligned = not matched or readings[0] in matched or not _feeds(readings[0], matched)
            call = readings[0].input.call
            others = [item.shape for item in items_in(call.lineage()[0].arguments if call else (), torch.Tensor)][1:]
            runs: dict[str, Callable[[], Outcome | None]] = {
                "samples": partial(experiments.samples, probes, others),
                "future": partial(experiments.future, probes[0]) if is_aligned else lambda: None,
                "documents": partial(experiments.documents, probes[0], is_aligned),
                "padding": partial(experiments.padding, probes[0], is_aligned),
            }
            for name, run in runs.items():
                known = self._found.get(name)
                if name in wanted and not (known and known.faults) and (outcome := run()):
                    if self._draws and name != "samples" and readings[0].is_by_token and is_aligned:
                        outcome.picture = experiments.picture(probes[0], name)
                    if not known or outcome.faults or known.result == "inapplicable":
                        self._found[name] = outcome


def _feeds(reading: Reading, others: list[Reading]) -> bool:
    return any(
        reading.output is other.output or reading.output.shape[-1:] == other.output.shape[-1:] for other in others
    )


def _readings(entries: list[Entry], tokens: list[torch.Tensor], labels: list[Labels]) -> Iterator[list[Reading]]:
    given = [_as_tokens(item, tokens, labels) for item in inputs.inputs_of(entries)]
    from_data: set[Value] = inputs.downstream([item.value for item in given], entries)
    labels = [*labels_in(entries, from_data), *labels]
    return filter(None, (inputs.readings_of(item, entries, labels, from_data) for item in given))


def _as_tokens(given: Input, tokens: list[torch.Tensor], labels: list[Labels]) -> Input:
    for ids in tokens if given.ids is None and given.value.leaf is not None else ():
        if any(match.offset for item in labels for match in matches(item, ids)):
            return inputs.with_tokens(given, ids) or given
    return given
