"""Start a job's ranks: fork them from one process that has loaded torch, or join torchrun's launch."""

import contextlib
import faulthandler
import importlib
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from accuracy_kit.errors import AccuracyKitError, CapabilityError, ProfileError
from accuracy_kit.launch.protocol import OUT_VARIABLE, Reporter
from accuracy_kit.launch.reference import Job
from accuracy_kit.parallel.collectives import World
from accuracy_kit.records import gc_pause
from accuracy_kit.reference import trainer, warmup


def run(job: Job, events: int, waits: int) -> NoReturn:
    """Run the ranks, which report on the pipe `events` and note in the file `waits` what they wait for."""
    sys.path.extend(map(str, job.import_paths))
    # A rank that wakes would otherwise preempt its sender, which triples a collective's time on few cores.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)  # a thread pool would not survive the fork
    if job.join:
        _run_and_exit(Reporter(events, waits, job.join.rank), partial(_join, job))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with gc_pause.loading():  # the collector would touch, and so copy, every page in every rank
        if job.device == "cpu" and job.profile.kernels in ("auto", "numba"):
            warmup.load_cpu_kernels()
        if job.profile.numerics == "portable":
            importlib.import_module("accuracy_kit.portable.mode")  # once, and not in each rank
    children = {}
    for index in range(job.profile.parallel.ranks):
        reporter = Reporter(events, waits, index)
        child = os.fork()
        if child == 0:
            _run_and_exit(reporter, partial(_be_rank, job, index))
        children[child] = reporter
    _report_ends(children)
    os._exit(0)


def _report_ends(children: dict[int, Reporter]) -> None:
    while children:
        child, status = os.wait()
        reporter = children.pop(child)
        if os.WIFSIGNALED(status):
            reporter.send("killed", message=signal.Signals(os.WTERMSIG(status)).name)
        else:
            reporter.send("exited", message=str(os.WEXITSTATUS(status)))


def _be_rank(job: Job, index: int, reporter: Reporter) -> None:
    ranks, device = job.profile.parallel.ranks, _choose_device(job, index)
    meeting = dist.FileStore(str(job.out / "parts" / "store"), ranks)
    dist.init_process_group("gloo", store=meeting, rank=index, world_size=ranks, timeout=_patience(job))
    _train(job, device, reporter)


def _join(job: Job, reporter: Reporter) -> None:
    assert job.join
    device = _choose_device(job, job.join.local_rank)
    reporter.waiting_for("the other ranks to start")
    dist.init_process_group("gloo", timeout=_patience(job))
    _train(job, device, reporter)


def _train(job: Job, device: torch.device, reporter: Reporter) -> None:
    # The ranks have met over gloo, which every host has, and now choose one back end for their data.
    world = World(reporter.waiting_for, _patience(job), common_backend(device))
    if job.join:
        job = _agree_on(job, world)
    os.environ[OUT_VARIABLE] = str(job.out)
    with (job.out / "logs" / f"rank-{world.rank}.log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(job.profile.parallel.threads)
    trainer.train(job, world, device, lambda step, loss: reporter.send("step", step=step, loss=loss))
    if job.join:
        world.agree("the end")


def common_backend(device: torch.device) -> str:
    """Choose the back end from all ranks' devices. Hosts that chose by their own would wait for each other in vain."""
    gpu = None
    if device.type == "cuda" and dist.is_nccl_available():
        gpu = str(torch.cuda.get_device_properties(device).uuid)
    return backend_for(_gather(gpu))


def backend_for(gpus: list[str | None]) -> str:
    """NCCL needs a GPU for each rank, which no other rank shares."""
    return "nccl" if all(gpus) and len(set(gpus)) == len(gpus) else "gloo"


def _agree_on(job: Job, world: World) -> Job:
    """Under torchrun each rank has its own launcher. Check that all mean one job, and take rank 0's output folder."""
    assert job.join
    world.agree("the start")
    settings = job.profile.model_dump() | {
        "--device": job.device,
        "--inject": job.inject,
        "the data": job.join.data_digest,
    }
    everyone = _gather({"settings": settings, "out": str(job.out)})
    for rank, theirs in enumerate(everyone):
        for key, value in everyone[0]["settings"].items():
            if theirs["settings"].get(key) != value:
                raise ProfileError(
                    f"ranks 0 and {rank} differ in {key}: {value} and {theirs['settings'].get(key)}. "
                    "Give every host the same profile, flags and data."
                )
    job = job.model_copy(update={"out": type(job.out)(everyone[0]["out"])})
    if blind := [rank for rank, sees in enumerate(_gather((job.out / "logs").is_dir())) if not sees]:
        raise ProfileError(f"ranks {blind} cannot see {job.out}. Put --out on a file system that all hosts share.")
    return job


def _gather(value: Any) -> list[Any]:
    texts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(texts, json.dumps(value))
    return [json.loads(text) for text in texts]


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


def _run_and_exit(reporter: Reporter, work: Callable[[Reporter], None]) -> NoReturn:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    status = 1
    try:
        work(reporter)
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
