"""How far two tensors are apart, as facts and in words."""

from dataclasses import dataclass

from accuracy_kit.reports.distances import of_values
from accuracy_kit.reports.layout import count


@dataclass(frozen=True)
class Elements:
    """How two tensors of one shape differ. The distances pass over NaNs, and a complex number is text."""

    differing: int
    total: int
    first_index: list[int]
    reference: float | str
    run: float | str
    max_ulps: int | None
    max_absolute: float
    max_relative: float
    beyond_tolerance: int | None

    def in_words(self) -> str:
        first = f"{self.reference} -> {self.run}"
        if isinstance(self.run, float):
            first = of_values({"reference": self.reference, "run": self.run, "ulps": None})
        ulps = "" if self.max_ulps is None else f"{self.max_ulps:,} ULP, "
        beyond = "" if self.beyond_tolerance is None else f" ({self.beyond_tolerance:,} beyond the tolerance)"
        return (
            f"{self.differing:,} of {count(self.total, 'element')} differ{beyond}, first at index {self.first_index}: "
            f"{first}; at most {ulps}{self.max_absolute:.3g} absolute, {self.max_relative:.3g} relative"
        )
