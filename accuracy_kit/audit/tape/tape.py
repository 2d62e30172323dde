"""Write the live operations of a step's forward passes down, in order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from accuracy_kit.audit.sites import ModuleCall
from accuracy_kit.audit.tape import exchanges
from accuracy_kit.audit.tape.copies import copy_of, inner, is_readable
from accuracy_kit.audit.tape.entries import (
    Entry,
    Exchange,
    FunctionCall,
    Mark,
    Memory,
    Operation,
    Use,
    Value,
    items_in,
    mapped,
)
from accuracy_kit.audit.tape.values import Values
from accuracy_kit.capture.again import Randomness, autocast_now
from accuracy_kit.capture.collectives import is_collective
from accuracy_kit_kernels.dispatch import is_wrapper

aten = torch.ops.aten
_UNFILLED = ("empty", "new_empty")
_WAITING = ("wait_tensor", "_wrap_tensor_autograd")
LOOKUPS = ("embedding", "index", "index_select")
Done = Callable[[Any], None]
"""To be called with the result."""


class Context(NamedTuple):
    """What holds where an operator runs."""

    call: ModuleCall | None = None
    cuts_all: bool = False
    """Gradients are switched off by the script, and not merely by the custom function around it."""
    cuts_detach: bool = True
    is_recomputed: bool = False


class Tape:
    def __init__(self, on_leaf: Callable[[torch.Tensor], None] = lambda _: None) -> None:
        self.entries: list[Entry] = []
        self.values = Values(self._derive, on_leaf)
        self.context = Context()
        self.has_stages = False
        """Tensors are sent from rank to rank, as in a pipeline."""
        self._functions: list[FunctionCall] = []
        self._unfilled = WeakIdKeyDictionary()

    def _add(self, entry: Entry) -> None:
        entry.call, entry.is_recomputed = self.context.call, self.context.is_recomputed
        (self._functions[-1].body if self._functions else self.entries).append(entry)

    def _derive(self, like: torch.Tensor, operator: Any, *args: Any, memory: Memory | None = None) -> Value:
        self._add(entry := Operation(operator=operator, arguments=(args, {})))
        entry.outputs.append(value := Value(like.shape, like.dtype, memory or Memory(), producer=entry))
        return value

    def use(self, tensor: torch.Tensor, is_cut: bool = False, may_gain: bool = False) -> Use:
        """What is viewed or written `may_gain` a slope that it does not have yet."""
        own, tensor = tensor, self.values.unwrap(tensor)
        if self._functions and tensor.layout == torch.strided and tensor.untyped_storage() in self._unfilled:
            self._functions[-1].is_opaque = True
        value = self.values.of(tensor, bool(self._functions))
        value.node = own.grad_fn or value.node
        has_slope = may_gain or own.requires_grad or value.is_hidden or bool(self._functions)
        return Use(value, is_cut or self.context.cuts_all or not has_slope)

    def _is_live(self, tensors: list[torch.Tensor], is_cut: bool) -> bool:
        return any(self.values.is_live(inner(tensor), not is_cut) for tensor in tensors)

    def before_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Done:
        name = getattr(func, "overloadpacket", func).__name__
        if hasattr(func, "_schema") and is_collective(func) and name not in _WAITING:
            return self._before_collective(func, args, kwargs)
        tensors, written = list(items_in((args, kwargs), torch.Tensor)), _written(func, args, kwargs)
        is_cut = self.context.cuts_all or (name == "detach" and self.context.cuts_detach)
        if name.startswith(_UNFILLED):
            return lambda result: self._unfilled.update({result.untyped_storage(): True} if is_readable(result) else {})
        for tensor in written:
            self._unfilled.pop(tensor.untyped_storage(), None) if is_readable(tensor) else None
        looks_up = name in LOOKUPS and isinstance(args[0], nn.Parameter) and not self.context.cuts_all
        is_aside = name.endswith("_like") or name.startswith("new_") or name == "record_stream"
        is_aside |= any(isinstance(tensor, nn.Parameter) for tensor in written) or not all(map(is_readable, tensors))
        if is_aside or not (looks_up or self._is_live(tensors, is_cut)):
            return lambda result: self.values.trace_integers(list(items_in(result, torch.Tensor)), tensors)
        if name.startswith("rrelu_with_noise") and len(written) == 1 + name.endswith("_") and any(args[4:5]):
            # It draws only for what is negative, so a replay on other values would draw otherwise.
            product = aten.mul_.Tensor if name.endswith("_") else aten.mul.Tensor
            return lambda result: self.before_operator(product, args[:2], {})(result)
        outs = [] if not written else [item.name for item in func._schema.arguments if item.is_out]
        if outs:
            func, kwargs = func.overloadpacket, {key: item for key, item in kwargs.items() if key not in outs}
        elif name == "detach" or name in _WAITING:
            func = aten.alias.default
        changed = [] if outs else [item for item in written if _has_slopes(item)]

        def use(tensor: torch.Tensor) -> Use:
            return self.use(tensor, is_cut, getattr(func, "is_view", False) or any(tensor is item for item in changed))

        entry = Operation(
            writes=[self.values.to_write(item, bool(self._functions)).memory for item in changed],
            operator=func,
            arguments=mapped(use, (args, kwargs), torch.Tensor),
        )
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            entry.randomness = Randomness(*items_in((args, kwargs), torch.Generator))
        read = list(items_in((args, kwargs), torch.Tensor))
        if outs:
            return lambda _: self._write_out(entry, written)
        return lambda result: self._finish(entry, read, list(map(inner, items_in(result, torch.Tensor))))

    def _finish(self, entry: Entry, read: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        if not entry.writes and not any(map(_has_slopes, results)):
            return
        self._add(entry)
        pairs = list(zip(read, entry.uses, strict=False))
        is_hidden = any(use.value.is_hidden and not use.is_cut and not item.requires_grad for item, use in pairs)
        for result in results:
            shared = [use.value for item, use in pairs if torch._C._is_alias_of(item, result)]  # type: ignore[attr-defined]
            if shared and entry.writes:
                shared[0].is_hidden |= is_hidden
            if not _has_slopes(result) or (shared and entry.writes):
                entry.outputs.append(None)
                continue
            memory = shared[0].memory if shared else Memory()
            value = Value(result.shape, result.dtype, memory, producer=entry, is_hidden=is_hidden)
            entry.outputs.append(self.values.give(result, value))

    def _write_out(self, entry: Entry, targets: list[torch.Tensor]) -> None:
        """Autograd takes no `out=`, so the result is made anew, and then copied there."""
        self._add(entry)
        entry.outputs = [Value(item.shape, item.dtype, Memory(), producer=entry) for item in targets]
        for target, value in zip(targets, entry.outputs, strict=True):
            if value and _has_slopes(target):
                own = self.values.to_write(target, bool(self._functions))
                own.is_hidden = True
                if own.memory.owner:
                    own.memory.owner.is_hidden = True
                arguments: Any = ((Use(own), Use(value)), {})
                self._add(Operation(operator=aten.copy_.default, arguments=arguments, writes=[own.memory]))

    def _before_collective(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Done:
        name = func.overloadpacket.__name__
        self.has_stages |= name.startswith(("send", "recv", "isend", "irecv", "batch_p2p"))
        kind, group, inputs, outputs, sent, received = exchanges.described(func, args, kwargs)
        for tensor in outputs:
            self._unfilled.pop(tensor.untyped_storage(), None) if is_readable(tensor) else None
        is_live = self._is_live(inputs, self.context.cuts_all) and all(map(_has_slopes, inputs))
        if not kind or not is_live:
            if is_live and self._functions:
                self._functions[-1].is_opaque = True
            for tensor in outputs if name != "send" and not (is_live and name == "broadcast_") else ():
                self.values.void(tensor)
            return lambda _: None
        uses = [self.use(tensor) for tensor in inputs]
        entry = Exchange(arguments=uses, kind=kind, group=group, sent=sent, received=received)
        entry.is_unseen = func.namespace == "c10d" and not self._functions and not all(use.is_cut for use in uses)

        def add_result(result: torch.Tensor) -> None:
            self._add(entry)
            value = Value(result.shape, result.dtype, Memory(), producer=entry, is_hidden=True)
            entry.outputs.append(self.values.give(result, value))

        return (lambda _: self._write_out(entry, outputs)) if outputs else add_result

    def before_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Done:
        """The result is None if the function raised."""

        def use(tensor: torch.Tensor) -> Any:
            is_kept = is_wrapper(type(tensor)) and not tensor.requires_grad
            return tensor if is_kept or not is_readable(inner(tensor)) else self.use(tensor)

        tensors = list(items_in((args, kwargs), torch.Tensor))
        is_live, context = self._is_live(tensors, self.context.cuts_all), self.context
        arguments = mapped(use, (args, kwargs), torch.Tensor) if is_live else ()
        entry = FunctionCall(arguments=arguments, function=function, randomness=Randomness(), autocast=autocast_now())
        self._functions.append(entry)

        def done(result: Any) -> None:
            self.context = context._replace(cuts_all=False)
            results = [item if _has_slopes(item) and is_readable(inner(item)) else None for item in _tensors(result)]
            # A checkpoint whose inputs need no gradient loses that of its weights, and nobody means that.
            is_lost = any(isinstance(item, Mark) for item in entry.body) and not any(
                item.requires_grad for item in tensors
            )
            for item in results if is_live or entry.body else ():
                entry.outputs.append(None if item is None else self._result_of(entry, item, is_lost))
            self._functions.pop()
            self.context = context
            if is_live or entry.body:
                self._add(entry)

        return done

    def _result_of(self, entry: FunctionCall, result: torch.Tensor, is_hidden: bool) -> Value:
        local = inner(result)
        if self.values.is_computed(local):
            use = self.use(local)
        else:
            entry.is_opaque |= result.requires_grad
            use = Use(Value(local.shape, local.dtype, Memory(), copy_of(local)))
        memory = use.value.memory if self.values.is_computed(local) else Memory()
        value = self._derive(local, aten.alias.default, use, memory=memory)
        value.is_hidden = is_hidden or (local is not result and result.requires_grad)
        return self.values.give(local, value)

    def mark(self, tensor: torch.Tensor, is_exit: bool) -> Mark | None:
        if not _has_slopes(tensor) or not is_readable(inner(tensor)) or not self._is_live([tensor], False):
            return None
        self._add(mark := Mark(arguments=self.use(tensor), is_exit=is_exit))
        return mark

    def add_gradients(self, roots: Any, upstream: Any, inputs: Any) -> Done:
        """`autograd.grad` with `create_graph`, whose results are a part of a later loss."""
        given = (list(roots), list(upstream), list(inputs))
        entry = Operation(operator=gradients_of, arguments=(mapped(self.use, given, torch.Tensor), {}))

        def done(results: Any) -> None:
            self._add(entry)
            for result in results:
                value = None if result is None else Value(result.shape, result.dtype, Memory(), producer=entry)
                entry.outputs.append(value and self.values.give(result, value))

        return done


def gradients_of(roots: list[torch.Tensor], upstream: list[Any], inputs: list[torch.Tensor]) -> Any:
    return torch.autograd.grad(roots, inputs, upstream, create_graph=True, materialize_grads=True)


def _tensors(result: Any) -> list[torch.Tensor]:
    return list(items_in(result, torch.Tensor))


def _has_slopes(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if not hasattr(func, "_schema") or not func._schema.is_mutable:
        return []
    declared = func._schema.arguments
    given = dict(zip((item.name for item in declared), args, strict=False)) | kwargs
    return _tensors([given.get(item.name) for item in declared if item.is_write])
