"""Time our function beside its peers, in turns, so that a noisy moment slows them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch


class Peer(NamedTuple):
    function: Callable[[], Any]
    target: float | None = None
    """The least that our speed should be, as a multiple of this peer's."""
    size: int | None = None
    """The bytes that it moves, if they are not the same as ours."""


class Result(NamedTuple):
    work: str
    peer: str
    ratio: float
    target: float | None
    ours: str
    theirs: str


def median_seconds(functions: list[Callable[[], Any]], device: torch.device, rounds: int, calls: int) -> list[float]:
    """Wall time for each call, Python included. A GPU is waited for after each burst of `calls`."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds + 1):
        for function, taken in zip(functions, times, strict=True):
            _wait(device)
            start = time.perf_counter()
            for _ in range(calls):
                function()
            _wait(device)
            taken.append((time.perf_counter() - start) / calls)
    return [statistics.median(taken[1:]) for taken in times]


def race(
    work: str, ours: Callable[[], Any], size: int, peers: Mapping[str, Peer], device: torch.device
) -> list[Result]:
    functions = [ours, *(peer.function for peer in peers.values())]
    own, *others = median_seconds(functions, device, rounds=7, calls=10 if device.type == "cuda" else 1)
    speeds = [(peer.size or size) / seconds for peer, seconds in zip(peers.values(), others, strict=True)]
    return [
        Result(work, name, size / own / speed, peer.target, _bandwidth(size / own), _bandwidth(speed))
        for (name, peer), speed in zip(peers.items(), speeds, strict=True)
    ]


def _bandwidth(speed: float) -> str:
    return f"{speed / 1e9:.{0 if speed > 1e11 else 1}f} GB/s"


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
