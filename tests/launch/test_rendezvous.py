"""Two launchers under torchrun's own rendezvous, which gives out the ranks. Neither has a --node-rank."""

import os
import signal
import sys
from contextlib import ExitStack

import pytest

from accuracy_kit.readers.runs import open_record
from launchers import HOST, TORCHRUN, Cluster, ended
from program import free_port, judge, kit

pytestmark = pytest.mark.sweep

LOOPING = """
import pathlib
pathlib.Path(f"process-{os.environ['RANK']}").write_text(f"{os.getpid()} {node}")
torch.distributed.barrier()
pathlib.Path("looping").touch()
while True:
    torch.distributed.barrier()
    time.sleep(0.05)
"""


@pytest.fixture
def cluster(tmp_path):
    with ExitStack() as stack:
        yield Cluster(tmp_path, stack)


def start_both(cluster, *flags, **variables):
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes={nodes}", *meeting, "train.py", "ddp"]
    first = cluster.start(None, *flags, "--", *command, **variables)
    cluster.wait_for("run/hosts/0.joined")
    return [first, cluster.start(None, *flags, "--", *command, **variables)]


def test_they_make_the_record_of_one_launcher(cluster):
    for launcher in start_both(cluster):
        ended(launcher, 0)
    command = [*TORCHRUN, f"--master-port={free_port()}", "--nproc-per-node=2", "train.py", "ddp"]
    kit("run", "--out", "one", "--", *command, cwd=cluster.folder, env={"GLOO_SOCKET_IFNAME": "lo"})
    compared = judge(cluster.out, cluster.folder / "one")
    assert (compared["verdict"], compared["passed"]) == ("identical", True)


@pytest.mark.parametrize("victim", ["rank", "launcher"])
def test_what_is_killed_is_named(victim, cluster):
    launchers = start_both(cluster, *["--node-timeout", 2] * (victim == "launcher"), AFTER_TWO=LOOPING)
    cluster.wait_for("looping")
    process, node = map(int, (cluster.folder / "process-1").read_text().split())
    if victim == "rank":
        os.kill(process, signal.SIGKILL)
        for launcher in launchers:
            said = ended(launcher, 2)
            assert f"node {node} ({HOST}): the command " in said
            assert "; rank 1 ended abruptly" in said
            assert "rank 0 ended abruptly" not in said
    else:
        launchers.pop(node).kill()
        assert f"node {node} ({HOST}) was lost" in ended(launchers[0], 2)
    assert not open_record(cluster.out).metadata.finished
