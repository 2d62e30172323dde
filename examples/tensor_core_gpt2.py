"""One step of the pretrained GPT-2 (124M) under BF16 autocast, on a GPU if there is one. It knows nothing of the kit.

accuracy-kit run --set numerics=tensor-core -- python examples/tensor_core_gpt2.py
"""

import sys

import torch
from transformers import AutoModelForCausalLM

device = "cuda" if torch.cuda.is_available() else "cpu"
source = sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2"
model = (
    AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16, use_kernels=False)
    .to(device, torch.float32)
    .train()
)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
torch.manual_seed(0)
tokens = torch.randint(model.config.vocab_size, (1, 1024), device=device)
with torch.autocast(device, torch.bfloat16):
    loss = model(tokens, labels=tokens, use_cache=False).loss
loss.backward()
torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
optimizer.step()
