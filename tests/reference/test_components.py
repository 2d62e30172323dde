"""Users' own components under the gate, and launches that torchrun makes."""

import subprocess
import sys

import pytest

from accuracy_kit.records import store
from accuracy_kit.verdicts import compare
from program import codes, free_port, kit, report, sets

MINE = """
from concurrent.futures import ProcessPoolExecutor
import torch
from accuracy_kit_kernels.sum_squares import root, sum_squares

def norm(tensors, all_reduce):
    return root(all_reduce(sum(sum_squares([tensor], backend="reference") for tensor in tensors)))

def refresh(groups, pool=ProcessPoolExecutor(1)):
    pool.submit(int).result()  # its worker outlives the rank, which must not hold up the launcher
    for group in groups:
        group.compute.copy_(group.to_compute_placement(group.main))

def truncating_refresh(groups):
    for group in groups:
        group.compute.copy_((group.to_compute_placement(group.main).view(torch.int32) & -65536).view(torch.float32))
"""


@pytest.mark.cold  # a warm server would end the worker that outlives its rank
@pytest.mark.sweep
def test_own_norm_and_refresh(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    kit("run", "hfsdp", "--check", *sets("components.norm=mine:norm", "components.refresh=mine:refresh"), cwd=tmp_path)
    wrong = report(
        "run", "hfsdp", "--steps", "2", *sets("components.refresh=mine:truncating_refresh"), cwd=tmp_path, expect=1
    )
    assert codes(wrong) == ["stale-weights"]


def test_a_missing_provider_fails_closed(tmp_path):
    message = kit("run", "invariant", *sets("components.norm=no_such_module:norm"), cwd=tmp_path, expect=2).stderr
    assert "reproducible norm" in message
    assert "no_such_module" in message


def two_agents(folder, *arguments_by_agent):
    port = free_port()
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    agents = [
        subprocess.Popen(
            [*launch, f"--master-port={port}", f"--node-rank={node}", "-m", "accuracy_kit", "run", *arguments],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for node, arguments in enumerate(arguments_by_agent)
    ]
    try:
        return [(agent.communicate(timeout=200)[0], agent.returncode) for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()


@pytest.fixture
def on_loopback(warm_subprocesses, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.mark.usefixtures("on_loopback")
@pytest.mark.sweep
def test_two_torchrun_agents_make_one_run(baseline, tmp_path):
    (first, first_status), (second, second_status) = two_agents(tmp_path, ["smoke", "--check"], ["smoke", "--check"])
    assert (first_status, second_status) == (0, 0), first + second
    assert (first.count("IDENTICAL"), second.count("IDENTICAL")) == (1, 0)
    (run,) = (tmp_path / "runs").iterdir()
    assert compare(store.read(run / store.FILE_NAME), baseline).passed


@pytest.mark.usefixtures("on_loopback")
def test_agents_with_different_settings_are_refused(tmp_path):
    results = two_agents(tmp_path, ["invariant"], ["invariant", *sets("seed=1")])
    assert all(status for _, status in results)
    assert "ranks 0 and 2 differ in seed" in results[0][0] + results[1][0]
