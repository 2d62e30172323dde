"""Let Megatron, which asks for CUDA by name, train on the CPU over gloo. Import this first.

Megatron's own files stay as they are. This is for trying the kit without a GPU, and a real training does not need it.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch
import torch._dynamo
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

torch._dynamo.trace_rules.get_torch_obj_rule_map()  # cached now, before it can see the stand-ins

FACTORIES = "tensor zeros ones empty full arange randn rand as_tensor zeros_like empty_like"


class Idle:
    """A stream or an event on a device where all work is already in order."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., "Idle"]:
        return Idle

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Idle)

    def __hash__(self) -> int:
        return 0


class TorchWithOneDevice:
    """Megatron-FSDP spells its device out."""

    def __getattr__(self, name: str) -> Any:
        return (lambda *_: torch.device("cpu")) if name == "device" else getattr(torch, name)


class OneBatchAtATime(distributed_c10d._CoalescingManager):
    """Two of gloo's threads that finish coalesced gathers together corrupt the heap, at least in torch 2.13."""

    latest: "OneBatchAtATime | None" = None

    def __init__(self) -> None:
        super().__init__()
        if OneBatchAtATime.latest:
            OneBatchAtATime.latest.wait()
        OneBatchAtATime.latest = self

    def wait(self) -> None:
        while self.works:
            self.works.pop(0).wait()


def on_the_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        device = kwargs.get("device")
        if isinstance(device, int) or str(device).startswith("cuda"):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def type_as_on_cuda(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    return f"torch.cuda.{result.rpartition('.')[2]}" if isinstance(result, str) else result


def itself(thing: Any, *_: Any, **__: Any) -> Any:
    return thing


def nothing(*_: Any, **__: Any) -> None:
    pass


def with_idle_streams(context: Callable[..., Any], device: Any = None, **options: Any) -> Any:
    return context(SimpleNamespace(type="cuda"), **options)


def set_rng_state(state: torch.Tensor, *_: Any, **__: Any) -> None:
    torch.set_rng_state(state)


for name in FACTORIES.split():
    setattr(torch, name, on_the_cpu(getattr(torch, name)))
torch.Tensor.type = type_as_on_cuda
torch.Tensor.cuda = torch.nn.Module.cuda = itself
cuda = torch.cuda
cuda.current_device = lambda: "cpu"
cuda.set_device = cuda.synchronize = cuda.empty_cache = cuda.nvtx.range_push = cuda.nvtx.range_pop = nothing
cuda.current_stream = cuda.default_stream = cuda.Stream = cuda.Event = Idle
cuda.stream = lambda *_, **__: contextlib.nullcontext()
cuda.is_current_stream_capturing = lambda: False
cuda.manual_seed = torch.default_generator.manual_seed
cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()
cuda.set_rng_state = set_rng_state
distributed_c10d._CoalescingManager = OneBatchAtATime
mesh_of = DeviceMesh.from_group
DeviceMesh.from_group = staticmethod(lambda group, device_type, *args, **kwargs: mesh_of(group, "cpu", *args, **kwargs))

import megatron.core.distributed.fsdp.mcore_fsdp_adapter  # noqa: E402, F401
from megatron.core.tensor_parallel import random as tracker  # noqa: E402
from megatron.core.transformer.moe import moe_utils, token_dispatcher  # noqa: E402

for name, module in list(sys.modules.items()):
    if name.startswith("megatron.core.distributed.fsdp.") and name.rpartition(".")[2].startswith(("mcore", "megatron")):
        module.torch = TorchWithOneDevice()
        if "fully_shard_context" in vars(module) and "mcore" in name:  # version 2
            module.fully_shard_context = functools.partial(with_idle_streams, module.fully_shard_context)
    elif name.endswith("megatron_fsdp.experimental.dbuffer"):
        module.DBuffer.allocation_stream = property(Idle, nothing)
tracker._set_cuda_rng_state = set_rng_state
vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16 forgets this name when Transformer Engine is absent
token_dispatcher.maybe_move_tensor_to_cpu = lambda tensor, as_numpy=False, **_: (
    tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor
)
