"""On a GPU some kernels do not repeat, and none of that is a faulty device."""

import subprocess

import pytest

from program import answer
from watching import endings, job, watch

pytestmark = pytest.mark.gpu
TRAINING = """
import hashlib, sys, torch, transformers
form, flip_at = sys.argv[1], int(sys.argv[2])
torch.manual_seed(0)
sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
if form == "moe":
    config = transformers.MixtralConfig(vocab_size=512, num_key_value_heads=4, num_local_experts=4, **sizes)
else:
    config = transformers.LlamaConfig(vocab_size=512, **sizes)
model = transformers.AutoModelForCausalLM.from_config(config).cuda()
if form == "deterministic":
    torch.use_deterministic_algorithms(True)
    model.gradient_checkpointing_enable({"use_reentrant": True})
if form == "fsdp2":
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    for part in (*model.model.layers, model):
        torch.distributed.fsdp.fully_shard(part)
optimizer, step, flipped = torch.optim.AdamW(model.parameters(), 1e-3, fused=True), 0, []
scaler = torch.amp.GradScaler(init_scale=2.0**30, enabled=form == "scaled")

def flip(module, args, output):
    if step == flip_at and not flipped:
        flipped.append(step)
        output.data.view(torch.int16)[1, 2, 3] ^= 1

if flip_at:
    model.model.layers[1].mlp.up_proj.register_forward_hook(flip)
run = torch.compile(model, mode="reduce-overhead") if form == "graphed" else model
for step in range(1, 41):
    tokens = (torch.randint(512, (4, 1), device="cuda") + 3 * torch.arange(1024, device="cuda")) % 512
    with torch.autocast("cuda", torch.float16 if form == "scaled" else torch.bfloat16):
        loss = run(tokens, labels=tokens, use_cache=False).loss
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
bits = model.lm_head.weight.detach()
print("rank 0 ends with", hashlib.sha256(getattr(bits, "_local_tensor", bits).cpu().numpy().tobytes()).hexdigest())
"""


@pytest.fixture
def training(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    (tmp_path / "train.py").write_text(TRAINING)
    return lambda *arguments: job(*arguments, script=tmp_path / "train.py")


@pytest.mark.parametrize("form", ["plain", "moe", "scaled", "fsdp2", "graphed", "deterministic"])
def test_a_healthy_llama_gives_no_incident(form, training, tmp_path):
    result, found = watch(tmp_path, training(form, 0), "--recheck-every", 1)
    shown = answer("show", tmp_path / "watched")
    assert (found, shown["step"]) == ([], 40)
    assert "CUDA graphs" in shown["obstacle"] if form == "graphed" else shown["repeating"] > 0.3
    if form == "deterministic":
        alone = subprocess.run(training(form, 0), capture_output=True, text=True, check=True)
        assert endings(result.stdout) == endings(alone.stdout)


def test_a_flip_of_the_lowest_bit_names_the_card_and_the_operator(training, tmp_path):
    _, (found,) = watch(tmp_path, training("plain", 20), "--recheck-every", 10)
    assert (found["code"], found["step"], found["module"]) == ("unrepeatable", 20, "model.layers.1.mlp.up_proj")
    assert (found["operator"], "GPU-" in found["device"]) == ("aten.mm.default", True)
