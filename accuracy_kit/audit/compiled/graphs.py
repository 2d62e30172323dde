"""Read and rewrite the graphs that Dynamo made."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from accuracy_kit.audit.regions import copy_of_graph
from accuracy_kit.audit.tape.entries import items_in

_NARROWING = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32}
_DROPOUT_RATES = {"scaled_dot_product_attention": (4, "dropout_p"), "multi_head_attention_forward": (10, "dropout_p")}


def _modules(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    return (item for item in module.modules() if isinstance(item, fx.GraphModule))


def _examples(node: fx.Node) -> Iterator[torch.Tensor]:
    return items_in(node.meta.get("example_value"), torch.Tensor)


def _name(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def dtypes_in(module: fx.GraphModule) -> set[torch.dtype]:
    """Its floats, but for FP8, which is a step of the mathematics and not its rounding."""
    examples = (item for part in _modules(module) for node in part.graph.nodes for item in _examples(node))
    return {item.dtype for item in examples if item.is_floating_point() and item.element_size() > 1}


def communicates(module: fx.GraphModule) -> bool:
    nodes = [node for part in _modules(module) for node in part.graph.nodes]
    has_shards = any(hasattr(item, "device_mesh") for node in nodes for item in _examples(node))
    return has_shards or any(
        "c10d" in str(node.target) or "distributed" in (getattr(node.target, "__module__", "") or "") for node in nodes
    )


def wide(item: Any, dtype: torch.dtype) -> Any:
    if isinstance(item, torch.dtype):
        return dtype if item.is_floating_point and 1 < item.itemsize < dtype.itemsize else item
    if isinstance(item, torch.Tensor) and item.dtype == torch.complex64:
        return item.to(dtype.to_complex())
    return item.to(wide(item.dtype, dtype)) if isinstance(item, torch.Tensor) else item


def widened_graph(module: fx.GraphModule, dtype: torch.dtype) -> fx.GraphModule:
    """It narrows nowhere. A dispatch mode would not reach into checkpoints and other operators that hold graphs."""
    copy = copy_of_graph(module)
    for part in _modules(copy):
        for node in list(part.graph.nodes):
            if _name(node) == "_enter_autocast":
                node.args = (*node.args[:2], False, *node.args[3:])
            elif node.op == "call_method" and node.target in _NARROWING:
                node.target, node.args = "to", (node.args[0], wide(_NARROWING[node.target], dtype))
            elif _name(node) != "view":
                node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), lambda item: wide(item, dtype))
            example = node.meta.get("example_value")
            is_made = node.op in ("call_function", "call_method", "get_attr") and isinstance(example, torch.Tensor)
            if is_made and wide(example.dtype, dtype) != example.dtype:
                with part.graph.inserting_after(node):
                    cast = part.graph.call_method("to", (node, dtype))
                node.replace_all_uses_with(cast, lambda user, cast=cast: user is not cast)
        part.recompile()
    return copy


def without_dropout(module: fx.GraphModule) -> fx.GraphModule:
    copy = copy_of_graph(module)
    for part in _modules(copy):
        for node in part.graph.nodes:
            name = _name(node)
            if node.op == "call_function" and ("dropout" in name or name in _DROPOUT_RATES):
                place, keyword = _DROPOUT_RATES.get(name, (1, "p"))
                node.update_arg(place, 0.0) if len(node.args) > place else node.update_kwarg(keyword, 0.0)
        part.recompile()
    return copy


def description(module: fx.GraphModule) -> tuple[list[str], str]:
    """The classes of its modules, and its first line."""
    stacks = (node.meta.get("nn_module_stack") or {} for node in module.graph.nodes)
    kinds = (kind for stack in stacks for _, kind in stack.values())
    classes = list(dict.fromkeys(kind.__name__ if inspect.isclass(kind) else str(kind) for kind in kinds))
    traces = (node.meta.get("stack_trace") for node in module.graph.nodes if node.op.startswith("call"))
    line = next(filter(None, traces), "").strip().partition("\n")[0].removeprefix('File "')
    return classes, line.replace('", line ', ":").rpartition(", in ")[0]


def input_name(module: fx.GraphModule, place: int) -> str:
    """As Dynamo spells its source, without the path through the module's dictionaries."""
    name = [node.name for node in module.graph.nodes if node.op == "placeholder"][place]
    for filler in ("_modules_", "_parameters_", "_buffers_"):
        name = name.replace(filler, ".")
    return name.removeprefix("l_").removeprefix("self.").rstrip("_")
