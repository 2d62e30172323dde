"""Find the terms of a loss in its graph: the nodes at which each token's weight arrives as a gradient.

No saved tensor is read, since unpacking one could repeat a checkpointed forward pass.
"""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

_FUSED = re.compile(r"cross_?entropy|log_?prob|xent", re.IGNORECASE)
_OF_THE_MODEL = re.compile(r"(Mm|Addmm|Bmm|Linear|Convolution|Embedding|CompiledFunction)Backward\d?")
_MOST_NODES = 512


class Term(NamedTuple):
    node: Any
    classes: int | None = None
    """The dimension over which the gradient adds up to a token's weight, where it arrives at log-probabilities."""
    is_by_sequence: bool = False
    """Whether the script takes a mean within each sequence, and so asks for weights per sample."""
    output: int = 0


def terms_of(roots: Sequence[torch.Tensor]) -> Iterator[Term]:
    """Every form of torch's cross-entropy has a log-softmax, and so has one that is written with `gather`."""
    pending: deque[tuple[Any, bool, bool]]
    pending = deque((root.grad_fn, False, False) for root in roots if root.grad_fn is not None)
    seen = {node for node, _, _ in pending}
    while pending:
        node, is_divided_apart, is_by_sequence = pending.popleft()
        kind = type(node).__name__
        if kind == "LogSoftmaxBackward0":
            yield Term(node, _signed(node._saved_dim), is_by_sequence)
        elif kind == "LogsumexpBackward0" or (_is_custom(node) and _FUSED.search(kind)):
            yield Term(node, None, is_by_sequence)
        elif not _OF_THE_MODEL.fullmatch(kind) and len(seen) < _MOST_NODES:
            is_divided_apart |= kind == "DivBackward0" and _has_dimensions(node)
            is_by_sequence |= kind == "SumBackward1" and is_divided_apart
            is_by_sequence |= kind == "MeanBackward1" and _has_dimensions(node)
            for source, _ in node.next_functions:
                if source is not None and source not in seen:
                    seen.add(source)
                    pending.append((source, is_divided_apart, is_by_sequence))


def is_reduced_within(term: Term) -> bool:
    """A fused function, such as Liger's, may return one number for all of its tokens."""
    return _is_custom(term.node) and not term.node._input_metadata[term.output].shape


def _is_custom(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def _has_dimensions(node: Any) -> bool:
    return bool(node._input_metadata[0].shape)


def _signed(dim: int) -> int:
    """torch gives a negative dimension as an unsigned number."""
    return dim - (1 << 64) if dim >> 63 > 0 else dim
