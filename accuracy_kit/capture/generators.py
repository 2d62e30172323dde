"""The states of the global random generators."""

import os
import random
from array import array

import numpy as np
import torch

from accuracy_kit import portable
from accuracy_kit.portable import generators


class Generators:
    """A generator counts only once training has drawn from it: an unused, unseeded one differs in every run."""

    def __init__(self) -> None:
        self._initial = _states(False) | _states(True)
        self._drawn: set[str] = set()
        self._process = os.getpid()

    def drawn(self) -> list[tuple[str, torch.Tensor]]:
        states = _states(portable.is_active())
        if self._process != os.getpid():
            # Python seeds its generator anew in a forked process, which is no draw.
            self._process, self._initial["python"] = os.getpid(), states["python"]
            self._drawn.discard("python")
        self._drawn |= {name for name, state in states.items() if state != self._initial.setdefault(name, state)}
        return [
            (name, torch.frombuffer(bytearray(states[name]), dtype=torch.uint8))
            for name in states
            if name in self._drawn
        ]


def _states(is_portable: bool) -> dict[str, bytes]:
    """Under portable numerics one stream serves every device."""
    if is_portable:
        states = {"portable": generators.position().to_bytes(8, "little", signed=True)}
    else:
        states = {"torch": torch.get_rng_state().numpy().tobytes()}
    states["python"] = array("I", random.getstate()[1]).tobytes()
    legacy = np.random.get_state()
    if isinstance(legacy, tuple):
        states["numpy"] = np.append(legacy[1], legacy[2]).tobytes()
    if torch.cuda.is_initialized() and not is_portable:
        states["cuda"] = torch.cuda.get_rng_state().numpy().tobytes()
    return states
