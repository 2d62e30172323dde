"""A training with its engine in another process, or its policy on two ranks. It takes a place, and a Loop as JSON."""

import json
import multiprocessing
import sys
from dataclasses import replace

import torch
import torch.distributed as dist
from reinforcing import Loop, generate, new_engine, new_policy, train


class Engine:
    def __init__(self, loop):
        self.loop, self.model, self.generator = loop, new_engine(loop), torch.Generator().manual_seed(7)

    def load_state_dict(self, weights, strict):
        self.model.load_state_dict(weights, strict=strict)

    def generate(self, prompts):
        return generate(self.model, prompts, self.loop, self.generator)


class Remote:
    def __init__(self, call):
        self.load_state_dict = lambda weights, strict: call("load_state_dict", weights, strict)
        self.generate = lambda prompts: call("generate", prompts)


def serve(pipe, loop):
    engine = Engine(loop)
    for method, *arguments in iter(pipe.recv, None):
        pipe.send(getattr(engine, method)(*arguments))


def through_a_pipe(loop, method):
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(theirs, loop), daemon=True).start()
    train(*new_policy(loop), loop, Remote(lambda *message: ours.send(message) or ours.recv()))


def as_ray_actors(loop):
    import ray

    class Trainer:
        def train(self, engine):
            remote = Remote(lambda method, *arguments: ray.get(getattr(engine, method).remote(*arguments)))
            train(*new_policy(loop), loop, remote)

    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=80_000_000, _node_ip_address="127.0.0.1")
    engine, trainer = ray.remote(num_cpus=0)(Engine).remote(loop), ray.remote(num_cpus=0)(Trainer).remote()
    ray.get(trainer.train.remote(engine))


def on_ranks(loop, wrapper):
    """Under "swapped", each rank trains on what the other has sampled."""
    dist.init_process_group("gloo")
    policy, optimizer = new_policy(loop)
    if wrapper == "fsdp":
        for part in (*policy.blocks, policy):
            torch.distributed.fsdp.fully_shard(part)
        optimizer = torch.optim.AdamW(policy.parameters(), loop.lr)
    else:
        policy = torch.nn.parallel.DistributedDataParallel(policy)
    engine = Engine(loop)

    def swapped(thing):
        both = [None, None]
        dist.all_gather_object(both, thing)
        return both[1 - dist.get_rank()]

    def call(method, *arguments):
        if method == "generate":
            return swapped(engine.generate(swapped(*arguments)))
        return engine.load_state_dict(*arguments)

    train(policy, optimizer, loop, Remote(call) if wrapper == "swapped" else None, dist.get_rank())
    dist.destroy_process_group()


if __name__ == "__main__":
    where, loop = sys.argv[1], replace(Loop(engine="server"), **json.loads(sys.argv[2]))
    if where == "ray":
        as_ray_actors(loop)
    elif where in ("fork", "spawn"):
        through_a_pipe(loop, where)
    else:
        import torch.distributed.fsdp

        on_ranks(loop, where)
