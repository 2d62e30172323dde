"""Notice the steps that a script gives up by itself, for a loss or a gradient that is not finite.

No update follows them, so the weights stay, and the next update's judgement can still explain them.
"""

import math
from collections.abc import Sequence

import torch

from accuracy_kit.watch.replay.tape import Call, Pass

_FIRST_PATIENCE, _LEAST_PATIENCE, _STEPS_OF_PATIENCE = 1024, 16, 4


class Skips:
    def __init__(self) -> None:
        self._norm: float | None = None
        """The first gradient norm since the last update that was not finite."""
        self._forwards = self._most_forwards = 0
        self._usual_passes = math.inf

    def note(self, norm: float) -> None:
        if self._norm is None and not math.isfinite(norm):
            self._norm = norm

    def is_update_overdue(self) -> bool:
        """To be asked at each forward pass. It is true now and then, for as long as no update comes."""
        self._forwards += 1
        usual = self._most_forwards
        return self._forwards % (_LEAST_PATIENCE + _STEPS_OF_PATIENCE * usual if usual else _FIRST_PATIENCE) == 0

    def norm_among(self, passes: Sequence[Pass]) -> float | None:
        """A script may also test its gradients without clipping them. Then there are more passes than before."""
        for taped in passes if len(passes) > self._usual_passes else ():
            if taped.witness is not None:
                self.note(float(taped.witness))
        if self._norm is None or any(_is_in_half(call) for taped in passes for call in taped.calls):
            return None
        return self._norm

    def take(self, passes: Sequence[Pass]) -> float | None:
        """At an update."""
        norm = self.norm_among(passes)
        if self._norm is None and passes:
            self._most_forwards, self._usual_passes = max(self._most_forwards, self._forwards), len(passes)
        self._forwards, self._norm = 0, None
        return norm


def _is_in_half(call: Call) -> bool:
    """There, to skip gradients that overflow is the normal work of a script's own loss scaler."""
    weights = call.function.parameters() if isinstance(call.function, torch.nn.Module) else ()
    return torch.float16 in (*call.autocast.values(), *(weight.dtype for weight in weights))
