"""Load what a profile names as `module:attribute`."""

import pkgutil
from collections.abc import Iterable
from typing import Any

from accuracy_kit.errors import CapabilityError


def resolve(name: str) -> Any:
    if ":" not in name:
        raise CapabilityError(f"{name!r} is not of the form module:attribute.")
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise CapabilityError(
            f"{name} cannot be loaded ({type(error).__name__}: {error}). Install it, or correct the name."
        ) from None


def require(names: Iterable[str]) -> None:
    for name in names:
        try:
            resolve(name)
        except CapabilityError as error:
            raise CapabilityError(f"the profile requires something that is missing: {error}") from None
