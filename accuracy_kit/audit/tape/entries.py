"""What a tape holds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from accuracy_kit.audit.sites import ModuleCall
from accuracy_kit.capture.again import Randomness


@dataclass(eq=False)
class Memory:
    """What the views of one tensor share."""

    owner: "Value | None" = None
    is_written: bool = False
    is_void: bool = False
    """It was overwritten with what the tape cannot compute."""


@dataclass(eq=False)
class Value:
    shape: torch.Size
    dtype: torch.dtype
    memory: Memory
    data: torch.Tensor | None = None
    """A copy, unless an entry produces it."""
    producer: "Entry | None" = None
    leaf: torch.Tensor | None = None
    """The training's own tensor, if gradients end here."""
    is_hidden: bool = False
    """It has a slope although torch says that it needs no gradient, as within a DTensor or after a collective."""
    node: Any = None
    """Autograd's, in the training itself."""
    parents: tuple["Value", ...] = ()
    """For integers, those that they were computed from."""


@dataclass(frozen=True)
class Use:
    value: Value
    is_cut: bool = False
    """The script keeps gradients from passing here."""


@dataclass(eq=False, kw_only=True)
class Entry:
    arguments: Any = ()
    """Nested lists and dictionaries, with a `Use` for each tensor."""
    outputs: list[Value | None] = field(default_factory=list)
    writes: list[Memory] = field(default_factory=list)
    call: ModuleCall | None = None
    is_recomputed: bool = False

    def __post_init__(self) -> None:
        self.uses: list[Use] = list(items_in(self.arguments, Use))


@dataclass(eq=False, kw_only=True)
class Operation(Entry):
    operator: Callable[..., Any]
    randomness: Randomness | None = None

    @property
    def name(self) -> str:
        return getattr(self.operator, "overloadpacket", self.operator).__name__


@dataclass(eq=False, kw_only=True)
class Exchange(Entry):
    """A collective on the concatenated elements of its arguments."""

    kind: str
    group: Any
    sent: list[int] | None = None
    received: list[int] | None = None
    is_unseen: bool = False
    """Autograd does not know of it."""


@dataclass(eq=False, kw_only=True)
class Mark(Entry):
    """A tensor enters or leaves a module."""

    is_exit: bool


@dataclass(eq=False, kw_only=True)
class FunctionCall(Entry):
    """Of a custom autograd function. It is repeated either whole, or opened: as the operations in its forward."""

    function: Any
    randomness: Randomness
    autocast: dict[str, torch.dtype]
    body: list[Entry] = field(default_factory=list)
    is_opaque: bool = False
    """It runs a kernel that torch's dispatcher does not see."""


def items_in(tree: Any, kind: Any) -> Iterator[Any]:
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from items_in(item, kind)


def mapped(change: Callable[[Any], Any], tree: Any, kind: Any) -> Any:
    """Only plain containers are rebuilt. Any other object is somebody's own, and is passed on as it is."""
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) in (list, tuple):
        return type(tree)(mapped(change, item, kind) for item in tree)
    return {key: mapped(change, item, kind) for key, item in tree.items()} if type(tree) is dict else tree
