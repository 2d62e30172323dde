"""Float reductions across real ranks are exact, and trainings on them give the committed bits everywhere."""

import functools
import math
import operator
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rank_runs
import reduction_cases as cases
from accuracy_kit import portable
from accuracy_kit.errors import PortabilityError
from accuracy_kit.portable import rank_sums
from accuracy_kit.readers.runs import open_record
from accuracy_kit.reports.comparison import describe
from accuracy_kit.verdicts import compare
from oracles import bits
from program import ROOT
from ranks import on_ranks
from samples import DEVICES
from test_everywhere import EXPECTED, MACHINES
from versions import needs_torch

pytestmark = needs_torch("2.11")


def assert_committed(folder, layout):
    record = open_record(folder / f"llama-{layout}")
    result = compare(record, open_record(EXPECTED / f"llama-{layout}" / "portable.parquet"))
    assert (record.metadata.steps, record.metadata.environment["key"]) == (6, "portable")
    assert result.verdict == "identical", describe(result)
    assert not result.findings, describe(result)


def work_on_three(device, folder):
    rank_runs.record(["ddp"], device, folder)
    return {
        "operations": cases.by_operation(device),
        "forms": cases.by_form(device),
        "others": cases.by_other_means(device),
        "resumed": rank_runs.straight_and_resumed(device),
        "traffic": cases.traffic(),
        "error": rank_runs.gradient_error("ddp"),
    }


@pytest.fixture(scope="module", params=DEVICES)
def three(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    return folder, on_ranks(3, work_on_three, request.param, folder)


def test_sums_and_means_are_exact_and_rounded_once_and_extremes_are_settled(three):
    for dtype in cases.DTYPES:
        for name in cases.OPERATIONS:
            expected = cases.expected(cases.terms(3, dtype), name)
            assert [results["operations"][name, dtype] for results in three[1]] == [expected] * 3, (name, dtype)


def test_every_form_gives_the_same_bits(three):
    expected = cases.expected(cases.terms(3, torch.float32), "avg")
    size = len(expected) // 3
    for rank, results in enumerate(three[1]):
        whole, shares, uneven = results["forms"]
        assert [form for form, result in whole.items() if result != expected] == []
        assert [form for form, result in shares.items() if result != expected[rank * size :][:size]] == []
        assert uneven == expected[sum(range(rank)) :][:rank]


def test_factors_products_and_float64(three):
    scaled = cases.expected(cases.terms(3, torch.float32) * torch.tensor(cases.FACTOR), "sum")
    values = torch.tensor([1.1, 2.1, 3.1]).tolist()
    expected = {"number": scaled, "tensor": scaled, "product": torch.tensor(math.prod(values)).item()}
    expected["float64"] = functools.reduce(operator.add, [value * 1e300 for value in values])
    assert [results["others"] for results in three[1]] == [expected] * 3


def test_ddp_gives_the_committed_record_and_agrees_with_float64(three):
    assert_committed(three[0], "ddp")
    assert max(results["error"] for results in three[1]) < 2e-5


def test_ddp_resumes_bit_for_bit_whatever_its_buckets(three):
    straight = three[1][0]["resumed"][0]
    assert [results["resumed"] for results in three[1]] == [[straight] * 3] * 3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
def test_many_ranks_values_add_exactly_in_any_order(dtype, device):
    terms = cases.terms(67, dtype, 12)
    for name, reduce in (("sum", rank_sums.total), ("avg", rank_sums.mean)):
        expected = cases.expected(terms, name)
        assert bits(reduce(terms.to(device))) == bits(reduce(terms.flip(0).to(device))) == expected


def draw(new):
    """`new` makes a tensor from a plain one."""
    torch.manual_seed(0)
    x = new(torch.arange(35.0).view(7, 5) / 35).requires_grad_()
    dropped = nn.functional.dropout(x, 0.5)
    dropped.sum().backward()
    filled = [fill(new(torch.empty(7, 5))) for fill in (nn.init.normal_, nn.init.uniform_, nn.init.trunc_normal_)]
    filled += [new(torch.empty(7, 5)).exponential_(), torch.multinomial(x, 2), torch.multinomial(x, 3, True)]
    return [dropped, x.grad, *filled, torch.randn_like(x), torch.bernoulli(x.detach()), torch.randint_like(x, 9)]


def attend(new):
    query, key, value = (new(torch.randn(2, heads, 3, 4)).requires_grad_() for heads in (4, 2, 2))
    results, mask = [], torch.randn(2, 1, 3, 3)
    for options in ({"is_causal": True}, {"attn_mask": mask}, {"dropout_p": 0.5}):
        result = nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)
        results += [result, *torch.autograd.grad(result, [query, key, value], result)]
    return results


