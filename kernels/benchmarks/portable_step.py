"""The time and peak memory of a portable FP32 step of GPT-2 (124M), against a native one."""

import argparse
import contextlib
import multiprocessing
import resource
import statistics
import time
from multiprocessing.connection import Connection

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from accuracy_kit import portable

ROUNDS = 3


def serve(pipe: Connection, is_portable: bool, device: str, batch: list[int]) -> None:
    """Take a step whenever asked, and answer with its seconds and the peak of bytes so far."""
    with torch.device(device):
        model = GPT2LMHeadModel(GPT2Config()).train()
        tokens = torch.randint(model.config.vocab_size, batch)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with portable() if is_portable else contextlib.nullcontext():
        while pipe.recv():
            start = time.perf_counter()
            loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
            resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            pipe.send(
                (time.perf_counter() - start, torch.cuda.max_memory_allocated() if device == "cuda" else resident)
            )


def main(device: str, batch: list[int]) -> None:
    """Each side has a process, so that its memory is its own. They take turns, after two steps for warming up."""
    pipes, context = [], multiprocessing.get_context("spawn")
    for is_portable in (False, True):
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, is_portable, device, batch), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    rounds = [[pipe.send(True) or pipe.recv() for pipe in pipes] for _ in range(2 + ROUNDS)][2:]
    for pipe in pipes:
        pipe.send(False)
    seconds = [statistics.median(results[side][0] for results in rounds) for side in (0, 1)]
    peaks = [peak / 1e9 for _, peak in rounds[-1]]
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}, batch {batch}")
    for label, (native, ours), unit, target in (("Time", seconds, "s", 4), ("Memory", peaks, "GB", 2)):
        print(
            f"{label}: native {native:.3f} {unit}, portable {ours:.3f} {unit}, {ours / native:.2f} x, target {target}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch", type=int, nargs=2, metavar=("SEQUENCES", "TOKENS"))
    options = parser.parse_args()
    main(options.device, options.batch or ([8, 1024] if options.device == "cuda" else [1, 1024]))
