"""The circumstances of a computation, kept so that it can be made again: autocast and random numbers."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch

_DEVICES = ("cpu", "cuda")


def autocast_now() -> dict[str, torch.dtype]:
    return {kind: torch.get_autocast_dtype(kind) for kind in _DEVICES if torch.is_autocast_enabled(kind)}


@contextmanager
def autocasting(dtypes: Mapping[str, torch.dtype], is_cached: bool = False) -> Iterator[None]:
    """On for those kinds of device, and off for the others."""
    with ExitStack() as undo:
        for kind in dtypes.keys() | autocast_now().keys():
            undo.enter_context(torch.autocast(kind, dtypes.get(kind), kind in dtypes, cache_enabled=is_cached))
        yield


class Randomness:
    """The state of torch's generators, and of any that were given, as it is now."""

    def __init__(self, *given: torch.Generator) -> None:
        self._generators = [torch.default_generator, *given]
        if torch.cuda.is_initialized():
            self._generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
        self.states = [generator.get_state() for generator in self._generators]

    def put_back(self) -> None:
        self._set(self.states)

    @contextmanager
    def again(self) -> Iterator[None]:
        """The block draws what was drawn then, and leaves the generators as it found them."""
        now = [generator.get_state() for generator in self._generators]
        try:
            self.put_back()
            yield
        finally:
            self._set(now)

    def _set(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)
