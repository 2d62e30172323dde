"""What a training evaluates, saves and ends with is in its record, under names that are the same anywhere."""

import copy
import dataclasses
import io
import pickle
import sys
import threading
import warnings
from collections import deque

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch import save as imported_save

import loops
import oracles
from accuracy_kit import Recorder
from accuracy_kit.readers.runs import open_record
from program import answer, judge, kit


def rows(folder, kind):
    return [(row["step"], row["name"], row["digest"]) for row in open_record(folder).of_kind(kind).to_pylist()]


def after(chosen, deed):
    return lambda step, model: deed(model) if step == chosen else None


def in_a_thread(state, path):
    thread = threading.Thread(target=torch.save, args=(state, path))
    thread.start()
    thread.join()


def quietly(save):
    def saving(state, path):
        with warnings.catch_warnings(action="ignore"):
            result = save(state, checkpoint_id=path, no_dist=True)
            getattr(result, "result", list)()

    return saving


WAYS = {
    "torch": (imported_save, 2),
    "legacy": (lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False), 2),
    "safetensors": (safetensors.torch.save_file, 2),
    "dcp": (quietly(dcp.save), 2),
    "asynchronous dcp": (quietly(dcp.async_save), 2),
    "another thread": (in_a_thread, 3),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_saved_tensor_has_one_row(way, tmp_path):
    (save, step), state = WAYS[way], {"a": torch.arange(6.0), "b": torch.ones(2, 2).bfloat16()}
    loops.plain(tmp_path / "run", meddle=after(2, lambda model: save(state, tmp_path / "saved")))
    assert rows(tmp_path / "run", "saved") == [(step, name, oracles.digest(item)) for name, item in state.items()]


@dataclasses.dataclass
class Average:
    shadow: list


def test_names_hold_no_path_and_digests_no_address(tmp_path):
    def save(model, folder):
        extra = torch.frombuffer(bytearray(pickle.dumps({"scale": torch.ones(3)})), dtype=torch.uint8)
        state = {"scores": {str(folder / "best.ckpt"): torch.ones(())}, "fc._extra_state": extra, "whole": model[4]}
        torch.save(state | {"ema": Average([torch.eye(2).to_sparse()]), "time": id(state)}, folder / "last.pt")

    for folder in (tmp_path / "a", tmp_path / "b"):
        loops.plain(folder, meddle=after(3, lambda model, folder=folder: save(model, folder)))
    assert judge(tmp_path / "a", tmp_path / "b")["passed"]
    assert [name for _, name, _ in rows(tmp_path / "a", "saved")] == [
        *("scores.0", "fc._extra_state.scale", "whole.weight", "whole.bias"),
        *("ema.shadow.0.indices", "ema.shadow.0.values"),
    ]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda model: model[2].weight.data.zero_(),
        lambda model: setattr(model[2], "weight", nn.Parameter(torch.ones(7, 8))),
    ],
)
def test_a_layer_that_is_spoiled_after_the_last_step_is_red(spoil, tmp_path):
    loops.plain(tmp_path / "a"), loops.plain(tmp_path / "b", meddle=after(3, spoil))
    assert judge(tmp_path / "b", tmp_path / "a")["first"] == {
        "step": 3,
        "kind": "exit_weight",
        "name": "2.weight",
        "rank": None,
    }


def with_average(out, decay, dtype=None):
    average = {}

    def meddle(step, model):
        average.update(
            {name: average.get(name, item).lerp(item, 1 - decay) for name, item in model.state_dict().items()}
        )
        if step == 3 and dtype:
            torch.save({name: item.to(dtype) for name, item in average.items()}, out / "ema.pt")
            average.clear()

    loops.plain(out, meddle=meddle)
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_moving_average_is_judged_once_it_is_saved(dtype, tmp_path):
    good, same, bad = (with_average(tmp_path / str(index), decay, dtype) for index, decay in enumerate((0.9, 0.9, 0.1)))
    assert answer("compare", same, good, "--strict")["unseen"] == []
    assert answer("compare", bad, good, expect=1)["first"]["kind"] == "saved"


