"""Engines in other processes, sharded policies, and TRL's trainers, each recorded by the real command."""

import json
import sys
from pathlib import Path

import pytest

import local_ray
from program import ROOT, codes, kit, report
from sweeps import cases

HERE = Path(__file__).parent
TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
GRPO = ROOT / "examples" / "trl_grpo.py"
STALE = "rollout-weights-stale"
ELSEWHERE = {
    "fork, left out": ("fork", {"left_out": "parts.3.weight"}, STALE, "the sync leaves out head.weight:"),
    "spawn": ("spawn", {"lora": True}, None, None),
    "ray, one behind": ("ray", {"sync": "late"}, STALE, "is one step behind"),
    "ray, wrong order": ("ray", {"order": "kqv"}, STALE, "k.weight, q.weight, v.weight in this order"),
    "ray, top-p": ("ray", {"top_p": 0.8}, "rollout-differs", "top-p"),
    "ray": ("ray", {}, None, None),
    "swapped": ("swapped", {}, None, None),
    "swapped, never synced": ("swapped", {"sync": "never"}, STALE, "is never synced"),
    "fsdp": ("fsdp", {"engine": "policy"}, None, None),
    "fsdp, left out": ("fsdp", {"left_out": "parts.2.1.out.weight"}, STALE, "leaves out blocks.1.out.weight:"),
    "fsdp, wrong order": ("fsdp", {"order": "vkq"}, STALE, "v.weight, k.weight, q.weight in this order"),
}
SWEPT = ["ray, one behind", "fsdp, left out"]


def run(*command, cwd, expect=0, **options):
    return report("run", "--strict", "--", sys.executable, *command, cwd=cwd, expect=expect, **options)


@pytest.mark.parametrize(
    "name", cases([], ["fork, left out", *SWEPT], sorted(ELSEWHERE.keys() - {"fork, left out", *SWEPT}))
)
def test_an_engine_elsewhere(name, tmp_path):
    where, fields, code, words = ELSEWHERE[name]
    launcher = TWO_RANKS if where in ("swapped", "fsdp") else []
    variables = local_ray.variables(tmp_path) | {"PYTHONPATH": str(HERE)} if where == "ray" else None
    command = [*launcher, HERE / "elsewhere.py", where, json.dumps(fields)]
    result = run(*command, cwd=tmp_path, expect=int(bool(code)), env=variables, cold=where == "ray")
    assert codes(result) == [code] * bool(code)
    assert result["rollouts"]["tokens"] > 200
    if code:
        assert words in result["findings"][0]["message"]
    else:
        assert (result["rollouts"]["gap"], result["rollouts"]["lag"]) == ("rounding", 0)


TRAINERS = [
    f"{ranks} {rloo} {lora} {bf16} --updates={1 + (bool(rloo) + bool(lora) + bool(bf16) + ranks) % 2}"
    for ranks in (1, 2)
    for rloo in ("", "--rloo")
    for lora in ("", "--lora")
    for bf16 in ("", "--bf16")
]


@pytest.mark.parametrize("flags", cases([], TRAINERS[3:4], TRAINERS[:3] + TRAINERS[4:]))
def test_trl_is_green_under_strict_and_can_be_blessed(flags, tmp_path):
    ranks, *words = flags.split()
    command = [*TWO_RANKS * (ranks == "2"), GRPO, *words]
    first = run(*command, cwd=tmp_path)
    assert (codes(first), first["unseen"], first["rollouts"]["unjudged"]) == ([], [], [])
    assert first["rollouts"]["gap"] in ("rounding", "identical")
    assert (first["rollouts"]["rounding_is_measured"], first["rollouts"]["age"]) == (True, int(flags[-1]) - 1)
    names = {row["name"] for row in report("show", first["run"], "--step", 1, cwd=tmp_path) if row["kind"] == "rollout"}
    assert names == {"tokens", "lengths", "logprobs", "rewards", "advantages", "weights_step"}
    kit("bless", first["run"], "--reason", "first", cwd=tmp_path)
    kit("compare", run(*command, cwd=tmp_path)["run"], "--strict", cwd=tmp_path)


@pytest.mark.sweep
@pytest.mark.long
def test_trl_with_an_engine_that_is_never_synced(tmp_path):
    result = run(GRPO, "--never-sync", cwd=tmp_path, expect=1)
    assert (codes(result), result["rollouts"]["lag"]) == ([STALE], 3)
    assert result["rollouts"]["causes"]["weights"] > 0.01
