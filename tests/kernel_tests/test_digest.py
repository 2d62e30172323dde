import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracles
from accuracy_kit_kernels.digest import Plan, Shard, lane_count, pooled_sketches, summarize
from samples import BACKENDS, random_bits, seeds, spread_floats, strided, with_specials

pytestmark = [
    pytest.mark.parametrize(("backend", "device"), BACKENDS),
    pytest.mark.filterwarnings("ignore:ComplexHalf"),
]
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32),
    *(torch.int64, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16),
    *(torch.float32, torch.float64, torch.complex32, torch.complex64, torch.complex128),
]


def lanes(shards, backend):
    rows = summarize(shards, backend=backend).lanes.tolist()
    return [sum(lane) % 2**64 for lane in zip(*rows, strict=True)][: lane_count(shards[0].local.dtype)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_matches_the_definition(backend, device, dtype):
    for shape in [(), (0,), (3, 0), (1,), (7, 331)]:
        tensor = random_bits(shape, dtype, 1)
        assert lanes([Shard.whole(tensor.to(device))], backend) == oracles.lanes(tensor)
    assert lanes([Shard.whole(strided(tensor.to(device)))], backend) == oracles.lanes(tensor)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_statistics_match_float64(backend, device, dtype):
    tensor = random_bits((5000,), dtype, 2)
    if dtype.to_real() == torch.float64:
        tensor = with_specials(spread_floats((5000,), 2).double(), 2).view(dtype)
    values = tensor.view(dtype.to_real()).double()
    finite = values[values.isfinite()]
    squares, largest, others = summarize([Shard.whole(tensor.to(device))], backend=backend).statistics[0].tolist()
    assert squares == pytest.approx(finite.square().sum().item(), rel=1e-12)
    assert (largest, others) == (finite.abs().max().item(), len(values) - len(finite))


@given(seeds, st.lists(st.integers(1, 14), min_size=1, max_size=3), st.sampled_from(DTYPES), st.data())
def test_shards_cut_on_any_dimension_add_up(backend, device, seed, shape, dtype, data):
    tensor = random_bits(shape, dtype, seed)
    cuts = [data.draw(st.integers(0, size)) for size in shape]
    halves = [[slice(0, cut), slice(cut, size)] for cut, size in zip(cuts, shape, strict=True)]
    shards = [
        Shard(tensor.to(device)[box], tuple(shape), tuple(side.start for side in box))
        for box in itertools.product(*halves)
    ]
    assert lanes(shards, backend) == oracles.lanes(tensor)


@pytest.mark.parametrize("threads", [1, 3])
def test_large_tensors_in_one_call(backend, device, threads, set_threads):
    set_threads(threads)
    big = with_specials(spread_floats((1201, 1031), 3), 3)

    def shards(big):
        cut = Shard(big[:, 5:].contiguous(), (1201, 1031), (0, 5))
        return [Shard.whole(big), Shard.whole(big.T), cut, Shard.whole(big.view(torch.bfloat16).flatten()[3:])]

    result, expected = (summarize(shards(big.to(device)), backend=backend), summarize(shards(big), backend="reference"))
    assert result.lanes.tolist() == expected.lanes.tolist()
    torch.testing.assert_close(result.statistics.cpu(), expected.statistics, rtol=1e-12, atol=0)
    assert summarize(shards(big.to(device)), statistics=False, backend=backend).lanes.equal(result.lanes)


def test_positions_beyond_two_to_the_32(backend, device):
    local = spread_floats((3, 700), 4)
    place = ((2**23, 2**12), (2**23 - 3, 1000))
    assert lanes([Shard(local.to(device), *place)], backend) == lanes([Shard(local, *place)], "reference")
    assert lanes([Shard(local, *place)], "reference") != lanes([Shard(local, place[0], (2**20 - 3, 1000))], "reference")


def test_lazy_conjugates_are_resolved(backend, device):
    tensor = random_bits((9,), torch.complex64, 5).nan_to_num()
    assert lanes([Shard.whole(tensor.to(device).conj())], backend) == oracles.lanes(tensor.conj().resolve_conj())


def test_refuses_a_shard_outside_its_tensor(backend, device):
    with pytest.raises(ValueError, match="does not lie inside"):
        summarize([Shard(torch.ones(3, device=device), (4,), (2,))], backend=backend)


def sketch(shards, backend):
    return summarize(shards, sketch=True, backend=backend).statistics[:, 3:].sum(0).tolist()


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if not dtype.is_complex], ids=str)
def test_the_sketch_matches_the_definition_across_a_band(backend, device, dtype):
    values = torch.randn(12_000, generator=torch.Generator().manual_seed(6)) * 20
    tensor = (values if dtype.is_signed else values.abs()).to(dtype)
    if dtype.is_floating_point and dtype.itemsize > 1:
        tensor[[5, 7000]] = torch.tensor([torch.inf, torch.nan], dtype=dtype)
    first = 3 * 2**17 - 5500
    shard = Shard(tensor.to(device), (2**20,), (first,))
    assert sketch([shard], backend) == pytest.approx(oracles.sketch(tensor.double().tolist(), first), abs=1e-9)
    with_sketch, without = (summarize([shard], sketch=wanted, backend=backend) for wanted in (True, False))
    assert with_sketch.lanes.equal(without.lanes)
    torch.testing.assert_close(with_sketch.statistics[:, :3], without.statistics, rtol=1e-12, atol=0)


