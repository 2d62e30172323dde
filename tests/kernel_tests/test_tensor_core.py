"""Hopper's product: each back end against exact fractions, and against results that a GPU has given."""

import math
from fractions import Fraction
from pathlib import Path

import pytest
import torch

from accuracy_kit import digest
from accuracy_kit_kernels import tensor_core
from accuracy_kit_kernels.product import Affine
from accuracy_kit_kernels.tensor_core import cpu, reference, samples
from accuracy_kit_kernels.tensor_core.samples import KINDS, differing

DTYPES = [torch.bfloat16, torch.float16]
HOPPER = Path(__file__).with_name("hopper.txt")


def factors(kind, rows, depth, columns, dtype, seed=0, device="cpu"):
    return samples.factors(kind, rows, depth, columns, dtype, torch.Generator(device).manual_seed(seed))


def exponent(number, least):
    return max(math.frexp(number)[1] - 1, least)


def in_fractions(row, column, least):
    total = 0.0
    for start in range(0, len(row), 16):
        pairs = list(zip(row[start : start + 16], column[start : start + 16], strict=True))
        if not math.isfinite(rough := sum((a * b for a, b in pairs), total)):
            total = rough
            continue
        terms = [(Fraction(a) * Fraction(b), exponent(a, least) + exponent(b, least)) for a, b in pairs if a and b]
        terms += [(Fraction(total), exponent(total, -126))] * bool(total)
        step = Fraction(2) ** (max([-133, *(own for _, own in terms)]) - 25)
        exact = sum(int(term / step) for term, _ in terms) * step
        last_place = Fraction(2) ** (exponent(float(exact), -126) - 23)
        total = float(int(exact / last_place) * last_place) if abs(exact) < 2**128 else math.copysign(math.inf, exact)
    return total


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_cpu_agrees_with_fractions_and_with_the_reference(kind, dtype):
    left, right = factors(kind, 9, 53, 6, dtype)
    least = int(math.log2(torch.finfo(dtype).tiny))
    expected = [[in_fractions(row, column, least) for column in right.T.tolist()] for row in left.tolist()]
    assert not differing(tensor_core.accumulate(left, right), torch.tensor(expected))
    left, right = (
        torch.stack(side) for side in zip(*(factors(kind, 35, 37, 70, dtype, n) for n in (1, 2)), strict=True)
    )
    start = reference.accumulate(left.flip(1), right, None)
    assert not differing(cpu.accumulate(left, right, start), reference.accumulate(left, right, start))


def digests_on(device, accumulate):
    found = {}
    for dtype in DTYPES:
        for kind in KINDS:
            left, right = (side.to(device) for side in factors(kind, 64, 200, 64, dtype))
            found[f"{dtype} {kind}"] = digest(accumulate(left, right).nan_to_num(7, math.inf, -math.inf))[:16]
    return "".join(f"{name} {bits}\n" for name, bits in found.items())


def test_the_cpu_gives_what_an_h200_gave():
    assert digests_on("cpu", tensor_core.accumulate) == HOPPER.read_text()


def test_threads_strides_and_other_rows_change_no_bit(set_threads):
    left, right = factors("wide", 130, 300, 140, torch.bfloat16)
    whole = tensor_core.accumulate(left, right)
    set_threads(3)
    assert torch.equal(tensor_core.accumulate(left.T.contiguous().T, right.contiguous()), whole)
    assert torch.equal(tensor_core.accumulate(left[7:8], right[:, 100:]), whole[7:8, 100:])
    assert torch.equal(tensor_core.accumulate(left[:, :0], right[:0]), torch.zeros_like(whole))
    assert not torch.equal(left.float() @ right.float(), whole)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_tensor_cores_agree_with_the_emulations_on_half_a_billion_results(dtype, set_threads):
    from accuracy_kit_kernels.tensor_core import gpu

    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    assert tensor_core.is_native(torch.device("cuda", 0), dtype)
    set_threads(6)
    for kind in KINDS:
        for depth in (16, 48, 75):
            left, right = factors(kind, 4608, depth, 4096, dtype, depth, "cuda")
            native = tensor_core.accumulate(left, right)
            assert not differing(native, gpu.accumulate(left[None], right[None], None)[0]), (kind, depth)
            assert not differing(native.cpu(), tensor_core.accumulate(left.cpu(), right.cpu())), (kind, depth)


@pytest.mark.gpu
def test_the_gpu_gives_the_committed_bits(monkeypatch):
    assert digests_on("cuda", tensor_core.accumulate) == HOPPER.read_text()
    monkeypatch.setenv(tensor_core.VARIABLE, "emulated")
    assert not tensor_core.is_native(torch.device("cuda", 0), torch.bfloat16)
    assert digests_on("cuda", tensor_core.accumulate) == HOPPER.read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4096, 1024, 2048), (256, 32768, 256), (8, 8192, 16384), (1000, 777, 3000)])
def test_cublas_is_used_only_where_it_gives_our_bits(shape, monkeypatch):
    left, right = factors("wide", *shape, torch.bfloat16, device="cuda")
    for affine in (Affine(), Affine(bias=right[0].clone())):
        results = [tensor_core.product(left, right, torch.bfloat16, affine) for _ in range(3)]
        with monkeypatch.context() as patch:
            patch.setenv(tensor_core.VARIABLE, "emulated")
            expected = tensor_core.product(left, right, torch.bfloat16, affine)
        assert not any(differing(result, expected) for result in results)
