"""Tensor-core numerics beside their native peers, in one process: `python tensor_core.py [PART...]`.

The parts are products, attention, steps and decoding on a GPU, and emulation on one core of the CPU.
"""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from accuracy_kit import portable
from accuracy_kit_kernels import tensor_core
from accuracy_kit_kernels.product import Affine
from portable_step import MODELS

Work = Callable[[], Any]


def seconds(work: Work, repeats: int) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - start) / repeats


def compare(label: str, native: Work, ours: Work | None = None, repeats: int = 1) -> None:
    """Without `ours`, the same work under the numerics. The two take turns, after two rounds of warming up."""
    rounds = []
    for _ in range(5):
        theirs = seconds(native, repeats)
        with contextlib.nullcontext() if ours else portable("tensor-core"):
            rounds.append((theirs, seconds(ours or native, repeats)))
    theirs, own = map(statistics.median, zip(*rounds[2:], strict=True))
    print(f"{label}: native {theirs * 1e3:.3g} ms, ours {own / theirs:.2f} x", flush=True)


def products() -> None:
    for rows, depth, columns in ((8192, 4096, 4096), (8192, 768, 3072), (768, 8192, 3072), (8192, 768, 50257)):
        left, right = (
            torch.randn(rows, depth, device="cuda").bfloat16(),
            torch.randn(columns, depth, device="cuda").bfloat16().T,
        )
        ours = partial(tensor_core.product, left, right, torch.bfloat16, Affine())
        compare(f"{rows} x {depth} x {columns}", partial(torch.mm, left, right), ours, 20)


def attend(inputs: list[torch.Tensor]) -> None:
    result = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
    torch.autograd.grad(result, inputs, result)


def attention() -> None:
    for shape in ((32, 12, 1024, 64), (1, 12, 8192, 128)):
        inputs = [torch.randn(shape, device="cuda").bfloat16().requires_grad_() for _ in range(3)]
        compare(f"attention {shape}, forward and backward", partial(attend, inputs), repeats=5)


def model_named(name: str) -> Any:
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(MODELS[name])


def step(model: Any, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> None:
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def steps() -> None:
    for name, batches in (("llama", [(32, 1024), (8, 1024), (1, 8192), (1, 16)]), ("gpt2", [(8, 1024)])):
        model = model_named(name).train()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for batch in batches:
            compare(f"a step of {name} at {batch}", partial(step, model, optimizer, torch.randint(32000, batch).cuda()))


def decoding() -> None:
    model, prompts = model_named("llama").bfloat16().eval(), torch.randint(32000, (8, 128)).cuda()
    compare(
        "16 tokens of llama",
        partial(
            model.generate,
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            min_new_tokens=16,
            max_new_tokens=16,
        ),
    )


def emulation() -> None:
    torch.set_num_threads(1)
    left, right = torch.randn(2, 1024, 1024).bfloat16()
    compare(
        "1024^3 on one core, against FP64 BLAS",
        partial(torch.mm, left.double(), right.double()),
        partial(tensor_core.accumulate, left, right),
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (products, attention, steps, decoding, emulation)}
    for name in sys.argv[1:] or parts:
        parts[name]()
