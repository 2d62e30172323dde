"""Run a function on real gloo ranks from an ordinary test."""

import faulthandler
import functools
import multiprocessing
import os
import pickle
import tempfile
import traceback
from datetime import timedelta
from multiprocessing import connection, forkserver
from pathlib import Path

import pytest
import torch
import torch.distributed as dist


@functools.cache
def _context():
    """The ranks are forks of a server that has loaded what they need."""
    forkserver.set_forkserver_preload(["warm.preload", "pytest", "program"])
    with pytest.MonkeyPatch.context() as patch:
        # The server does not get our sys.path.
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def on_ranks(count, function, *arguments, timeout=240):
    """What `function(*arguments)` returns on each rank."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            _context().Process(target=_rank, args=(rank, count, folder, function, arguments)) for rank in range(count)
        ]
        try:
            for process in processes:
                process.start()
            _await(processes, timeout)
        finally:
            for process in processes:
                process.kill()
        errors = [
            f"--- {path.stem}\n{path.read_text()}" for path in sorted(folder.glob("*.error"), key=os.path.getmtime)
        ]
        assert not errors, "\n".join(errors)
        assert (statuses := [process.exitcode for process in processes]) == [0] * count, statuses
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(count)]


def _await(processes, timeout):
    """As torchrun does, give up on the others once one has crashed."""
    running = {process.sentinel: process for process in processes}
    while running and (ended := connection.wait(list(running), timeout)):
        for process in map(running.pop, ended):
            process.join()
            timeout = 1 if process.exitcode < 0 else timeout


def _rank(rank, count, folder, function, arguments):
    faulthandler.enable()
    try:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        torch.set_num_threads(1)
        store = dist.FileStore(str(folder / "store"), count)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timedelta(seconds=120))
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*arguments)))
        dist.barrier()
    except BaseException:
        (folder / f"rank {rank}.error").write_text(traceback.format_exc())
        _leave(1)
    _leave(0)


def _leave(status):
    """At once, but not without the helpers that a framework started, such as Megatron's for its checkpoints."""
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(status)
