"""Record a tiny training in a program that CI does not install, and keep its logs beside the run's scalars.

    python write.py ms-swift|torchtitan|trainer-4
    python write.py nanogpt CLONE

Use an interpreter that has the kit and that program. `versions.txt` in each folder says what wrote it.
"""

import dataclasses
import importlib.metadata
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from accuracy_kit.readers.registry import open_one
from accuracy_kit.records import store

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
WORDS = [f"w{number}" for number in range(100)]
TEXTS = [" ".join(random.Random(seed).choices(WORDS, k=20 + seed % 20)) for seed in range(400)]
# The lines that are kept. Others hold paths, settings and warnings of the machine that ran it.
RESULT = re.compile(r"loss|\d+/\d+ \[")

TRAINER = """
import torch, transformers

class Net(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": torch.nn.functional.cross_entropy(super().forward(x), labels)}

torch.manual_seed(0)
data = [{"x": torch.randn(4), "labels": index % 3} for index in range(32)]
arguments = transformers.TrainingArguments(
    "output", max_steps=8, per_device_train_batch_size=2, gradient_accumulation_steps=2, logging_steps=2,
    eval_strategy="steps", eval_steps=4, learning_rate=0.01, report_to=[], use_cpu=True,
)
transformers.Trainer(Net(4, 3), arguments, train_dataset=data, eval_dataset=data).train()
"""


def save_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(["<s>", "</s>", *WORDS])}, "</s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def trainer_4():
    Path("train.py").write_text(TRAINER)
    return "train.py", ["output/checkpoint-8/trainer_state.json"], "transformers"


def nanogpt(clone):
    shutil.copytree(clone, ".", dirs_exist_ok=True)
    Path("data/toy").mkdir()
    for part in ("train", "val"):
        (np.random.default_rng(0).integers(0, 8, 4000).cumsum() % 64).astype(np.uint16).tofile(f"data/toy/{part}.bin")
    command = (
        "train.py --dataset=toy --device=cpu --compile=False --dtype=float32 --n_layer=1 --n_head=2 --n_embd=16 "
        "--block_size=16 --batch_size=4 --gradient_accumulation_steps=2 --max_iters=7 --eval_interval=4 "
        "--eval_iters=2 --warmup_iters=2 --lr_decay_iters=8 --learning_rate=0.01"
    )
    return command, [], "torch"


def ms_swift():
    import transformers

    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=102, **sizes)).save_pretrained("model")
    save_tokenizer(Path("model"))
    talks = ([{"role": "user", "content": "w0"}, {"role": "assistant", "content": text}] for text in TEXTS)
    Path("data.jsonl").write_text("".join(json.dumps({"messages": talk}) + "\n" for talk in talks))
    command = (
        "-m swift.cli.sft --model model --model_type llama --template default --dataset data.jsonl --use_hf true "
        "--torch_dtype float32 --bf16 false --fp16 false --use_cpu true --max_steps 8 --logging_steps 2 "
        "--per_device_train_batch_size 2 --gradient_accumulation_steps 2 --learning_rate 0.01 "
        "--dataloader_num_workers 0 --output_dir output --add_version false --report_to none"
    )
    return command, ["output/logging.jsonl"], "ms-swift transformers"


def torchtitan():
    save_tokenizer(Path("tests/assets/tokenizer"))
    Path("tests/assets/c4_test").mkdir()
    Path("tests/assets/c4_test/data.json").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    shutil.copy(ROOT / "examples/torchtitan_on_cpu.py", "train.py")
    command = (
        "-m torch.distributed.run --standalone --nproc-per-node 2 --tee 3 train.py --module llama3 "
        "--config llama3_debugmodel --debug.seed 0 --training.seq_len 32 --training.local_batch_size 2 "
        "--training.global_batch_size 8 --training.steps 8 --training.disable_cuda_graphs "
        "--training.mixed_precision_param float32 --parallelism.data_parallel_replicate_degree 2 "
        "--parallelism.data_parallel_shard_degree 1"
    )
    return command, [], "torchtitan"


def keep(target, logs):
    run = open_one(Path("run"))
    rows = run.rows.filter(pc.field("kind").isin(["loss", "grad_norm", "lr"]))
    store.write(dataclasses.replace(run, rows=rows, path=target / store.FILE_NAME))
    for log in logs:
        (target / Path(log).name).write_bytes(Path(log).read_bytes().replace(os.getcwdb(), b"."))
    lines = Path("run/logs/command.log").read_bytes().decode().split("\n")
    printed = (f"{line}\n" for line in lines if RESULT.search(line) and len(line) < 1000)
    (target / "printed.log").write_bytes("".join(printed).replace(os.getcwd(), ".").encode())


def main(tool, *clone):
    target, clone = HERE / tool, [Path(path).resolve() for path in clone]
    target.mkdir(exist_ok=True)
    os.environ.update(HF_HUB_OFFLINE="1", TORCHDYNAMO_DISABLE="1", PYTHONUNBUFFERED="1", GLOO_SOCKET_IFNAME="lo")
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.chdir(tempfile.mkdtemp())
    command, logs, packages = globals()[tool.replace("-", "_")](*clone)
    subprocess.run(["accuracy-kit", "run", "--out", "run", "--", "python", *command.split()], check=True)
    keep(target, logs)
    versions = [f"{name} {importlib.metadata.version(name)}\n" for name in packages.split()]
    versions += [f"commit {subprocess.getoutput('git rev-parse HEAD')}\n" for _ in clone]
    (target / "versions.txt").write_text("".join(versions))


if __name__ == "__main__":
    main(*sys.argv[1:])
