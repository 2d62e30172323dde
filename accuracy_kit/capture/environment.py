"""Describe the machine, and fingerprint the bits that torch's own kernels give on it."""

import json
import platform
import re
import sys
from typing import Any

import torch

from accuracy_kit.capture.tensors import digest
from accuracy_kit.records import digests
from accuracy_kit_kernels import backends, splitmix
from accuracy_kit_kernels.dispatch import unintercepted

# Their upgrades change what a script computes, under any numerics.
_LIBRARIES = """
    accelerate datasets deepspeed flash_attn lightning megatron.core peft pytorch_lightning torchtitan
    transformer_engine transformers trl
"""


def describe(device: torch.device, portable: str | None) -> dict[str, Any]:
    """`key` names the environment's baseline. It is that of the `portable` numerics, if there are any."""
    facts = {
        "torch": str(torch.__version__),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
    }
    key = portable
    if not portable:
        facts["probe"] = _probe(device)
        label = re.sub(r"[^\w.]+", "-", f"torch-{facts['torch']}-{device.type}")
        key = f"{label}-{digests.of_bytes(json.dumps(facts).encode())[:10]}"
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES.split()}
    return {
        "key": key,
        **facts,
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "python": platform.python_version(),
        "kernels": backends.resolve(device),
        **{name: str(version) for name, version in versions.items() if version},
    }


@unintercepted
def _probe(device: torch.device) -> str:
    """A processor's name does not predict its bits, so measure some operators that are known to vary."""
    noise = splitmix.outputs(0, torch.arange(192 * 515, device="cpu")) >> 40
    results = []
    with torch.autocast(device.type, enabled=False):
        for dtype in (torch.float32, torch.bfloat16):
            x = (noise.float() * 2.0**-22).view(192, 515).to(device, dtype)
            results += [x @ x.T, x[:7, :33] @ x[:33, :9], x.sum(), x.sum(0), x.norm(), x.softmax(1), x.exp(), x.tanh()]
            results += [x.abs().log(), x.abs().rsqrt(), x.addcmul(x, x, value=0.3), torch.ops.aten.silu(x)]
            results.append(torch.ops.aten.layer_norm(x, [515]))
    return digests.of_bytes("".join(map(digest, results)).encode())[:16]
