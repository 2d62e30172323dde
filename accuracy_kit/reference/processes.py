"""Start a job's ranks: fork them from one process that has loaded torch, or join torchrun's launch."""

import contextlib
import faulthandler
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from accuracy_kit.errors import AccuracyKitError, CapabilityError
from accuracy_kit.launch.protocol import OUT_VARIABLE, Reporter
from accuracy_kit.launch.reference import Job
from accuracy_kit.parallel.collectives import World
from accuracy_kit.records import gc_pause
from accuracy_kit.reference import joining, rank, warmup


def run(job: Job, events: int, waits: int) -> NoReturn:
    """Run the ranks, which report on the pipe `events` and note in the file `waits` what they wait for."""
    sys.path.extend(map(str, job.import_paths))
    # A rank that wakes would otherwise preempt its sender, which triples a collective's time on few cores.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)  # a thread pool would not survive the fork
    if job.join:
        reporter = Reporter(events, waits, job.join.rank)
        _run_and_exit(reporter, lambda: _join(job, reporter))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with gc_pause.loading():  # the collector would touch, and so copy, every page in every rank
        if job.device == "cpu" and job.profile.kernels in ("auto", "numba"):
            warmup.load_cpu_kernels()
        if job.profile.numerics == "portable":
            importlib.import_module("accuracy_kit.portable.mode")  # once, and not in each rank
    _report_ends(_fork_ranks(job, events, waits))
    os._exit(0)


def _fork_ranks(job: Job, events: int, waits: int) -> dict[int, Reporter]:
    """Return each rank's reporter by its process ID."""
    store = job.out / "parts" / "store"
    children = {}
    for index in range(job.profile.parallel.ranks):
        reporter = Reporter(events, waits, index)
        child = os.fork()
        if child == 0:
            _be_rank(job, index, store, reporter)
        children[child] = reporter
    return children


def _report_ends(children: dict[int, Reporter]) -> None:
    while children:
        child, status = os.wait()
        reporter = children.pop(child)
        if os.WIFSIGNALED(status):
            reporter.send("killed", message=signal.Signals(os.WTERMSIG(status)).name)
        else:
            reporter.send("exited", message=str(os.WEXITSTATUS(status)))


def _be_rank(job: Job, index: int, store: Path, reporter: Reporter) -> NoReturn:
    def work() -> None:
        ranks = job.profile.parallel.ranks
        device = _choose_device(job, index)
        meeting = dist.FileStore(str(store), ranks)
        dist.init_process_group("gloo", store=meeting, rank=index, world_size=ranks, timeout=_patience(job))
        _train(job, _world(job, device, reporter), device, reporter)

    _run_and_exit(reporter, work)


def _join(job: Job, reporter: Reporter) -> None:
    assert job.join
    device = _choose_device(job, job.join.local_rank)
    reporter.waiting_for("the other ranks to start")
    dist.init_process_group("gloo", timeout=_patience(job))
    world = _world(job, device, reporter)
    shared = joining.agree_on(job, world)
    _train(shared, world, device, reporter)
    world.agree("the end")


def _world(job: Job, device: torch.device, reporter: Reporter) -> World:
    """The ranks have met over gloo, which every host has, and now choose one back end for their data."""
    return World(reporter.waiting_for, _patience(job), joining.common_backend(device))


def _train(job: Job, world: World, device: torch.device, reporter: Reporter) -> None:
    os.environ[OUT_VARIABLE] = str(job.out)
    with (job.out / "logs" / f"rank-{world.rank}.log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(job.profile.parallel.threads)
    rank.train(job, world, device, lambda step, loss: reporter.send("step", step=step, loss=loss))


def _choose_device(job: Job, local_rank: int) -> torch.device:
    if job.device == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise CapabilityError(
            f"--device cuda was asked for, but torch {torch.__version__} sees no GPU. "
            "Use --device cpu, or see what `accuracy-kit doctor` says."
        )
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _patience(job: Job) -> timedelta:
    """The ranks wait longer than the launcher, since it can tell what each of them was waiting for."""
    return timedelta(seconds=job.profile.timeout + 60)


def _run_and_exit(reporter: Reporter, work: Callable[[], None]) -> NoReturn:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    status = 1
    try:
        work()
        sys.stdout.flush()
        reporter.send("done")
        status = 0
    except AccuracyKitError as error:
        reporter.send("refused", message=str(error))
    except BaseException as error:
        traceback.print_exc()
        frame = traceback.extract_tb(error.__traceback__)[-1]
        reporter.send("crashed", message=f"{type(error).__name__}: {error} (at {frame.filename}:{frame.lineno})")
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
