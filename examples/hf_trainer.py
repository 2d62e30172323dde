"""Hugging Face's Trainer, unmodified. hf_trainer.toml puts it under the gate:

accuracy-kit run hf_trainer.toml

It trains a small GPT-2 from scratch, or fine-tunes the model that it is given, such as distilbert/distilgpt2.
"""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments, set_seed

set_seed(0)
if sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
else:
    small = GPT2Config(vocab_size=256, n_positions=32, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model = AutoModelForCausalLM.from_config(small)
text = list(Path(__file__).read_bytes())
samples = [{"input_ids": text[start : start + 32], "labels": text[start : start + 32]} for start in range(0, 800, 25)]
arguments = TrainingArguments(
    "output",
    max_steps=5,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    save_strategy="no",
    report_to=[],
)
trainer = Trainer(model, arguments, train_dataset=samples)
trainer.train()
trainer.save_model()
