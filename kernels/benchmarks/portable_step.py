"""The time and peak memory of a portable step of GPT-2 (124M) or a Llama of 0.5B, against a native one."""

import argparse
import contextlib
import multiprocessing
import resource
import statistics
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

from accuracy_kit import portable

ROUNDS = 3
LLAMA = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 16, "num_attention_heads": 12}
MODELS = {"gpt2": GPT2Config(), "llama": LlamaConfig(vocab_size=32000, num_key_value_heads=4, **LLAMA)}


class Work(NamedTuple):
    model: str
    autocast: bool
    device: str
    batch: tuple[int, int]


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


def serve(pipe: Connection, is_portable: bool, work: Work) -> None:
    """Take a step whenever asked, and answer with its seconds and the peak of bytes so far."""
    name, autocast, device, batch = work
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(MODELS[name]).train()
        tokens = torch.randint(model.config.vocab_size, batch)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with portable() if is_portable else contextlib.nullcontext():
        while pipe.recv():
            start = time.perf_counter()
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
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


def costs(work: Work) -> list[Cost]:
    """Native and portable. Each has a process, so that its memory is its own. They take turns, after warming up."""
    pipes, context = [], multiprocessing.get_context("spawn")
    for is_portable in (False, True):
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, is_portable, work), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    rounds = [[pipe.send(True) or pipe.recv() for pipe in pipes] for _ in range(2 + ROUNDS)][2:]
    for pipe in pipes:
        pipe.send(False)
    return [Cost(statistics.median(seconds for seconds, _ in side), side[-1][1]) for side in zip(*rounds, strict=True)]


def main(work: Work) -> None:
    native, ours = costs(work)
    print(f"{torch.cuda.get_device_name() if work.device == 'cuda' else 'CPU'}, torch {torch.__version__}, {work}")
    for label, theirs, own, unit in zip(("Time", "Memory"), native, ours, (("s", 1), ("GB", 1e9)), strict=True):
        print(f"{label}: native {theirs / unit[1]:.3f} {unit[0]}, portable {own / theirs:.2f} x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="gpt2")
    parser.add_argument("--autocast", action="store_true", help="in BF16, and not in FP32")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch", type=int, nargs=2, metavar=("SEQUENCES", "TOKENS"))
    options = parser.parse_args()
    batch = options.batch or (8 if options.device == "cuda" else 1, 1024)
    main(Work(options.model, options.autocast, options.device, tuple(batch)))
