"""Elementary functions for formulas, from separate multiplies and adds. They are good to 1e-10 over FP32's range."""

import math
from collections.abc import Sequence

from accuracy_kit_kernels import splitmix
from accuracy_kit_kernels.pointwise.tracing import Value, bits, floor, from_bits, single_root, to_float, where

LN2 = float.fromhex("0x1.62e42fefa39efp-1")
LOG2E = float.fromhex("0x1.71547652b82fep+0")
LOG10E = float.fromhex("0x1.bcb7b1526e50ep-2")
TWO_OVER_ROOT_PI = float.fromhex("0x1.20dd750429b6dp+0")
ROUNDER = 1.5 * 2**52
EXP_LIMIT = 200.0
EXP_SERIES = tuple(1 / math.factorial(power) for power in range(10))
ATANH_SERIES = tuple(2 / (2 * power + 1) for power in range(7))
SQRT_HALF_BITS = 0x3FE6A09E667F3BCD

_SINE_SERIES = tuple((-1) ** power / math.factorial(2 * power + 1) for power in range(9))
_ERF_SERIES = tuple((-1) ** power / (math.factorial(power) * (2 * power + 1)) for power in range(9))
# 1/pi in pieces of 29 bits, so that each times an FP32 value is exact.
_INVERSE_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF28B1D5EF
_INVERSE_PI_PIECES = tuple(math.ldexp(_INVERSE_PI >> (232 - end) & (2**29 - 1), -end) for end in range(29, 233, 29))
# A Chebyshev fit, within 3e-13, of erfc(x) * exp(x^2) * (x + 3) against (x - 3) / (x + 3), for x from 0 to 15.
_ERFC_FIT = (
    1.074006907088457,
    -0.8833944531702842,
    0.5902283570818586,
    -0.31046726185281076,
    0.11952776199721472,
    -0.026827235809212372,
    -0.001212425669133349,
    0.003034073335258691,
    -0.0005482495407847305,
    -0.0002768279204574478,
    0.00010732865931340881,
    3.049526624484134e-05,
    -1.6935196240644282e-05,
    -4.76886411273872e-06,
    2.0756741516451857e-06,
    7.991104781208099e-07,
)


def polynomial(coefficients: Sequence[float], x: Value) -> Value:
    result = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        result = (result + coefficient) * x
    return result + coefficients[0]


def is_negative(x: Value) -> Value:
    """By the sign bit, so also for -0."""
    return bits(x) < 0


def with_sign_of(x: Value, magnitude: Value) -> Value:
    return where(is_negative(x), -magnitude, magnitude)


def at_most(x: Value, limit: Value | float) -> Value:
    """A NaN in `x` stays."""
    return where(x > limit, limit, x)


def at_least(x: Value, limit: Value | float) -> Value:
    return where(x < limit, limit, x)


def exp(x: Value) -> Value:
    """Beyond ±200, far outside FP32, the result is 0 or infinity."""
    shifted = x * LOG2E + ROUNDER
    result = polynomial(EXP_SERIES, x - (shifted - ROUNDER) * LN2) * from_bits((bits(shifted) + 1023) << 52)
    return where(x < -EXP_LIMIT, 0.0, where(x > EXP_LIMIT, math.inf, result))


def expm1(x: Value) -> Value:
    return where(abs(x) < 0.34, x * polynomial(EXP_SERIES[1:], x), exp(x) - 1.0)


def log(x: Value) -> Value:
    exponent = (bits(x) - SQRT_HALF_BITS) >> 52
    fraction = from_bits(bits(x) - (exponent << 52))
    ratio = (fraction - 1.0) / (fraction + 1.0)
    result = polynomial(ATANH_SERIES, ratio * ratio) * ratio + to_float(exponent) * LN2
    return where(x > 0.0, where(x < math.inf, result, x), where(x.equals(0.0), -math.inf, math.nan))


def log1p(x: Value) -> Value:
    return where(abs(x) < 2.0**-18, x * (1.0 - x * 0.5), log(x + 1.0))


