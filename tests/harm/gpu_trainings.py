"""`python gpu_trainings.py WAY` trains a BF16 Llama on 2,048 tokens, and saves its weights as final.pt.

NUDGE=1 changes one bit of one weight after step 5. STRICT=1 turns on torch's own switches for determinism.
"""

import os
import sys

import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

NUDGED, STEPS = "model.layers.1.mlp.up_proj.weight", 7
way = sys.argv[1]
is_graphed = way.startswith("graph")
if os.environ.get("STRICT"):
    torch.use_deterministic_algorithms(True)
    torch._inductor.config.triton.autotune_pointwise = False
if way == "liger":
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
if way == "liger-cross-entropy":
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(cross_entropy=True, fused_linear_cross_entropy=False)

torch.manual_seed(1)
config = LlamaConfig(
    vocab_size=1024, hidden_size=512, intermediate_size=1024, num_hidden_layers=2, num_attention_heads=8
)
model = AutoModelForCausalLM.from_config(config).cuda()
if way == "torchao":
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torchao import float8
    from torchao.optim import AdamW8bit

    torch.distributed.init_process_group("nccl")
    settings = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True)
    float8.convert_to_float8_training(model, config=settings, module_filter_fn=lambda _, name: name != "lm_head")
    for part in (*model.model.layers, model):
        fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = AdamW8bit(model.parameters(), 1e-3)
else:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True, capturable=is_graphed)
modes = {"compiled": "default", "reduce-overhead": "reduce-overhead"}
call = torch.compile(model, mode=modes[way]) if way in modes else model
data = torch.randint(1024, (2 * STEPS, 2, 2048), device="cuda")
tokens = data[0].clone()
if way == "callables":
    for layer in model.model.layers:
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            sample = torch.empty(2, 2048, 512, device="cuda", requires_grad=True)
            layer.mlp = torch.cuda.make_graphed_callables(layer.mlp, (sample,))
# Transformers reads the positions on the host to choose its mask, which a capture forbids.
causal = torch.ones(2048, 2048, dtype=torch.bool, device="cuda").tril().expand(2, 1, -1, -1)
masking = {"attention_mask": causal} if is_graphed or way == "masked" else {}


def passes():
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        loss = call(tokens, labels=tokens, use_cache=False, **masking).loss
    (loss / 2).backward()


def update():
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    if way == "torchao":
        float8.precompute_float8_dynamic_scale_for_fsdp(model)
    optimizer.zero_grad(set_to_none=way in modes)


class Graphed:
    """It runs the work once as it is, and from then on as a graph."""

    def __init__(self, work):
        self._work, self._stream, self._graph = work, None, None

    def __call__(self):
        if self._stream is None:
            self._stream = torch.cuda.Stream()
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._work()
            torch.cuda.current_stream().wait_stream(self._stream)
            return
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._work()
        self._graph.replay()


def last_passes_and_update():
    passes()
    update()


each_pass = Graphed(passes) if way == "graph-of-passes" else passes
whole = Graphed(last_passes_and_update) if way == "graph-of-step" else None
for step in range(1, STEPS + 1):
    if way not in modes:
        tokens.copy_(data[2 * step - 2])
        each_pass()
    tokens.copy_(data[2 * step - 1])
    if whole:
        whole()
    else:
        each_pass()
        update()
    if step == 5 and os.environ.get("NUDGE"):
        weight = model.get_parameter(NUDGED).data
        weight = getattr(weight, "_local_tensor", weight)
        getattr(weight, "_tensor", weight).view(torch.int32)[3, 5] ^= 1

weights = {name: getattr(weight.data, "_local_tensor", weight.data) for name, weight in model.named_parameters()}
torch.save({name: getattr(weight, "_tensor", weight).cpu() for name, weight in weights.items()}, "final.pt")
