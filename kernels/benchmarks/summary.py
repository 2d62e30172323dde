"""The figures that matter most, from the other benchmarks, as one table. It needs a GPU."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import passes
import portable_step
import recording

STEPS = {"gpt2": ("GPT-2 (124M)", 3.5), "llama": ("a Llama of 0.5B", 4)}
PASSES = {
    "Digest, real gradients, FP32": "Digest of a real model's gradients, against copy bandwidth",
    "Lanes and statistics, BF16": "Digest with statistics, BF16, against copy bandwidth",
    "Norm, real gradients, FP32": "Exact norm of real gradients, against torch's inexact one",
    "Norm, FP32, all exponents": "Exact norm of values of all exponents, against torch's",
}


def rows(gpu: torch.device) -> Iterator[tuple[str, str, str]]:
    for model, (title, target) in STEPS.items():
        native, ours = portable_step.costs(portable_step.Work(model, True, "cuda", (8, 1024)))
        ratio = f"{ours.seconds / native.seconds:.1f} x {native.seconds * 1e3:.0f} ms"
        yield f"Portable against native step, BF16 autocast, {title}", ratio, f"{target} x"
    results = {result.work: result for group in (passes.digests, passes.norms) for result in group(gpu)}
    for work, title in PASSES.items():
        yield title, f"{results[work].ratio:.2f}", f"{results[work].target}"
    with tempfile.TemporaryDirectory() as folder:
        small = recording.small_training(gpu, Path(folder))
        seconds = small.seconds({"plain": contextlib.nullcontext, "recorded": small.recorder}, 2, 30)
    yield "Recording a small model", f"{seconds['recorded'] / seconds['plain'] - 1:+.0%}", "+15%"
    torch.set_num_threads(1)
    on_cpu = next(passes.digests(torch.device("cpu")))
    yield "CPU digest against xxh3, one core, 256 MB", f"{on_cpu.ratio:.2f}", f"{on_cpu.target}"


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("there is no CUDA device. `just bench` times the CPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n| Work | Measured | Target |\n|---|---|---|")
    for row in rows(torch.device("cuda", 0)):
        print(f"| {' | '.join(row)} |", flush=True)
