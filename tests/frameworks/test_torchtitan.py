"""torchtitan's own entry point. The variable TORCHTITAN_PYTHON names an interpreter that has torchtitan 0.3."""

import json
import os
import random
import re

import pytest

from accuracy_kit.readers.registry import open_one
from program import ROOT, codes, judge, report, sets

PYTHON = os.environ.get("TORCHTITAN_PYTHON")
pytestmark = [pytest.mark.skipif(not PYTHON, reason="TORCHTITAN_PYTHON is not set"), pytest.mark.cold]
ARGUMENTS = (
    "--module llama3 --config llama3_debugmodel --debug.seed 0 --training.seq_len 32 --training.local_batch_size 4 "
    "--training.steps 5 --training.disable_cuda_graphs --training.mixed_precision_param float32"
)
PIPELINE = ("--parallelism.pipeline_parallel_degree", "2")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a text and a tokenizer where the debug model looks for them."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder, words = tmp_path_factory.mktemp("titan"), [f"w{number}" for number in range(100)]
    data, vocabulary = (folder / "tests" / "assets" / name for name in ("c4_test", "tokenizer"))
    data.mkdir(parents=True)
    vocabulary.mkdir()
    texts = (" ".join(random.Random(seed).choices(words, k=40)) for seed in range(200))
    (data / "data.json").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(["<s>", "</s>", *words])}, "</s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(vocabulary / "tokenizer.json"))
    (vocabulary / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    return folder


def run(folder, ranks, *arguments, settings=()):
    launch = (PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", ranks)
    command = (*launch, ROOT / "examples" / "torchtitan_on_cpu.py", *ARGUMENTS.split(), *arguments)
    env = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "cache"), "TORCHDYNAMO_DISABLE": "1"}
    result = report("run", "--steps", 3, *sets(*settings), "--", *command, cwd=folder, env=env, cold=True)
    return folder / result["run"], result


def test_a_pipeline_repeats_with_every_kind_and_the_logged_loss(folder):
    settings = ("accuracy_mode=true", "components.norm=exact")
    (first, result), (second, _) = (run(folder, 2, *PIPELINE, settings=settings) for _ in range(2))
    assert (codes(result), result["unseen"], judge(second, first)["verdict"]) == ([], [], "identical")
    record = open_one(first)
    assert {"lr", "optimizer", "token_loss", "grad_norm"} <= set(record.kinds)
    assert set(record.of_kind("input")["dtype"].to_pylist()) == {"int64"}
    logged = map(float, re.findall(r"step: +1 .*?loss: +(-?[0-9.]+)", (first / "logs" / "command.log").read_text()))
    losses = [row["value"] for row in record.of_kind("loss").to_pylist() if row["step"] == 1]
    assert (len(losses), sum(losses)) == (4, pytest.approx(max(logged), abs=1e-4))


def test_shards_that_the_cpu_draws_from_one_seed_are_named(folder):
    """DTensor gives each shard its own random numbers only on an accelerator."""
    path, result = run(folder, 2)
    assert (open_one(path).metadata.adapter, codes(result)) == ("torchtitan", ["weights-start-equal"])