def test_one_that_is_never_saved_gives_no_verdict(tmp_path):
    sides = [with_average(tmp_path / str(decay), decay) for decay in (0.9, 0.1)]
    assert "Unseen copy" in answer("compare", *sides, expect=2)["reason"]
    assert answer("compare", *sides, "--allow-unseen", "copy")["passed"]
    assert answer("compare", *sides, "--only", "loss")["passed"]


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize(
    ("context", "prepare", "name"),
    [
        (torch.no_grad, lambda model: model, "output"),
        (torch.inference_mode, nn.Module.eval, "output"),
        (torch.enable_grad, nn.Module.eval, "output"),
        (torch.enable_grad, lambda model: model, "output"),
        (torch.no_grad, copy.deepcopy, "copy.output"),
        (torch.no_grad, lambda model: model[0], "0.output"),
    ],
)
def test_an_evaluation_has_a_row(context, prepare, name, step, tmp_path):
    outputs = []

    def evaluate(model):
        with context():
            outputs.append(prepare(model)(loops.batch()[0]))
        model.train()

    loops.plain(tmp_path, meddle=after(step, evaluate))
    assert [row[1:] for row in rows(tmp_path, "evaluation")] == [(name, oracles.digest(outputs[0].detach()))]
    assert open_record(tmp_path).metadata.unseen == []


@pytest.mark.parametrize("loop", [loops.plain, loops.adversarial, loops.with_closure, loops.checkpointed])
def test_training_is_no_evaluation(loop, tmp_path):
    loop(tmp_path)
    assert rows(tmp_path, "evaluation") == []


@pytest.mark.parametrize(("at", "is_seen"), [([2], True), ([2, 6], True), ([6], False), ([7], False)])
def test_a_large_output_that_no_gradient_reaches_is_recorded_or_unseen(at, is_seen, tmp_path):
    model = nn.Linear(1, 2)
    with Recorder(model, optimizer := torch.optim.SGD(model.parameters()), tmp_path):
        for step in range(1, 8):
            model(torch.ones(1)).sum().backward()
            optimizer.step()
            if step in at:
                model(torch.ones(600_000, 1))
    assert len(rows(tmp_path, "evaluation")) == len(at) * is_seen
    assert [gap["kind"] for gap in open_record(tmp_path).metadata.unseen] == ["evaluation"] * (not is_seen)


@dataclasses.dataclass(slots=True)
class Slotted:
    weights: object


def with_attribute(tensor):
    module = nn.Identity()
    module.table = tensor
    return module


def quantised(tensor):
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    model[0].weight.data = tensor
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.quantize_dynamic(model)


@pytest.mark.parametrize("hold", [Slotted, with_attribute, quantised, lambda tensor: {"eval/loss": deque([tensor])}])
def test_a_tensor_is_found_in_whatever_holds_it(hold, tmp_path):
    for name, scale in (("a", 1), ("b", 1), ("c", 2)):
        held = hold(torch.eye(2) * scale)
        loops.plain(tmp_path / name, meddle=after(3, lambda model, held=held: torch.save(held, io.BytesIO())))
    assert judge(tmp_path / "b", tmp_path / "a")["passed"]
    assert judge(tmp_path / "c", tmp_path / "a")["first"]["kind"] == "saved"


def test_an_object_beside_a_tensor_is_a_result_too(tmp_path):
    def evaluate(model):
        model.register_forward_hook(lambda *call: (torch.distributions.Normal(call[2] * 2, 1), call[2]))
        model.eval()(torch.ones(5))

    loops.plain(tmp_path, meddle=after(3, evaluate))
    assert {"output.0.loc", "output.1"} <= {name for _, name, _ in rows(tmp_path, "evaluation")}


def test_an_average_that_numpy_has_read_is_noticed_and_a_derived_weight_is_none(tmp_path):
    kept = {}

    def export(step, model):
        kept["average"] = kept.get("average", model[2].weight.detach()).lerp(model[2].weight.detach(), 0.1)
        kept["average"].numpy()

    loops.plain(tmp_path / "exported", meddle=export)
    nn.utils.spectral_norm((model := loops.network())[2])
    loops.plain(tmp_path / "normed", model)
    assert [len(open_record(tmp_path / name).metadata.unseen) for name in ("exported", "normed")] == [1, 0]


