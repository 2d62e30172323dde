"""How long `accuracy-kit audit` takes on GPT-2 (124M) at 8 x 1,024 tokens in BF16, beside the script alone."""

import subprocess
import sys
import tempfile
import time


def train() -> None:
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config()).cuda().train()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)
    for _ in range(3):
        tokens = torch.randint(model.config.vocab_size, (8, 1024), device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"{torch.cuda.get_device_name()}, at most {torch.cuda.max_memory_allocated() / 2**30:.0f} GiB")


def seconds_of(*command: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        subprocess.run(command, cwd=folder, check=True)
        return time.monotonic() - started


def main() -> None:
    script = [sys.executable, __file__, "train"]
    seconds_of(*script)  # it fills the disk's cache
    alone, first, second = (
        seconds_of(*before, *script) for before in ([], *[[sys.executable, "-m", "accuracy_kit", "audit", "--"]] * 2)
    )
    print(f"alone {alone:.0f} s; audited twice, in {first:.0f} s and {second:.0f} s")


if __name__ == "__main__":
    train() if sys.argv[1:] == ["train"] else main()
