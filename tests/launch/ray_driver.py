"""A driver that knows nothing of the kit. Its argument says how it trains."""

import json
import os
import signal
import sys
from pathlib import Path

import ray

CASE, HERE = sys.argv[1], Path.cwd()
STORE = f"file://{HERE}/store-{os.getpid()}"


def loop(wrap, after_step=lambda step: None):
    import torch

    model = wrap(torch.nn.Linear(3, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 5):
        optimizer.zero_grad()
        model(torch.randn(4, 3)).square().sum().backward()
        optimizer.step()
        after_step(step)


def train(rank):
    import torch

    def after_step(step):
        if CASE == "killed" and (rank, step) == (1, 2):
            os.kill(os.getpid(), signal.SIGKILL)

    torch.distributed.init_process_group("gloo", init_method=STORE, rank=rank, world_size=2)
    loop(torch.nn.parallel.DistributedDataParallel, after_step)


def train_by_ray():
    import ray.train.torch

    loop(ray.train.torch.prepare_model)


@ray.remote(num_cpus=0)
class Worker:
    def train(self, rank):
        train(rank)

    def facts(self):
        return {"variables": dict(os.environ), "is_hooked": "accuracy_kit" in sys.modules, "process": os.getpid()}

    def lead(self):
        own = {"env_vars": {"PYTHONPATH": str(HERE / "library"), "OF_ACTOR": "2"}}
        workers = [Worker.options(runtime_env=own).remote() for _ in range(2)]
        ray.get([worker.train.remote(rank) for rank, worker in enumerate(workers)])
        return ray.get(workers[0].facts.remote())


ray.init(runtime_env={"env_vars": {"OF_JOB": "1"}})
if CASE == "tasks":
    ray.get([ray.remote(train).remote(rank) for rank in range(2)])
elif CASE == "trainer":
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    place = RunConfig(storage_path=str(HERE / "results"))
    TorchTrainer(train_by_ray, scaling_config=ScalingConfig(num_workers=2), run_config=place).fit()
elif CASE == "nested":
    leader, lasting = Worker.remote(), Worker.options(name="lasting", lifetime="detached").remote()
    Path("facts.json").write_text(json.dumps(ray.get([leader.lead.remote(), lasting.facts.remote()])))
    ray.kill(lasting)
elif CASE == "bystander":
    Path("facts.json").write_text(json.dumps(ray.get(Worker.remote().facts.remote())))
else:
    workers = [Worker.remote() for _ in range(2)]
    ray.get([worker.train.remote(rank) for rank, worker in enumerate(workers)])
    os.kill(ray.get(workers[1].facts.remote())["process"], signal.SIGKILL)
    ray.get([worker.facts.remote() for worker in workers])