def test_a_crashed_run_is_compared_on_its_whole_steps(tmp_path):
    def crash(step, model):
        torch.save(model.state_dict(), tmp_path / "last.pt")
        assert step < crash.at

    crash.at = 4
    loops.plain(whole := tmp_path / "whole", meddle=crash)
    crash.at = 2
    for name, lr in (("same", 0.1), ("other", 0.2)):
        with pytest.raises(AssertionError):
            loops.plain(tmp_path / name, meddle=crash, lr=lr)
    assert "--steps 2" in answer("compare", tmp_path / "same", whole, expect=2)["reason"]
    assert answer("compare", tmp_path / "same", whole, "--steps", 2)["compared"]["steps"] == 2
    answer("compare", tmp_path / "same", whole, "--steps", 3, expect=2)
    answer("compare", tmp_path / "other", whole, "--steps", 2, expect=1)


def test_a_rank_may_save_and_end_otherwise_than_the_rest(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        model = loops.network()
        with Recorder(model, optimizer := torch.optim.SGD(model.parameters()), tmp_path):
            model(loops.batch()[0]).sum().backward()
            optimizer.step()
            if rank == "0":
                torch.save(model[4].half().state_dict(), tmp_path / "head.pt")
    shown, record = answer("show", tmp_path), open_record(tmp_path)
    assert (shown["finished"], shown["findings"], record.of_kind("saved")["rank"].to_pylist()) == (True, [], [None] * 2)
    assert record.of_kind("exit_weight")["rank"].to_pylist() == [None] * 4 + [0, 1] * 2


@pytest.mark.parametrize("context", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_an_evaluation_within_a_compiled_function_has_a_row_and_training_has_none(context, backend, tmp_path):
    model, (x, _) = nn.Linear(5, 2), loops.batch()
    loss = torch.compile(lambda x: model(x).square().sum(), backend=backend)
    with Recorder(model, optimizer := torch.optim.SGD(model.parameters()), tmp_path):
        for _ in range(2):
            loss(x).backward()
            optimizer.step()
        with context():
            result = loss(x * 2)
    assert rows(tmp_path, "evaluation") == [(2, "compiled.output.0", oracles.digest(result.detach()))]


TRAINER = """
import os, sys, torch, transformers
torch.manual_seed(0)
config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, n_positions=8)
model = transformers.GPT2LMHeadModel(config)
data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))]
average = {name: weight.detach().clone() for name, weight in model.named_parameters()}

class Averaging(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        for name, weight in model.named_parameters():
            average[name].lerp_(weight.detach(), float(os.environ["RATE"]))

arguments = transformers.TrainingArguments(
    f"out-{os.getpid()}", max_steps=2, use_cpu=True, eval_strategy="steps", eval_steps=1, save_steps=1, report_to=[]
)
transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=[Averaging()]).train()
torch.save(average, f"{arguments.output_dir}/ema.pt")
"""


@pytest.mark.sweep
def test_a_trainer_with_evaluation_and_a_moving_average(tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    for out, rate in (("a", "0.1"), ("b", "0.1"), ("c", "0.9")):
        kit("run", "--out", out, "--", sys.executable, "train.py", cwd=tmp_path, env={"RATE": rate})
    assert answer("compare", tmp_path / "b", tmp_path / "a", "--strict")["unseen"] == []
    assert answer("compare", tmp_path / "c", tmp_path / "a", expect=1)["first"]["kind"] == "saved"
    assert {step for step, *_ in rows(tmp_path / "a", "evaluation")} == {1, 2}


def test_a_jagged_result_and_a_scripted_part_are_recorded(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), torch.jit.script(nn.Linear(4, 4)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    jagged = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=torch.jagged)
    with Recorder(model, optimizer, tmp_path / "run") as recorder:
        for _ in range(3):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                model[0](jagged)
    names = set(open_record(tmp_path / "run").of_kind("evaluation")["name"].to_pylist())
    assert (recorder.failure, names) == (None, {"0.output.values", "0.output.offsets"})


LARGE = """
import torch
torch.set_num_threads(2)
model = torch.nn.Linear(1024, 1024)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.ones(1024)).sum().backward()
optimizer.step()
"""


@pytest.mark.cold
@pytest.mark.sweep
def test_weights_that_would_take_several_threads_are_read_at_exit(tmp_path):
    (tmp_path / "train.py").write_text(LARGE)
    kit("run", "--strict", "--out", "run", "--", sys.executable, "train.py", cwd=tmp_path)
    assert [name for _, name, _ in rows(tmp_path / "run", "exit_weight")] == ["weight", "bias"]
