"""The distributed step computes what one process of plain torch computes."""

import numpy as np
import pytest
import torch

import plain_model
from accuracy_kit import portable
from accuracy_kit.capture.adapters.base import parameters_of
from accuracy_kit.parallel.collectives import World
from accuracy_kit.profile import files, settings
from accuracy_kit.reference import components
from accuracy_kit.reference.data import Corpus
from accuracy_kit.reference.optimizer import UnfusedAdamW
from accuracy_kit.reference.trainer import Trainer
from oracles import bits
from ranks import on_ranks
from samples import generator
from training import profile_of

STEPS = 3
FP32 = "model.dtype=float32"
EXPERT_TP = ("parallel.etp=2", "parallel.egtp=1")
CASES = {
    "smoke": profile_of("smoke", FP32),
    "smoke, native": profile_of("smoke", FP32, "numerics=native"),
    "gtp": profile_of("gtp", FP32),
    "expert tp, native": profile_of("gtp", FP32, *EXPERT_TP, "numerics=native"),
    "hfsdp": profile_of("hfsdp", FP32),
    "hybrid": profile_of("hybrid", FP32),
}
# With all experts chosen, BF16 rounding cannot change a token's route.
BF16 = profile_of("smoke", "model.top_k=8")


def _train(profiles):
    world, results = World(), []
    for profile in profiles:
        trainer = Trainer(profile, components.load(profile.components), files.PASSAGE, world, torch.device("cpu"))

        def snapshot(kind, trainer=trainer):
            pieces = trainer.state.pieces(kind, parameters_of(trainer.optimizer))
            return [(name, shard._replace(local=shard.local.clone())) for name, shard in pieces]

        initial = snapshot("weight")
        steps = [(trainer.step().item(), snapshot("grad")) for _ in range(STEPS)]
        results.append((initial, steps, snapshot("weight")))
    return results


def assemble(by_rank):
    whole = {}
    for name, (local, shape, offset) in (entry for shards in by_rank for entry in shards):
        box = tuple(slice(start, start + size) for start, size in zip(offset, local.shape, strict=True))
        whole.setdefault(name, torch.full(shape, torch.nan))[box] = local
    return whole


@pytest.fixture(scope="module")
def trained():
    profiles = CASES | {"bf16": BF16}
    by_rank = on_ranks(4, _train, list(profiles.values()))
    results = {}
    for (name, profile), ranks in zip(profiles.items(), zip(*by_rank, strict=True), strict=True):
        initial, final = assemble(rank[0] for rank in ranks), assemble(rank[2] for rank in ranks)
        steps = [(ranks[0][1][step][0], assemble(rank[1][step][1] for rank in ranks)) for step in range(STEPS)]
        corpus = Corpus(files.PASSAGE, profile.data, profile.seed, torch.device("cpu"))
        results[name] = ((steps, final), plain_model.train(initial, map(corpus.batch, range(1, STEPS + 1)), profile))
    return results


def worst_error(ours, theirs):
    assert ours.keys() == theirs.keys()
    return torch.stack(
        [(ours[name] - theirs[name]).norm() / theirs[name].norm().clamp(min=1e-30) for name in ours]
    ).max()


@pytest.mark.parametrize("name", CASES)
def test_losses_gradients_and_weights_agree_in_fp32(trained, name):
    (steps, final), (plain_steps, plain_final) = trained[name]
    assert [loss for loss, _ in steps] == pytest.approx([loss for loss, _ in plain_steps], rel=1e-5)
    assert worst_error(steps[0][1], plain_steps[0][1]) < 5e-5
    assert worst_error(steps[-1][1], plain_steps[-1][1]) < 1e-3
    assert worst_error(final, plain_final) < 1e-3


def test_loss_and_gradients_agree_in_bf16(trained):
    (steps, _), (plain_steps, _) = trained["bf16"]
    assert steps[0][0] == pytest.approx(plain_steps[0][0], rel=1e-3)
    assert worst_error(steps[0][1], plain_steps[0][1]) < 0.03


def test_batches_have_masked_tokens_and_unequal_lengths():
    profile = CASES["smoke"]
    batch = Corpus(files.PASSAGE, profile.data, 0, torch.device("cpu")).batch(1)
    assert len(set(batch.present.sum(1).tolist())) > 3
    assert (batch.present & ~batch.scored).any()
    assert not (batch.scored & ~batch.present).any()
    for tokens, targets, present in zip(*batch[:3], strict=True):
        assert bytes(targets[present].tolist()) in files.PASSAGE.read_bytes()
        assert tokens[present][1:].equal(targets[present][:-1])


def test_adamw_rounds_in_the_documented_order():
    options, f = settings.Optimizer(warmup_steps=0), np.float32
    weight = torch.randn(999, generator=generator(0))
    optimizer = UnfusedAdamW([weight], options)
    w, m, v, first, second = weight.numpy().copy(), f(0), f(0), 1.0, 1.0
    for step in range(1, 6):
        weight.grad = torch.randn(999, generator=generator(step))
        with portable():
            optimizer.step()
        g, first, second = weight.grad.numpy(), first * options.beta1, second * options.beta2
        m = m * f(options.beta1) + g * f(1 - options.beta1)
        v = v * f(options.beta2) + (g * g) * f(1 - options.beta2)
        update = (m * f(options.lr / (1 - first))) / (np.sqrt(v * f(1 / (1 - second))) + f(options.eps))
        w = w * f(1 - options.lr * options.weight_decay) - update
    assert bits(weight) == bits(torch.from_numpy(w))
