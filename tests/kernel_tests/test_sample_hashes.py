import pytest
import torch

from accuracy_kit_kernels.sample_hashes import sample_hashes
from samples import BACKENDS, generator, random_bits, strided

pytestmark = pytest.mark.parametrize(("backend", "device"), BACKENDS)


def splitmix(seed, position):
    state = ((position + 1) * 0x9E3779B97F4A7C15 + seed) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def by_definition(batch, mask):
    total, batch = 0, torch.atleast_1d(batch)
    for number, sample in enumerate(batch):
        words = sample.flatten().tolist()
        kept = [
            place
            for place, word in enumerate(words)
            if (mask is None or mask[number][place * len(mask[0]) // len(words)])
            and (word != -100 or batch.dtype != torch.int64)
        ]
        if kept:
            total += (splitmix(2, sum(words[at] * (splitmix(1, at - kept[0] + 1) | 1) for at in kept)) << 28) + 1
    return total % 2**64


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
def test_the_hashes_match_the_definition(backend, device, dtype):
    cases = [(random_bits(shape, dtype, 1), None) for shape in [(), (5,), (0, 3), (3, 0)]]
    for shape in [(3, 7), (3, 5, 2), (3, 4500)]:
        batch, mask = random_bits(shape, dtype, 2), torch.rand(shape[:2], generator=generator(3)) < 0.7
        batch[0, :2] = batch[2, 4] = torch.tensor(-100).to(dtype)
        mask[1], mask[2, :-3] = False, False
        cases += [(batch, None), (batch, mask)]
    moved = [(batch.to(device), None if mask is None else strided(mask.to(device))) for batch, mask in cases]
    moved[4] = strided(moved[4][0]), None
    found = sample_hashes([*moved, None], 28, torch.empty(0, device=device).device, backend)
    expected = [by_definition(batch, None if mask is None else mask.tolist()) for batch, mask in cases]
    assert [total % 2**64 for (total,) in found.tolist()] == [*expected, 0]


def test_refuses_a_mask_of_another_shape(backend, device):
    batch = torch.ones(2, 3, dtype=torch.int64, device=device)
    with pytest.raises(ValueError, match="does not fit"):
        sample_hashes([(batch, batch.T.bool())], 28, batch.device, backend)
