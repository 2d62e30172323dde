"""`python -m accuracy_kit.reference.diagnosis` prints, as JSON, what this machine can do."""

import json
from typing import Any

import torch
import torch.distributed as dist

from accuracy_kit.capture import environment, norm_probe
from accuracy_kit.parallel import norm
from accuracy_kit.portable.process_groups import OLDEST_FOR_RANKS, SUPPORTS_RANKS


def diagnose() -> dict[str, Any]:
    torch.set_num_threads(1)  # as in a rank, since the fingerprint depends on it
    devices = [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]
    backends = [name for name in ("gloo", "nccl") if dist.is_available() and dist.is_backend_available(name)]
    described = {str(device): _describe(device) for device in devices}
    needs = {
        f"portable numerics for your own script on several ranks need torch {OLDEST_FOR_RANKS}": SUPPORTS_RANKS,
    }
    limits = [limit for limit, is_met in needs.items() if not is_met]
    return {"collectives": backends, "devices": described, "limits": limits}


def _describe(device: torch.device) -> dict[str, Any]:
    failures = {name: norm_probe.failure_of(provider, device) for name, provider in norm.BUILT_IN.items()}
    return environment.describe(device, portable=None) | {"norm_failures": failures}


if __name__ == "__main__":
    print(json.dumps(diagnose()))
