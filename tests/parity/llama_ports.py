"""Tap Hugging Face's Llama, and real Megatron-Core models with its weights."""

import torch
import torch.distributed as dist
from torch.nn import functional

from accuracy_kit import tap
from megatron_runs import example

WIDTH, HEADS, GROUPS, LAYERS, VOCABULARY, SEQUENCE = 64, 4, 2, 2, 128, 16
SLIPS = {
    None: {},
    "rope": {"rotary_interleaved": True},
    "epsilon": {"layernorm_epsilon": 1e-6},
    "activation": {"activation_func": functional.gelu},
    "scale": {"softmax_scale": WIDTH**-0.5},
    "order": {},
}


def tokens():
    return torch.randint(VOCABULARY, (2, SEQUENCE + 1), generator=torch.Generator().manual_seed(0))


def backward(logits):
    functional.cross_entropy(logits.flatten(0, 1).float(), tokens()[:, 1:].flatten()).backward()


def tapped_llama(out):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": LAYERS}
    config = LlamaConfig(**sizes, num_attention_heads=HEADS, num_key_value_heads=GROUPS, rms_norm_eps=1e-5)
    model = LlamaForCausalLM(config).eval()
    with tap(model, out):
        backward(model(tokens()[:, :-1]).logits)
    return model.state_dict()


def converted(llama, slip, rank=0, ranks=1):
    def own(weight, dim=0):
        return weight.chunk(ranks, dim)[rank]

    state = {
        "embedding.word_embeddings.weight": own(llama["model.embed_tokens.weight"]),
        "decoder.final_layernorm.weight": llama["model.norm.weight"],
        "output_layer.weight": own(llama["lm_head.weight"]),
    }
    for layer in range(LAYERS):
        old = {name.split(".")[-2]: value for name, value in llama.items() if f".layers.{layer}." in name}
        groups = [old[f"{part}_proj"].view(1 if slip == "order" else GROUPS, -1, WIDTH) for part in "qkv"]
        new = {
            "input_layernorm": old["input_layernorm"],
            "self_attention.linear_qkv": own(torch.cat(groups, 1).flatten(0, 1)),
            "self_attention.linear_proj": own(old["o_proj"], 1),
            "pre_mlp_layernorm": old["post_attention_layernorm"],
            "mlp.linear_fc1": torch.cat([own(old["gate_proj"]), own(old["up_proj"])]),
            "mlp.linear_fc2": own(old["down_proj"], 1),
        }
        state |= {f"decoder.layers.{layer}.{name}.weight": value for name, value in new.items()}
    return state


def tap_megatron(folder, llama, slips):
    script, ranks = example(), dist.get_world_size()
    script.parallel_state.initialize_model_parallel(ranks)
    script.model_parallel_cuda_manual_seed(0)
    settings = {
        "num_query_groups": GROUPS,
        "ffn_hidden_size": 96,
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": functional.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "tensor_model_parallel_size": ranks,
    }
    for slip in slips:
        shape = {"num_layers": LAYERS, "hidden_size": WIDTH, "num_attention_heads": HEADS}
        config = script.TransformerConfig(**shape | settings | SLIPS[slip])
        spec = script.get_gpt_layer_local_spec(normalization="RMSNorm")
        model = script.GPTModel(
            config, spec, VOCABULARY, SEQUENCE, position_embedding_type="rope", parallel_output=False
        )
        model.load_state_dict(converted(llama, slip, dist.get_rank(), ranks), strict=False)
        future = torch.ones(1, 1, SEQUENCE, SEQUENCE, dtype=torch.bool).triu(1)
        with tap(model, folder / f"{slip} on {ranks}"):
            backward(model(tokens()[:, :-1], torch.arange(SEQUENCE).expand(2, -1), future))
    script.parallel_state.destroy_model_parallel()
