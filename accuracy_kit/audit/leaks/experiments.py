"""The four ways in which a token's output may depend on what it must not."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from accuracy_kit.audit.leaks import claims
from accuracy_kit.audit.leaks.inputs import Reading
from accuracy_kit.audit.leaks.probe import Leak, Probe
from accuracy_kit.audit.results import Fault, Outcome, judged
from accuracy_kit.audit.tape.entries import Operation
from accuracy_kit.reports.layout import count, share

_MOST_ROUNDS, _ALL_CUTS_UP_TO, _MOST_BINS = 12, 64, 32
_REARRANGING = (
    "index",
    "index_select",
    "index_add",
    "index_add_",
    "scatter_add",
    "scatter_add_",
    "gather",
    "flip",
    "roll",
    "_sparse_addmm",
)
Trial = tuple[torch.Tensor, torch.Tensor]
"""The tokens that are changed, and the outputs that must stay."""


def _first_leak(probe: Probe, trials: Iterator[Trial]) -> Leak | None:
    probe.require_effect()
    return next(filter(None, (probe.leak(changed, guarded) for changed, guarded in trials)), None)


def _fault(code: str, probe: Probe, leak: Leak, change: str, ground: str) -> Fault:
    place = (
        f"position {leak.position} of sample {leak.sample}" if probe.reading.is_by_token else f"sample {leak.sample}"
    )
    first = f"{leak.call.name} is the first to leak" if leak.call else "It leaks outside the model's modules"
    told = f"changing {change} moves the output for {place} by {share(leak.move)}, although {ground}. {first}"
    return Fault(code, told, leak.call.name if leak.call else None)


def _outputs_at(probe: Probe, tokens: torch.Tensor, outside: Any = False) -> torch.Tensor:
    """Something that is known for each token, for each output."""
    reading = probe.reading
    padded = torch.cat([tokens, torch.full((len(tokens), reading.output_layout.positions), outside)], 1)
    return padded[:, reading.first : reading.first + reading.output_layout.positions]


def _halves(numbers: torch.Tensor) -> Iterator[torch.Tensor]:
    """Sets such that each number is in one that lacks any other, unless there are more than 8."""
    bits = range(int(numbers.max()).bit_length())
    for bit in dict.fromkeys([*bits[:2], *bits[-1:]]):
        yield from ((numbers >= 0) & ((numbers >> bit & 1) == side) for side in (0, 1))


def samples(probes: Sequence[Probe]) -> Outcome | None:
    """It takes a leak under every reading of the axes."""
    if any(probe.reading.layout.samples == 1 for probe in probes):
        return None
    leaks: list[Leak] = []
    for probe in probes:
        own, outputs = probe.reading.layout, probe.reading.output_layout
        sets = _halves(torch.arange(own.samples)[:, None])
        trials = ((chosen.expand(own[:2]), ~chosen.expand(outputs[:2])) for chosen in sets)
        if not (leak := _first_leak(probe, trials)):
            told = "the model mixes its input's rows, which is right only if the samples are its columns"
            return judged("samples", count(own.samples, "sample"), probe.sensitivity, [], [told] * len(leaks))
        leaks.append(leak)
    probe, leak = probes[0], leaks[0]
    size = probe.reading.layout.samples
    if not probe.reading.match and _follows_a_table(probe.reading, leak):
        mixer = leak.call.name if leak.call else "the script"
        note = f"{mixer} mixes the rows of a batch by a given pattern, as on a graph, which is taken as meant"
        return Outcome("samples", "inapplicable", "the rows of a batch are no independent samples", notes=[note])
    fault = _fault("sample-leak", probe, leak, "other samples", "nothing but batch norm should join them")
    return judged("samples", count(size, "sample"), probe.sensitivity, [fault], [])


def _follows_a_table(reading: Reading, leak: Leak) -> bool:
    """Rows that are nodes go by any indices or adjacency. Other samples may only be shuffled, as for mixup."""
    size, are_nodes = reading.layout.samples, len(reading.input.value.shape) == 2
    for entry in leak.region:
        name = entry.name if isinstance(entry, Operation) else ""
        for table in (use.value.data for use in entry.uses if use.value.data is not None and use.value.leaf is None):
            if table.shape[-2:] == (size, size) and are_nodes:
                return True
            is_order = table.shape == (size,) and len(table.unique()) == size and table.max() == size - 1
            if name in _REARRANGING and not table.is_floating_point() and (are_nodes or is_order):
                return True
    return False


def future(probe: Probe) -> Outcome | None:
    reading, ground = probe.reading, claims.is_causal(probe.reading)
    is_unshifted = bool(reading.match and not reading.match.offset and reading.match.labels.is_exact)
    if not reading.is_by_token or reading.is_foreign or not (ground or is_unshifted):
        return None
    positions, labelled = torch.arange(reading.layout.positions), claims.labelled(reading)
    own = torch.arange(labelled.shape[1]) + reading.first
    cuts = list(_cuts(labelled & (own < len(positions) - 1), own + 1))
    if not cuts:
        return None
    trials = ((positions >= cut[:, None], labelled & (own < cut[:, None])) for cut in cuts)
    leak = _first_leak(probe, trials)
    tried = f"{count(len(torch.cat(cuts).unique()), 'place')} to cut {count(len(positions), 'token')}"
    if is_unshifted and (leak or not _reads_back(probe)):  # an encoder may be asked to give its input back
        if not ground:
            return None
    elif is_unshifted:
        told = "each output is scored against the very token that it has just read. Shift the labels by one"
        return judged("future", tried, probe.sensitivity, [Fault("future-leak", told)], [])
    faults = [_fault("future-leak", probe, leak, "later tokens", ground or "")] if leak else _skipping(probe)
    notes = ["the statistics of batch norm take in later tokens, which is taken as meant"] * probe.has_batch_norm
    return judged("future", tried, probe.sensitivity, faults, notes)


def _cuts(eligible: torch.Tensor, nexts: torch.Tensor) -> Iterator[torch.Tensor]:
    """For each round, the first position that each sample has changed. That is the label of one of its outputs."""
    order = torch.randperm(len(nexts), generator=torch.Generator().manual_seed(0))
    choices = [nexts[order][row[order]].tolist() for row in eligible]
    rounds = math.ceil(len(nexts) / len(eligible)) + 1
    for turn in range((rounds if len(nexts) <= _ALL_CUTS_UP_TO else min(rounds, _MOST_ROUNDS)) * bool(eligible.any())):
        place = turn * len(eligible)
        yield torch.tensor([own[(place + sample) % len(own)] if own else 0 for sample, own in enumerate(choices)])


def _first_moved(probe: Probe) -> tuple[int, torch.Tensor]:
    """A position in the middle of the outputs, and the columns that its token moves."""
    reading = probe.reading
    position = min(reading.first + reading.output_layout.positions // 2, reading.layout.positions - 2)
    changed = (torch.arange(reading.layout.positions) == position).expand(reading.layout[:2])
    return position, (probe.moves(changed) > probe.sensitivity).any(0).nonzero().flatten()


def _is_aligned(probe: Probe) -> bool:
    """Whether each output belongs to one of the input's positions. A decoder's reads all of its source."""
    reading = probe.reading
    if not reading.is_by_token or not reading.is_foreign:
        return reading.is_by_token
    return 0 <= reading.layout.positions - reading.output_layout.positions <= 2 and 0 not in _first_moved(probe)[1]


def _reads_back(probe: Probe) -> bool:
    return len(_first_moved(probe)[1]) > 1


def _skipping(probe: Probe) -> list[Fault]:
    match = probe.reading.match
    if not match or not match.labels.is_exact or match.offset < 2:
        return []
    position, columns = _first_moved(probe)
    if not len(columns) or int(columns[0]) + match.offset - position != 2:
        return []
    told = "each output is scored against the token after the next, so the labels are shifted twice. Shift them once"
    return [Fault("labels-shifted", told)]


def padding(probe: Probe) -> Outcome | None:
    reading, claim = probe.reading, claims.padding(probe.reading)
    if claim is None:
        return None
    pads, ground = claim
    if not probe.has("_softmax", "attention", "rnn", "lstm", "gru", "sigmoid") and _are_zero(probe, pads):
        return None
    guarded = torch.ones(reading.output_layout[:2], dtype=torch.bool)
    guarded = ~_outputs_at(probe, pads, True) if _is_aligned(probe) else guarded
    leak = _first_leak(probe, iter([(pads, guarded)]))
    if leak and reading.input.ids is None and any(getattr(entry, "name", "") == "convolution" for entry in leak.region):
        return Outcome("padding", "inapplicable", "a convolution reads the silence that pads the signal, as it may")
    faults = [_fault("padding-leak", probe, leak, "the padding", f"it is padding by {ground}")] if leak else []
    return judged("padding", f"{count(int(pads.sum()), 'padded position')}, by {ground}", probe.sensitivity, faults, [])


def _are_zero(probe: Probe, pads: torch.Tensor) -> bool:
    """A sum over tokens needs no mask if the padding's row is zero."""
    entry = probe.reading.input.entry
    table = entry.uses[0].value.data if entry else None
    ids = probe.reading.ids
    return (
        table is not None
        and ids is not None
        and table.ndim == 2
        and not table[ids[pads].unique().to(table.device) % len(table)].any()
    )


