"""Notice the steps that a script gives up by itself, for a loss or a gradient that is not finite.

No update follows them, so the weights stay, and the next update's judgement can still explain them.
"""

import math
from collections.abc import Sequence

from accuracy_kit.watch.replay.tape import Pass

_FIRST_PATIENCE, _LEAST_PATIENCE, _STEPS_OF_PATIENCE = 1024, 16, 4


class Skips:
    def __init__(self) -> None:
        self.norm: float | None = None
        """The first gradient norm since the last update that was not finite."""
        self._forwards = self._most_forwards = 0
        self._usual_passes = math.inf

    def note(self, norm: float) -> None:
        if self.norm is None and not math.isfinite(norm):
            self.norm = norm

    def is_update_overdue(self) -> bool:
        """To be asked at each forward pass. It is true now and then, for as long as no update comes."""
        self._forwards += 1
        usual = self._most_forwards
        return self._forwards % (_LEAST_PATIENCE + _STEPS_OF_PATIENCE * usual if usual else _FIRST_PATIENCE) == 0

    def look_among(self, passes: Sequence[Pass]) -> None:
        """A script may test its gradients without clipping them. Then there are more passes than before."""
        for taped in passes if len(passes) > self._usual_passes else ():
            if taped.witness is not None:
                self.note(float(taped.witness))

    def take(self, passes: Sequence[Pass]) -> float | None:
        """At an update."""
        self.look_among(passes)
        norm, self.norm = self.norm, None
        if norm is None and passes:
            self._most_forwards, self._usual_passes = max(self._most_forwards, self._forwards), len(passes)
        self._forwards = 0
        return norm
