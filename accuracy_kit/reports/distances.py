"""Say how far apart two rows, tensors or values are."""

from typing import Any

from accuracy_kit.compare import distance
from accuracy_kit.compare.pairing import Difference
from accuracy_kit.records.tensor_data import Elements
from accuracy_kit.reports.layout import count


def of_row(difference: Difference) -> list[str]:
    run, reference = difference
    if not run or not reference:
        return [f"only in the {'run' if run else 'reference'}"]
    if run["name"] != reference["name"]:
        return [f"named {reference['name']} in the reference"]
    if (run["dtype"], run["shape"]) != (reference["dtype"], reference["shape"]):
        return [
            f"{reference['dtype']} {reference['shape']} -> {run['dtype']} {run['shape']}, which no tolerance admits"
        ]
    if scalar := distance.of_scalar(difference):
        return [of_values(scalar)]
    if run["norm"] is None or reference["norm"] is None:
        return []
    moved = (
        f"{label} {reference[key]:.7g} -> {run[key]:.7g}" for label, key in (("norm", "norm"), ("largest", "max_abs"))
    )
    return [", ".join(moved)]


def of_elements(found: Elements) -> str:
    first = f"{found.reference} -> {found.run}"
    if isinstance(found.run, float):
        first = of_values({"reference": found.reference, "run": found.run, "ulps": None})
    ulps = "" if found.max_ulps is None else f"{found.max_ulps:,} ULP, "
    beyond = "" if found.beyond_tolerance is None else f" ({found.beyond_tolerance:,} beyond the tolerance)"
    return (
        f"{found.differing:,} of {count(found.total, 'element')} differ{beyond}, first at index {found.first_index}: "
        f"{first}; at most {ulps}{found.max_absolute:.3g} absolute, {found.max_relative:.3g} relative"
    )


def of_values(pair: dict[str, Any]) -> str:
    apart = "" if pair["ulps"] is None else f" ({pair['ulps']:,} ULP)"
    choices = (9,) if pair["ulps"] is None else (6, 9)
    digits = next(
        (digits for digits in choices if f"{pair['reference']:.{digits}g}" != f"{pair['run']:.{digits}g}"), 17
    )
    return f"{pair['reference']:.{digits}g} -> {pair['run']:.{digits}g}{apart}"
