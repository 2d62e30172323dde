"""Definitions worked out with Python integers and fractions, sharing no code with the product."""

import math
import struct
from fractions import Fraction

import torch
import xxhash

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor):
    """The bit patterns, which tell -0 from +0 and make NaN equal to itself."""
    return tensor.detach().cpu().contiguous().view(INTEGERS[tensor.dtype.itemsize]).tolist()


def round_to(value, precision=24):
    """The nearest float with FP32's range and `precision` significant bits, ties to even."""
    if value == 0:
        return 0.0
    value = Fraction(value)
    exponent = abs(value).numerator.bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, -126) - precision + 1)
    result = round(value / step) * step
    return float(result) if abs(result) < 2**128 else math.copysign(math.inf, value)


def sum_of_squares(values):
    if any(math.isnan(value) for value in values):
        return math.nan
    squares = [math.inf if math.isinf(value) else round_to(Fraction(value) ** 2) for value in values]
    return math.inf if math.inf in squares else round_to(sum(map(Fraction, squares)))


def norm(values):
    total = sum_of_squares(values)
    if not math.isfinite(total):
        return total
    # An integer root with 200 spare bits, and one more that says whether it was exact.
    scaled = int(Fraction(total) * 2**400)
    root = math.isqrt(scaled)
    return round_to(Fraction(2 * root + (root * root != scaled), 2**201))


def same_float(a, b):
    return (math.isnan(a) and math.isnan(b)) or struct.pack("d", a) == struct.pack("d", b)


def _keys(number):
    z = (number + 1) * 0x9E3779B97F4A7C15 % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    z ^= z >> 31
    return z % 2**32 | 1, z >> 32 | 1


def lanes(tensor):
    """The digest's lanes, as docs/records.md defines them."""
    size = tensor.dtype.itemsize
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor)
    data = bytes(flat.view(torch.uint8).tolist()) if len(flat) else b""
    sums = [0] * (2 * max(size // 4, 1))
    for index in range(len(flat)):
        element = data[index * size : (index + 1) * size]
        row, column = _keys(1024 + index // 1024), _keys(index % 1024)
        for lane in range(len(sums)):
            word = int.from_bytes(element[lane // 2 * 4 : lane // 2 * 4 + 4], "little")
            sums[lane] += (word ^ word >> 16) * row[lane % 2] * column[lane % 2]
    return [total % 2**64 for total in sums]


def digest(tensor):
    header = f"{str(tensor.dtype).removeprefix('torch.')}[{','.join(map(str, tensor.shape))}]"
    return xxhash.xxh3_128_hexdigest(header.encode() + b"".join(n.to_bytes(8, "little") for n in lanes(tensor)))


def sketch(values, first=0):
    """As docs/records.md defines it, for the elements from the logical index `first` on."""
    terms = [[] for _ in range(32)]
    for index, value in enumerate(values, first):
        row, column = divmod(index, 1024)
        sign = (-1) ** (_keys(column)[0] * _keys(1024 + row)[0] % 2**32 // 2**31)
        factor = 1 + ((row * 0x9E3779B9 + 2**31) % 2**32 - 2**31) / 2**33
        for block in range(4) if math.isfinite(value) else ():
            place = column + 584 * (column // 8) // 8**block + _keys(1024 + row // 128)[1] // 2 // 8**block
            half = (-1) ** (_keys(column)[1] // 2 ** (31 - block)) / 2
            terms[8 * block + place % 8].append(value * sign * factor * half)
    return list(map(math.fsum, terms))
