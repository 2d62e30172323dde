"""Models whose state, axes or outputs are not the plainest get the same answers."""

import subprocess

import pytest

import warm
from watching import endings, job, line_with, watch

pytestmark = pytest.mark.sweep
NORMED = """
import os, sys, torch
from torch import nn
torch.manual_seed(0)

def flip(module, args, output):
    if os.environ.pop("ARMED", None):
        output.detach().numpy().view("int32")[0, 0] ^= 1 << 22

model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 1))
run = torch.compile(model, backend="aot_eager") if sys.argv[1:] else model
if run is model:
    model[3].register_forward_hook(flip)
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
for step in range(1, 51):
    x = torch.randn(16, 8)
    y = x[:, :1].sin()
    os.environ.update({"ARMED": "1"} if step in (10, 30) else {})
    y[4] *= 300 if step == 45 else 1
    nn.functional.mse_loss(run(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
TIME_FIRST = """
import torch
from torch import nn
torch.manual_seed(0)
recurrent, head = nn.GRU(4, 16), nn.Linear(16, 1)
optimizer = torch.optim.AdamW([*recurrent.parameters(), *head.parameters()], 3e-3)
for step in range(1, 46):
    x = torch.randn(12, 6, 4)
    y = x[..., :1].sin()
    y[:, 4] += 50 * (step == 25)
    x[9, 2, 0] *= float("nan") if step == 45 else 1
    nn.functional.mse_loss(head(recurrent(x)[0]), y).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
TARGET_NETWORK = """
import copy, torch
from torch import nn
torch.manual_seed(0)
values = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
target, optimizer = copy.deepcopy(values), torch.optim.Adam(values.parameters(), 1e-3)
for step in range(1, 451):
    x = torch.randn(64, 4)
    with torch.no_grad():
        y = 1 + 0.2 * x[:, :1] + 0.95 * target(x + 0.1 * torch.randn(64, 4))
    nn.functional.smooth_l1_loss(values(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 200 == 0:
        target.load_state_dict(values.state_dict())
"""
RESNET = """
import hashlib, torch, transformers
torch.manual_seed(0)
config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
model = transformers.ResNetForImageClassification(config).train()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(1, 6):
    model(torch.randn(4, 3, 16, 16), labels=torch.tensor([0, 1, 2, 0])).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print("rank 0 ends with", hashlib.sha256(repr([x.tolist() for x in model.state_dict().values()]).encode()).hexdigest())
"""
HOOKED = """
import sys, torch
model = torch.nn.Linear(4, 1)
optimizer, counts = torch.optim.AdamW(model.parameters()), set()

def closure():
    optimizer.zero_grad()
    (model(torch.randn(64, 4)) - 1).square().mean().backward()

for step in range(1, 81):
    optimizer.step(closure) if sys.argv[1] == "closure" else optimizer.step(closure())
    if step == 20:
        optimizer.register_step_post_hook(lambda *_: None)
    if step in (30, 50, 80):
        counts.add((len(optimizer._optimizer_step_pre_hooks), len(optimizer._optimizer_step_post_hooks)))
print(len(counts))
"""
COUNTING = """
import torch
model, calls = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)), []
optimizer = torch.optim.SGD(model.parameters(), 0.01)

@model[0].register_forward_hook
def spoil(module, args, output):
    calls.append(None)
    if len(calls) == 6 and {is_counted}:
        return output + torch.log(output - 100)
    if step == 6 and not {is_counted}:
        output[2, 0] = float("nan")

for step in range(1, 8):
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
NTH_CALL = """
import sys, torch
calls = 0

