"""Under SDPA, Doge's own dynamic mask takes the place of the causal one, so tokens read later tokens.

Source: https://github.com/huggingface/transformers/issues/48748
Set: known
Ranks: 1
Release: transformers 5.12.0
Packages: transformers==5.12.0 tokenizers==0.22.2 huggingface-hub==1.5.0 httpx==0.28.1 httpcore==1.0.9
"""

import sys

import torch
from transformers import DogeConfig, DogeForCausalLM

BUG = "--bug" in sys.argv
torch.manual_seed(0)
data = torch.Generator().manual_seed(1)

config = DogeConfig(
    vocab_size=32,
    hidden_size=16,
    intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    use_cache=False,
    attn_implementation="sdpa" if BUG else "eager",
)
model = DogeForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(4):
    ids = torch.randint(32, (4, 12), generator=data)
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
