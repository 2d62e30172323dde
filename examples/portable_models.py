"""Train a small Hugging Face model. Nothing here knows of accuracy-kit.

accuracy-kit run --set numerics=portable -- python examples/portable_models.py mixtral
"""

import argparse

import torch
import transformers

SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 24, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
GATED = {"intermediate_size": 48, "num_key_value_heads": 2, "attention_dropout": 0.1, **SIZES}
ROUTED = {"num_local_experts": 4, "router_jitter_noise": 0.01, "output_router_logits": True, **GATED}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(**SIZES),
    "llama": lambda: transformers.LlamaConfig(**GATED),
    "mixtral": lambda: transformers.MixtralConfig(**ROUTED),
}


def build(name: str, device: str, dtype: torch.dtype = torch.float32) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name](), dtype=dtype).train()
    return model, torch.optim.AdamW(model.parameters(), lr=0.01, fused=device == "cuda")


def batch(device: str) -> dict[str, torch.Tensor]:
    """Sequences that count upwards, padded to one length."""
    places = torch.arange(SIZES["max_position_embeddings"], device=device)
    tokens = (torch.randint(0, 32, (4, 1), device=device) + places) % SIZES["vocab_size"]
    is_text = places < torch.randint(12, 24, (4, 1), device=device)
    return {"input_ids": tokens, "attention_mask": is_text, "labels": tokens.masked_fill(~is_text, -100)}


def train(model: torch.nn.Module, optimizer: torch.optim.Optimizer, device: str, autocast: bool = False) -> None:
    for _ in range(20):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(**batch(device)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=CONFIGS)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--autocast", action="store_true")
    options = parser.parse_args()
    train(*build(options.model, options.device), options.device, options.autocast)
