"""What the step's backward passes really delivered, and what the optimizer received, as sketches."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import unserializable_hook

from accuracy_kit import patching
from accuracy_kit.audit.gradients.errors import size
from accuracy_kit.audit.sites import ModuleCall
from accuracy_kit.audit.tape.copies import are_equal, copy_of, inner, is_readable, leaves_behind, quietly, sketch_of
from accuracy_kit.audit.tape.entries import Mark, Use, Value, items_in
from accuracy_kit.audit.tracer import Done, Observer, Tracer
from accuracy_kit.capture import dtensors, modules
from accuracy_kit.capture.adapters.base import Piece, parameters_of
from accuracy_kit.capture.recording import Recording
from accuracy_kit.errors import UnableError
from accuracy_kit_kernels.digest import Shard

Sketches = dict[str, np.ndarray]
"""By the names of weights."""
Boxes = dict[tuple[str, tuple[int, ...]], np.ndarray]
"""By name and offset. Ranks that have the same box hold replicas."""
_LEAST_CHANGE = 1e-5
"""On a GPU, two sketches of one tensor may differ in their last bits."""


@dataclass(eq=False)
class Pass:
    roots: list[Use]
    upstream: list[torch.Tensor | None]
    results: list[np.ndarray]
    """Sketches of the roots."""
    end: int
    """The length of the tape as it began."""
    accumulates: bool
    wanted: set[int]
    """The identities of the leaves that it was to give gradients to."""
    delivered: Sketches = field(default_factory=lambda: defaultdict(float))  # type: ignore[arg-type]
    marks: dict[Mark, np.ndarray] = field(default_factory=dict)
    after: Boxes = field(default_factory=dict)
    """The weights' gradients as it ended."""


