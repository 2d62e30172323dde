"""What recording the default kinds at every step costs, on GPT-2 (124M) and, beside DebugMode, on a small model."""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from accuracy_kit import Recorder

Context = Callable[[], contextlib.AbstractContextManager]


class Training:
    def __init__(self, config: GPT2Config, batch: tuple[int, int], device: torch.device, folder: Path) -> None:
        self.model = GPT2LMHeadModel(config).to(device).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=device.type == "cuda")
        self.tokens = torch.randint(config.vocab_size, batch, device=device)
        self._device, self._folder = device, folder

    def step(self) -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=self._device.type == "cuda"):
            loss = self.model(self.tokens, labels=self.tokens, use_cache=False).loss
        self.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        loss.item()  # as a loop that logs does

    def recorder(self) -> Recorder:
        return Recorder(self.model, self.optimizer, out=tempfile.mkdtemp(dir=self._folder))

    def seconds(self, contexts: dict[str, Context], rounds: int, steps: int) -> dict[str, float]:
        """The median step under each context. They take turns, after a round for warming up."""
        times: dict[str, list[float]] = {name: [] for name in contexts}
        for _ in range(rounds + 1):
            for name, context in contexts.items():
                with context():
                    for _ in range(steps):
                        start = time.perf_counter()
                        self.step()
                        times[name].append(time.perf_counter() - start)
        return {name: statistics.median(taken[steps:]) for name, taken in times.items()}


@contextlib.contextmanager
def hashing() -> Iterator[None]:
    from torch.utils._debug_mode import DebugMode

    with DebugMode(), DebugMode.log_tensor_hashes():
        yield


def report(label: str, seconds: dict[str, float]) -> None:
    plain = seconds.pop("plain")
    costs = ", ".join(f"{name} {taken * 1e3:.1f} ms ({taken / plain - 1:+.1%})" for name, taken in seconds.items())
    print(f"{label}: plain {plain * 1e3:.1f} ms, {costs}", flush=True)


def small_training(device: torch.device, folder: Path) -> Training:
    config = GPT2Config(vocab_size=512, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    return Training(config, (4, 64), device, folder)


def main(device: torch.device, folder: Path) -> None:
    gpu = device.type == "cuda"
    large = Training(GPT2Config(), (16, 1024) if gpu else (4, 256), device, folder)
    contexts: dict[str, Context] = {"plain": contextlib.nullcontext, "recorded": large.recorder}
    report("GPT-2", large.seconds(contexts, *((3, 15) if gpu else (2, 2))))
    small = small_training(device, folder)
    report("Small model", small.seconds(contexts | {"recorded": small.recorder, "DebugMode": hashing}, 2, 30))
    with small.recorder():
        for step in range(1, 301):
            small.step()
            if step in (50, 300):
                on_gpu = f", {torch.cuda.memory_allocated() / 1e6:.1f} MB on the GPU" if gpu else ""
                print(f"After {step} steps: {psutil.Process().memory_info().rss / 1e6:.1f} MB resident{on_gpu}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    with tempfile.TemporaryDirectory() as scratch:
        main(torch.device(parser.parse_args().device), Path(scratch))
