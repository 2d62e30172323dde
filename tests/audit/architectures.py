"""Train a tiny, randomly initialised Hugging Face model correctly for three steps."""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers

ROWS, LENGTH, WORDS, PAD, IMAGE = 3, 16, 64, 0, 3
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
SPECIAL = {"vocab_size": WORDS, "pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": 2}
TEXT = SIZES | SPECIAL | {"max_position_embeddings": 64}
LLAMA = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "attention_dropout": 0.1}
WINDOWED = LLAMA | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True}
VISION = SIZES | {"image_size": 16, "patch_size": 8}
T5 = SPECIAL | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": PAD}
BART = SPECIAL | {"d_model": 32, "dropout": 0.1, "decoder_start_token_id": 2}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}


def text(length=LENGTH, left=False):
    lengths = torch.randint(length // 2, length, (ROWS,)).index_fill(0, torch.randint(ROWS, (1,)), length)
    mask = (torch.arange(length) < lengths[:, None]).long()
    mask = mask.flip(1) if left else mask
    return {"input_ids": torch.randint(IMAGE + 1, WORDS, (ROWS, length)) * mask, "attention_mask": mask}


def labels_of(batch):
    return batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)


def causal():
    batch = text()
    return batch | {"labels": labels_of(batch)}


def left_padded():
    """No padded position predicts the first token."""
    batch = text(left=True)
    places = batch["attention_mask"].cumsum(1) - 1
    return batch | {"labels": labels_of(batch).masked_fill(places == 0, -100), "position_ids": places.clamp(min=0)}


def left_padded_without_positions():
    return {name: item for name, item in left_padded().items() if name != "position_ids"}


def completions():
    batch = causal()
    batch["labels"][:, :4] = -100
    return batch


def masked():
    batch = text()
    is_hidden = ((torch.rand(ROWS, LENGTH) < 0.2) | (torch.arange(LENGTH) == 2)) & batch["attention_mask"].bool()
    labels = batch["input_ids"].masked_fill(~is_hidden, -100)
    return batch | {"input_ids": batch["input_ids"].masked_fill(is_hidden, IMAGE), "labels": labels}


def classified():
    return text() | {"labels": torch.randint(2, (ROWS,))}


def tagged():
    batch = text()
    return batch | {"labels": torch.randint(2, (ROWS, LENGTH)).masked_fill(batch["attention_mask"] == 0, -100)}


def answered():
    starts = torch.randint(5, (ROWS,))
    return text() | {"start_positions": starts, "end_positions": starts + 2}


def translated():
    return text() | {"labels": labels_of(text(12))}


def images():
    return {"pixel_values": torch.randn(ROWS, 3, 16, 16), "labels": torch.randint(2, (ROWS,))}


def captioned():
    batch = text()
    batch["input_ids"][torch.arange(ROWS), batch["attention_mask"].sum(1) - 1] = WORDS
    return batch | {"pixel_values": images()["pixel_values"], "return_loss": True}


def described():
    batch = completions()
    batch["input_ids"][:, :4] = IMAGE
    return batch | {"pixel_values": images()["pixel_values"]}


def transcribed():
    return {"input_features": torch.randn(ROWS, 8, 40), "labels": labels_of(text(12))}


def spoken():
    mask = text(400)["attention_mask"]
    return {"input_values": torch.randn(ROWS, 400) * mask, "attention_mask": mask, "labels": labels_of(text(6))}


class Architecture(NamedTuple):
    model: str
    settings: dict
    batch: Callable[[], dict] = causal
    recomputes: bool = False


