"""Hugging Face's Trainer with ZeRO 3, on GPUs or on the CPU. It knows nothing of accuracy-kit.

accuracy-kit run -- deepspeed --num_gpus 2 examples/deepspeed_trainer.py
"""

from pathlib import Path

import torch.distributed as dist
from deepspeed_zero import ON_GPUS, connect, settings_for
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments, set_seed

connect()
set_seed(0)
automatic = dict.fromkeys(
    ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
)
# The arguments come first, so that the model is cut over the ranks as it is made.
arguments = TrainingArguments(
    "output",
    max_steps=3,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    max_grad_norm=0.5,
    weight_decay=0.1,
    logging_steps=1,
    save_steps=3,
    report_to=[],
    ddp_backend="nccl" if ON_GPUS else "gloo",
    deepspeed={"zero_optimization": settings_for(3)["zero_optimization"], **automatic},
)
small = GPT2Config(vocab_size=256, n_positions=32, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = AutoModelForCausalLM.from_config(small)
text = list(Path(__file__).read_bytes())
samples = [{"input_ids": text[start : start + 32], "labels": text[start : start + 32]} for start in range(0, 800, 25)]
if arguments.world_size == 1:  # without GPUs, Accelerate does not see the other ranks and gives each all samples
    samples = samples[dist.get_rank() :: dist.get_world_size()]
Trainer(model, arguments, train_dataset=samples).train()
