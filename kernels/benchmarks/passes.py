"""The norm, the digest and the combine. Each result is held against the reference before it is timed."""

import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
import xxhash

from accuracy_kit import digest, reproducible_norm
from accuracy_kit_kernels import backends
from accuracy_kit_kernels.combine import combine, spread
from accuracy_kit_kernels.digest import summarize
from steps import real_gradients
from timing import Peer, Result, race

_gradients = cache(real_gradients)


def norms(device: torch.device) -> Iterator[Result]:
    gpu = device.type == "cuda"
    random = _random(device)
    scales = torch.randint(127 - 75, 127 + 45, random.shape, device=device, dtype=torch.int32).bitwise_left_shift_(23)
    # data, and the targets against vector_norm and xsum
    cases = {
        "FP32": (random, 0.9 if gpu else 0.33, 5),
        "BF16": (random.bfloat16(), 0.7 if gpu else 0.33, None),
        "FP32, all exponents": (random * scales.view(torch.float32), 0.5 if gpu else None, 1),
        "real gradients, FP32": (
            torch.cat([tensor.flatten() for tensor in _gradients(device)]),
            1 if gpu else None,
            None,
        ),
    }
    for name, (tensor, target, against_xsum) in cases.items():
        peers = {"vector_norm": Peer(partial(torch.linalg.vector_norm, tensor), target)}
        if against_xsum and not gpu:
            peers |= _xsum(tensor, against_xsum)
        yield from race(f"Norm, {name}", _checked(partial(reproducible_norm, [tensor])), tensor.nbytes, peers, device)
    lists = {
        "512 tensors": [piece.clone() for piece in random[: 2**29].chunk(512)],
        "real gradients, a list": _gradients(device),
    }
    for name, tensors in lists.items():
        target = None if name.startswith("real") else 2 if gpu else 0.33
        peers = {"get_total_norm": Peer(partial(torch.nn.utils.get_total_norm, tensors), target)}
        size = sum(tensor.nbytes for tensor in tensors)
        yield from race(f"Norm, {name}", _checked(partial(reproducible_norm, tensors)), size, peers, device)


def digests(device: torch.device) -> Iterator[Result]:
    random, real = _random(device), torch.cat([tensor.flatten() for tensor in _gradients(device)])
    for name, tensor in {"FP32": random, "BF16": random.bfloat16(), "real gradients, FP32": real}.items():
        if device.type == "cuda":
            label, peer = "copy", Peer(partial(torch.empty_like(tensor).copy_, tensor), 0.85, 2 * tensor.nbytes)
        else:
            label, peer = "xxh3", Peer(partial(xxhash.xxh3_128, tensor.view(torch.uint8).numpy()), 0.7)
        untargeted = {label: peer._replace(target=None)}
        yield from race(f"Digest, {name}", _checked(partial(digest, tensor)), tensor.nbytes, {label: peer}, device)
        ours = partial(summarize, [tensor])
        if device.type == "cuda":
            lanes = partial(ours, statistics=False)
            yield from race(f"Lanes, left on the GPU, {name}", lanes, tensor.nbytes, untargeted, device)
        if tensor is not real:
            peers = {label: peer} if device.type == "cuda" else untargeted
            yield from race(f"Lanes and statistics, {name}", ours, tensor.nbytes, peers, device)
            peers = {label: peer._replace(target=0.8)} if device.type == "cuda" else untargeted
            yield from race(f"With a sketch too, {name}", partial(ours, sketch=True), tensor.nbytes, peers, device)


def combines(device: torch.device) -> Iterator[Result]:
    tokens, top_k, hidden = 4096, 8, 7168
    rows = torch.randn(tokens * top_k, hidden, device=device, dtype=torch.bfloat16)
    sources = torch.randperm(tokens * top_k, device=device).view(tokens, top_k)
    upstream, size = rows[:tokens], rows.nbytes + rows.nbytes // top_k
    owners = sources.flatten().argsort() // top_k

    def eager(rows: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
        return rows[sources].sum(1, dtype=torch.float32).to(rows.dtype)

    def unrolled(rows: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
        """The form that the compiler makes the most of."""
        return sum(rows[sources[:, slot]].float() for slot in range(top_k)).to(rows.dtype)

    peers = {"eager": Peer(partial(eager, rows, sources), 3 if device.type == "cuda" else 2)}
    if device.type == "cuda":
        peers["copy"] = Peer(partial(torch.empty_like(rows).copy_, rows), 0.9, 2 * rows.nbytes)
        peers["torch.compile"] = Peer(partial(torch.compile(unrolled), rows, sources), 0.95)
    yield from race("Combine", _checked(partial(combine, rows, sources)), size, peers, device)
    backward = _checked(partial(spread, upstream, sources, len(rows)))
    yield from race("Combine's backward", backward, size, {"eager": Peer(lambda: upstream[owners])}, device)


def _random(device: torch.device) -> torch.Tensor:
    torch.manual_seed(0)
    return torch.randn(2**30 if device.type == "cuda" else 2**26, device=device)


def _checked(function: Callable[[], Any]) -> Callable[[], Any]:
    fast = function()
    backends.prefer("reference")
    slow = function()
    backends.prefer("auto")
    if not (fast == slow if isinstance(fast, str) else fast.equal(slow)):
        sys.exit(f"{function} differs from the reference")
    return function


def _xsum(tensor: torch.Tensor, target: float) -> dict[str, Peer]:
    try:
        import xsum
    except ImportError:
        print("xsum is not installed, so it is left out: pip install -e '.[bench]'", file=sys.stderr)
        return {}
    # xsum takes only FP64, so it is given the squares ready-made and timed for the same number of elements.
    squares = tensor.square().double().numpy()

    def add() -> float:
        accumulator = xsum.xsum_large_accumulator()
        xsum.xsum_add(accumulator, squares)
        return xsum.xsum_round(accumulator)

    return {"xsum": Peer(add, target)}
