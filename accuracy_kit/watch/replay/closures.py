"""What the cells of closures held before a replay. A frame gives its function away only once that has returned."""

import gc
from collections.abc import Mapping
from types import CellType, FrameType, FunctionType
from typing import Any


class Cells:
    def __init__(self) -> None:
        self._running: list[tuple[int, FrameType, dict[str, Any]]] = []
        self._first: dict[int, tuple[int, CellType, Any]] = {}
        self._calls = 0

    def note(self, frame: FrameType, variables: Mapping[str, Any]) -> None:
        """As a function begins."""
        self._calls += 1
        enclosed = {name: variables[name] for name in frame.f_code.co_freevars if name in variables}
        self._running.append((self._calls, frame, enclosed))

    def collect(self) -> None:
        """Soon after a return, since a frame that is held keeps its tensors alive."""
        self._running = [call for call in self._running if not self._take(*call)]

    def _take(self, number: int, frame: FrameType, enclosed: dict[str, Any]) -> bool:
        code = frame.f_code
        own = (item for item in gc.get_referents(frame) if type(item) is FunctionType and item.__code__ is code)
        if (function := next(own, None)) is None:
            return False
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name in enclosed and number <= self._first.get(id(cell), (number,))[0]:
                self._first[id(cell)] = number, cell, enclosed[name]
        return True

    def as_they_were(self) -> list[tuple[CellType, Any]]:
        self.collect()
        first, self._first, self._running = self._first, {}, []
        return [(cell, value) for _, cell, value in first.values()]
