"""Follow a replay's operators: which one made each tensor, and where each NaN or infinity was born."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from accuracy_kit.capture.tensors import is_freed, local_floats
from accuracy_kit.watch.replay.samples import Axes
from accuracy_kit.watch.replay.tensor_state import tensors_among, written_by
from accuracy_kit_kernels.dispatch import unintercepted

_UNSET = ("empty", "new_empty", "resize", "set_", "record_stream", "_local_scalar_dense")
_BLIND = ("copy_", "fill_", "zero_", "full_like", "zeros_like", "ones_like", "new_", "rand_like", "randn_like")
_MOVING = ("aten.clone", "aten._unsafe_view", "aten.copy_", "aten.lift_fresh")
_MOST_WRITERS = 64


class Site(NamedTuple):
    operator: str
    module: str | None
    line: str
    is_backward: bool = False
    forward_line: str = ""
    """Where a backward function that was written in Python was applied."""

    @property
    def is_in_a_function(self) -> bool:
        """Within a custom one, whose kernel may write where torch does not see it."""
        within, _, operator = self.operator.partition(" (")
        return bool(operator) and (not self.is_backward or is_custom(within))


def is_custom(node: str) -> bool:
    """torch's own nodes have a number or a namespace in their names."""
    return not node[-1].isdigit() and not node.startswith("torch::")


@dataclass(eq=False)
class Taint:
    """Where the values that are not finite came from."""

    how: str
    """They were `computed`, `received` from another rank or `given` as an input, or are a `weight`'s or a `mask`'s."""
    site: Site
    time: int
    has_nan: bool
    samples: list[int] | None


@dataclass(eq=False)
class Operation:
    site: Site
    time: int
    sources: list["Operation"] = field(default_factory=list)
    taint: Taint | None = None
    is_received: bool = False
    is_unset: bool = False
    """It only made room, so a kernel that torch does not see has filled that."""


