"""Turn a formula into a straight list of steps, each of which has one right answer on every machine."""

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

Formula = Callable[..., Any]
"""It takes a `Value` for each operand, and returns one or a tuple of them."""


class Step(NamedTuple):
    operation: str
    inputs: tuple[int, ...]
    """Earlier steps. For "operand" the operand's number, and for "integer" the constant."""


class Program(NamedTuple):
    steps: tuple[Step, ...]
    results: tuple[int, ...]


def _binary(operation: str, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: self.step(operation, *((other, self) if swapped else (self, other)))


class Value:
    """An FP64 number, an int64 or a truth value. Constants must be of the same sort: write 1.0 for a float."""

    def __init__(self, steps: dict[Step, int], step: Step) -> None:
        self._steps, self.number = steps, steps.setdefault(step, len(steps))

    def step(self, operation: str, *inputs: "Value | float") -> "Value":
        return Value(self._steps, Step(operation, tuple(self.like(item).number for item in inputs)))

    def like(self, item: "Value | float") -> "Value":
        """A constant within this value's formula. A float goes by its bits, which no compiler rounds."""
        if isinstance(item, Value):
            return item
        if isinstance(item, float):
            return from_bits(self.like(struct.unpack("q", struct.pack("d", item))[0]))
        return Value(self._steps, Step("integer", (item,)))

    __add__, __radd__, __sub__, __rsub__ = _binary("+"), _binary("+", True), _binary("-"), _binary("-", True)
    __mul__, __rmul__, __truediv__, __rtruediv__ = _binary("*"), _binary("*", True), _binary("/"), _binary("/", True)
    __lt__, __le__, __gt__, __ge__ = _binary("<"), _binary("<="), _binary(">"), _binary(">=")
    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_binary, ("&", "|", "^", "<<", ">>"))

    def equals(self, other: "Value | float") -> "Value":
        return self.step("==", self, other)

    def __neg__(self) -> "Value":
        return self * -1.0  # Triton negates by subtracting from +0, which loses a zero's sign

    def __abs__(self) -> "Value":
        return self.step("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on its values; use where()")


def where(condition: Value, chosen: Value | float, otherwise: Value | float) -> Value:
    return condition.step("where", condition, chosen, otherwise)


def floor(x: Value) -> Value:
    return x.step("floor", x)


def single(x: Value) -> Value:
    """Round to FP32."""
    return x.step("single", x)


def single_root(x: Value) -> Value:
    """The FP32 square root of x rounded to FP32. FP64's root is not correctly rounded everywhere."""
    return x.step("single_root", x)


def bits(x: Value) -> Value:
    return x.step("bits", x)


def from_bits(x: Value) -> Value:
    return x.step("from_bits", x)


def to_float(x: Value) -> Value:
    """An integer below 2^53."""
    return x.step("to_float", x)


@lru_cache(maxsize=1024)
def trace(formula: Formula, operands: int) -> Program:
    steps: dict[Step, int] = {}
    results = formula(*(Value(steps, Step("operand", (number,))) for number in range(operands)))
    return Program(
        tuple(steps), tuple(value.number for value in (results if isinstance(results, tuple) else [results]))
    )


def as_source(program: Program, templates: dict[str, str], loads: Sequence[str]) -> list[str]:
    """An assignment to `vN` for each step N. An operation without a template is written between its inputs."""
    lines = []
    for number, (operation, inputs) in enumerate(program.steps):
        if operation == "operand":
            text = loads[inputs[0]]
        else:
            words = inputs if operation == "integer" else [f"v{step}" for step in inputs]
            text = templates.get(operation, f"{{}} {operation} {{}}").format(*words)
        lines.append(f"v{number} = {text}")
    return lines
