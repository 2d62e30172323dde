"""One rank's trainer, and what it does with a job once torch.distributed is up."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from accuracy_kit.capture import environment, norm_probe
from accuracy_kit.errors import CapabilityError, ProfileError, RecordError
from accuracy_kit.explain.watcher import tracing
from accuracy_kit.launch.reference import Job
from accuracy_kit.noise import watcher
from accuracy_kit.observing.recorder import Recorder
from accuracy_kit.parallel.collectives import ExpertMesh, Mesh, World
from accuracy_kit.parallel.grid import dense_grid, expert_grid, share
from accuracy_kit.profile.imports import require
from accuracy_kit.profile.settings import Profile
from accuracy_kit.reference import components, faults
from accuracy_kit.reference.arithmetic import Arithmetic, PortableArithmetic
from accuracy_kit.reference.components import Components
from accuracy_kit.reference.data import Batch, Corpus
from accuracy_kit.reference.experts import Placement
from accuracy_kit.reference.parallelize import ParallelModel
from accuracy_kit.reference.state import State
from accuracy_kit_kernels import backends
from accuracy_kit_kernels.dispatch import unintercepted


class Trainer:
    def __init__(self, profile: Profile, parts: Components, data: Path, world: World, device: torch.device) -> None:
        self._profile, self._parts, self._world, self._device = profile, parts, world, device
        grid = dense_grid(profile.parallel)
        placement = Placement(
            Mesh(world, grid), ExpertMesh(world, expert_grid(profile.parallel)), profile.combine, parts.combine
        )
        self._data_peers = world.group(grid, "gtp", "inner", "outer")
        portable = profile.numerics == "portable"
        self._arithmetic = PortableArithmetic(profile.data.global_batch, world.everyone) if portable else Arithmetic()
        self.corpus = Corpus(data, profile.data, profile.seed, device)
        self.model = ParallelModel(profile, placement, self._arithmetic, device)
        self.optimizer = parts.optimizer([group.flat.main for group in self.model.groups], profile.optimizer)
        self.optimizer.register_step_post_hook(self._after_update)
        self.state = State(self.model, self.optimizer, world)
        self._recorder = Recorder(self.state, self.optimizer)

    def resume(self, checkpoint: Path) -> None:
        self.state.load(checkpoint)
        self._refresh()

    def recording(self, out: Path, facts: dict[str, Any]) -> Recorder:
        options = self._profile.record.model_dump()
        self._recorder = Recorder(
            self.state, self.optimizer, out, first_step=self.optimizer.steps, facts=facts, **options
        )
        return self._recorder

    def step(self) -> torch.Tensor:
        """Train on the next batch, and return its loss."""
        recorder, number = self._recorder, self.optimizer.steps + 1
        batch = self.corpus.batch(number)
        recorder.record_values("rng", "data", torch.tensor(self.corpus.draws(number)))
        with self._arithmetic.context(), tracing(), watcher.if_asked():
            scored = batch.scored.sum().float()
            sums = []
            self.model.on_gather = self.state.on_gather
            for sequences in self._micro_batches():
                part = batch.rows(sequences)
                losses = self.model.forward_backward(part[:3], loss_weights=part.scored.float() / scored)
                self.model.on_gather = None
                self._record_sequences(sequences, part, losses)
                sums.append(losses.masked_fill(~part.scored, 0.0).sum(1))
            loss = torch.cat(self._data_peers.gather_rows(torch.cat(sums), "loss")).sum() / scored
            recorder.record_values("loss", "loss", loss)

            self._arithmetic.finish(self.model.groups, self.model.names, self.model.peaks)
            recorder.record_gradients()
            norm = self._norm("grad_norm", lambda main: main.grad)
            recorder.record_values("clip_coef", "clip_coef", self.optimizer.clip(norm))
            self.optimizer.step()
        return loss

    def _micro_batches(self) -> Iterator[range]:
        """Every rank runs as many as the busiest, if need be empty ones, since they share collectives."""
        data, peers = self._profile.data, self._data_peers
        mine = share(data.global_batch, peers.size, peers.index)
        for start in range(0, len(share(data.global_batch, peers.size, 0)), data.micro_batch):
            yield mine[start : start + data.micro_batch]

    def _after_update(self, *_: Any) -> None:
        self._refresh()
        self._norm("param_norm", lambda main: main)

    @unintercepted
    def _refresh(self) -> None:
        self._parts.refresh([group.flat for group in self.model.groups])

    def _norm(self, kind: str, buffer: Callable[[torch.Tensor], Any]) -> torch.Tensor:
        held = [piece for group in self.model.groups for piece in group.held(buffer(group.flat.main))]
        norm = self._parts.model_norm(held, self._world.everyone, self._device, self._parts.norm)
        self._recorder.record_values(kind, kind, norm.value, counted=norm.elements)
        return norm.value

    @unintercepted
    def _record_sequences(self, sequences: range, batch: Batch, losses: torch.Tensor) -> None:
        names = [f"sequence.{index}" for index in sequences]
        self._recorder.record_tensors("input", zip(names, torch.stack(batch, 1), strict=True))
        for name, values in zip(names, losses, strict=True):
            self._recorder.record_values("token_loss", name, values)


def train(job: Job, world: World, device: torch.device, on_step: Callable[[int, float], None]) -> None:
    profile = job.profile
    backends.prefer(profile.kernels)
    try:
        backends.resolve(device)
    except backends.BackendError as error:
        raise CapabilityError(f"kernels = {profile.kernels!r}: {error}.") from None
    require(profile.requires)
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
        "environment": environment.describe(device, "portable" if profile.numerics == "portable" else None),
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


def _probe_norm(profile: Profile, parts: Components, device: torch.device) -> bool:
    failure = norm_probe.failure_of(parts.norm, device)
    if failure and profile.accuracy_mode and profile.optimizer.clip_grad > 0:
        raise CapabilityError(
            f"accuracy mode with optimizer.clip_grad = {profile.optimizer.clip_grad:g} needs a reproducible norm, and "
            f"components.norm = {profile.components.norm!r} is not one: {failure}. "
            'Set components.norm = "exact", optimizer.clip_grad = 0 or accuracy_mode = false.'
        )
    return failure is None
