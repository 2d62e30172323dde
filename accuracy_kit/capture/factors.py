"""Judge Python's numbers by their values, since nothing shows whether they were computed from a norm."""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from fractions import Fraction

# Within these bounds on a ratio's terms, about one arbitrary double in 10,000 passes for one.
_SMALLER_COUNT = 1 << 16
_PRODUCT_OF_COUNTS = 1 << 40


class Factors:
    """What scaled the gradients while a norm of theirs was in Python."""

    def __init__(self) -> None:
        self._plain: deque[float] = deque(maxlen=16)
        self._places: dict[float, str] = {}
        self._current: set[float] = set()
        self._steps_with: Counter[float] = Counter()

    def note_plain(self, number: float) -> None:
        """It was read from a tensor that involves no norm, such as a sum of sample weights."""
        if 0 < abs(number) < math.inf:
            self._plain.append(number)

    def is_explained(self, number: float) -> bool:
        quotients = (quotient for plain in self._plain for quotient in (number / plain, number * plain))
        return _is_ratio(number, _PRODUCT_OF_COUNTS) or any(_is_ratio(rest, _SMALLER_COUNT) for rest in quotients)

    def suspect(self, places: Mapping[float, str]) -> None:
        self._places |= places
        self._current.update(places)

    def end_step(self) -> str | None:
        """The place of a factor that the step before had and no other. A constant comes again."""
        self._steps_with.update(self._current)
        current, self._current = self._current, set()
        lone = (factor for factor, steps in self._steps_with.items() if steps == 1 and factor not in current)
        return next((self._places[factor] for factor in lone), None)


class Rates:
    """A schedule also gives a new learning rate in each step, so only one that mirrors the norm counts."""

    def __init__(self) -> None:
        self._earlier: deque[tuple[float, list[float]]] = deque(maxlen=16)

    def mirrors(self, rate: float, parts: Sequence[float]) -> bool:
        """Whether rate times norm was the same at three different rates. `parts` are norms, or their squares."""
        sizes = [abs(part) for part in parts]
        norms = (sizes[-1], math.sqrt(sizes[-1]), math.hypot(*sizes), math.sqrt(sum(sizes)))
        products = [rate * norm for norm in norms]
        self._earlier.append((rate, products))
        for way, product in enumerate(products):
            rates = sorted(old for old, its in self._earlier if math.isclose(its[way], product, rel_tol=1e-5))
            if 0 < product < math.inf and any(rates[0] * 1.001 < old < rates[-1] / 1.001 for old in rates):
                return True
        return False


def _is_ratio(number: float, largest_product: int) -> bool:
    """Of counts, such as one over the ranks, the ranks over the tokens, or a loss scale."""
    if not 0 < abs(number) < math.inf:
        return True
    small = min(abs(number), 1 / abs(number))
    if math.frexp(small)[0] == 0.5:
        return True
    ratio = Fraction(small).limit_denominator(int(math.sqrt(largest_product) / math.sqrt(small)))
    return ratio.numerator <= _SMALLER_COUNT and math.isclose(ratio, small, rel_tol=5e-16)
