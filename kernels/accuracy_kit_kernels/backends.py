"""Choose which implementation of a kernel runs."""

import importlib
from functools import cache
from types import ModuleType

import torch

_MODULES = {"reference": "reference", "numba": "cpu", "triton": "gpu"}
_COMPILED = {"cpu": "numba", "cuda": "triton"}
_preferred = "auto"


class BackendError(RuntimeError):
    """The back end that was asked for cannot run here."""


def prefer(backend: str) -> None:
    """Set this process's back end for the calls that name none."""
    global _preferred
    _preferred = backend


def resolve(device: torch.device, backend: str | None = None) -> str:
    """The name of the back end that runs on `device`."""
    return _resolve(device.type, backend or _preferred)


def load(kernel: str, device: torch.device, backend: str | None = None) -> ModuleType:
    """The module that implements the kernel package `kernel` on `device`."""
    return _import(kernel, _resolve(device.type, backend or _preferred))


@cache
def _resolve(device_type: str, backend: str) -> str:
    compiled = _COMPILED.get(device_type)
    if backend == "auto":
        return compiled if compiled and not _import_failure(compiled) else "reference"
    if backend not in _MODULES:
        raise BackendError(f"there is no back end {backend!r}; choose auto, {', '.join(_MODULES)}")
    if backend == "reference":
        return backend
    if backend != compiled:
        raise BackendError(
            f"the {backend} back end does not run on {device_type}; choose {compiled or 'reference'} or auto"
        )
    if failure := _import_failure(backend):
        raise BackendError(f"the {backend} back end is missing ({failure}); install it, or choose reference")
    return backend


def _import_failure(package: str) -> str | None:
    try:
        importlib.import_module(package)
    except ImportError as error:
        return str(error)
    return None


@cache
def _import(kernel: str, backend: str) -> ModuleType:
    return importlib.import_module(f"{kernel}.{_MODULES[backend]}")