ARCHITECTURES = {
    "gpt2": Architecture("GPT2LMHeadModel", SPECIAL | {"n_embd": 32, "n_layer": 2, "n_head": 4}, left_padded),
    "llama": Architecture("LlamaForCausalLM", LLAMA, completions, recomputes=True),
    "llama-reward": Architecture("LlamaForSequenceClassification", LLAMA, classified),
    "mistral": Architecture("MistralForCausalLM", LLAMA | {"sliding_window": 5}),
    "qwen3": Architecture("Qwen3ForCausalLM", LLAMA, left_padded),
    "gemma2": Architecture("Gemma2ForCausalLM", WINDOWED),
    "gemma3": Architecture("Gemma3ForCausalLM", WINDOWED, left_padded, recomputes=True),
    "phi": Architecture("PhiForCausalLM", TEXT | {"resid_pdrop": 0.1}),
    "falcon": Architecture("FalconForCausalLM", TEXT | {"hidden_dropout": 0.1}),
    "opt": Architecture("OPTForCausalLM", TEXT | {"ffn_dim": 48}, left_padded_without_positions),
    "bloom": Architecture("BloomForCausalLM", SPECIAL | {"n_head": 4}, left_padded_without_positions),
    "gpt-neox": Architecture("GPTNeoXForCausalLM", TEXT | {"hidden_dropout": 0.1}, completions),
    "mamba": Architecture("MambaForCausalLM", SPECIAL | {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}),
    "lfm2": Architecture("Lfm2ForCausalLM", TEXT | {"num_key_value_heads": 2, "full_attn_idxs": [1]}),
    "bert": Architecture("BertForMaskedLM", TEXT, masked),
    "roberta": Architecture("RobertaForSequenceClassification", TEXT, classified, recomputes=True),
    "deberta": Architecture("DebertaV2ForTokenClassification", TEXT | {"relative_attention": True}, tagged),
    "modernbert": Architecture(
        "ModernBertForMaskedLM", TEXT | {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}, masked
    ),
    "electra": Architecture("ElectraForQuestionAnswering", TEXT | {"embedding_size": 16}, answered),
    "t5": Architecture("T5ForConditionalGeneration", T5, translated),
    "bart": Architecture("BartForConditionalGeneration", BART, translated, recomputes=True),
    "mixtral": Architecture("MixtralForCausalLM", LLAMA | ROUTED | {"num_local_experts": 4}),
    "qwen3-moe": Architecture(
        "Qwen3MoeForCausalLM", LLAMA | ROUTED | {"num_experts": 4, "moe_intermediate_size": 16}, left_padded
    ),
    "deepseek-v3": Architecture(
        "DeepseekV3ForCausalLM",
        TEXT
        | {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 8, "first_k_dense_replace": 1}
        | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8, "moe_intermediate_size": 16}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1},
    ),
    "switch": Architecture(
        "SwitchTransformersForConditionalGeneration",
        T5
        | {"num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
        | {"num_experts": 2, "expert_capacity": 4},
        translated,
    ),
    "gpt-oss": Architecture("GptOssForCausalLM", WINDOWED | ROUTED | {"num_local_experts": 4}),
    "vit": Architecture("ViTForImageClassification", VISION | {"hidden_dropout_prob": 0.1}, images, recomputes=True),
    "swin": Architecture(
        "SwinForImageClassification",
        {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
        images,
    ),
    "resnet": Architecture(
        "ResNetForImageClassification", {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}, images
    ),
    "convnext": Architecture(
        "ConvNextForImageClassification",
        {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "drop_path_rate": 0.1},
        images,
    ),
    "clip": Architecture(
        "CLIPModel",
        {"text_config": TEXT | {"vocab_size": WORDS + 1, "eos_token_id": WORDS}, "vision_config": VISION},
        captioned,
    ),
    "llava": Architecture(
        "LlavaForConditionalGeneration",
        {"text_config": LLAMA | {"model_type": "llama"}, "vision_config": VISION | {"model_type": "clip_vision_model"}}
        | {"image_token_index": IMAGE, "image_seq_length": 4, "vision_feature_layer": -1},
        described,
    ),
    "whisper": Architecture(
        "WhisperForConditionalGeneration", BART | {"num_mel_bins": 8, "max_source_positions": 20}, transcribed
    ),
    "wav2vec2": Architecture(
        "Wav2Vec2ForCTC",
        SIZES
        | SPECIAL
        | {"conv_dim": [8, 8], "conv_stride": [4, 3], "conv_kernel": [8, 4], "feat_extract_norm": "layer"}
        | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2, "do_stable_layer_norm": True}
        | {"mask_time_length": 2, "layerdrop": 0.0, "ctc_loss_reduction": "mean"},
        spoken,
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=ARCHITECTURES)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    transformers.set_seed(0)
    architecture = ARCHITECTURES[options.name]
    kind = getattr(transformers, architecture.model)
    model = kind(kind.config_class(**architecture.settings)).to(options.device).train()
    if architecture.recomputes:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(3):
        batch = transformers.BatchFeature(architecture.batch()).to(options.device)
        with torch.autocast(options.device, torch.bfloat16, enabled=options.dtype == "bfloat16"):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
