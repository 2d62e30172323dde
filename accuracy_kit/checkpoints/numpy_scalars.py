"""Load NumPy's numbers as Python's, without handing NumPy's unpickling a foreign file.

A schedule that calls `np.cos` leaves them in the optimizer's state, which `weights_only` would refuse whole.
"""

import pickle
import re
from typing import Any

import numpy as np


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = f"{state[1]}{self.code}"


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    if not re.fullmatch(r"[<>|][biuf][1248]", dtype.code):
        raise pickle.UnpicklingError("GLOBAL numpy.generic is allowed for numbers alone")
    return np.frombuffer(data, dtype.code).item()


STAND_INS: list[Any] = [
    (_Dtype, "numpy.dtype"),
    (_scalar, "numpy.core.multiarray.scalar"),
    (_scalar, "numpy._core.multiarray.scalar"),
]
