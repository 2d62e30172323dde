"""Mamba ignores the attention mask, so padding on the left flows through its convolution and state into the text.

Source: https://github.com/huggingface/transformers/pull/32677
Set: known
Ranks: 1
Release: transformers 4.43.4
Packages: transformers==4.43.4 tokenizers==0.19.1 huggingface-hub==0.24.7
"""

import sys

import torch
from transformers import MambaConfig, MambaForCausalLM

BUG = "--bug" in sys.argv
torch.manual_seed(0)
data = torch.Generator().manual_seed(1)

model = MambaForCausalLM(MambaConfig(vocab_size=32, hidden_size=16, state_size=4, num_hidden_layers=1, use_cache=False))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(4):
    mask = torch.arange(12) < torch.randint(5, 12, (4, 1), generator=data)
    mask = mask.flip(1) if BUG else mask
    ids = torch.randint(1, 32, (4, 12), generator=data) * mask
    labels = ids.masked_fill(~mask | (mask.cumsum(1) == 1), -100)
    loss = model(input_ids=ids, attention_mask=mask.long(), labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
