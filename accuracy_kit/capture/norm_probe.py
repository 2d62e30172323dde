"""Find out by trial whether a norm provider is reproducible, since its name proves nothing."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol

import torch

from accuracy_kit_kernels import splitmix
from accuracy_kit_kernels.sum_squares import root, sum_squares

Ranks = Sequence[Sequence[torch.Tensor]]
AllReduce = Callable[[torch.Tensor], torch.Tensor]


class NormProvider(Protocol):
    def __call__(self, tensors: Sequence[torch.Tensor], all_reduce: AllReduce, /) -> torch.Tensor:
        """The 0-d FP32 norm of all ranks' tensors.

        `tensors` are those that this rank counts: at least one, which may be empty. `all_reduce`
        returns the sum of its argument over the ranks.
        """


def failure_of(provider: NormProvider, device: torch.device) -> str | None:
    """Why the provider is not reproducible, or None if it passes."""
    for label, values in _cases():
        expected = root(sum_squares([values], backend="reference"), backend="reference").item()
        for arrangement, ranks in _arrangements(values.to(device)):
            try:
                results = _simulate(provider, ranks)
            except Exception as error:
                return f"for {label} {arrangement} it raises {type(error).__name__}: {error}"
            for result in results:
                if not isinstance(result, torch.Tensor) or result.dtype != torch.float32 or result.ndim:
                    return f"it returns {result!r}, not a 0-d float32 tensor"
                if result.item() != expected and not (math.isnan(result.item()) and math.isnan(expected)):
                    return f"for {label} {arrangement} it gives {result.item()!r}, and the exact norm is {expected!r}"
    return None


def _cases() -> Iterator[tuple[str, torch.Tensor]]:
    noise = splitmix.outputs(1, torch.arange(3 * 4099)).view(3, -1)
    for index, row in enumerate(noise):
        yield f"random values, set {index + 1},", (row >> 40).float() * 2.0**-23 / (1 << (row & 7))
    # The squares sum to a tie but for the last, which even an FP64 sum loses.
    tie = [4096.0, 4096.0, 1.0, 1.0, 2.0, 2.0, 2.0, 2.0, 2.0**-40]
    for label, values in {
        "one large and many small values": [4096.0] + [0.5] * 4001,
        "a sum just above a tie": tie,
        "subnormal squares": [2.0**-72] * 37,
        "squares that underflow": [2.0**-76] * 4000,
        "a square that overflows": [3e38, 1.0],
        "an infinity and a NaN": [math.inf, math.nan, 1.0],
    }.items():
        yield label, torch.tensor(values, dtype=torch.float32)
    # A provider may be exact within a block and round between blocks.
    spread = torch.zeros(len(tie), 1 << 14, dtype=torch.float32)
    spread[:, 1] = torch.tensor(tie)
    yield "a sum just above a tie, spread among zeros,", spread.view(-1)


def _arrangements(values: torch.Tensor) -> Iterator[tuple[str, Ranks]]:
    yield "in one tensor", [[values]]
    yield "reversed, in five tensors", [values.flip(0).tensor_split(5)]
    yield "as a matrix", [[torch.nn.functional.pad(values, (0, -len(values) % 3)).view(3, -1)]]
    yield (
        "over four ranks",
        [[values[1::3].clone()], [values[:0]], values[::3].clone().tensor_split(2), [values[2::3].clone()]],
    )


class _Waiting(BaseException):
    """A simulated rank has reached an all-reduce whose result is not yet known."""


def _simulate(provider: NormProvider, ranks: Ranks) -> list[torch.Tensor]:
    """Play several ranks in one process, by running each again until all its all-reduces are answered."""
    sums: list[torch.Tensor] = []

    def all_reduce(answers: Iterator[torch.Tensor], own: torch.Tensor) -> torch.Tensor:
        if (answer := next(answers, None)) is None:
            offered.append(own.clone())
            raise _Waiting
        return answer.clone()

    while True:
        offered: list[torch.Tensor] = []
        results = []
        for tensors in ranks:
            with suppress(_Waiting):
                results.append(provider(list(tensors), partial(all_reduce, iter(sums))))
        if not offered:
            return results
        if results:
            raise RuntimeError("some ranks call all_reduce more often than others")
        sums.append(sum(offered[1:], start=offered[0]))
