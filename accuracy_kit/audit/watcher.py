"""Follow the step that `audit` asks for, and then run the experiments on it, in each rank."""

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._python_dispatch import _disable_current_modes

from accuracy_kit import patching
from accuracy_kit.audit import decoding, results
from accuracy_kit.audit.compiled import Compiled
from accuracy_kit.audit.gradients import Gradients
from accuracy_kit.audit.leaks import Leaks
from accuracy_kit.audit.operators import Operators
from accuracy_kit.audit.results import Outcome, Plan
from accuracy_kit.audit.tape import ranks
from accuracy_kit.audit.tracer import Tracer
from accuracy_kit.capture import modules, patches
from accuracy_kit.capture.adapters.base import parameters_of
from accuracy_kit.capture.again import autocasting
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.engine import Engine
from accuracy_kit.capture.recording import Recording
from accuracy_kit.errors import UnableError
from accuracy_kit.launch import protocol

Experiments = tuple[Sequence[str], Callable[[], Sequence[Outcome]]]
"""Their names, and what runs them."""
_IN_A_GRAPH = "the step runs in a CUDA graph, where its operators cannot be seen. Audit it with the graph switched off"


class Auditor(Listener):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._plan = Plan(**json.loads(os.environ[protocol.AUDIT_VARIABLE]))
        self._tracer = Tracer(self._module_names)
        self._gradients = Gradients(self._tracer, recording)
        self._operators = Operators(self._tracer, results.folder_of(recording.out), recording.rank)
        self._compiled = Compiled(lambda: recording.adapter.models)
        self._tracer.observers += [self._compiled, *([] if "operators" in self._plan.skipped else [self._operators])]
        self._undo, self._tracing = ExitStack(), ExitStack()
        self._undo.enter_context(
            patching.replaced(torch.autograd.Variable, "_execution_engine", Engine(self._backward))
        )
        # Once TorchScript has optimized a function, that has a backward of its own.
        self._undo.enter_context(torch.jit.optimized_execution(False))
        self._reached, self._backward_depth = -1, 0
        self._is_traced = False

    def _module_names(self) -> dict[int, str]:
        return {id(module): prefix[:-1] for prefix, module in modules.modules_of(self.recording.adapter.models)}

    def _backward(self, request: dict[str, Any], run: Callable[[], Any]) -> Any:
        self._backward_depth += 1
        try:
            result = self._tracer.backward(request, run) if self._is_traced else run()
        finally:
            self._backward_depth -= 1
        if self._reached < self.recording.steps:  # an optimizer has stepped within the backward pass
            self.recording.shield.run(self.after_write, self.recording.steps)
        return result

    def on_clip(self, parameters: Sequence[torch.Tensor], *_: Any) -> None:
        if self._is_traced:
            self._tracer.safely(self._gradients.received.take, parameters)

    def before_update(self, optimizer: Optimizer) -> None:
        self.on_clip(parameters_of(optimizer))

    def on_replay(self) -> None:
        if self._is_traced:
            self._tracer.failure = UnableError(_IN_A_GRAPH)

    def after_write(self, step: int) -> None:
        if self._backward_depth or step <= self._reached:
            return
        self._reached, plan = step, self._plan
        self._tracing.close()
        self._is_traced = step + 1 == plan.step
        if step < plan.step:
            self._gradients.history.add()
        if step + 1 == plan.compiled_step(self.recording.first_step):
            self._tracing.enter_context(self._compiled.watching(self._is_traced, step == self.recording.first_step))
        if self._is_traced:
            self._tracing.enter_context(torch.compiler.set_stance("force_eager"))
            self._tracing.enter_context(self._gradients.watching())
            self._tracer.begin()
            self._tracing.callback(self._tracer.end)
        if step == plan.last_step:
            self._undo.close()
            with self._apart():
                self._experiment()

    def close(self) -> None:
        self._tracing.close()
        self._undo.close()

    @contextmanager
    def _apart(self) -> Iterator[None]:
        """The experiments are no part of the training, and none of its settings for one block holds for them."""
        with (
            patches.Inside(patches.State, "is_rehearsing"),
            patches.Inside(self.recording, "is_muted"),
            _disable_current_modes(),
            torch._C._EnableTorchFunction(),
            autocasting({}),
            torch.no_grad(),
        ):
            yield

    def _experiments(self) -> Iterator[Experiments]:
        yield from self._gradients.experiments()
        leaks = Leaks(self._tracer.tape, self._gradients, self._plan.draws)
        yield leaks.names, leaks.outcomes
        yield ["operators"], lambda: [self._operators.outcome()]
        yield ["compiled"], lambda: [self._compiled.outcome()]
        yield ["decoding"], lambda: [decoding.outcome(self._tracer, self.recording.adapter.models)]

    def _experiment(self) -> None:
        outcomes: list[Outcome] = []
        for names, run in self._experiments():
            # How the tape is replayed rests on what is learnt of the functions.
            if set(names) <= set(self._plan.skipped) - {"functions"}:
                continue
            try:
                with ranks.talking_of(names[0]):
                    if self._tracer.failure:
                        raise self._tracer.failure
                    outcomes += run()
            except Exception as error:
                outcomes += [Outcome(name, "unable", _reason_for(error)) for name in names]
            results.write(self.recording.out, self.recording.rank, outcomes)
            if ranks.are_waiting():
                sys.exit("accuracy-kit: an experiment failed amid a replay that other ranks take part in")


def _reason_for(error: Exception) -> str:
    if isinstance(error, UnableError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return "it ran out of memory. Audit with a smaller micro-batch, or with fewer layers"
    traceback.print_exception(error)
    return f"it failed with {type(error).__name__}. The training's output has the traceback, for a bug report"
