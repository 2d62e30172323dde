"""Under torchrun every rank has a launcher of its own. Check that they mean the same run, on one back end."""

import json
from typing import Any

import torch
import torch.distributed as dist

from accuracy_kit.errors import ProfileError
from accuracy_kit.launch.reference import Job
from accuracy_kit.parallel.collectives import World


def common_backend(device: torch.device) -> str:
    """Choose the back end from all ranks' devices. Hosts that chose by their own would wait for each other in vain."""
    gpu = None
    if device.type == "cuda" and dist.is_nccl_available():
        gpu = str(torch.cuda.get_device_properties(device).uuid)
    return backend_for(_gather(gpu))


def backend_for(gpus: list[str | None]) -> str:
    """NCCL needs a GPU for each rank, which no other rank shares."""
    return "nccl" if all(gpus) and len(set(gpus)) == len(gpus) else "gloo"


def agree_on(job: Job, world: World) -> Job:
    """The job with rank 0's output folder."""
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
