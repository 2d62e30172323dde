"""TRL's `SFTTrainer` with LoRA, on a tiny random model.

accuracy-kit run -- python examples/trl_lora.py
"""

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

WORDS = 32


def trainer(folder="output"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, **sizes))
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(WORDS)}, "w0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")
    data = Dataset.from_dict({"input_ids": [torch.randint(3, WORDS, (5 + row % 4,)).tolist() for row in range(8)]})
    settings = SFTConfig(
        folder, max_steps=2, per_device_train_batch_size=4, use_cpu=True, bf16=False, save_strategy="no", report_to=[]
    )
    return SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer, peft_config=LoraConfig(r=2))


if __name__ == "__main__":
    trainer().train()
