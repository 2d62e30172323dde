"""Is each gradient the slope of the loss?"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

from accuracy_kit.audit.gradients.calls import Calls
from accuracy_kit.audit.gradients.functions import Functions
from accuracy_kit.audit.gradients.passes import Passes, Received
from accuracy_kit.audit.gradients.recomputation import Recomputation
from accuracy_kit.audit.gradients.stale import History
from accuracy_kit.audit.gradients.weights import Weights
from accuracy_kit.audit.results import Outcome
from accuracy_kit.audit.sites import ModuleCall
from accuracy_kit.audit.tracer import Tracer
from accuracy_kit.capture.recording import Recording


class Gradients:
    def __init__(self, tracer: Tracer, recording: Recording) -> None:
        self._tracer, self._calls = tracer, Calls(tracer)
        self.received, self.history = Received(recording), History(tracer, recording)
        self.passes, self._recomputation = Passes(tracer, recording), Recomputation()
        self.functions = Functions(self._calls)

    def watching(self) -> ExitStack:
        self._tracer.observers += [self._calls, self.passes, self.history, self._recomputation]
        return self.passes.watching()

    def experiments(self) -> Iterator[tuple[Sequence[str], Callable[[], Sequence[Outcome]]]]:
        """The functions come first, since what is learnt of each decides how the tape is replayed."""
        yield ["functions"], lambda: [self.functions.outcome()]
        weights = Weights(self._tracer.tape, self.passes, self.received, self.functions)

        def of_weights() -> list[Outcome]:
            own, across, recomputed = weights.outcomes(self.history.faults)
            if across.faults and any(map(_compresses, self._tracer.outermost)):
                across = Outcome(across.name, "inapplicable", "a hook of torch's compresses the gradients")
            return [own, across, self._recomputation.outcome(recomputed, own)]

        yield ["gradients", "gradients across ranks", "recomputation"], of_weights


def _compresses(call: ModuleCall) -> bool:
    hooks = getattr(call.module, "_comm_hooks", ())
    return any(hook.__module__.endswith(("powerSGD_hook", "quantization_hooks")) for hook, _ in hooks)
