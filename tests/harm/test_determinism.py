"""Each library's deterministic path is taken."""

import sys

import torch
from torch.utils.checkpoint import checkpoint

from accuracy_kit.capture import determinism
from program import report

# The layout of flash-attn's interfaces, which need a GPU: a function around a backward with a switch of its own.
FLASH = """
import torch
asked = []

def _flash_attn_backward(gradient, width, deterministic=False):
    if deterministic and width == 256:
        raise RuntimeError("Deterministic backward not supported at this width")
    asked.append(deterministic)
    return gradient

class Attention(torch.autograd.Function):
    @staticmethod
    def forward(context, x, width):
        context.width = width
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return _flash_attn_backward(gradient, context.width, False), None
"""
SCRIPT = """
import os, torch, torch._inductor.config, flash_attn_interface as flash
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
assert torch._inductor.config.deterministic and torch.backends.cudnn.deterministic
assert (os.environ["FLASH_ATTENTION_DETERMINISTIC"], os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"]) == ("1", "0")
for width in (64, 256, 64):
    flash.Attention.apply(model(torch.ones(2)), width).backward()
    optimizer.step()
    torch.use_deterministic_algorithms(width == 64, warn_only=True)
assert flash.asked == [True, False, False]
"""


def test_the_libraries_switches_are_set_and_what_stays_unstable_is_named(tmp_path):
    (tmp_path / "flash_attn_interface.py").write_text(FLASH)
    (tmp_path / "train.py").write_text(SCRIPT)
    turned_off, refused = report("run", "--", sys.executable, "train.py", cwd=tmp_path)["nondeterministic"]
    assert "the script turned torch's deterministic algorithms off" in turned_off
    assert refused == "the backward pass of flash_attn_interface"


def test_attention_alone_runs_in_the_strict_mode_eager_and_compiled(monkeypatch):
    """On the CPU's kernel, which passes through the dispatcher as the GPU's do."""
    strict_mode, entries = determinism._strict_mode, []
    monkeypatch.setattr(determinism, "_strict_mode", lambda: entries.append(1) or strict_mode())

    def attend(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=True)

    def gradient(function):
        x = torch.linspace(-1, 1, 256).view(1, 2, 16, 8).requires_grad_()
        entries.clear()
        function(x).square().sum().backward()
        return x.grad, len(entries)

    expected, _ = gradient(attend)
    library = determinism.strict_attention("CPU", ("_scaled_dot_product_flash_attention_for_cpu_backward",))
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
        gradient(compiled)
        results = [gradient(way) for way in (attend, lambda x: checkpoint(attend, x, use_reentrant=False), compiled)]
        assert torch.is_deterministic_algorithms_warn_only_enabled()
    finally:
        torch._C._set_deterministic_algorithms(False)
        library._destroy()
    assert [(torch.equal(found, expected), count) for found, count in results] == [(True, 2), (True, 3), (True, 1)]