class Received:
    """The gradients on entry to clipping, or else to the update."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.boxes: Boxes = {}
        self.initial_weights = boxes_of(recording, parameters_of(*recording.optimizers), "weight")

    def take(self, parameters: Sequence[torch.Tensor]) -> None:
        self.boxes = boxes_of(self._recording, parameters) | self.boxes


class Passes(Observer):
    def __init__(self, tracer: Tracer, recording: Recording) -> None:
        self._tracer, self.recording = tracer, recording
        self.all: list[Pass] = []
        self.leaves: dict[int, torch.Tensor] = {}
        self.altered: dict[int, torch.Tensor] = {}
        """The leaves whose gradients a hook changes on their way."""
        self.changed_on_arrival: set[str] = set()
        self.has_unknown_roots = False
        self._open: Pass | None = None
        self._cuts: dict[int, Callable[[torch.Tensor], Iterable[Piece]]] = {}
        self._marked: set[Value] = set()
        self._undo = ExitStack()

    def watching(self) -> ExitStack:
        self._register = torch.Tensor.register_hook
        self._undo.enter_context(patching.wrapped(torch.Tensor, "register_hook", self._register_hook))
        return self._undo

    def _hook(self, tensor: torch.Tensor, work: Callable[[torch.Tensor], None]) -> Any:
        def hook(gradient: torch.Tensor | None) -> None:
            if self._open and gradient is not None and is_readable(inner(gradient)):
                self._tracer.safely(work, gradient)

        return self._undo.enter_context(self._register(tensor, unserializable_hook(hook)))

    def on_leaf(self, leaf: torch.Tensor) -> None:
        if id(leaf) in self.leaves or (leaf._is_view() and not isinstance(leaf, torch.nn.Parameter)):
            return
        self.leaves[id(leaf)] = leaf
        latest: Sketches = {}

        def deliver(gradient: torch.Tensor) -> None:
            assert self._open
            latest.update(self.sketches_of(leaf, gradient))
            for name, sketch in latest.items():
                self._open.delivered[name] += sketch

        def compare(gradient: torch.Tensor) -> None:
            now = self.sketches_of(leaf, gradient)
            moved = (name for name in now if size(now[name] - latest[name]) > _LEAST_CHANGE * size(latest[name]))
            self.changed_on_arrival.update(moved)

        # Ours goes before the script's hooks, which may mask or scale the gradient.
        theirs = dict(leaf._backward_hooks or {})
        self._hook(leaf, deliver)
        if theirs and (hooks := leaf._backward_hooks):
            hooks.update({key: hooks.pop(key) for key in theirs})
            self._hook(leaf, compare)

    def _register_hook(self, original: Any, tensor: torch.Tensor, hook: Callable[..., Any]) -> Any:
        if tensor.is_leaf or not self._tracer.is_on:
            return original(tensor, hook)

        def watched(gradient: Any) -> Any:
            before = copy_of(inner(gradient)) if gradient is not None and is_readable(inner(gradient)) else None
            result = hook(gradient)
            if before is not None and not are_equal(before, inner(gradient if result is None else result)):
                self._alter(torch._C._current_autograd_node())
            return result

        return original(tensor, unserializable_hook(watched))

    def _alter(self, node: Any) -> None:
        self.altered |= {id(leaf): leaf for leaf in leaves_behind(node)}

    def before_function_backward(self, node: Any, upstream: tuple[Any, ...]) -> Done:
        """A module's backward hooks hang on such a node, and this one comes after them."""

        def compare(results: Any, given: Any) -> None:
            pairs = (pair for pair in zip(results, given, strict=False) if all(map(is_readable, pair)))
            if not all(result is item or are_equal(result, item) for result, item in pairs):
                self._alter(torch._C._current_autograd_node())

        if node._forward_cls.__name__ == "BackwardHookFunction":
            node.register_hook(compare)
        return None

    def on_module(self, call: ModuleCall, tensor: torch.Tensor, is_exit: bool, mark: Mark | None) -> None:
        if mark and tensor.grad_fn is not None and mark.uses[0].value not in self._marked:
            self._marked.add(mark.uses[0].value)
            self._hook(tensor, partial(self._take_mark, mark))

    def _take_mark(self, mark: Mark, gradient: torch.Tensor) -> None:
        assert self._open
        self._open.marks[mark] = sketch_of(inner(gradient))

    def before_backward(self, request: dict[str, Any]) -> Done:
        tape, roots, inputs = self._tracer.tape, request["tensors"], request["inputs"] or ()
        accumulates = request["accumulate_grad"]
        if not all(isinstance(item, torch.Tensor) and is_readable(inner(item)) for item in (*roots, *inputs)):
            self.has_unknown_roots |= not all(isinstance(item, torch.Tensor) for item in roots)
            return None
        if request["create_graph"] and not accumulates:
            return tape.add_gradients(roots, request["grad_tensors"], inputs)
        for _, module in modules.modules_of(self.recording.adapter.models):
            self._cuts |= {id(leaf): cut for leaf, cut in self.recording.adapter.gradient_sources(module)}
        wanted = {id(leaf) for leaf in inputs or self.leaves.values() if leaf.requires_grad}
        upstream = [item if item is None else copy_of(inner(item)) for item in request["grad_tensors"]]
        uses, results = list(map(tape.use, roots)), [sketch_of(inner(root)) for root in roots]
        self._open = current = Pass(uses, upstream, results, len(tape.entries), accumulates, wanted)
        self.all.append(current)

        def done(_: Any) -> None:
            self._open, adapter = None, self.recording.adapter
            if accumulates and "backward" in adapter.torch_calls and not adapter.accumulates_gradients:
                current.after = boxes_of(self.recording, parameters_of(*self.recording.optimizers))

        return done

    @quietly
    def sketches_of(self, leaf: torch.Tensor, gradient: torch.Tensor) -> Sketches:
        """Of this rank's part. For a DTensor that may be given as a plain tensor."""
        gradient, found = inner(gradient), defaultdict[str, Any](float)
        if dtensors.is_dtensor(leaf):
            fits = gradient.shape == inner(leaf).shape and not any(way.is_partial() for way in leaf.placements)
            names = [name for name, _ in self._pieces(leaf, leaf)][:1] if fits else []
            pieces: Iterable[Piece] = [
                (name, shard) for name in names for shard in dtensors.shards_of(leaf, local=gradient)
            ]
        else:
            pieces = self._pieces(leaf, gradient)
        for name, piece in pieces:
            found[self.own_name(name)] += sketch_of(piece)
        return dict(found)

    def require_any(self) -> None:
        if self.has_unknown_roots:
            raise UnableError("the backward pass is split at gradient edges, as in a zero-bubble schedule")
        if not self.all:
            raise UnableError("the step has no backward pass of autograd's, as when torch.func gives the gradients")

    def own_name(self, name: str) -> str:
        return _own_name(self.recording, name)

    def _pieces(self, leaf: torch.Tensor, tensor: torch.Tensor) -> Iterable[Piece]:
        if cut := self._cuts.get(id(leaf)):
            return cut(tensor)
        names = (name for name, item in modules.parameters_of(self.recording.adapter.models).items() if item is leaf)
        number = list(self.leaves).index(id(leaf)) if id(leaf) in self.leaves else "?"
        return [(next(names, f"leaf tensor {number}, of shape {list(tensor.shape)},"), tensor)]

    def names_of(self, leaves: Iterable[torch.Tensor]) -> set[str]:
        known = [leaf for leaf in leaves if id(leaf) in self._cuts or id(leaf) in self.leaves]
        return {self.own_name(name) for leaf in known for name, _ in self._pieces(leaf, _stand_in(leaf))}


def _stand_in(leaf: torch.Tensor) -> torch.Tensor:
    """ZeRO-3 has emptied the weight by now."""
    shape = getattr(leaf, "ds_shape", getattr(leaf, "_unpadded_unsharded_size", leaf.shape))
    return leaf if dtensors.is_dtensor(leaf) else torch.empty(shape, dtype=leaf.dtype, device=leaf.device)


def _own_name(recording: Recording, name: str) -> str:
    return f"{name}@rank{recording.rank}" if recording.is_own(name) else name


@quietly
def boxes_of(recording: Recording, parameters: Sequence[torch.Tensor], kind: str = "grad") -> Boxes:
    pieces = recording.adapter.pieces(kind, parameters) if recording.ranks > 1 else ()
    return {
        (_own_name(recording, name), shard.offset): sketch_of(shard)
        for name, piece in pieces
        for shard in _shards(piece)
    }


def _shards(piece: Any) -> Iterator[Shard]:
    if isinstance(piece, Shard):
        yield piece
    elif dtensors.is_dtensor(piece):
        yield from () if any(way.is_partial() for way in piece.placements) else dtensors.shards_of(piece)
    else:
        yield from (Shard.whole(tensor) for tensor in items_in(piece, torch.Tensor) if is_readable(tensor))
