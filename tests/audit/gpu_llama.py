"""`python gpu_llama.py WAY` trains a Llama in BF16 on a GPU. With `--bug`, one Triton backward has a wrong factor."""

import importlib.util
import inspect
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

way = sys.argv[1]


def spoil_ligers_swiglu():
    """Triton reads a kernel's source from its file, so the changed one gets a file of its own."""
    from liger_kernel.ops import swiglu

    source = inspect.getsource(swiglu)
    assert "db_row = dc_row * silu_a" in source
    Path("spoiled.py").write_text(source.replace("db_row = dc_row * silu_a", "db_row = 1.1 * dc_row * silu_a"))
    specification = importlib.util.spec_from_file_location("spoiled", "spoiled.py")
    spoiled = sys.modules["spoiled"] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(spoiled)
    swiglu._swiglu_backward_kernel = spoiled._swiglu_backward_kernel
    swiglu._swiglu_backward_kernel_tiled = spoiled._swiglu_backward_kernel_tiled


if way.startswith("liger"):
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    is_fused = way != "liger-cross-entropy"
    apply_liger_kernel_to_llama(cross_entropy=not is_fused, fused_linear_cross_entropy=is_fused)
if "--bug" in sys.argv:
    spoil_ligers_swiglu()

torch.manual_seed(1)
config = LlamaConfig(
    vocab_size=8192,
    hidden_size=512,
    intermediate_size=1024,
    num_hidden_layers=3,
    num_attention_heads=8,
    num_key_value_heads=4,
)
model = AutoModelForCausalLM.from_config(
    config, attn_implementation="flex_attention" if way == "flex" else "sdpa"
).cuda()
is_pure = way == "liger-pure"
if is_pure:
    model.bfloat16().gradient_checkpointing_enable()
if way == "torchao":
    from torchao import float8

    float8.convert_to_float8_training(model, module_filter_fn=lambda _, name: name != "lm_head")
optimizer = torch.optim.AdamW(model.parameters(), 8e-3 if is_pure else 1e-3, fused=True)
modes = {"inductor": "default", "reduce-overhead": "reduce-overhead"}
call = torch.compile(model, mode=modes[way]) if way in modes else model
scaler = torch.amp.GradScaler(init_scale=256, enabled=way == "fp16")
for _ in range(4):
    tokens = torch.randint(1, config.vocab_size, (4, 1024), device="cuda")
    mask = torch.arange(1024, device="cuda") < torch.tensor([[1024], [700], [333], [1000]], device="cuda")
    given = {"attention_mask": mask.long()} if way in ("liger", "fp16") else {}
    with torch.autocast("cuda", torch.float16 if way == "fp16" else torch.bfloat16, enabled=not is_pure):
        loss = call(tokens * mask, labels=tokens.masked_fill(~mask, -100), use_cache=False, **given).loss
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
