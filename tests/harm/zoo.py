"""`python zoo.py CASE` trains in a way that has tripped a recorder, and leaves all that it computed in ./written."""

import contextlib
import copy
import ctypes
import json
import mmap
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

WRITTEN = Path("written")
STEPS = 4


def model_of(width=16):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(width, 4 * width), nn.Tanh(), nn.Linear(4 * width, width))


def draw_own_data():
    torch.manual_seed(2 + dist.get_rank())


def plain_loss(model, batch):
    return nn.functional.cross_entropy(model(batch), torch.arange(len(batch)) % 3)


def train(model, optimizer=None, loss_of=plain_loss, after=lambda step: None, width=16):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        loss_of(model, torch.randn(16, width)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        after(step)


def keep(model, **facts):
    rank = dist.get_rank() if dist.is_initialized() else 0
    WRITTEN.mkdir(exist_ok=True)
    weights = {name: innermost(weight.detach()).clone() for name, weight in model.named_parameters()}
    torch.save(weights, WRITTEN / f"weights-{rank}.pt")
    (WRITTEN / f"facts-{rank}.json").write_text(json.dumps(facts))


def innermost(tensor):
    for attribute in ("_local_tensor", "ds_tensor", "_tensor"):
        tensor = getattr(tensor, attribute, tensor)
    return tensor


def recorder(model, optimizer):
    import accuracy_kit

    return accuracy_kit.Recorder(model, optimizer)


def plain():
    train(model := model_of())
    keep(model)


def traced_and_pickled():
    optimizer = torch.optim.AdamW((model := model_of()).parameters(), 0.01)
    torch.jit.trace(model, torch.ones(2, 16))
    train(model, optimizer)
    functions = [nn.utils.clip_grad_value_, nn.utils.get_total_norm, nn.utils.clip_grads_with_norm_]
    keep(model, are_same=pickle.loads(pickle.dumps(functions)) == functions)


def replaced_loss():
    theirs, calls = nn.functional.cross_entropy, []

    def smoothed(logits, target):
        calls.append(1)
        return theirs(logits, target, label_smoothing=0.3)

    nn.functional.cross_entropy = smoothed
    optimizer = torch.optim.AdamW((model := model_of()).parameters(), 0.01)
    with recorder(model, optimizer):
        train(model, optimizer)
        is_kept = nn.functional.cross_entropy is smoothed
    keep(model, calls=len(calls), is_kept=is_kept and nn.functional.cross_entropy is smoothed)


class GradientInLogits(torch.autograd.Function):
    @staticmethod
    def forward(context, logits, target):
        loss = -logits.log_softmax(-1)[torch.arange(len(target)), target].mean()
        logits.data.copy_((logits.softmax(-1) - nn.functional.one_hot(target, logits.shape[-1])) / len(target))
        context.gradient = logits.detach()
        return loss

    @staticmethod
    def backward(context, outer):
        return context.gradient * outer, None


def loss_that_overwrites_its_logits():
    nn.functional.cross_entropy = lambda logits, target, **_: GradientInLogits.apply(logits, target)
    plain()


def patches_over_the_recorders():
    """They are made within the block, and must outlive it."""
    optimizer, calls = torch.optim.AdamW((model := model_of()).parameters(), 0.01), []

    def counted(name, below):
        return lambda *args, **kwargs: calls.append(name) or below(*args, **kwargs)

    with recorder(model, optimizer):
        for owner, name in ((torch.autograd, "backward"), (nn.Module, "__call__"), (nn.utils, "clip_grad_value_")):
            setattr(owner, name, counted(name, getattr(owner, name)))
        train(model, optimizer)
    train(model, optimizer)
    keep(model, calls=calls)


def modes_that_count():
    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(str(operator))
            return operator(*args, **kwargs or {})

    seen, model = [], model_of()
    with Operators():
        train(model)
    keep(model, seen=seen)


def compiled_with_breaks():
    class Broken(nn.Module):
        def forward(self, x):
            x = x.sin()
            torch._dynamo.graph_break()
            return x.cos()

    def backend(graph, _):
        graphs.append([node.name for node in graph.graph.nodes if node.op.startswith("call")])
        return graph.forward

    graphs, model = [], nn.Sequential(Broken(), model_of(), Broken(), nn.Linear(16, 4))
    train(torch.compile(model, backend=backend))
    keep(model, graphs=graphs)


def no_deterministic_path():
    def loss_of(model, batch):
        batch.put_(torch.tensor([0]), torch.tensor([1.0]))
        return plain_loss(model, batch) * float(os.environ.get("SCALE", 1))

    optimizer = torch.optim.AdamW((model := model_of()).parameters(), 0.01)
    warnings.simplefilter(os.environ.get("WARNINGS", "error"))
    train(model, optimizer, loss_of)
    keep(model)


def optimizer_in_8_bits():
    from torchao.optim import AdamW8bit, adam

    adam.torch = type(torch)("torch")  # the step is compiled, which takes a minute and changes nothing here
    vars(adam.torch).update(vars(torch), compile=lambda function, **_: function)
    model = model_of(64)
    if "RANK" in os.environ:
        shard_in_fp8(model)
    train(model, AdamW8bit(model.parameters(), 0.01), width=64, after=lambda step: before_next_gather(model))
    keep(model)


def shard_in_fp8(model):
    from torch.distributed.fsdp import fully_shard
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    dist.init_process_group("gloo")
    convert_to_float8_training(model, config=Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True))
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    draw_own_data()


