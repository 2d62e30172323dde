"""What `watch` adds to the mean step of GPT-2 (124M), with a recheck every 100 steps. With `--long`, what it holds."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import GPT2Config

from accuracy_kit.capture.shield import Shield
from accuracy_kit.observing import session
from accuracy_kit.watch.plan import Plan
from recording import Training

PLAIN, SETTLING, MEASURED, EVERY = 60, 270, 200, 100
LONG_JOB = """
import os, sys, time, pathlib, psutil, torch
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters())
for step in range(1, 100_001):
    x = torch.randn(32, 8)
    optimizer.zero_grad()
    (model(x) - x[:, :1] - torch.randn(32, 1)).square().mean().backward()
    optimizer.step()
    if step in (10_000, 100_000):
        time.sleep(3)
        stored = sum(file.stat().st_size for file in pathlib.Path(sys.argv[1]).rglob("*") if file.is_file())
        job, launcher = (psutil.Process(number).memory_info().rss / 1e6 for number in (os.getpid(), os.getppid()))
        print(f"After {step:,} steps: job {job:.1f} MB, launcher {launcher:.1f} MB, stored {stored:,} bytes")
"""


def seconds(training: Training, steps: int) -> list[float]:
    taken = []
    for _ in range(steps):
        start = time.perf_counter()
        training.step()
        taken.append(time.perf_counter() - start)
    return taken


def cost(device: torch.device, folder: Path) -> None:
    """The plain steps come before and after the watched ones. The first stretches for the checks are left out."""
    training = Training(GPT2Config(), (16, 1024) if device.type == "cuda" else (1, 64), device, folder)
    plain = seconds(training, PLAIN)[10:]
    os.environ.update(Plan(str(folder), "benchmark", EVERY).as_variable())
    hooks = session.begin_watching(session.Training([training.optimizer], called=training.model), Shield())
    watched = seconds(training, SETTLING + MEASURED)
    hooks.close(finished=True)
    usual = statistics.mean([*plain, *seconds(training, PLAIN)[10:]])
    measured = watched[SETTLING:]
    print(f"plain {usual * 1e3:.1f} ms; watched {statistics.mean(measured) / usual - 1:+.2%} in the mean")
    print(
        f"an ordinary step {statistics.median(measured) / usual - 1:+.2%}, a recheck {max(measured) / usual - 1:+.0%}"
    )
    stretch = sum(watched[255:261]) / usual - 6
    print(f"a stretch for the checks, one in 1,024 steps, costs {stretch:.1f} steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--long", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.long:
            watch = [sys.executable, "-m", "accuracy_kit", "watch", "--out", scratch, "--recheck-every", str(EVERY)]
            subprocess.run([*watch, "--", sys.executable, "-c", LONG_JOB, scratch], check=True)
        else:
            cost(torch.device(options.device), Path(scratch))
