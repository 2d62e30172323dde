"""An attention mask of ones turns off the detection of packed documents, so they read each other.

Source: https://github.com/huggingface/transformers/pull/46634
Set: known
Ranks: 1
Release: transformers 5.27.1, as installed
"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

BUG = "--bug" in sys.argv
torch.manual_seed(0)
data = torch.Generator().manual_seed(1)

config = LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, use_cache=False
)
model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
positions = torch.cat([torch.arange(5), torch.arange(7)]).expand(4, 12)
for _ in range(4):
    ids = torch.randint(32, (4, 12), generator=data)
    mask = torch.ones_like(ids) if BUG else None
    labels = ids.masked_fill(positions == 0, -100)
    loss = model(input_ids=ids, position_ids=positions, attention_mask=mask, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