def documents(probe: Probe) -> Outcome | None:
    reading, pads = probe.reading, claims.padding(probe.reading)
    claim = claims.documents(reading, pads and pads[0])
    if claim is None or not _is_aligned(probe):
        return None
    numbers, ground = claim
    outputs = _outputs_at(probe, numbers, -1)
    leak = _first_leak(probe, ((chosen, (outputs >= 0) & ~_outputs_at(probe, chosen)) for chosen in _halves(numbers)))
    faults = [_fault("document-leak", probe, leak, "another document", f"{ground} keeps them apart")] if leak else []
    return judged(
        "documents",
        f"{count(int((numbers.max(1).values + 1).sum()), 'document')}, by {ground}",
        probe.sensitivity,
        faults,
        [],
    )


def picture(probe: Probe, name: str) -> dict[str, Any]:
    """Of the sample that has most to hide."""
    reading, pads = probe.reading, claims.padding(probe.reading)
    positions, numbers = torch.arange(reading.layout.positions), claims.documents(reading, pads and pads[0])
    rules: dict[str, Callable[[int], torch.Tensor]] = {"future": lambda _: positions > positions[:, None]}
    if pads:
        rules["padding"] = lambda sample: pads[0][sample] & ~pads[0][sample, :, None]
    if numbers:
        rules["documents"] = lambda sample: (
            (numbers[0][sample] != numbers[0][sample, :, None]) & (numbers[0][sample, :, None] >= 0)
        )
    sample = max(range(reading.layout.samples), key=lambda sample: int(rules[name](sample).sum()))
    forbidden = rules[name](sample)
    if name == "future":
        forbidden &= _at_tokens(probe, claims.labelled(reading)[sample])[:, None]
    bins = positions.tensor_split(min(_MOST_BINS, len(positions)))
    columns = []
    for part in bins:
        changed = torch.zeros(reading.layout[:2], dtype=torch.bool)
        changed[sample, part] = True
        columns.append(_at_tokens(probe, probe.moves(changed)[sample]))
    return {
        "starts": [int(part[0]) for part in bins],
        "length": len(positions),
        "moves": [[float(column[part].max()) for column in columns] for part in bins],
        "forbidden": [[bool(forbidden[row][:, column].all()) for column in bins] for row in bins],
    }


def _at_tokens(probe: Probe, outputs: torch.Tensor) -> torch.Tensor:
    first, positions = probe.reading.first, probe.reading.layout.positions
    return torch.nn.functional.pad(outputs, (first, positions - first - len(outputs)))
