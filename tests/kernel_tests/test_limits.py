"""Very large inputs, scratch memory, and the choice of back end."""

import math
import mmap
import subprocess
import sys

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from accuracy_kit_kernels import backends
from accuracy_kit_kernels.combine import combine
from accuracy_kit_kernels.digest import Shard, summarize
from accuracy_kit_kernels.sum_squares import ELEMENTS, root, rounded, sum_squares
from samples import DEVICES


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_beyond_two_to_the_31_elements(device):
    count = 2**31 + 2**20
    if device == "cpu":  # pages that are only read take no memory
        huge = torch.frombuffer(mmap.mmap(-1, 2 * count, mmap.MAP_PRIVATE), dtype=torch.bfloat16)
    else:
        huge = torch.zeros(count, dtype=torch.bfloat16, device=device)
    huge[5], huge[-3] = 3, 4
    total = sum_squares([huge])
    assert (rounded(total).item(), total[ELEMENTS].item()) == (25, count)
    ends = [Shard(huge[:8].cpu(), (count,), (0,)), Shard(huge[-8:].cpu(), (count,), (count - 8,))]
    summary = summarize([Shard.whole(huge)])
    assert summary.lanes[0].tolist() == summarize(ends, backend="reference").lanes.sum(0).tolist()
    assert summary.statistics.tolist() == [[25, 4, 0]]
    assert combine(huge.view(-1, 8), torch.tensor([[0, count // 8 - 1]], device=device))[0, 5].item() == 7


def peak_allocation(function, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        function()
    changes = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(torch.tensor([0, *(event.nbytes() for event in changes)]).cumsum(0).tolist())


@pytest.mark.parametrize("device", DEVICES)
def test_strided_inputs_need_little_scratch_memory(device):
    gappy = torch.ones(3000, 3000, 2, device=device)[..., 0].T
    assert peak_allocation(gappy.contiguous, device) >= gappy.nbytes > 16e6
    assert peak_allocation(lambda: sum_squares([gappy, gappy]), device) < 16e6
    assert peak_allocation(lambda: summarize([Shard.whole(gappy)] * 2), device) < 16e6


@pytest.mark.parametrize("device", DEVICES)
def test_the_fast_back_end_is_the_default(device):
    assert backends.resolve(torch.device(device)) == {"cpu": "numba", "cuda": "triton"}[device]


@pytest.mark.parametrize(("backend", "message"), [("triton", "does not run on cpu"), ("cuda", "there is no back end")])
def test_a_back_end_that_cannot_run_is_an_error(backend, message):
    with pytest.raises(backends.BackendError, match=message):
        sum_squares([torch.ones(1)], backend=backend)


def test_without_numba_only_asking_for_it_fails():
    script = """
import sys; sys.modules["numba"] = None
import torch
from accuracy_kit_kernels.sum_squares import root, sum_squares
print(root(sum_squares([torch.tensor([3.0, 4.0])])).item())
sum_squares([torch.ones(1)], backend="numba")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "5.0\n"
    assert "the numba back end is missing" in result.stderr


@pytest.mark.gpu
def test_a_gpu_does_not_follow_an_index_beyond_the_rows():
    result = combine(torch.ones(2, 1, device="cuda"), torch.tensor([[0, 10**9], [0, 1]], device="cuda"))
    assert math.isnan(result[0].item())
    assert result[1].item() == 2


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("value", "dtype"), [(2.0**-20, torch.float16), (2.0**-72, torch.float32)])
def test_subnormals_count_while_torch_flushes_them(value, dtype, threads, set_threads):
    values = torch.full((1 << 20,), value, dtype=dtype)
    set_threads(threads)
    assert torch.set_flush_denormal(True)
    try:
        norm, afterwards = root(sum_squares([values])).item(), (torch.tensor(2.0**-72) ** 2).item()
    finally:
        torch.set_flush_denormal(False)
    assert (norm, afterwards) == (value * 1024, 0)
