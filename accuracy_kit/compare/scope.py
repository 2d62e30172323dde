from collections.abc import Sequence
from dataclasses import dataclass, replace

from accuracy_kit.records.held import Tolerance
from accuracy_kit.records.schema import Record

_SCALAR_KINDS = ("loss", "grad_norm", "lr", "param_norm")


@dataclass(frozen=True)
class Scope:
    """Which rows to compare, and how. By default all, bit for bit."""

    only: Sequence[str] = ()
    steps: int | None = None
    from_step: int | None = None
    require_same: Sequence[str] = ()
    ignore: Sequence[str] = ()
    """Globs over names."""
    rename: Sequence[tuple[str, str]] = ()
    """Regular expressions and their replacements, applied in turn to the names on both sides."""
    tolerance: Tolerance | None = None
    micro_batches: int | None = None


def for_tolerance(scope: Scope, record: Record) -> Scope:
    """Tensors have only digests, which no tolerance admits. So by default a tolerance is held to the scalars."""
    if not scope.tolerance or scope.only:
        return scope
    return replace(scope, only=[kind for kind in _SCALAR_KINDS if len(record.of_kind(kind))])
