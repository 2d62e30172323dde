"""Work out from the numbers of one metric, as they are written, what they were rounded to."""

import math
from collections.abc import Mapping, Sequence
from decimal import Decimal

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.logs.metric_names import Metric
from accuracy_kit.logs.model import Curve

FP32, EXACT = "fp32", "exact"
FIXED = "fixed"
"""Printed with a format string, so that trailing zeros are kept."""

_FP64_DIGITS, _ALL_FP32_DIGITS, _FP32_DIGITS, _ROUND_NUMBER_DIGITS = 16, 9, 8, 2
_PARTS = r"(?P<whole>\d*)\.?(?P<fraction>\d*)(?P<exponent>[eE]|$)"


def single(values: npt.ArrayLike) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(values, np.float32)


def places(written: str) -> int:
    return -int(Decimal(written).as_tuple().exponent) if math.isfinite(float(written)) else 0


def rounding(precision: str | None, values: np.ndarray) -> np.ndarray:
    """Return half of each value's last place, or for an exact value its distance from FP32."""
    values = np.where(np.abs(values) <= np.finfo(np.float32).max, values, np.nan)
    # Megatron sends the rate and the norms through FP32 tensors before it prints them.
    halves = [_half_a_place(form, values) for form in precision.split()] if precision else [single(values) - values]
    return np.where(np.isnan(values), 0.0, np.abs(sum(halves)))


def _half_a_place(form: str, values: np.ndarray) -> np.ndarray:
    if form == FP32:
        return np.abs(np.spacing(single(values))).astype(float) / 2
    return 0.5 * 10.0 ** ((np.zeros(len(values)) if form.endswith("f") else _powers(values)) - int(form[1:-1]))


def _powers(values: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.floor(np.log10(np.abs(values)) + 1e-13)


def curve_of(metric: Metric, texts: Mapping[int, str], known: Sequence[str] = ()) -> Curve:
    """`known` are the precisions that the writer may have used, of which the first that fits holds."""
    written = list(texts.values())
    values = np.fromiter(map(float, written), float, len(written))
    is_finite = np.isfinite(values)
    parts = pc.extract_regex(pc.ascii_ltrim(pa.array(written, pa.string()).filter(is_finite), "+-"), _PARTS)
    form = None
    if is_finite.any():
        is_measured = metric[0] in ("loss", "grad_norm") and len(set(written)) > 2
        fitting = (_fitting(form, values[is_finite], parts) for form in known)
        form = next(filter(None, fitting), None) or _evident(values[is_finite], parts, is_measured)
    by_step = dict(zip(texts, (single(values) if form == FP32 else values).tolist(), strict=True))
    return Curve(by_step, *metric, precision=None if form == EXACT else form)


def _fitting(form: str, values: np.ndarray, parts: pa.StructArray) -> str | None:
    if form == FIXED:
        lengths, notations = (pc.unique(pc.binary_length(parts.field(name))) for name in ("fraction", "exponent"))
        return f".{lengths[0]}{'E' if notations[0].as_py() else 'f'}" if len(lengths) == len(notations) == 1 else None
    with np.errstate(all="ignore"):
        rounded = np.round(values, int(form[1:-1])) if form.endswith("f") else values
    fits = (single(rounded) == values) | ((rounded == values) & (form != FP32))  # an event file narrows what it gets
    return form if fits.all() else None


def _evident(values: np.ndarray, parts: pa.StructArray, is_measured: bool) -> str:
    """Many writers drop trailing zeros, so the longest numbers decide for all."""
    if not values.any():
        zeros = _fitting(FIXED, values, parts)
        return zeros if zeros and int(zeros[1:-1]) > 1 else EXACT
    mantissas = pc.binary_join_element_wise(parts.field("whole"), parts.field("fraction"), "").filter(values != 0)
    values, digits = values[values != 0], pc.binary_length(pc.ascii_ltrim(mantissas, "0")).to_numpy()
    decimals, most = digits - 1 - _powers(values).astype(int), digits.max()
    is_padded = pc.any(pc.ends_with(mantissas, "0").filter(decimals > 1)).as_py()
    # Of fixed decimals and fixed digits, the one that needs fewer dropped zeros is the likelier.
    has_fixed_digits = (most - digits).sum() < (decimals.max() - decimals).sum()
    form = f".{most - 1}E" if has_fixed_digits else f".{max(decimals.max(), 0)}f"
    are_near_fp32 = np.abs(single(values) - values) <= 0.5 * 10.0**-decimals + np.abs(np.spacing(values))
    if most >= _ALL_FP32_DIGITS and (are_near_fp32 & (rounding(form, values) < rounding(FP32, values))).all():
        return FP32
    # A rate of 0.001 is that number. Taking it for a rounded one would let 0.0014 pass.
    if most >= _FP64_DIGITS or (most <= _ROUND_NUMBER_DIGITS and not is_measured and not is_padded):
        return EXACT
    if most >= _FP32_DIGITS and not is_padded:
        shortest = pa.array(single(values)).cast(pa.string()).cast(pa.float64()).to_numpy()
        return FP32 if (shortest == values).all() else form
    return form
