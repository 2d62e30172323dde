"""Which of the input's tokens a loss has the model predict, found by their values."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from accuracy_kit.audit.tape.entries import Entry, FunctionCall, Operation, Value

_EXACT = ("nll_loss_forward", "nll_loss2d_forward", "gather")
"""Each row of their first argument is the prediction of one label."""
_WEIGHING = ("index", "mul", "binary_cross_entropy_with_logits")
"""They may take labels as indices, or as one-hot rows."""
_LEAST_AGREEMENT, _BY_CHANCE, _MOST_ANCESTORS = 0.9, 1e-4, 12


class Labels(NamedTuple):
    values: torch.Tensor
    """Those that are ignored are negative."""
    entry: Entry | None
    is_direct: bool
    """The loss takes them as they are, and not some of them."""

    @property
    def is_exact(self) -> bool:
        return self.is_direct and isinstance(self.entry, Operation) and self.entry.name in _EXACT


class Match(NamedTuple):
    """Column j of the labels holds the tokens at position j + `offset`."""

    labels: Labels
    offset: int
    labelled: torch.Tensor
    """Samples x columns."""
    is_transposed: bool
    """The tokens lie with their positions first."""
    order: str
    """That of the labels."""

    @property
    def merit(self) -> tuple[bool, bool, int, bool, bool]:
        """The next token's loss comes before that of a further head, and the whole before a chunk."""
        return self.offset > 0, self.offset == 1, int(self.labelled.sum()), self.labels.is_exact, self.labels.is_direct


def labels_in(entries: list[Entry], from_data: set[Value]) -> Iterator[Labels]:
    for entry in entries:
        if isinstance(entry, Operation) and entry.name == "mul" and entry.call and entry.call.outer:
            continue  # within a layer it applies a mask
        is_loss = isinstance(entry, Operation) and entry.name in (*_EXACT, *_WEIGHING)
        if (is_loss or isinstance(entry, FunctionCall)) and any(use.value in from_data for use in entry.uses):
            is_ignoring = isinstance(entry, Operation) and entry.name.startswith("nll_loss")
            ignored = entry.arguments[0][4] if is_ignoring else -1
            direct = [use.value for use in entry.uses if use.value.dtype == torch.int64 or use.value.parents]
            found = list(direct)
            for value in found:
                found += [parent for parent in value.parents if parent not in found][: _MOST_ANCESTORS - len(found)]
                if value.data is not None and value.dtype == torch.int64:
                    yield Labels(value.data.cpu().masked_fill(value.data.cpu() == ignored, -1), entry, value in direct)


def best_match(all_labels: Iterable[Labels], tokens: torch.Tensor, may_shift_unseen: bool = False) -> Match | None:
    """What a loss's labels were made from counts only where they themselves are a selection, or a chunk."""
    found: list[Match] = []
    settled: set[Entry | None] = set()
    for labels in all_labels:
        own = [] if labels.entry and labels.entry in settled else list(_matches(labels, tokens))
        found += [match for match in own if match.offset or labels.is_direct or may_shift_unseen]
        if any(match.labelled.numel() >= tokens.numel() - 3 * len(match.labelled) for match in own):
            settled.add(labels.entry)
    return max(found, key=lambda match: match.merit, default=None)


def _matches(labels: Labels, tokens: torch.Tensor) -> Iterator[Match]:
    for is_transposed, ids in ((False, tokens), (True, tokens.T)):
        samples, positions = ids.shape
        columns, rest = divmod(labels.values.numel(), samples)
        if rest or not 2 <= columns <= positions + 1:
            continue
        flat = labels.values.flatten()
        orders = {"samples first": flat.view(samples, columns), "positions first": flat.view(columns, samples).T}
        for order, values in orders.items():
            for offset in dict.fromkeys([1, max(positions - columns, 0), max(positions - columns + 1, 0), 0, 2]):
                if _agree(values[:, : max(positions - offset, 0)], ids[:, offset : offset + columns]):
                    yield Match(labels, offset, values >= 0, is_transposed, order)
                    break


def _agree(labels: torch.Tensor, ids: torch.Tensor) -> bool:
    """Not quite all need to, since a document's last label may be another's first token, or the end token."""
    labels, ids = labels[labels >= 0], ids[labels >= 0]
    same = int((labels == ids).sum())
    if not same or same < _LEAST_AGREEMENT * len(labels):
        return False
    shares = ids.unique(return_counts=True)[1] / len(ids)
    return float((shares**2).sum()) ** same < _BY_CHANCE
