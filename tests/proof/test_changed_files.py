"""One random change to a checkpoint's folder or to a log, on either side, never passes.

The oracle is the data itself: a change counts if the whole tensors and values differ before they are written.
"""

import argparse
import copy
import json
import math
import pickle
import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from program import status_of

CHANGES = ("value", "sign", "scale", "offset", "swap", "nan", "entry", "file")
LOG_CHANGES = (*CHANGES[:-1], "column", "line")


def number(draw):
    return round(draw.uniform(0.2, 9), 4)


def tensor(draw, dtype=torch.float32):
    shape = [draw.randint(1, 4) for _ in range(draw.randint(1, 3))]
    return torch.tensor([number(draw) for _ in range(math.prod(shape))]).view(shape).to(dtype)


def entries_of_log(draw):
    steps = range(1, draw.randint(3, 8))
    names = ("loss", "grad_norm", "learning_rate", "time_to_collision", "memory_bank_drift", "eval_loss", "epoch")
    return [{"step": step} | {name: number(draw) for name in names} for step in steps]


def contents_of_folder(draw):
    """What each file holds. The places and times are added as it is written."""
    return {
        "model.safetensors": {"w": tensor(draw), "v": tensor(draw, torch.bfloat16), "fp8": {"scale": tensor(draw)}},
        "optimizer.pt": {"state": {0: {"exp_avg": tensor(draw)}}, "param_groups": [{"lr": number(draw)}]},
        "scheduler.pt": {"last_epoch": 3, "rates": [number(draw), number(draw)]},
        "ema/state.pt": {"w": tensor(draw, torch.float64), "args": {"activation": "gelu", "decay": number(draw)}},
        "training_args.bin": {"optim": "adamw", "warmup": number(draw), "deepspeed": None},
        "history.pkl": {"best": [number(draw), number(draw)], "metric": "f1"},
        "statistics.npz": {"mean": tensor(draw), "std": tensor(draw)},
        "config.json": {"rope_theta": number(draw), "_attn_implementation": "eager", "sliding_window": None},
        "adapter_config.json": {"base_model_name_or_path": "org/base", "r": 8, "data_file": "a/b.json"},
        "tokenizer.json": {"model": {"vocab": {"time": 1, "password": 2, "save": 3}, "merges": ["t i", "m e"]}},
        "chat_template.jinja": {"first": "{{ bos }}", "second": "{{ eos }}"},
        "hparams.yaml": {"dt": number(draw), "norm": "rms"},
        "eval_results.json": {"eval_loss": number(draw), "eval_speed_error": number(draw)},
        "trainer_state.json": {"best_metric": number(draw), "log_history": entries_of_log(draw)},
        "metrics.csv": entries_of_log(draw),
        "logging.jsonl": entries_of_log(draw),
        "train.log": entries_of_log(draw),
    }


def timed(entries, time):
    return [entry | {"step_time": time} for entry in entries]


def table(entries, time):
    labels = list(dict.fromkeys(label for entry in timed(entries, time) for label in entry))
    rows = [labels, *([entry.get(label, "") for label in labels] for entry in timed(entries, time))]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def json_lines(entries, time):
    return "".join(json.dumps(entry) + "\n" for entry in timed(entries, time))


def printed(entries, time):
    return "".join(f"2026-03-02 10:00:{time:02.0f} {entry}\n" for entry in timed(entries, time))


def trainer_state(entries, time):
    return json.dumps({"logging_steps": 1, "log_history": timed(entries, time)}, indent=1)


def megatron(entries, time):
    labels = {"loss": "lm loss", "grad_norm": "grad norm", "learning_rate": "learning rate"}
    return "".join(
        f" iteration {entry.get('step', 0)}/ 9 | elapsed time per iteration (ms): {time} |"
        + "".join(f" {labels.get(key, key)}: {value:.6E} |" for key, value in entry.items() if key != "step")
        + " number of nan iterations: 0 |\n"
        for entry in entries
    )


def golden(entries, time):
    labels = {label for entry in timed(entries, time) for label in entry} - {"step"}
    curves = {key: {row.get("step"): row[key] for row in timed(entries, time) if key in row} for key in sorted(labels)}
    return json.dumps({key.replace("loss", "lm loss"): {"values": values} for key, values in curves.items()})


LOGS = (table, json_lines, printed, trainer_state, megatron, golden)


def write(file, content, time):
    place = str(file.parent)
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.suffix == ".safetensors":
        packed = torch.frombuffer(bytearray(pickle.dumps(content.get("fp8"))), dtype=torch.uint8)
        save_file({key: packed if key == "fp8" else value for key, value in content.items()}, file)
    elif file.suffix == ".pt":
        objects = {"args": argparse.Namespace(**content["args"], output_dir=place)} if "args" in content else {}
        torch.save(content | objects, file)
    elif file.suffix == ".bin":
        torch.save(argparse.Namespace(**content, logging_dir=place), file)
    elif file.suffix == ".pkl":
        file.write_bytes(pickle.dumps(content))
    elif file.suffix == ".npz":
        np.savez(file, **{key: value.numpy() for key, value in content.items()})
    elif file.name == "trainer_state.json":
        history = {"log_history": timed(content["log_history"], time)} if "log_history" in content else {}
        file.write_text(json.dumps({"global_step": 9, "best_model_checkpoint": place} | content | history))
    elif file.suffix == ".json":
        added = {"config.json": {"_name_or_path": place}, "eval_results.json": {"eval_runtime": time}}
        file.write_text(json.dumps(content | added.get(file.name, {})))
    elif isinstance(content, list):
        file.write_text({".csv": table, ".jsonl": json_lines, ".log": printed}[file.suffix](content, time))
    else:
        added = {"log_dir": place} if file.suffix == ".yaml" else {}
        file.write_text("".join(f"{key}: {value}\n" for key, value in (content | added).items()))


