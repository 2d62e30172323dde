"""Keep each graph that the compiler is given, with what it made of it. This loads as soon as torch does."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import fx

from accuracy_kit import patching


@dataclass(eq=False)
class Region:
    graph: fx.GraphModule
    """As it was before the backend changed it."""
    compiled: Callable[..., Any]
    backend: Callable[..., Any]


class State:
    made: ClassVar[weakref.WeakSet[Region]] = weakref.WeakSet()
    around: Callable[[Region, tuple[Any, ...]], Any] | None = None
    """It makes the calls of compiled regions, if it is set."""


@functools.cache
def follow() -> None:
    """For the rest of the process."""
    patching.once_imported(
        "torch._dynamo.output_graph",
        lambda module: patching.wrapped(module.OutputGraph, "call_user_compiler", _compile),
    )


def copy_of_graph(module: fx.GraphModule) -> fx.GraphModule:
    """Those within it are copied too. Weights and constants are shared."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    copy = fx.GraphModule(module, graph)
    for name, child in list(copy.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(copy, name, copy_of_graph(child))
    return copy


def _compile(original: Callable[..., Any], tracer: Any, graph: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_exporting():
        return original(tracer, graph, *args, **kwargs)
    kept = copy_of_graph(graph)
    region = Region(kept, original(tracer, graph, *args, **kwargs), tracer.compiler_fn)
    State.made.add(region)

    @functools.wraps(region.compiled)
    def run(*inputs: Any) -> Any:
        return State.around(region, inputs) if State.around else region.compiled(*inputs)

    return run
