"""The states of the global random generators."""

import os
import random
from array import array

import numpy as np
import torch

from accuracy_kit import portable
from accuracy_kit.portable import generators

_State = bytes | tuple[int, ...]
"""Python's stays in its own form, which is quicker to compare than to pack."""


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
        for name in states.keys() - self._drawn:
            if states[name] != self._initial.setdefault(name, states[name]):
                self._drawn.add(name)
        return [(name, _as_tensor(state)) for name, state in states.items() if name in self._drawn]


def _as_tensor(state: _State) -> torch.Tensor:
    data = array("I", state).tobytes() if isinstance(state, tuple) else state
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _states(is_portable: bool) -> dict[str, _State]:
    """Under portable numerics one stream serves every device."""
    states: dict[str, _State]
    if is_portable:
        states = {"portable": generators.position().to_bytes(8, "little", signed=True)}
    else:
        states = {"torch": torch.get_rng_state().numpy().tobytes()}
    states["python"] = random.getstate()[1]
    legacy = np.random.get_state()
    if isinstance(legacy, tuple):
        states["numpy"] = np.append(legacy[1], legacy[2]).tobytes()
    if torch.cuda.is_initialized() and not is_portable:
        states["cuda"] = torch.cuda.get_rng_state().numpy().tobytes()
    return states
