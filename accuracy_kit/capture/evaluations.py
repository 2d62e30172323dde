"""Record what a model, or a copy of it, returns outside training: the outputs that no gradient comes back to."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from accuracy_kit.capture import graphs, modules, patches
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.contents import tensors_returned
from accuracy_kit.capture.journal import Entry
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.tensors import are_dense
from accuracy_kit.records.schema import COMPILED_OUTPUT
from accuracy_kit_kernels.dispatch import unintercepted

_MOST_COPIED, _MOST_HELD = 1 << 22, 1 << 26  # bytes of one call, and of all
_WATCHED_STEPS = 4
_REMEDY = 'or accept that with allow_unseen = ["evaluation"]'
_TOO_LARGE = (
    "the model ran in training mode with gradients on, none came back, and what it returned is not recorded. "
    f"Evaluate under torch.no_grad() or after model.eval(), {_REMEDY}"
)
_NO_TENSOR = f"in an evaluation a module returned no tensor. Pass its result to Recorder.record, {_REMEDY}"

Outputs = list[tuple[str, torch.Tensor]]


class _Call(NamedTuple):
    """One that a gradient may yet come back to. Without copies and entries, its outputs are lost."""

    module: int
    copies: Outputs
    entries: list[Entry]


class Evaluations(Listener):
    hears_captures = True

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._trained: set[int] = set()
        self._names: dict[int, tuple[weakref.ref[nn.Module], str | None]] = {}
        self._waiting: dict[object, _Call] = {}
        self._unreached: set[int] = set()
        """The modules that are known to have such calls, as a GAN's generator does."""
        self._held, self._step = 0, recording.steps

    def is_switched_to_evaluation(self, module: nn.Module) -> bool:
        return not module.training and id(module) in self._trained

    def after_forward(self, module: nn.Module, output: Any, is_held: bool) -> None:
        # Reentrant checkpointing also runs without gradients, within a function of autograd's.
        is_checkpointed = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        if is_checkpointed or (patches.thread.is_decoding and not torch.is_grad_enabled()):
            return
        if (name := self._name_of(module, is_held)) is None:
            return
        outputs = list(tensors_returned(name, output))
        nodes = [node for _, tensor in outputs if (node := tensor.grad_fn)] if torch.is_grad_enabled() else []
        if nodes and module.training:
            self._trained.add(id(module))
        if not nodes or self.is_switched_to_evaluation(module):
            self._record(outputs)
            if not outputs and output is not None and not (module.training and torch.is_grad_enabled()):
                self.recording.adapter.unseen["evaluation"] = _NO_TENSOR
        else:
            self._await_gradient(id(module), outputs, nodes)

    def after_graph(self, graph: int, returned: Any) -> None:
        """A graph of a compiled function has run some model, which may be a copy or a gathered shard."""
        outputs = list(tensors_returned(COMPILED_OUTPUT, returned))
        if nodes := [node for _, tensor in outputs if (node := tensor.grad_fn)]:
            self._await_gradient(graph, outputs, nodes)
        else:
            self._record(outputs)

    def _await_gradient(self, caller: int, outputs: Outputs, nodes: list[Any]) -> None:
        if graphs.is_capturing():
            return
        waiting, key = self._waiting, object()
        waiting[key] = self._kept(caller, outputs)

        def forget(_: object) -> None:
            waiting.pop(key, None)

        for node in nodes:
            node.register_prehook(forget)

    @unintercepted
    def _kept(self, module: int, outputs: Outputs) -> _Call:
        """To read a large output in every step would slow the training, nearly always for nothing."""
        recording, tensors = self.recording, [tensor for _, tensor in outputs]
        if not are_dense(tensors):
            return _Call(module, [], [])
        size = sum(tensor.nbytes for tensor in tensors)
        self._held = self._held if self._waiting else 0
        if size <= _MOST_COPIED and self._held <= _MOST_HELD:
            self._held += size
            return _Call(module, [(name, tensor.detach().clone()) for name, tensor in outputs], [])
        with recording.journal.held_back() as entries:
            if module in self._unreached or recording.steps < recording.first_step + _WATCHED_STEPS:
                self._record(outputs)
        return _Call(module, [], entries)

    def after_update(self) -> None:
        if self._step != self.recording.steps:
            self._step = self.recording.steps
            self._record_unreached(self.recording)
            self._waiting.clear()

    def _record_unreached(self, recording: Recording) -> None:
        for module, copies, entries in list(self._waiting.values()):
            self._unreached.add(module)
            recording.add_tensors(["evaluation"], copies, per_rank=True)
            recording.journal.add_held(entries)
            if not copies and not entries:
                recording.adapter.unseen["evaluation"] = _TOO_LARGE

    def at_the_end(self, recording: Recording, is_final: bool) -> None:
        self._record_unreached(recording)

    def _record(self, outputs: Outputs) -> None:
        self.recording.add_tensors(["evaluation"], outputs, per_rank=True)

    def _name_of(self, module: nn.Module, is_held: bool) -> str | None:
        """None for a module that is neither the model's nor a copy of it."""
        known = self._names.get(id(module))
        if known is None or known[0]() is not module:
            models, inner = self.recording.adapter.models, modules.unwrapped(module)
            name: str | None = None
            if is_held:
                name = next((prefix for prefix, part in modules.modules_of(models) if part is inner), "") + "output"
            elif any(parts_like(module, models.values())) or _is_scripted_from(module, models.values()):
                name = "copy.output"
            known = self._names[id(module)] = weakref.ref(module), name
        return known[1]


def parts_like(module: nn.Module, originals: Iterable[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """The prefixes of the parts that have a model's class and shapes, each with that model."""
    models = list(map(modules.unwrapped, originals))
    for prefix, part in modules.modules_of({"": module}):
        alike = (model for model in models if type(part) is type(model) and _shapes_of(part) == _shapes_of(model))
        yield from ((prefix, model) for model in alike)


def _is_scripted_from(module: nn.Module, models: Iterable[nn.Module]) -> bool:
    return isinstance(module, torch.jit.ScriptModule) and _shapes_of(module) in map(_shapes_of, models)


def _shapes_of(module: nn.Module) -> dict[str, torch.Size]:
    parameters = modules.parameters_of({"": module})
    return {name: item.shape for name, item in parameters.items() if not nn.parameter.is_lazy(item)}