def test_the_sketches_of_shards_add_up(backend, device):
    whole = torch.randn(301, 1031, generator=torch.Generator().manual_seed(7))
    boxes = [(slice(0, 150), slice(0, 1031)), (slice(150, 301), slice(0, 40)), (slice(150, 301), slice(40, 1031))]
    shards = [Shard(whole.to(device)[box], (301, 1031), (box[0].start, box[1].start)) for box in boxes]
    expected = pytest.approx(sketch([whole], "reference"), abs=1e-9)
    assert sketch(shards, backend) == expected
    assert sketch([whole.to(device)], backend) == expected


def test_a_sketch_has_about_the_length_of_its_tensor_whatever_the_structure(backend, device):
    noise, tensors = torch.randn(1024, 768, generator=torch.Generator().manual_seed(8)), []
    for part in [(...,), (3,), (slice(None), 5), (slice(0, 4), slice(0, 4)), (9, 9)]:
        for filling in (noise, torch.ones_like(noise)):
            tensors.append(torch.zeros_like(noise))
            tensors[-1][part] = filling[part]
    lengths = (
        summarize([item.to(device) for item in tensors], sketch=True, backend=backend).statistics[:, 3:].norm(dim=1)
    )
    shares = [float(length / tensor.norm()) for length, tensor in zip(lengths.cpu(), tensors, strict=True)]
    assert all(0.5 < share < 1.6 for share in shares), shares


def test_no_constant_cancels_at_any_size(backend, device):
    tensors = [torch.ones(rows * 1024, device=device) for rows in range(1, 17)]
    lengths = summarize(tensors, sketch=True, backend=backend).statistics[:, 3:].norm(dim=1).cpu()
    assert ((lengths / (1024 * torch.arange(1, 17)).sqrt() - 1).abs() < 0.5).all()


def test_no_two_elements_of_a_row_or_a_column_cancel(backend, device):
    for places, least in ((range(1024), 0.7), (range(5, 2**17, 1024), 1e-3)):
        units = [Shard(torch.ones(1, device=device), (2**17,), (place,)) for place in places]
        sketches = summarize(units, sketch=True, backend=backend).statistics[:, 3:]
        assert torch.pdist(torch.cat([sketches, -sketches]).cpu()).min() > least


@pytest.mark.parametrize("shape", [(6,), (6, 1), (6, 700), (6, 3, 5), (2, 2**14)], ids=str)
def test_a_pooled_sketch_is_the_sum_over_the_samples(backend, device, shape):
    batch = torch.randn(shape, generator=torch.Generator().manual_seed(9))
    expected = pytest.approx(sketch(list(batch), "reference"), abs=1e-9)
    assert pooled_sketches([batch.to(device), strided(batch.flip(0).to(device))], backend).tolist() == [expected] * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sketched", [False, True])
def test_whole_rows_of_half_precision_keep_their_extremes(backend, device, dtype, sketched):
    anything = random_bits((17 * 1024 + 5,), dtype, 10)
    subnormal = (anything.view(torch.int16) & -0x7F81).view(dtype)
    huge, one_nan = subnormal.clone(), subnormal.clone()
    huge[1001], one_nan[2000] = torch.finfo(dtype).min, torch.nan
    for tensor in (anything, anything.nan_to_num(0, 0, 0), subnormal, huge, one_nan):
        place = ((2**20,), (2**17 + 3 * 1024,))
        found = summarize([Shard(tensor.to(device), *place)], sketch=sketched, backend=backend)
        expected = summarize([Shard(tensor, *place)], sketch=sketched, backend="reference")
        assert found.lanes.tolist() == expected.lanes.tolist()
        ours, theirs = found.statistics[0].tolist(), expected.statistics[0].tolist()
        assert ours[:3] == [pytest.approx(theirs[0], rel=1e-12, abs=0), *theirs[1:3]]
        assert ours[3:] == pytest.approx(theirs[3:], rel=0, abs=1e-12 * theirs[0] ** 0.5)


def test_a_plan_reads_its_tensors_where_they_are_now(backend, device):
    def shards(seed):
        shapes = {torch.float32: (2, 3, 4), torch.bfloat16: (9000,), torch.int64: (), torch.float16: (0,)}
        box, *others = (spread_floats(shape, seed, -3, 3).to(device, dtype) for dtype, shape in shapes.items())
        return [Shard(box, (4, 5, 6), (1, 2, 1)), *map(Shard.whole, others)]

    first, later = shards(11), shards(12)
    plan = Plan(first, sketch=True, backend=backend)
    for own in (first, later, first):
        rows = plan.read([shard.local for shard in own])
        expected = summarize(own, sketch=True, backend="reference")
        assert rows[:, :8].equal(expected.lanes)
        torch.testing.assert_close(rows[:, 8:].view(torch.float64), expected.statistics, rtol=1e-12, atol=1e-9)
    box, *others = (shard.local for shard in later)
    for changed in (box[:1], box.view(4, 3, 2), box.int(), strided(box), box._neg_view(), box.to("meta")):
        assert plan.read([changed, *others]) is None
    assert plan.read(others) is None
    with pytest.raises(ValueError, match="a plan is for contiguous tensors"):
        Plan([strided(box)], sketch=True, backend=backend)
