"""Train several variants of a profile in one launch, which saves starting the ranks for each."""

import torch

from accuracy_kit.launch.reference import Job
from accuracy_kit.parallel.collectives import World
from accuracy_kit.profile import files, loading
from accuracy_kit.records import parts, store
from accuracy_kit.records.schema import Metadata
from accuracy_kit.reference import trainer
from ranks import on_ranks


def profile_of(name, *assignments):
    return loading.load(files.PROFILES / f"{name}.toml", loading.parse_overrides(assignments))


def job_of(out, name, *assignments, inject=None):
    profile = profile_of(name, *assignments)
    parts.write_plan(out, Metadata(name=name, profile=profile.model_dump(), injected=inject))
    return Job(
        profile=profile,
        out=out,
        data=files.PASSAGE,
        resume=profile.resume,
        import_paths=[],
        device="cpu",
        inject=inject,
    )


def train(jobs):
    """The record of each job in a dictionary."""
    for ranks in sorted({job.profile.parallel.ranks for job in jobs.values()}):
        on_ranks(ranks, _train, [job for job in jobs.values() if job.profile.parallel.ranks == ranks])
    return {key: store.read(job.out / store.FILE_NAME) for key, job in jobs.items()}


def _train(jobs):
    world = World()
    for job in jobs:
        trainer.train(job, world, torch.device("cpu"), lambda step, loss: None)
