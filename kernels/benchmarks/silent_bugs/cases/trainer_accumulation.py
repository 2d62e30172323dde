"""The Trainer averages the mean losses of micro-batches that have unequal numbers of labelled tokens.

Source: https://github.com/huggingface/transformers/pull/34191
Set: known
Ranks: 1
Release: transformers 4.43.4
Packages: transformers==4.43.4 tokenizers==0.19.1 huggingface-hub==0.24.7
"""

import sys
import tempfile

import torch

BUG = "--bug" in sys.argv
torch.manual_seed(0)
data = torch.Generator().manual_seed(1)

sys.modules.update(datasets=None, peft=None, deepspeed=None)  # too new for this release
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments  # noqa: E402

config = LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, use_cache=False
)
model = LlamaForCausalLM(config)
rows = [
    {"input_ids": ids, "labels": ids.masked_fill(torch.arange(12) < 1 + 7 * number % 10, -100)}
    for number, ids in enumerate(torch.randint(32, (16, 12), generator=data))
]
parts = 2 if BUG else 1
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=4 // parts,
        gradient_accumulation_steps=parts,
        max_steps=4,
        use_cpu=True,
        learning_rate=1e-3,
        optim="adamw_torch",
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=rows).train()
