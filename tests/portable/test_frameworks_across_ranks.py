"""Unchanged scripts on several ranks, under `accuracy-kit run --set numerics=portable`."""

import math
import sys

import pytest
import torch
import torch.distributed as dist

from accuracy_kit import portable
from accuracy_kit.readers.runs import open_record
from oracles import bits
from program import ROOT, free_port, judge, kit, sets
from ranks import on_ranks
from samples import DEVICES, spread_floats
from test_everywhere import EXPECTED, MACHINES
from versions import needs, needs_torch

pytestmark = needs_torch("2.11")

VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "1"}


def run(folder, out, ranks, command, variables):
    script, *arguments = command.split()
    launch = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launch += [f"--nproc-per-node={ranks}", ROOT / "examples" / script, *arguments]
    kit(
        "run", *sets("numerics=portable"), "--out", out, "--", *launch, cwd=folder, env=VARIABLES | variables, cold=True
    )
    assert open_record(folder / out).metadata.environment["key"] == "portable"
    return folder / out


@pytest.mark.sweep
@pytest.mark.long
def test_the_launched_example_gives_the_committed_record(tmp_path):
    made = run(tmp_path, "run", 4, "portable_ranks.py tp", {})
    assert judge(made, EXPECTED / "llama-tp" / "portable.parquet")["verdict"] == "identical"


@pytest.mark.sweep
@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "command"),
    [
        (3, "hf_trainer.py"),
        (4, "megatron/train.py --steps 2 --tp 2 --distributed-optimizer"),
        (3, "deepspeed_zero.py --steps 2 --stage 3"),
    ],
)
def test_a_framework_gives_one_record_on_two_instruction_sets(ranks, command, tmp_path):
    here, there = (run(tmp_path, name, ranks, command, MACHINES[name][1]) for name in ("this cpu", "sse"))
    result = judge(here, there)
    assert (result["verdict"], result["findings"]) == ("identical", [])


def draw_as_megatron_does(device):
    with portable():
        from megatron.core.tensor_parallel import random

        random.model_parallel_cuda_manual_seed(1, tp_rank=dist.get_rank(), ep_rank=0, etp_rank=0)
        with random.get_cuda_rng_tracker().fork():
            own = torch.rand(4, device=device)
        shared = torch.rand(4, device=device)
        # Megatron's seeds for the two streams.
        expected = [
            torch.rand(4, generator=torch.Generator().manual_seed(seed)) for seed in (2719 + dist.get_rank(), 1)
        ]
    return [bits(own), bits(shared)] == list(map(bits, expected))


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=[pytest.mark.sweep, pytest.mark.long]),
        pytest.param("cuda", marks=[pytest.mark.gpu, needs("megatron-core")]),
    ],
)
def test_megatrons_ranks_keep_their_own_random_streams(device):
    assert on_ranks(2, draw_as_megatron_does, device) == [True, True]


def step_with_sharded_state():
    with portable():
        from torch.distributed.optim import ZeroRedundancyOptimizer  # which compiles torch's optimizers

        weight = torch.nn.Parameter(torch.zeros(1))
        weight.grad = torch.ones(1)
        ZeroRedundancyOptimizer([weight], torch.optim.SGD, lr=1).step()
    return weight.item()


@pytest.mark.sweep
def test_torchs_distributed_optimizers_load_and_step():
    assert on_ranks(1, step_with_sharded_state) == [-1]


@pytest.mark.parametrize("device", DEVICES)
def test_the_norms_that_deepspeed_takes_in_float64(device):
    rows = spread_floats((5, 300), 0, -30, 30).double()
    values = [0.0, 5e-324, 1e-310, 2.0, 1e300, math.inf]
    with portable():
        norms = torch.linalg.vector_norm(rows.to(device), dim=1)
        total = norms.pow(2.0).sum() ** 0.5
        roots = torch.tensor(values, dtype=torch.float64, device=device).sqrt()
    assert norms.tolist() == pytest.approx([math.hypot(*row) for row in rows.tolist()], rel=1e-10)
    assert total.item() == pytest.approx(math.hypot(*rows.flatten().tolist()), rel=1e-10)
    assert roots.tolist() == pytest.approx(list(map(math.sqrt, values)), rel=1e-13, abs=0)
    with portable():
        assert bits(norms) == bits(rows.norm(dim=1))
