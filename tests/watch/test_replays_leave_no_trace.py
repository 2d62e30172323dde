"""Whatever a forward pass does beside computing, it does once for each real step."""

import subprocess

import pytest

import warm
from program import answer
from watching import job, watch

EFFECTS = """
import collections, csv, itertools, logging, queue, random, sys, threading
import numpy as np, torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0), random.seed(0), np.random.seed(0)
logging.basicConfig(stream=sys.stdout, level="INFO")
calls, seen, recent, ticket, log = 0, {"sums": []}, collections.deque(maxlen=3), itertools.count(), open("log", "w")
totals, counts = torch.zeros(8), np.zeros(2)
table, mail, local = csv.writer(log), queue.Queue(), threading.local()
local.calls, deep = 0, {"a": {"b": [{"c": [[0]]}]}}
namespaces = [vars(sys.modules["builtins"])]  # as compiled code refers to them
original = functional.mse_loss
functional.mse_loss = lambda *args, **kwargs: 2 * original(*args, **kwargs)


class Counted(torch.autograd.Function):
    backwards = 0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        Counted.backwards += 1
        return gradient


def counting():
    count, own = 0, log

    def hook(module, args, output):
        nonlocal count
        count += 1
        seen["count"] = count
        own.write("hooked")

    return hook


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(9, 8, max_norm=1.0), nn.BatchNorm1d(8)
        self.inner, self.scale = nn.Linear(8, 8), torch.ones(8, requires_grad=True)
        self.register_buffer("memory", torch.zeros(1))
        self.numbers = random.Random(1)

    def forward(self, batch):
        global calls
        calls += namespaces[0]["len"]("1")
        x = self.norm(self.table(batch.pop("tokens")))
        x = checkpoint(lambda x: self.inner(x) * self.scale, x, use_reentrant=True)
        totals.add_(x.detach().sum(0))
        self.memory = torch.cat([self.memory, x.detach()[0, :1]])
        seen["sums"].append(x.sum().item()), recent.append(next(ticket))
        counts[0] += self.numbers.random() + random.random() + np.random.rand()
        print("forward", calls), logging.info("logged"), log.write("written\\n")
        table.writerow([1]), mail.put(1)
        local.calls += 1
        deep["a"]["b"][0]["c"][0][0] += 1
        with open("appended", "a") as file:
            file.write("line\\n")
        return Counted.apply(x)


model, hooked = Model(), []
model.inner.register_forward_hook(counting())
model.inner.weight.register_hook(lambda gradient: hooked.append(1) or gradient.clamp(-0.1, 0.1))
optimizer = torch.optim.SGD([*model.parameters(), model.scale], 0.01, 0.9)
for step in range(6):
    with torch.device("cpu"):
        output = model({"tokens": torch.randint(9, (4,))})
    loss = torch.zeros(())
    output[:, :2] *= 2
    loss += functional.mse_loss(output, torch.ones(4, 8))
    loss += functional.l1_loss(output, torch.ones(4, 8), weight=torch.rand(4, 8))
    torch.set_default_device("cpu" if step == 3 else None)
    Counted.apply(loss).backward()
    optimizer.step()
    optimizer.zero_grad()
log.close()
state = [item.tolist() for item in (*model.state_dict().values(), model.scale, totals, counts)]
print(state, calls, seen, recent, len(hooked), Counted.backwards, open("log").read(), open("appended").read())
print(mail.qsize(), local.calls, deep)
print(torch.rand(1), random.random(), np.random.rand(), torch._C._len_torch_function_stack())
"""
HIDDEN = """
import functools, gc, itertools, torch

class Base(torch.nn.Linear):
    tickets, history = itertools.count(), []

class Slotted:
    __slots__ = ("calls", "items")

def noisy(module, args, output, state={"calls": 0}, ticket=itertools.count()):
    state["calls"] += 1
    return output + state["calls"] + next(ticket)

def bound(sums, file, module, args, output):
    sums.append(len(sums)), file.write("hooked")

def enclosing():
    count, first, second = 0, itertools.count(), itertools.count()

    def hook(module, args, output):
        nonlocal count
        count += 1
        return output + count + next(first) + next(second)

    return hook

class Model(Base):
    def forward(self, x):
        self.history.append(1), keep(1), write("written"), slotted.items.append(1)
        return super().forward(x) + next(self.tickets) + next(listed[0]) + take() + next(slotted.calls)

torch.manual_seed(0)
model, sums, kept, log, slotted = Model(1, 1), [], [], open("log", "w"), Slotted()
slotted.calls, slotted.items = itertools.count(), []
listed, take, keep, write = [itertools.count()], itertools.count().__next__, kept.append, log.write
model.register_forward_hook(noisy), model.register_forward_hook(functools.partial(bound, sums, log))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(6):
    if step in (0, 3):
        model.register_forward_hook(enclosing())
        gc.freeze()
    (loss := model(torch.ones(2, 1)).sum().log()).backward()
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item())
log.close()
print(model.history, sums, kept, slotted.items, open("log").read())
"""
OBJECTS = """
import torch

class Tally:
    def add(self, name):
        setattr(self, name, getattr(self, name, 0) + 1)

class Metric(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.values = []

    def forward(self, name):
        getattr(self, name).append(1), setattr(self, "last", len(getattr(self, name)))

def hook(module, args, output):
    tally.add("calls"), metric("values")
    return output + sobol.draw(1)

torch.manual_seed(0)
model, tally, metric, sobol = torch.nn.Linear(2, 2), Tally(), Metric(), torch.quasirandom.SobolEngine(2)
model.register_forward_hook(hook)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(6):
    model(torch.ones(2, 2)).sum().backward()
    optimizer.step()
print(vars(tally), metric.values, metric.last, sobol.draw(1))
"""
UNDER_AUTOCAST = """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(2, 16)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(3):
    with torch.autocast("cpu"):
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.ones(2, 2)).square().sum().backward()
            torch.clear_autocast_cache() if step == 1 else None
            optimizer.step()
            print(model.weight.tolist())
"""
SPENDING = """
import torch
model, feed = torch.nn.Linear(1, 1), (float(number) for number in range(100))
model.register_forward_pre_hook(lambda module, args: args[0] + next(feed))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(6):
    model(torch.ones(2, 1)).sum().backward()
    optimizer.step()
print(next(feed))
"""


@pytest.mark.parametrize(
    ("script", "obstacle"),
    [(EFFECTS, None), (HIDDEN, None), (OBJECTS, None), (UNDER_AUTOCAST, None), (SPENDING, "iterator")],
    ids=["effects", "hidden state", "objects", "update under autocast", "iterator"],
)
def test_the_job_prints_what_it_prints_alone(script, obstacle, tmp_path):
    (tmp_path / "alone").mkdir()
    (tmp_path / "train.py").write_text(script)
    command = job(script=tmp_path / "train.py")
    alone = subprocess.run(command, cwd=tmp_path / "alone", env=warm.environment(), capture_output=True, text=True)
    assert alone.returncode == 0, alone.stderr
    result, found = watch(tmp_path, command, "--recheck-every", 1)
    assert (result.stdout, found) == (alone.stdout, [])
    shown = answer("show", tmp_path / "watched")
    assert obstacle in shown["obstacle"] if obstacle else (shown["obstacle"], shown["rechecks"]) == (None, 6)