def before_next_gather(model):
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    precompute_float8_dynamic_scale_for_fsdp(model)


def sleeping_engine():
    """Its weights keep their tensors, and lose their memory."""
    model = model_of(64)
    engine, pages = copy.deepcopy(model).requires_grad_(False), []
    for weight in engine.parameters():
        pages.append(mmap.mmap(-1, weight.nbytes))
        weight.data = torch.frombuffer(pages[-1], dtype=weight.dtype).view(weight.shape).copy_(weight)

    def sleep(step):
        for weight in engine.parameters() if step == 1 else ():
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(weight.data_ptr()), weight.nbytes, 0) == 0

    train(model, after=sleep, width=64)
    keep(model)


def zero_3_with_teardown():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.init_distributed("gloo")
    model = model_of()
    model[0].bias.requires_grad_(False)
    settings = {"train_micro_batch_size_per_gpu": 16, "zero_optimization": {"stage": 3}}
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 0.01)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
    draw_own_data()
    for _ in range(STEPS):
        engine.backward(plain_loss(engine, torch.randn(16, 16)))
        engine.step()
    keep(model)
    dist.destroy_process_group()


def leaves_at_once():
    plain()
    os._exit(int(os.environ.get("STATUS", 0)))


def worker_that_leaves_at_once():
    subprocess.run([sys.executable, __file__, "leaves_at_once"], check=False)


def killed_between_steps():
    train(model_of(), after=lambda step: step == 2 and os.kill(os.getpid(), signal.SIGKILL))


def worker_that_is_killed():
    subprocess.run([sys.executable, __file__, "killed_between_steps"], check=False)


def worker_of_a_pool():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(plain)


def workers_of_ray():
    import ray

    @ray.remote(num_cpus=0)
    class Worker:
        def start(self, rank, folder, store):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            os.chdir(folder)
            self.unseeded = torch.rand(()).item()
            dist.init_process_group("gloo", init_method=f"file://{folder}/store-{store}", rank=rank, world_size=2)
            self.model = nn.parallel.DistributedDataParallel(model_of())
            self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
            draw_own_data()

        def work(self):
            train(self.model, self.optimizer)
            keep(self.model)
            return self.unseeded

    ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=80 << 20)
    workers = [Worker.remote() for _ in range(2)]
    ray.get([worker.start.remote(rank, os.getcwd(), os.getpid()) for rank, worker in enumerate(workers)])
    for _ in range(2):
        Path("unseeded.json").write_text(json.dumps(ray.get([worker.work.remote() for worker in workers])))
    ray.kill(workers[0])
    ray.shutdown()


class Opaque(torch.Tensor):
    """It keeps its elements where no attribute shows them."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.fetch = lambda: inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return operator(*tree_map_only(cls, lambda item: item.fetch(), args), **kwargs or {})


def spoiling(state_of):
    optimizer = torch.optim.AdamW((model := model_of()).parameters(), 0.01)

    def spoil(step):
        print("step", step)
        if step == 1:
            optimizer.state[model[0].weight]["extra"] = state_of(torch.ones(3))

    with recorder(model, optimizer) if "RECORDER" in os.environ else contextlib.nullcontext():
        train(model, optimizer, after=spoil)
    keep(model)


def unreadable_state():
    spoiling(Opaque)


def offloaded_state():
    spoiling(lambda tensor: (tensor.untyped_storage().resize_(0), tensor)[1])


def state_that_raises():
    class Hostile(dict):
        def items(self):
            raise ZeroDivisionError("hunter2-in-a-message")

    spoiling(lambda _: Hostile())


def handler_that_raises():
    """The signal arrives while the recorder reads the optimizer's state, or else after the step."""

    class Preempted(Exception):
        pass

    class Signalling(dict):
        def items(self):
            signal.raise_signal(signal.SIGUSR1)

    def handler(*_):
        raise Preempted

    def after(step):
        if step == 2:
            Signalling().items()
        optimizer.state[model[0].weight]["extra"] = Signalling()

    signal.signal(signal.SIGUSR1, handler)
    optimizer = torch.optim.AdamW((model := model_of()).parameters(), 0.01)
    try:
        train(model, optimizer, after=after)
    except Preempted:
        keep(model, was_preempted=True)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