class Flow:
    def __init__(self, where: Callable[[], tuple[str | None, str, str | None]], axes: Axes) -> None:
        """`where` gives the running module, line and custom function."""
        self._where, self._axes, self.time = where, axes, 0
        self._writers = WeakIdKeyDictionary()
        self._origins: dict[int, tuple[str | None, str]] = {}

    def before(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], None] | None:
        """Return what is to get the operator's result."""
        name = getattr(func, "overloadpacket", func).__name__
        site = self._site(str(func))
        if getattr(func, "is_view", False) and name != "lift_fresh":
            return None
        self.time += 1
        operation = Operation(site, self.time, is_received="c10d" in func.namespace, is_unset=name.startswith(_UNSET))
        is_blind = name.startswith(_BLIND) or operation.is_unset or name == "lift_fresh"
        read = list(tensors_among([*args[is_blind:], *(item for key, item in kwargs.items() if key != "out")]))
        operation.sources = [writer for tensor in read if (writer := self.writer_of(tensor))]
        # A collective's result arrives later, so it is read only when it is used. What this rank put in is its own.
        if operation.is_received:
            operation.taint = next(filter(None, (source.taint for source in operation.sources)), None)
        taints = [] if operation.is_received else [self.taint_of(tensor, site) for tensor in read]

        def after(result: Any) -> None:
            made = [*tensors_among([result]), *written_by(func, args, kwargs)]
            if not operation.is_received and not operation.is_unset:
                operation.taint = self._born(operation, made, filter(None, taints), (*args, *kwargs.values()))
            for tensor in made:
                writers = self._writers.setdefault(tensor.untyped_storage(), [])
                writers[:] = [*writers[-_MOST_WRITERS:], operation]

        return after

    def _site(self, operator: str) -> Site:
        (module, line, function), node = self._where(), torch._C._current_autograd_node()
        if node is None or module is not None:  # a checkpoint computes its forward pass again within the backward
            line = line or (self.origin_of(node)[1] if node else "")
            self._origins.setdefault(torch._C._autograd._get_sequence_nr() - 1, (module, line))
            return Site(f"{function} ({operator})" if function else operator, module, line)
        module, origin = self.origin_of(node)
        return Site(f"{node.name()} ({operator})", module, line or origin, True, origin if line else "")

    def origin_of(self, node: Any) -> tuple[str | None, str]:
        return self._origins.get(node._sequence_nr(), (None, ""))

    def writer_of(self, tensor: torch.Tensor) -> Operation | None:
        writers = self._writers.get(tensor.untyped_storage())
        return writers[-1] if writers else None

    def taint_of(self, tensor: Any, reader: Site) -> Taint | None:
        local = local_floats(tensor)
        if local is None or (has_nan := _has_nan(local)) is None:
            return None
        writers: list[Operation] = self._writers.get(local.untyped_storage(), [])
        if not (writers and writers[-1].is_received and not writers[-1].taint):
            for writer in reversed(writers):
                if writer.taint and (writer.taint.has_nan or not has_nan):
                    return writer.taint
        samples = self._axes.not_finite(local)
        if not writers:
            is_weight = isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)
            how = "weight" if is_weight else "given" if has_nan or not _is_a_mask(local) else "mask"
            return Taint(how, reader, self.time, has_nan, None if is_weight else samples)
        last = writers[-1]
        if last.is_received:
            return Taint("received", last.site, last.time, has_nan, samples)
        # Nothing that torch saw has made them, so a kernel of the script's own has written into this memory.
        kernel = last.site.operator.partition(" (")[0] if " (" in last.site.operator else "a kernel outside torch"
        return Taint("computed", last.site._replace(operator=kernel), last.time, has_nan, samples)

    def _born(
        self, operation: Operation, made: list[torch.Tensor], read: Iterable[Taint], arguments: tuple[Any, ...]
    ) -> Taint | None:
        """A mask's infinities are meant, so the operator that first makes a NaN of them is to blame."""
        states = [(tensor, state) for tensor in made if (state := _has_nan(tensor)) is not None]
        if not states:
            return None
        tensor, has_nan = max(states, key=lambda pair: pair[1])
        inherited = [taint for taint in read if has_nan or not taint.has_nan]
        if causes := [taint for taint in inherited if taint.how != "mask"]:
            cause = min(causes, key=lambda taint: (not taint.has_nan, taint.time))
            is_placed = cause.samples is not None or cause.how == "weight"
            samples = cause.samples if is_placed else self._axes.not_finite(tensor)
            return Taint(cause.how, cause.site, cause.time, has_nan, samples)
        is_meant = not has_nan and (inherited or any(item == -math.inf for item in arguments if type(item) is float))
        how = "mask" if is_meant else "computed"
        return Taint(how, operation.site, operation.time, has_nan, self._axes.not_finite(tensor))


def suspects(last: Operation, cleared: Collection[Operation]) -> list[Operation]:
    """The operators that lead to a result, back to those whose own results are known to be right."""
    found, pending = {last: None}, [last]
    while pending:
        operation = pending.pop()
        for source in () if operation.is_received else operation.sources:
            if source not in found and source not in cleared:
                found[source] = None
                pending.append(source)
    ordered, on_the_way = sorted(found, key=lambda operation: operation.time), dict[Operation, None]()
    for operation in ordered:  # the others only gather or cast weights, which would change whole columns
        if any(source in cleared or source in on_the_way for source in operation.sources):
            on_the_way[operation] = None
    likely = on_the_way or [item for item in ordered if item.sources or item is last]
    return [item for item in likely if not _only_moves(item.site)] or list(likely)


def _only_moves(site: Site) -> bool:
    return not site.is_in_a_function and any(name in site.operator for name in _MOVING)


@unintercepted
def _has_nan(tensor: torch.Tensor) -> bool | None:
    """None if all is finite."""
    if not tensor.is_floating_point() or not tensor.numel() or is_freed(tensor):
        return None
    least, most = map(float, (tensor.detach() if tensor.element_size() > 1 else tensor.detach().float()).aminmax())
    return None if math.isfinite(least) and math.isfinite(most) else math.isnan(least) or math.isnan(most)


@unintercepted
def _is_a_mask(tensor: torch.Tensor) -> bool:
    return float(tensor.detach().max()) < math.inf
