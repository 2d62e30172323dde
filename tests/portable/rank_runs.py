"""Train the Llama of examples/portable_ranks.py on ranks: `python rank_runs.py DEVICE FOLDER [LAYOUT...]`.

The records under expected/llama-LAYOUT are these runs, blessed with `--baselines`.
"""

import functools
import io
import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from accuracy_kit import Recorder, digest, portable
from program import ROOT
from ranks import on_ranks

RANKS = {"ddp": 3, "fsdp": 4, "hsdp": 4, "tp": 4}


@functools.cache
def example():
    return runpy.run_path(str(ROOT / "examples" / "portable_ranks.py"))


def record(layouts, device, folder):
    if device == "cuda":
        torch.cuda.set_device(0)
    for layout in layouts:
        with portable():
            model, optimizer = example()["build"](layout, device)
            with Recorder(model, optimizer, out=folder / f"llama-{layout}"):
                example()["train"](model, optimizer, device)


def weights_of(model):
    return [digest(weight) for weight in model.parameters()]


def straight_and_resumed(device):
    """Return the weights after three steps. DDP has other buckets in its first step than later, so also on resuming."""
    build, train = example()["build"], example()["train"]
    with portable():
        model, optimizer = build("ddp", device)
        train(model, optimizer, device, 2)
        torch.save([model.state_dict(), optimizer.state_dict(), torch.get_rng_state()], saved := io.BytesIO())
        train(model, optimizer, device, 1)
        results = [weights_of(model)]
        for options in ({}, {"bucket_cap_mb": 0.01, "find_unused_parameters": True, "gradient_as_bucket_view": True}):
            model, optimizer = build("ddp", device, **options)
            weights, state, random_state = torch.load(io.BytesIO(saved.getvalue()))
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
            torch.set_rng_state(random_state)
            train(model, optimizer, device, 1)
            results.append(weights_of(model))
    return results


def gradient_error(layout):
    """Return the largest error of a gradient, in norm, against one process's in float64 on all ranks' batches."""
    build, loss_of = example()["build"], example()["loss_of"]
    with portable():
        torch.manual_seed(0)
        whole = example()["Llama"]().eval()
        model = build(layout, "cpu")[0].eval()
        batches = []
        model.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0]))
        loss_of(model, "cpu").backward()
    everyones = [torch.empty_like(batches[0]) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, batches[0].contiguous())
    tokens = torch.cat(everyones)
    logits = whole.double()(tokens)
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), (tokens.flatten() + 1) % logits.shape[-1]).backward()
    errors = []
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        gradient = ours.grad if layout == "ddp" else ours.grad.full_tensor()
        errors.append(((gradient - theirs.grad).norm() / theirs.grad.norm()).item())
    return max(errors)


def main(device, folder, layouts):
    for ranks in sorted({RANKS[layout] for layout in layouts}):
        on_ranks(ranks, record, [layout for layout in layouts if RANKS[layout] == ranks], device, folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:] or list(RANKS))