def sqrt(x: Value) -> Value:
    """One Newton step from the FP32 root of the fraction."""
    half = ((bits(x) >> 52) - 1023) >> 1
    fraction = from_bits(bits(x) - (half << 53))
    rough = single_root(fraction)
    result = (rough + fraction / rough) * from_bits((half + 1022) << 52)
    return where((x > 0.0) & (x < math.inf), result, where(x < 0.0, math.nan, x))


def power(base: Value, exponent: Value) -> Value:
    size = abs(base)
    is_whole = floor(exponent).equals(exponent)
    is_odd = is_whole & (floor(exponent * 0.5) < exponent * 0.5)
    magnitude = where(exponent.equals(0.0) | size.equals(1.0), 1.0, exp(exponent * log(size)))
    fractional = where((base < 0.0) & (size < math.inf), math.nan, magnitude)
    return where(is_odd, with_sign_of(base, magnitude), where(is_whole, magnitude, fractional))


def sigmoid(x: Value) -> Value:
    return 1.0 / (exp(-x) + 1.0)


def softplus(x: Value) -> Value:
    return at_least(x, 0.0) + log1p(exp(-abs(x)))


def tanh(x: Value) -> Value:
    growth = expm1(at_most(abs(x), 20.0) * 2.0)
    return with_sign_of(x, growth / (growth + 2.0))


def _nearest(x: Value) -> Value:
    return floor(x + 0.5)


def sine_of_half_turns(pieces: Sequence[Value | float]) -> Value:
    """The sine of pi times the sum of the pieces, which come largest first. Whole turns are dropped exactly."""
    rest: Value | float = 0.0
    whole: Value | float = 0.0
    for piece in pieces:
        rest = rest + (piece - _nearest(piece * 0.5) * 2.0 if isinstance(piece, Value) else piece)
        if isinstance(rest, Value):
            whole, rest = whole + _nearest(rest), rest - _nearest(rest)
    assert isinstance(rest, Value)
    assert isinstance(whole, Value)
    angle = where(floor(whole * 0.5) < whole * 0.5, -rest, rest) * math.pi
    return angle * polynomial(_SINE_SERIES, angle * angle)


def sin(x: Value) -> Value:
    """Of an FP32 value, however large."""
    return where(x.equals(0.0), x, sine_of_half_turns([x * piece for piece in _INVERSE_PI_PIECES]))


def cos(x: Value) -> Value:
    return sine_of_half_turns([0.5, *(x * piece for piece in _INVERSE_PI_PIECES)])


def _tail(x: Value) -> Value:
    """erfc(|x|), to a relative error."""
    size = at_most(abs(x), 15.0)
    inverse = 1.0 / (size + 3.0)
    return exp(-(size * size)) * (polynomial(_ERFC_FIT, (size - 3.0) * inverse) * inverse)


def erfc(x: Value) -> Value:
    return where(x < 0.0, 2.0 - _tail(x), _tail(x))


def erf(x: Value) -> Value:
    return where(abs(x) < 0.5, x * TWO_OVER_ROOT_PI * polynomial(_ERF_SERIES, x * x), with_sign_of(x, 1.0 - _tail(x)))


def erfinv(y: Value) -> Value:
    """Winitzki's estimate, which is within 0.3%, and three of Halley's steps."""
    size = abs(y)
    logarithm = log1p(-(size * size))
    middle = logarithm * 0.5 + 2 / (math.pi * 0.147)
    x = sqrt(abs(sqrt(middle * middle - logarithm * (1 / 0.147)) - middle))
    for _ in range(3):
        error = where(size < 0.5, erf(x) - size, (1.0 - size) - _tail(x))
        x = x - error / (exp(-(x * x)) * TWO_OVER_ROOT_PI + x * error)
    x = where(size < 2.0**-20, size / TWO_OVER_ROOT_PI, where(size.equals(1.0), math.inf, x))
    return with_sign_of(y, x)


def scrambled(state: Value) -> Value:
    """SplitMix64's output for a state."""
    for shift, multiplier in zip((30, 27), splitmix.MULTIPLIERS, strict=True):
        state = _xor_shift(state, shift) * splitmix.signed(multiplier)
    return _xor_shift(state, 31)


def _xor_shift(state: Value, shift: int) -> Value:
    return state ^ ((state >> shift) & ((1 << (64 - shift)) - 1))
