"""Start several launchers on this machine, as on several hosts."""

import socket
import subprocess
import sys
import time

import psutil

import warm
from accuracy_kit.launch import protocol
from program import COMMAND

SCRIPT = """
import os, sys, time, torch
node = int(os.environ["ACCURACY_KIT_NODE_RANK"])
if sys.argv[1:] == ["ddp"]:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2))
else:
    os.environ.update(RANK=str(node), WORLD_SIZE="2")
    torch.manual_seed(0)
    exec(os.environ.get("BEFORE", ""))
    model = torch.nn.Linear(3, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=float(os.environ.get("RATE", 0.1)))
for step in range(1, 5):
    optimizer.zero_grad()
    model(torch.randn(4, 3)).square().sum().backward()
    optimizer.step()
    if step == 2:
        exec(os.environ.get("AFTER_TWO", ""))
"""
PLAIN = ["--", sys.executable, "train.py"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
HANG = {"AFTER_TWO": "open(f'hanging-{node}', 'w').close(); time.sleep(600)"}
# As in a collective, which fails once the other rank is gone.
COLLECTIVE = {
    "AFTER_TWO": "import fcntl; own = open(f'lock-{node}', 'w'); fcntl.flock(own, fcntl.LOCK_EX)\n"
    "open(f'hanging-{node}', 'w').close()\n"
    "while not os.path.exists(f'hanging-{1 - node}'): time.sleep(0.05)\n"
    "fcntl.flock(open(f'lock-{1 - node}'), fcntl.LOCK_EX); sys.exit('connection closed')"
}
HOST = socket.gethostname()


class Cluster:
    def __init__(self, folder, stack):
        self.folder, self.out, self._stack = folder, folder / "run", stack
        (folder / "train.py").write_text(SCRIPT)

    def start(self, node, *arguments, nodes=2, out="run", **variables):
        flags = ["--nodes", nodes, "--out", out, *([] if node is None else ["--node-rank", node])]
        process = subprocess.Popen(
            [*COMMAND, "run", *map(str, [*flags, *arguments])],
            cwd=self.folder,
            env=warm.environment({"GLOO_SOCKET_IFNAME": "lo", **variables}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def both(self, *arguments, **options):
        """Node 1 starts first."""
        return [self.start(node, *arguments, **options) for node in (1, 0)][::-1]

    def wait_for(self, *names):
        until(lambda: all((self.folder / name).exists() for name in names))

    def processes(self, node):
        wanted = {protocol.OUT_VARIABLE: str(self.out), protocol.NODE_VARIABLE: str(node)}
        found = psutil.process_iter(["environ"])
        return [process for process in found if wanted.items() <= (process.info["environ"] or {}).items()]


def until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def ended(process, status):
    printed, errors = process.communicate(timeout=200)
    assert process.returncode == status, printed + errors
    assert "error: unexpected" not in errors
    assert "\nTraceback" not in errors
    return printed + errors


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
