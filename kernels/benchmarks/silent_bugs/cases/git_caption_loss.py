"""GIT shifts the labels and hands them to a loss that shifts them again, so it learns the token after next.

Source: https://github.com/huggingface/transformers/pull/47395
Set: known
Ranks: 1
Release: transformers 5.12.0
Packages: transformers==5.12.0 tokenizers==0.22.2 huggingface-hub==1.5.0 httpx==0.28.1 httpcore==1.0.9
"""

import sys

import torch
import torch.nn.functional as F
from transformers import GitConfig, GitForCausalLM

BUG = "--bug" in sys.argv
torch.manual_seed(0)
data = torch.Generator().manual_seed(1)

sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
config = GitConfig(
    vision_config={"image_size": 8, "patch_size": 4, **sizes},
    vocab_size=32,
    bos_token_id=1,
    eos_token_id=2,
    use_cache=False,
    **sizes,
)
model = GitForCausalLM(config).train()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)


def loss_of(ids, images):
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pixel_values": images}
    if BUG:
        return model(**inputs, labels=ids).loss
    return F.cross_entropy(model(**inputs).logits[:, -12:-1].flatten(0, 1), ids[:, 1:].flatten())


for _ in range(4):
    ids, images = torch.randint(3, 32, (4, 12), generator=data), torch.randn(4, 3, 8, 8, generator=data)
    loss_of(ids, images).backward()
    optimizer.step()
    optimizer.zero_grad()