def places_in(data):
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        yield from places_in(value) if isinstance(value, dict | list) else [(data, key)]


def changed_number(value, how, draw):
    if how == "value":
        return value + draw.choice([1e-4, -1e-4, 1e-3, 1])
    factor, offset = draw.choice([0, 0.5, 1.01, 2]), draw.choice([0.01, -0.1, 3])
    return {"sign": -value, "scale": value * factor, "offset": value + offset, "nan": math.nan}[how]


def changed_tensor(value, how, draw):
    flat, (one, other) = value.clone().view(-1), (draw.randrange(value.numel()) for _ in range(2))
    if how == "swap":
        flat[[one, other]] = flat[[other, one]]
    elif how == "value":
        flat.view(torch.uint8)[one * value.itemsize] ^= 1
    else:
        part = draw.choice([slice(None), one])
        flat[part] = changed_number(flat[part], how, draw)
    return flat.view(value.shape)


def change(data, how, draw):
    places = list(places_in(data))
    owner, key = draw.choice(places)
    value = owner[key]
    if how == "line":
        del data[draw.randrange(len(data))]
    elif how == "column":
        for entry in data:
            del entry[key]
    elif how == "entry":
        del owner[key]
    elif isinstance(value, torch.Tensor):
        owner[key] = changed_tensor(value, how, draw)
    elif how == "swap":
        other, at = draw.choice([(other, at) for other, at in places if type(other[at]) is type(value)])
        owner[key], other[at] = other[at], value
    elif isinstance(value, float):
        owner[key] = round(changed_number(value, how, draw), 4)
    else:
        owner[key] = value + 1 if isinstance(value, int) else f"{value}x"


def whole(data):
    if isinstance(data, dict):
        return {key: whole(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(whole, data))
    return repr(data.double().tolist() if isinstance(data, torch.Tensor) else data)


def as_a_log_tells(entries):
    """A line is known by its step, and without any, by its place."""
    return sorted(repr(sorted(({"step": place} | entry).items())) for place, entry in enumerate(entries, 1))


def changed(data, hows, draw, meaning=whole):
    while True:
        result, how = copy.deepcopy(data), draw.choice(hows)
        change(result, how, draw)
        if meaning(result) != meaning(data):
            return result, how


def assert_never_passes(one, other, draw, what):
    assert status_of("compare", *draw.sample([one, other], 2)) in (1, 2), what


def check_a_folder(seed, root, changes):
    draw = random.Random(seed)
    contents, good, other = contents_of_folder(draw), root / "good", root / "other"
    for folder, time in ((good, 1.5), (other, 12.25)):
        for name, content in contents.items():
            write(folder / name, content, time)
    assert status_of("compare", other, good) == 0
    for _ in range(changes):
        name, how = draw.choice(list(contents)), draw.choice(CHANGES)
        if how == "file":
            (other / name).unlink()
        else:
            content, how = changed(
                contents[name], LOG_CHANGES if isinstance(contents[name], list) else [how, "entry"], draw
            )
            write(other / name, content, 12.25)
        assert_never_passes(other, good, draw, (seed, name, how))
        write(other / name, contents[name], 12.25)
    shutil.rmtree(root)


def check_a_log(seed, root, changes):
    draw = random.Random(seed)
    entries, form, good, other = entries_of_log(draw), LOGS[seed % len(LOGS)], root / "good", root / "other"
    root.mkdir()
    good.write_text(form(entries, 1.5))
    other.write_text(form(entries, 12.25))
    assert status_of("compare", other, good) == 0
    for _ in range(changes):
        content, how = changed(entries, LOG_CHANGES, draw, as_a_log_tells)
        other.write_text(form(content, 12.25))
        assert_never_passes(other, good, draw, (seed, form.__name__, how))


@pytest.fixture(autouse=True)
def no_crash(capsys):
    """A crash exits 2 as well."""
    yield
    assert "unexpected" not in capsys.readouterr().err


def test_a_few_dozen_changes(tmp_path):
    for seed in range(len(LOGS)):
        check_a_log(seed, tmp_path / str(seed), 5)
    check_a_folder(0, tmp_path / "folder", 30)


@pytest.mark.sweep
@pytest.mark.long
@pytest.mark.parametrize("seed", range(100, 150))
def test_2500_changes(seed, tmp_path):
    check_a_log(seed, tmp_path / "log", 25)
    check_a_folder(seed, tmp_path / "folder", 25)
