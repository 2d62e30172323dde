"""What the settings of `deterministic = true` cost a BF16 step of a Llama on the GPU, with nothing recorded."""

import os
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from accuracy_kit.capture import determinism
from timing import median_seconds

CONFIG = LlamaConfig(
    vocab_size=32000, hidden_size=1536, intermediate_size=4096, num_hidden_layers=14, num_attention_heads=12
)


def main() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    determinism.switch_on()
    model = AutoModelForCausalLM.from_config(CONFIG).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step_of(tokens: torch.Tensor, is_deterministic: bool) -> Callable[[], None]:
        def step() -> None:
            torch._C._set_deterministic_algorithms(is_deterministic, warn_only=True)
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    print(f"{torch.cuda.get_device_name()}, {sum(map(torch.numel, model.parameters())) / 1e6:.0f}M parameters")
    for batch in ((8, 2048), (2, 8192)):
        tokens = torch.randint(CONFIG.vocab_size, batch, device="cuda")
        ours, free = median_seconds([step_of(tokens, True), step_of(tokens, False)], tokens.device, rounds=5, calls=2)
        print(
            f"{batch[0]} x {batch[1]} tokens: {ours * 1e3:.0f} ms against {free * 1e3:.0f} ms, {ours / free - 1:+.0%}"
        )


if __name__ == "__main__":
    main()
