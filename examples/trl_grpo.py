"""TRL's GRPOTrainer or RLOOTrainer on a tiny Llama, which is rewarded for ones. It knows nothing of accuracy-kit.

accuracy-kit run --strict -- python examples/trl_grpo.py
"""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

VOCABULARY = {token: number for number, token in enumerate(["<pad>", "<eos>", *"0123456789+= "])}


def tokenizer():
    inner = Tokenizer(models.WordLevel(VOCABULARY, unk_token="<pad>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>", padding_side="left")


def reward(completions, **_):
    return [text.count("1") - 0.1 * len(text) for text in completions]


def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return LlamaForCausalLM(LlamaConfig(**sizes, **tokens, initializer_range=0.15))


def trainer(folder, rloo=False, lora=False, trainer_options=None, **settings):
    usual = {
        "max_steps": 4,
        "per_device_train_batch_size": 8,
        "num_generations": 4,
        "max_completion_length": 8,
        "learning_rate": 3e-3,
        "temperature": 0.7,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": False,
        "beta": 0.0,
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    return (RLOOTrainer if rloo else GRPOTrainer)(
        model(),
        reward,
        (RLOOConfig if rloo else GRPOConfig)(folder, **usual | settings),
        train_dataset=Dataset.from_dict({"prompt": [f"{a}+{b}=" for b in range(1, 6) for a in range(1, 21)]}),
        processing_class=tokenizer(),
        peft_config=LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None,
        **trainer_options or {},
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for switch in ("--rloo", "--lora", "--bf16"):
        parser.add_argument(switch, action="store_true")
    parser.add_argument("--updates", type=int, default=1, help="for each generation")
    parser.add_argument("--never-sync", action="store_true", help="a bug: sample from a copy of the first weights")
    asked = parser.parse_args()
    own = trainer("output", asked.rloo, asked.lora, bf16=asked.bf16, num_iterations=asked.updates)
    if asked.never_sync:
        own.model.generate = model().to(own.model.device).eval().generate
    own.train()
