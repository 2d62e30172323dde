"""Tell rounding from a bug, by a floor that reruns with rounding-sized noise have measured."""

import importlib
from types import ModuleType

from accuracy_kit.noise.report import NoiseReport, Opinion
from accuracy_kit.noise.verdict import NoiseJudge, same_samples

__all__ = ["NoiseJudge", "NoiseReport", "Opinion", "calibration", "same_samples"]


def calibration() -> ModuleType:
    """It needs pandas, which is slow to load."""
    return importlib.import_module(f"{__name__}.calibrate")
