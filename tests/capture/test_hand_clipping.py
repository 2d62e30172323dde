"""Accuracy mode refuses a float norm wherever it scales the gradients, and nothing else."""

import sys

import pytest

from accuracy_kit.readers.registry import open_one
from program import free_port, judge, kit, report, sets

SCRIPT = """
import math, numpy, torch
from torch import nn
{setup}
model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(3):
    optimizer.zero_grad()
    for _ in range(2):
        loss = (model(torch.randn(5, 4)) - 9).square().mean() + model[0].weight.norm()
        {backward}
    grads = [weight.grad for weight in model.parameters()]
    {clip}
    {step}
print([weight.sum().item().hex() for weight in model.parameters()])
"""
NORM = "norm = torch.stack([grad.norm() for grad in grads]).norm(); "
PYTHON_NORM = "norm = math.sqrt(sum(grad.pow(2).sum().item() for grad in grads)); "
REFUSED = {
    "in place": NORM + "[grad.mul_((0.1 / (norm + 1e-6)).clamp(max=1)) for grad in grads]",
    "never reached": "torch._foreach_mul_(grads, (1e9 / sum((g * g).sum() for g in grads).sqrt()).clamp(max=1))",
    "new tensors": NORM + "[setattr(weight, 'grad', weight.grad / norm) for weight in model.parameters()]",
    "python numbers": PYTHON_NORM + "[grad.data.mul_(0.1 / (norm + 1e-6)) for grad in grads]",
    "in the last step alone": PYTHON_NORM + "[grad.div_(norm / 0.1) for grad in grads if step == 2]",
    "then a constant": PYTHON_NORM + "[grad.mul_(0.1 / norm).mul_(math.pi) for grad in grads]",
    "back in a tensor": PYTHON_NORM + "torch._foreach_mul_(grads, grads[0].new_tensor(0.1 / norm).clamp(max=1))",
    "as alpha": PYTHON_NORM + "[grad.copy_(torch.zeros_like(grad).add_(grad, alpha=0.1 / norm)) for grad in grads]",
    "numpy": "norm = numpy.sqrt(sum((g.numpy() ** 2).sum() for g in grads)); [g.mul_(0.1 / norm) for g in grads]",
    "float32": NORM + "[grad.mul_(1 / norm.numpy()) for grad in grads]",
    "a product": "flat = torch.cat([g.flatten() for g in grads]); torch._foreach_div_(grads, (flat @ flat).sqrt())",
    "renorm": "grads[0].copy_(grads[0].renorm(2, 0, 0.01))",
    "normalize": "model[0].weight.grad = nn.functional.normalize(grads[0])",
    "in the rate": NORM + "optimizer.param_groups[0]['lr'] = 0.01 / (norm.item() + 1e-6)",
}
LEGAL = """
    print(loss.item(), math.sqrt(sum(grad.square().sum().item() for grad in grads)))
    tokens = torch.rand(50).gt(0.5).sum()
    print(torch.randn(4).abs().mean().item())
    sample_weights = torch.rand(4).sum().item()
    for grad in grads:
        torch.distributed.all_reduce(grad)
        grad.div_(2).mul_(2 / int(tokens)).div_(tokens.float()).mul_(math.pi)
        grad.mul_(24 / (4_000_037 + 1242 * step)).div_(sample_weights).mul_(2 / sample_weights)
        grad.add_(torch.randn_like(grad) * (0.01 / (2 + step) ** 0.55)).div_(2)
        grad.add_(torch.randn_like(grad), alpha=0.01 / (2 + step) ** 0.55)
    grads[0].add_(model[0].weight.detach() * math.cos(step + 1))
    optimizer.param_groups[0]["lr"] = 0.01 * math.cos(step / 7)
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), math.inf)
    torch._foreach_div_(grads, max(grad.norm(math.inf) for grad in grads))
    torch._foreach_div_(grads, accuracy_kit.reproducible_norm(grads))
    accuracy_kit.clip_grad_norm_(model.parameters(), 0.1)
    torch.compile(lambda x: model(x).sum(), backend="eager")(torch.ones(4))
"""


def command(folder, clip, setup="", backward="loss.backward()", step="optimizer.step()"):
    (folder / "train.py").write_text(SCRIPT.format(setup=setup, backward=backward, clip=clip, step=step))
    return ["--", sys.executable, "train.py"]


@pytest.mark.parametrize("how", REFUSED)
def test_clipping_by_hand_gives_no_verdict(how, tmp_path):
    message = kit("run", *sets("accuracy_mode=true"), *command(tmp_path, REFUSED[how]), cwd=tmp_path, expect=2).stderr
    assert ("reproducible norm" in message, "train.py:13" in message) == (True, True)


def test_all_else_is_legal_and_keeps_its_bits(tmp_path):
    group = f"torch.distributed.init_process_group('gloo', 'tcp://127.0.0.1:{free_port()}', world_size=1, rank=0)"
    setup = f"import accuracy_kit; scaler = torch.amp.GradScaler('cpu'); {group}"
    arguments = command(
        tmp_path, LEGAL.strip(), setup, "scaler.scale(loss).backward()", "scaler.step(optimizer); scaler.update()"
    )
    for out, mode in (("a", "true"), ("b", "false")):
        kit(
            "run",
            "--out",
            out,
            *sets(f"accuracy_mode={mode}"),
            *arguments,
            cwd=tmp_path,
            env={"GLOO_SOCKET_IFNAME": "lo"},
        )
    assert report("compare", "a", "b", cwd=tmp_path)["verdict"] == "identical"


def test_the_exact_norm_replaces_torchs_and_keeps_the_threshold(tmp_path):
    exact = sets("accuracy_mode=true", "components.norm=exact")
    imported = "from torch.nn.utils import clip_grad_norm_"
    for out, setup in (("torch", imported), ("ours", "from accuracy_kit import clip_grad_norm_")):
        kit(
            "run",
            "--out",
            out,
            *exact,
            *command(tmp_path, "clip_grad_norm_(model.parameters(), 0.1)", setup),
            cwd=tmp_path,
        )
    # torch multiplies by the norm's reciprocal where we divide, so the factors may differ in their last bit.
    assert judge(tmp_path / "torch", tmp_path / "ours", only=["grad_norm"], steps=1)["verdict"] == "identical"
    assert judge(tmp_path / "torch", tmp_path / "ours", only=["clip_coef"], rtol=1e-6)["passed"]
    assert open_one(tmp_path / "torch").metadata.capabilities["reproducible_norm"]
    by_hand = kit("run", *exact[2:], *command(tmp_path, REFUSED["in place"]), cwd=tmp_path, expect=2)
    assert "cannot make reproducible" in by_hand.stderr
