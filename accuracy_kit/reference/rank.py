"""What one rank does with a job, once torch.distributed is up."""

from collections.abc import Callable

import torch

from accuracy_kit.capture import environment, norm_probe
from accuracy_kit.errors import CapabilityError, ProfileError, RecordError
from accuracy_kit.launch.reference import Job
from accuracy_kit.parallel.collectives import World
from accuracy_kit.profile.imports import require
from accuracy_kit.profile.settings import Profile
from accuracy_kit.reference import components, faults
from accuracy_kit.reference.trainer import Trainer
from accuracy_kit_kernels import backends


def train(job: Job, world: World, device: torch.device, on_step: Callable[[int, float], None]) -> None:
    profile = job.profile
    _require(profile, device)
    parts = components.load(profile.components)
    reproducible = _probe_norm(profile, parts, device)
    if job.inject:
        parts = faults.inject(job.inject, parts, profile)
    trainer = Trainer(profile, parts, job.data, world, device)
    if job.resume:
        trainer.resume(job.resume)
        if trainer.optimizer.steps >= profile.steps:
            raise ProfileError(
                f"the checkpoint {job.resume} is from step {trainer.optimizer.steps}, and steps = {profile.steps}, "
                "so nothing is left to train. Raise --steps."
            )
    facts = {
        "environment": environment.describe(device, portable=profile.numerics == "portable"),
        "capabilities": {"reproducible_norm": reproducible},
    }
    with trainer.recording(job.out, facts) as recorder:
        while trainer.optimizer.steps < profile.steps:
            loss = trainer.step()
            if recorder.failure:  # this training exists for its record alone
                raise RecordError(f"rank {world.rank}: {recorder.failure}")
            on_step(trainer.optimizer.steps, loss.item())
        checkpoint = job.out / "checkpoint"
        trainer.state.save(checkpoint)
        recorder.record_checkpoint(trainer.state.read_back(checkpoint))


def _require(profile: Profile, device: torch.device) -> None:
    backends.prefer(profile.kernels)
    try:
        backends.resolve(device)
    except backends.BackendError as error:
        raise CapabilityError(f"kernels = {profile.kernels!r}: {error}.") from None
    require(profile.requires)


def _probe_norm(profile: Profile, parts: components.Components, device: torch.device) -> bool:
    failure = norm_probe.failure_of(parts.norm, device)
    if failure and profile.accuracy_mode and profile.optimizer.clip_grad > 0:
        raise CapabilityError(
            f"accuracy mode with optimizer.clip_grad = {profile.optimizer.clip_grad:g} needs a reproducible norm, and "
            f"components.norm = {profile.components.norm!r} is not one: {failure}. "
            'Set components.norm = "exact", optimizer.clip_grad = 0 or accuracy_mode = false.'
        )
    return failure is None