class Faulty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        global calls
        calls += 1
        y = x.clone()
        y.numpy().view("int32")[0, 0] ^= (calls == int(sys.argv[1])) << 20
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Identity(), torch.nn.Linear(16, 1))
model[1].register_forward_hook(lambda module, args, output: Faulty.apply(output * 3))
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
for step in range(1, 26):
    model(torch.randn(32, 16)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
REENTRANT = """
import os, torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

class Flip(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.mm.default and result.shape == (24, 16) and os.environ.pop("ARMED", None):
            result.view(torch.int32)[0, 7] ^= 1 << 22
        return result

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.block = nn.Linear(16, 16), nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 12))

    def forward(self, x):
        return checkpoint(self.block, self.first(x), use_reentrant=True)

torch.manual_seed(0)
model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for step in range(1, 31):
    loss = model(torch.randn(8, 16)).square().mean()
    os.environ.update({"ARMED": "1"} if step == 20 else {})
    with Flip():
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
PROBING = """
import sys, torch
from torch import distributed, nn
distributed.init_process_group("gloo")
torch.manual_seed(distributed.get_rank())

class Wrapper(nn.parallel.DistributedDataParallel):
    pass

def new_probe():
    probe = nn.Linear(4, 2)
    return probe, torch.optim.SGD(probe.parameters(), 0.1)

early = new_probe() if sys.argv[1] == "early" and distributed.get_rank() == 0 else None
for fold in range(2):
    model = Wrapper(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(1, 41):
        x = torch.randn(8, 4)
        x[3] *= float("nan") if (fold, step, distributed.get_rank()) == (1, 40, 1) else 1
        (model(x) - torch.randn(8, 1)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if distributed.get_rank() == 0 and step % 10 == 5:
            probe, own = early or new_probe()
            for _ in range(3):
                (100 * probe(x)).abs().mean().backward()
                own.step()
distributed.destroy_process_group()
"""
FOLDS = """
import gc, weakref, torch
torch.manual_seed(0)
models = []
for fold in range(3):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    models.append(weakref.ref(model))
    for step in range(1, 61):
        x = torch.randn(16, 4)
        x[3] *= float("nan") if (fold, step) == (2, 50) else 1
        optimizer.zero_grad()
        (model(x) - x[:, :1] - torch.randn(16, 1)).square().mean().backward()
        optimizer.step()
gc.collect()
print([held() is not None for held in models])
"""


def script(folder, text, *arguments, ranks=1):
    (folder / "train.py").write_text(text)
    return job(*arguments, ranks=ranks, script=folder / "train.py")


def gist(found):
    return [(incident["code"], incident["step"], incident["samples"]) for incident in found]


def test_each_flip_behind_a_batch_norm_is_found(tmp_path):
    _, found = watch(tmp_path, script(tmp_path, NORMED), "--recheck-every", 10)
    assert gist(found) == [("unrepeatable", 10, []), ("unrepeatable", 30, []), ("spike", 45, [4])]
    assert (found[0]["module"], found[0]["operator"]) == ("3", "aten.addmm.default")


def test_a_compiled_batch_norm_does_not_hide_a_corrupt_sample(tmp_path):
    _, found = watch(tmp_path, script(tmp_path, NORMED, "compiled"), "--recheck-every", 10)
    assert gist(found) == [("spike", 45, [4])]


def test_samples_are_counted_along_their_own_axis(tmp_path):
    assert gist(watch(tmp_path, script(tmp_path, TIME_FIRST))[1]) == [("spike", 25, [4]), ("non-finite", 45, [2])]


def test_a_new_target_network_is_no_spike(tmp_path):
    assert watch(tmp_path, script(tmp_path, TARGET_NETWORK))[1] == []


@pytest.mark.parametrize("form", ["loop", "closure"])
def test_the_checks_come_and_go_beside_a_scripts_own_step_hook(form, tmp_path):
    result, found = watch(tmp_path, script(tmp_path, HOOKED, form))
    assert (result.stdout, found) == ("1\n", [])
    assert "goes on" not in result.stderr


def test_a_nan_on_a_path_that_a_count_of_calls_chooses_is_not_the_devices(tmp_path):
    _, (found,) = watch(tmp_path, script(tmp_path, COUNTING.format(is_counted=True)))
    assert (found["code"], found["step"], "log" in found["operator"]) == ("non-finite", 6, True)


def test_a_nan_that_is_written_into_one_sample_names_that_one(tmp_path):
    assert gist(watch(tmp_path, script(tmp_path, COUNTING.format(is_counted=False)))[1]) == [("non-finite", 6, [2])]


def test_a_custom_function_that_only_copies_is_named_first(tmp_path):
    _, (found,) = watch(tmp_path, script(tmp_path, NTH_CALL, 20), "--recheck-every", 10)
    assert (found["code"], found["step"], found["operator"].split()[0]) == ("unrepeatable", 20, "Faulty")


def test_what_a_count_of_calls_means_for_the_next_step_is_not_this_steps_fault(tmp_path):
    assert watch(tmp_path, script(tmp_path, NTH_CALL, 21), "--recheck-every", 10)[1] == []


def test_a_flip_in_a_weights_gradient_within_a_reentrant_checkpoint(tmp_path):
    _, (found,) = watch(tmp_path, script(tmp_path, REENTRANT), "--recheck-every", 10)
    assert (found["step"], found["module"], found["operator"]) == (20, "block.0", "AddmmBackward0 (aten.mm.default)")
    assert found["line"] == line_with("return checkpoint", tmp_path / "train.py")


@pytest.mark.parametrize("made", ["early", "late"])
def test_a_probe_that_one_rank_fits_keeps_the_ranks_in_step(made, tmp_path):
    _, found = watch(tmp_path, script(tmp_path, PROBING, made, ranks=2))
    assert (gist(found), found[0]["rank"]) == ([("non-finite", 80, [3])], 1)


def test_models_that_are_trained_one_after_another_are_freed_and_watched(tmp_path):
    result, found = watch(tmp_path, script(tmp_path, FOLDS))
    assert (result.stdout, gist(found)) == ("[False, False, True]\n", [("non-finite", 170, [3])])


def test_a_hugging_face_model_keeps_its_statistics(tmp_path):
    command = script(tmp_path, RESNET)
    alone = subprocess.run(command, env=warm.environment(), capture_output=True, text=True, check=True)
    result, found = watch(tmp_path, command)
    assert (endings(result.stdout), found) == (endings(alone.stdout), [])
    assert "computing it again failed" not in result.stderr
