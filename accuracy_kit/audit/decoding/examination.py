"""Judge one model. It is right if any sensible way of driving it agrees with its full pass."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import nn

from accuracy_kit.audit.decoding import rounding
from accuracy_kit.audit.decoding.blame import bypassing
from accuracy_kit.audit.decoding.driver import CallError, Driver, NoOutputsError, Text
from accuracy_kit.audit.decoding.state import State
from accuracy_kit.audit.decoding.subjects import ROWS, Subject, sample_of
from accuracy_kit.audit.decoding.trials import Gap, Trial, Trials, chunks, left_pads, single_tokens
from accuracy_kit.audit.decoding.ways import Start, Way, forms_of, starts_of
from accuracy_kit.audit.results import Fault, Outcome, judged
from accuracy_kit.errors import UnableError, listed

NAME, CODE = "decoding", "decode-differs"
_FEWEST_TOKENS = 4
_FORMATS = {torch.float64: "FP64", torch.float32: "FP32", None: "its own precision"}


class InapplicableError(Exception):
    pass


class _RoutedError(Exception):
    """A difference arises where tokens are routed to experts. Its argument names all modules that do so."""


class _Search(NamedTuple):
    agreeing: Way | None
    gaps: dict[Way, Gap]
    error: CallError | None


def examine(subject: Subject, names: dict[nn.Module, str]) -> Outcome:
    config = getattr(subject.module, "config", None)
    if subject.interface.is_megatrons and (config.sequence_parallel or config.context_parallel_size > 1):  # type: ignore[union-attr]
        raise InapplicableError(f"{subject.name} splits each sequence over the ranks, which one token cannot be")
    state = State(subject.callee)
    driver = Driver(subject, sample_of(subject), state)
    if driver.sample.tokens.shape[1] < _FEWEST_TOKENS:
        raise InapplicableError(f"the step's sequences have fewer than {_FEWEST_TOKENS} tokens")
    routers: list[str] = []
    try:
        while True:
            try:
                with bypassing(module for module, name in names.items() if name in routers):
                    return _Examination(driver, names, routers).outcome()
            except _RoutedError as routed:
                routers += routed.args[0]
    except CallError as error:
        if isinstance(error, NoOutputsError) or not subject.interface.names_a_cache:
            raise InapplicableError(f"no KV cache could be driven in {subject.name} ({error})") from None
        raise UnableError(f"{subject.name} offers a cache, and its full pass failed with {error}") from None
    finally:
        state.restore()


class _Examination:
    def __init__(self, driver: Driver, names: dict[nn.Module, str], routers: list[str]) -> None:
        self._subject, self._sample, self._interface = driver.subject, driver.sample, driver.subject.interface
        self._length, self._routers = driver.sample.tokens.shape[1], routers
        self._rounding = rounding.measure(driver, Text(driver.sample.tokens[:1], (0,)))
        self._trials = Trials(driver, self._rounding, names)
        self._tried: list[str] = []
        self._left_out: list[str] = []
        self._notes: list[str] = []

    def outcome(self) -> Outcome:
        ways = self._ways()
        if self._rounding.trouble:
            raise UnableError(self._rounding.trouble)
        self._check_order()
        faults = self._faults(ways)
        if self._routers:
            self._left_out.append(
                f"{listed(sorted(set(self._routers)))}, where routing depends on the other tokens, as with a capacity"
            )
        if self._sample.dropped:
            self._left_out.append(f"the input {listed(self._sample.dropped)}")
        tried = f"{self._subject.name} on up to {self._length} tokens: {', '.join(self._tried)}"
        tried += f". Left out: {'; '.join(self._left_out)}" if self._left_out else ""
        return judged(NAME, tried, self._rounding.tolerance, faults, self._notes)

    def _ways(self) -> list[Way]:
        """With each start that gives the model a cache."""
        interface, name = self._interface, self._subject.name
        all_forms, starts = forms_of(interface, self._sample), starts_of(self._subject)
        has_run, failure, late_failure = False, None, None
        for forms in all_forms:
            live: list[Start] = []
            for start in list(starts):
                way, is_filled = Way(start, forms), False
                if live and (start.pick != -1 or start.repeats) and start.make not in [own.make for own in live]:
                    continue
                try:
                    is_filled, has_run = self._trials.fills(way), True
                    # A model that is given all tokens again needs no cache to remember them.
                    remembers = self._trials.remembers(way) and (is_filled or not start.repeats)
                    if remembers or (is_filled and interface.names_a_cache):
                        live.append(start)
                    else:
                        starts.remove(start)
                except CallError as error:
                    failure, late_failure = failure or error, late_failure or (error if is_filled else None)
            if live:
                return [Way(start, own) for start in live for own in dict.fromkeys([forms, *all_forms])]
            if has_run and not late_failure and len(starts) < len(starts_of(self._subject)) and not interface.setups:
                break
        if interface.names_a_cache and (late_failure or not has_run or (failure and not interface.cache and starts)):
            raise UnableError(f"{name} offers a cache, and decoding with it failed with {late_failure or failure}")
        if interface.cache:
            raise InapplicableError(
                f"{name} returns no cache, and its argument `{interface.cache}` takes none of a known kind"
            )
        raise InapplicableError(f"{name} keeps no KV cache")

    def _check_order(self) -> None:
        name = self._subject.name
        if gap := self._trials.gap(Trial((0,), (self._length // 2, self._length - 1)), None):
            self._first_module(gap, None)
            raise InapplicableError(f"the outputs of {name} depend on later tokens, which no cache can reproduce")
        if not self._trials.remembers(None):
            raise InapplicableError(f"the outputs of {name} do not depend on earlier tokens of the same row")

    def _search(self, trials: Sequence[Trial], ways: Iterable[Way]) -> _Search:
        found: dict[Way, Gap] = {}
        error = None
        for way in ways:
            try:
                gap = next(filter(None, (self._trials.gap(trial, way, confirms=False) for trial in trials)), None)
            except CallError as raised:
                error = error or raised
                continue
            if gap is None:
                return _Search(way, found, error)
            found[way] = gap
        return _Search(None, found, error)

    def _faults(self, ways: list[Way]) -> list[Fault]:
        length, windows, alone, together = self._length, self._sample.windows, (0,), (0,) * ROWS
        self._tried.append("token by token")
        first = self._search(list(single_tokens(length, windows, alone)), ways)
        if not first.agreeing:
            if not first.gaps:
                raise UnableError(f"decoding with the cache of {self._subject.name} failed with {first.error}")
            return self._fault("token by token", first.gaps)
        base = first.agreeing
        self._note_needs(base, first.gaps)
        ways = list(dict.fromkeys([base, *(way for way in ways if way not in first.gaps)]))
        faults = []
        cases = {"in a batch": list(single_tokens(length, [], together))}
        if not self._interface.is_megatrons:  # it masks nothing after the prefill
            cases["in chunks"] = chunks(length, alone)
        for case, trials in cases.items():
            search = self._search(trials, ways)
            if search.agreeing or base in search.gaps:
                self._tried.append(case)
                found = [] if search.agreeing else self._fault(case, {base: search.gaps[base]})
                if case == "in chunks":  # many a cache is meant for one token at a time, and `generate` gives no more
                    self._notes += [f"{fault.message}. That matters only to a chunked prefill" for fault in found]
                else:
                    faults += found
            else:
                self._left_out.append(f"decoding {case}, which it refuses ({search.error})")
        is_sound = "in a batch" in self._tried and not any("in a batch" in fault.message for fault in faults)
        return faults + (self._padding_faults(ways) if is_sound else [])

    def _note_needs(self, way: Way, failed: Iterable[Way]) -> None:
        given = way.forms.names(self._interface)
        lacking = (given - other.forms.names(self._interface) for other in failed if other.start == way.start)
        if needed := next(filter(None, lacking), None):
            self._notes.append(
                f"{self._subject.name} decodes as its full pass does only if it is given {listed(sorted(needed))}"
            )

    def _padding_faults(self, ways: list[Way]) -> list[Fault]:
        case, interface = "with left padding", self._interface
        trials = list(single_tokens(self._length, [], left_pads(self._length)))
        masked = [way for way in ways if way.forms.mask and way.forms.mask.axes != "square"]
        search = self._search(trials, masked)
        if search.agreeing:
            self._tried.append(case)
            return []
        # A way counts against the model only if it is right without padding. A mask of the new tokens alone may be so
        # by broadcasting.
        valid = {
            way: gap
            for way, gap in search.gaps.items()
            if way.forms.span == "seen" and self._search([gap.trial.unpadded()], [way]).agreeing
        }
        if interface.mask == "mask":  # it may be the loss's
            valid = {way: gap for way, gap in valid.items() if self._heeds_mask(gap.trial, way)}
        if not valid:
            refuses = self._sample.mask and search.error and all(way.forms.span != "seen" for way in search.gaps)
            why = f"which it refuses ({search.error})" if refuses else "for which it takes no mask of a known form"
            self._left_out.append(f"left padding, {why}")
            return []
        per_row = {(name, form) for name, form in interface.positions.items() if form == "rows"}
        if placed := {way: gap for way, gap in valid.items() if per_row & set(way.forms.positions)}:
            self._tried.append(case)
            return self._fault(case, placed)
        shifted = self._search([trial._replace(is_shifted=True) for trial in trials], valid)
        if shifted.agreeing or not shifted.gaps:
            self._left_out.append("left padding, since it has absolute positions and no argument for each row's")
            return []
        self._tried.append(case)
        return self._fault(case, shifted.gaps)

    def _heeds_mask(self, trial: Trial, way: Way) -> bool:
        with suppress(CallError):
            return self._trials.heeds_mask(trial, way)
        return False

    def _first_module(self, gap: Gap, way: Way | None) -> str:
        blame = self._trials.blame(gap, way)
        if set(blame.routers) - set(self._routers):
            raise _RoutedError(blame.routers)
        return blame.module or self._subject.name

    def _fault(self, case: str, gaps: dict[Way, Gap]) -> list[Fault]:
        """Of the way that is right for longest."""
        way = max(gaps, key=lambda own: (gaps[own].trial.ends[0], gaps[own].column))
        if not (gap := self._trials.gap(gaps[way].trial, way)):
            return []
        module, start = self._first_module(gap, way), gap.trial.start_of(gap.end)
        piece = f"{gap.end - start} token{'s' * (gap.end - start > 1)} after {start} cached" if start else "the prefill"
        size = "are not finite" if gap.size == float("inf") else f"are off by {gap.size:.2g} of their size"
        message = (
            f"decoding {case} differs from the full forward pass, first in {module}: in {piece}, the outputs for "
            f"position {gap.column - gap.trial.pads[gap.row]} {size} in {_FORMATS[self._rounding.widest]}, where "
            f"rounding explains {self._rounding.tolerance:.1g}"
        )
        return [Fault(CODE, message, module)]