def use_dtensors():
    from torch.distributed import tensor as dtensor

    mesh, results = dist.init_device_mesh("cpu", (2, 2)), {}
    with portable():
        results["plain"] = [bits(item) for item in (*draw(lambda x: x), *attend(lambda x: x), torch.rand(3, 5))]
        for placements in ([dtensor.Shard(0), dtensor.Shard(1)], [dtensor.Replicate(), dtensor.Shard(0)]):
            cut = functools.partial(dtensor.distribute_tensor, device_mesh=mesh, placements=placements)
            drawn = [*draw(cut), *attend(cut), dtensor.rand(3, 5, device_mesh=mesh, placements=placements)]
            results[str(placements)] = [bits(item.full_tensor()) for item in drawn]
        with pytest.raises(PortabilityError, match=r"bernoulli\.out on a DTensor"):
            torch.bernoulli(drawn[-1], out=drawn[-1])

        # As under sequence parallelism, the gradient of a replicated weight still awaits its sum.
        weight = nn.Parameter(dtensor.zeros(2, device_mesh=mesh))
        weight.grad = dtensor.DTensor.from_local(torch.full((2,), dist.get_rank() + 1.0), mesh, [dtensor.Partial()] * 2)
        torch.optim.SGD([weight], lr=1).step()
    return results, weight.to_local().tolist()


def work_on_four(folder):
    rank_runs.record(["fsdp"], "cpu", folder)
    return {"error": rank_runs.gradient_error("fsdp"), "traffic": cases.traffic(), "dtensors": use_dtensors()}


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four")
    return folder, on_ranks(4, work_on_four, folder)


def test_fsdp2_gives_the_committed_record_and_agrees_with_float64(four):
    assert_committed(four[0], "fsdp")
    assert max(results["error"] for results in four[1]) < 2e-5


def test_a_dtensor_gets_the_random_numbers_and_the_attention_of_a_plain_tensor(four):
    for results in four[1]:
        drawn = results["dtensors"][0]
        assert drawn == dict.fromkeys(drawn, drawn["plain"])


def test_dtensor_assumes_the_same_host_on_every_thread():
    from torch.distributed.tensor._collective_utils import _mesh_resources

    def count():
        return _mesh_resources.num_devices_per_host("cpu")

    with portable(), ThreadPoolExecutor(1) as pool:
        assert count() == pool.submit(count).result() == 8
    assert count() == 1


def test_an_optimizer_gets_the_sum_of_a_partial_gradient(four):
    assert [results["dtensors"][1] for results in four[1]] == [[-10, -10]] * 4


@pytest.mark.parametrize("three", ["cpu"], indirect=True)
def test_a_rank_sends_what_it_would_in_a_ring(three, four):
    for ranks, (_, everyones) in ((3, three), (4, four)):
        ring = [2 * (ranks - 1) / ranks, (ranks - 1) / ranks]
        assert [results["traffic"] for results in everyones] == [pytest.approx(ring)] * ranks


@pytest.mark.parametrize(
    ("machine", "layouts"),
    [
        pytest.param("sse", "ddp fsdp", marks=pytest.mark.sweep),
        pytest.param("this cpu", "hsdp tp", marks=pytest.mark.sweep),
        pytest.param("sse", "hsdp tp", marks=[pytest.mark.sweep, pytest.mark.long]),
        pytest.param("gpu", "fsdp", marks=pytest.mark.gpu),
        pytest.param("gpu", "hsdp tp", marks=pytest.mark.gpu),
    ],
)
def test_the_records_are_the_committed_ones(machine, layouts, tmp_path):
    (device, variables), layouts = MACHINES[machine], layouts.split()
    if variables:
        paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
        variables = os.environ | variables | {"PYTHONPATH": paths}
        subprocess.run([sys.executable, rank_runs.__file__, device, tmp_path, *layouts], env=variables, check=True)
    else:
        rank_runs.main(device, tmp_path, layouts)
    for layout in layouts:
        assert_committed(tmp_path, layout)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["hsdp", "tp"])
def test_the_other_layouts_agree_with_float64(layout):
    assert max(on_ranks(4, rank_runs.gradient_error, layout)) < 2e-5
