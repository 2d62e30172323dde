import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracles
from accuracy_kit import AccuracyKitError, digest
from accuracy_kit_kernels.digest import Shard, cpu, summarize
from program import ROOT
from samples import DEVICES, generator, random_bits, seeds, spread_floats, strided


@pytest.mark.parametrize("device", DEVICES)
def test_the_same_for_any_device_and_strides(device):
    tensor = spread_floats((33, 65), 0)
    assert digest(tensor.to(device)) == digest(strided(tensor.to(device))) == oracles.digest(tensor)
    assert digest(torch.nn.Parameter(tensor.to(device))) == digest(tensor)
    assert digest(torch.ones(1, device=device).expand(5, 7)) == oracles.digest(torch.ones(5, 7))


def test_the_documented_vectors():
    vectors = re.findall(r"^\| `(torch\..*)` \| `([0-9a-f]{32})` \|$", (ROOT / "docs" / "records.md").read_text(), re.M)
    assert len(vectors) >= 6
    for expression, expected in vectors:
        assert digest(eval(expression)) == oracles.digest(eval(expression)) == expected


@given(seeds, st.sampled_from([torch.bfloat16, torch.float32, torch.float64, torch.complex128]), st.data())
def test_any_flipped_bit_changes_it(seed, dtype, data):
    tensor = random_bits((2500,), dtype, seed)
    changed = tensor.clone()
    changed.view(torch.uint8)[data.draw(st.integers(0, tensor.nbytes - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert digest(changed) != digest(tensor)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_what_plain_sums_miss(dtype):
    tensor = torch.randn(4, 1024, generator=generator(0)).to(dtype)
    pair, rectangle = tensor.clone(), tensor.clone()
    pair[0, :2] *= -1
    rectangle[:2, :2] *= -1
    zeros = torch.zeros(4, 1024, dtype=dtype)
    variants = [
        tensor,
        tensor[[1, 0, 2, 3]],
        tensor.flip(1),
        pair,
        rectangle,
        tensor.view(1024, 4),
        zeros,
        -zeros,
        zeros[:3],
    ]
    assert len({digest(variant) for variant in [*variants, zeros.int()]}) == len(variants) + 1


def test_things_without_elements_are_refused():
    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    for thing in ([1.0], torch.empty(3, device="meta"), freed):
        with pytest.raises(AccuracyKitError, match="no digest"):
            digest(thing)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32])
@pytest.mark.parametrize("first", [0, 1, 1000])
def test_the_vector_loops_hold_the_largest_sums(dtype, first):
    """Extreme words whose signs follow a digit of the keys drive a narrow sum as far as it can go."""
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    signs = [*(cpu._KEY_THIRDS.flatten(0, 1) > 0), torch.ones(1024, dtype=torch.bool)]
    rows = [torch.where(sign, *words).to(dtype) for sign in signs for words in ((0, -1), (-1, 0), (least, most))]
    shards = [Shard(row[first:], (1024,), (first,)) for row in rows]
    assert summarize(shards, backend="numba").lanes.equal(summarize(shards, backend="reference").lanes)
