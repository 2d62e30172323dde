"""Hold each weight's real gradient against the slope of the loss, and find where the two part."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from accuracy_kit.audit.gradients import across
from accuracy_kit.audit.gradients.errors import Errors, and_others, difference
from accuracy_kit.audit.gradients.functions import Functions
from accuracy_kit.audit.gradients.passes import Passes, Received
from accuracy_kit.audit.gradients.reference import Reference, Slope
from accuracy_kit.audit.precision import rounding_of
from accuracy_kit.audit.results import Fault, Outcome, judged
from accuracy_kit.audit.sites import ModuleCall
from accuracy_kit.audit.tape import ranks
from accuracy_kit.audit.tape.entries import Entry, Mark, Value
from accuracy_kit.audit.tape.replay import roundings_in, wider_than
from accuracy_kit.audit.tape.tape import Tape
from accuracy_kit.errors import UnableError, listed
from accuracy_kit.reports.layout import count

_NOT_FINITE = "the step's gradients are not finite, as when a loss scale overflows. Choose another step with --step"


class Weights:
    def __init__(self, tape: Tape, passes: Passes, received: Received, functions: Functions) -> None:
        self._tape, self._passes, self._received, self._functions = tape, passes, received, functions
        self._faults: dict[str, Fault] = {}
        self._judged: set[str] = set()
        self._sensitivity = 0.0
        self._obstacle: str | None = None

    def outcomes(self, stale: list[Fault]) -> tuple[Outcome, Outcome, list[Fault]]:
        """Those on this rank and across ranks, and the faults that are recomputation's."""
        passes, references = self._passes, self._references()
        hooked = passes.names_of(passes.altered.values())
        beyond = passes.names_of(weight for reference in references for weight in reference.beyond)
        fused = passes.names_of(
            leaf for leaf in passes.leaves.values() if getattr(leaf, "grad_added_to_main_grad", False)
        )
        shares = []
        for reference in references:
            narrow = reference.slope(None)
            names = (narrow.weights.keys() | reference.backward.delivered.keys()) - hooked - beyond - fused
            floor = max(rounding_of(roundings_in(reference.entries)) / 2, 1e-4)
            is_clear = not Errors(reference.backward.delivered, narrow.weights, narrow.weights, names, floor).wrong
            wide = narrow if is_clear and ranks.count() == 1 else reference.slope(wider_than(reference.entries))
            if not reference.is_coupled:
                self._judge(reference, narrow, narrow if is_clear else wide, names, floor)
            shares.append(across.Share(reference, narrow, wide, floor))
        notes = [
            f"a hook changes the gradient of {listed(sorted(names))}, which is taken as meant"
            for names in (hooked, passes.changed_on_arrival - hooked)
            if names
        ]
        if unjudged := sorted(beyond | (fused if ranks.count() == 1 else set())):
            self._obstacle = (
                f"the gradient of {listed(unjudged, 3)} takes a way that cannot be replayed, such as "
                "a result of an earlier step, another thread or a transform of torch.func"
            )
        together = across.outcome(
            shares, self._received, hooked | beyond | passes.changed_on_arrival, bool(self._faults)
        )
        faults = [*stale, *(fault for code, fault in self._faults.items() if code == "gradient-wrong" and not stale)]
        recomputed = [fault for code, fault in self._faults.items() if code == "recompute-differs"]
        return self._outcome(references, faults, notes), together, recomputed

    def _references(self) -> list[Reference]:
        """If ranks replay collectives, none may begin unless all do."""
        references, obstacle = [], None
        try:
            self._passes.require_any()
            references = [Reference(self._tape, self._passes, self._functions, item) for item in self._passes.all]
        except UnableError as error:
            obstacle = error
        agreed = ranks.agree_on(None if obstacle else [entry for item in references for entry in item.entries])
        if obstacle or not agreed:
            raise obstacle or UnableError("the ranks cannot all replay the same collectives")
        return references

    def _outcome(self, references: list[Reference], faults: list[Fault], notes: list[str]) -> Outcome:
        if not faults and self._obstacle:
            return Outcome("gradients", "unable", self._obstacle, notes=notes)
        if not faults and not self._judged:
            reason = "no backward pass of the step gives a weight its gradient"
            if any(reference.is_coupled for reference in references):
                reason = "the ranks compute one loss together, so only the gradients across ranks have a slope"
            return Outcome("gradients", "inapplicable", reason, notes=notes)
        tried = (
            f"{count(len(self._judged), 'weight')}, in {len(references)} backward pass{'es' * (len(references) > 1)}"
        )
        return judged("gradients", tried, self._sensitivity, faults, notes)

    def _judge(self, reference: Reference, narrow: Slope, wide: Slope, names: Collection[str], floor: float) -> None:
        backward = reference.backward
        if not all(np.isfinite(sketch).all() for sketch in narrow.weights.values()):
            self._obstacle = _NOT_FINITE
            return
        errors = Errors(backward.delivered, narrow.weights, wide.weights, names, floor)
        self._judged.update(names)
        self._sensitivity = max(self._sensitivity, errors.sensitivity)
        if not errors.wrong:
            return
        if not _repeats(backward.results, narrow.results, floor):
            self._obstacle = "a replay of the step's operators gives another loss, so something changes tensors unseen"
            return
        marks = Errors(backward.marks, narrow.marks, wide.marks, backward.marks.keys() & wide.marks.keys(), floor)
        name, region = self._parting(reference, errors.wrong, marks)
        call = _around(region)
        told = f"the gradient of {name} {difference(backward.delivered.get(name), wide.weights.get(name))}"
        told += and_others(len(errors.wrong) - 1)
        place = f"in {call.name}" if call else "outside the model"
        is_recomputed = any(entry.is_recomputed for entry in region)
        if is_recomputed and name not in backward.delivered:
            fault = Fault("gradient-wrong", f"{told}. A reentrant checkpoint passes none on unless an input needs one")
            call = None
        elif is_recomputed:
            fault = Fault(
                "recompute-differs", f"{told}. It goes wrong {place}, which is recomputed in the backward pass"
            )
        else:
            fault = Fault("gradient-wrong", f"{told}. It goes wrong {place}")
        fault.module = call.name if call else name.rpartition(".")[0] if is_recomputed else None
        self._faults.setdefault(fault.code, fault)

    def _parting(self, reference: Reference, wrong: Collection[str], marks: Errors[Mark]) -> tuple[str, list[Entry]]:
        """The last wrong weight, and the entries between the last wrong gradient and the right ones after it."""
        leaves = {
            use.value: use.value.leaf for entry in reference.entries for use in entry.uses if use.value.leaf is not None
        }
        names: Mapping[Value, set[str]] = {
            value: self._passes.names_of([leaf]) & set(wrong) for value, leaf in leaves.items()
        }
        uses = [use.value for entry in reference.entries for use in entry.uses if names.get(use.value)]
        # A gradient is complete once the backward pass has gone by its tensor's first use.
        first_uses: dict[Value, int] = {}
        for index, entry in enumerate(reference.entries):
            for use in entry.uses:
                if names.get(use.value) or entry in marks.wrong:
                    first_uses.setdefault(use.value, index)
        if not first_uses:
            return min(wrong), []
        reached, region = {max(first_uses, key=first_uses.__getitem__)}, []
        right = {mark.uses[0].value for mark in marks.right}
        for entry in reference.entries:
            if not isinstance(entry, Mark) and any(use.value in reached and not use.is_cut for use in entry.uses):
                region.append(entry)
                reached.update(value for value in entry.outputs if value and value not in right)
        return min(names[uses[-1]]) if uses else min(wrong), region


def _around(region: list[Entry]) -> ModuleCall | None:
    """The innermost module call that holds them all."""
    lineages = [entry.call.lineage() if entry.call else [] for entry in region]
    shared = [calls[0] for calls in zip(*lineages, strict=False) if all(call is calls[0] for call in calls)]
    return shared[-1] if shared else None


def _repeats(real: list[Any], replayed: list[Any], floor: float) -> bool:
    """Megatron empties a stage's output before the backward pass, so only losses are compared."""
    pairs = [pair for pair in zip(real, replayed, strict=False) if np.count_nonzero(pair[1]) <= 1]
    return all(
        np.linalg.norm(ours - theirs) <= max(8 * floor, 1e-3) * np.linalg.norm(ours) + 1e-6 for ours, theirs in pairs
    )
