"""What every later release must keep. Add to these lists, and never take from them."""

import hashlib
import inspect
from pathlib import Path

import pandas as pd
import pytest
import typer.main

import accuracy_kit
from accuracy_kit.cli.app import app
from accuracy_kit.compare.scope import Scope
from accuracy_kit.profile.settings import CommandProfile, Profile
from accuracy_kit.records import store
from accuracy_kit.verdicts import compare
from program import ROOT

FROZEN = Path(__file__).parent / "format_1" / "record.parquet"
FROZEN_SHA256 = "7e012597be9a627a85f2b5ca8a220d888836a6dd9397c96de14a84302fdb0061"
FORMAT_2_SHA256 = {
    "calibrated.parquet": "27e3913c81c1c46fd1639ad7792b19d8ac08c6324b81057f62b15e2224e2729e",
    "rounded_otherwise.parquet": "e174050f35c4c89118f56031d0d230515ba3622999b7c3caec17ba9701cc9ccb",
}
SIGNATURES = {
    "Recorder": "model optimizer out every include exclude per_rank activations first_step facts allow_findings "
    "sketches token_steps",
    "clip_grad_norm_": "parameters max_norm norm_type error_if_nonfinite foreach group",
    "digest": "tensor",
    "reproducible_norm": "tensors group",
    "tap": "model out",
}
METHODS = "record record_checkpoint record_gradients record_loss record_tensors record_values"
FLAGS = {
    "run": "out steps set device inject alignment-log check strict baselines format nodes node-rank node-timeout noise",
    "compare": "only steps from-step require-same ignore rename rtol atol micro-batches html name strict baselines "
    "format noise",
    "bless": "reason name micro-batches baselines",
    "verify": "repeat resume vary against build only rtol atol out steps set device inject format noise",
    "explain": "profile build yes baselines format",
    "bisect": "good bad build only rtol atol steps set device format",
    "show": "step micro-batches baselines format",
    "doctor": "format",
    "calibrate": "reruns profile yes format",
    "tap": "out format",
    "parity": "map ignore precision key html format",
}
COMMON_KEYS = "steps seed accuracy_mode numerics timeout requires allow_findings resume"


def test_a_record_of_format_1_opens_whole():
    assert hashlib.sha256(FROZEN.read_bytes()).hexdigest() == FROZEN_SHA256, "never make this file anew"
    record = store.read(FROZEN)
    assert (record.metadata.name, record.metadata.steps, record.metadata.ranks, len(record.rows)) == ("gtp", 6, 4, 2318)
    stored = pd.read_parquet(FROZEN)
    assert record.rows.to_pandas()[list(stored)].equals(stored)
    assert record.rows.to_pandas().drop(columns=list(stored)).isna().all(axis=None)
    assert compare(record, record).passed


def test_records_of_format_2_open_whole_and_their_floor_asks_for_a_new_one():
    records = []
    for name, sha256 in FORMAT_2_SHA256.items():
        path = Path(__file__).parent / "format_2" / name
        assert hashlib.sha256(path.read_bytes()).hexdigest() == sha256, "never make this file anew"
        records.append(store.read(path))
        stored = pd.read_parquet(path)
        assert records[-1].rows.to_pandas()[list(stored)].equals(stored)
    calibrated, other = records
    assert not compare(other, calibrated).passed
    with pytest.raises(accuracy_kit.AccuracyKitError, match=r"earlier release.*`calibrate` it"):
        compare(other, calibrated, Scope(noise=True))


def test_the_python_names():
    for name, parameters in SIGNATURES.items():
        found = list(inspect.signature(getattr(accuracy_kit, name)).parameters)
        assert found[: len(parameters.split())] == parameters.split()
    assert {*SIGNATURES, "portable", "AccuracyKitError"} <= set(accuracy_kit.__all__)
    assert set(METHODS.split()) <= set(dir(accuracy_kit.Recorder))
    with accuracy_kit.portable():
        assert accuracy_kit.portable.is_active()
    assert callable(accuracy_kit.portable.rule)


@pytest.mark.parametrize("name", FLAGS)
def test_the_commands_keep_their_flags_and_have_an_example(name):
    command = typer.main.get_command(app).commands[name]
    assert {f"--{flag}" for flag in FLAGS[name].split()} <= {flag for option in command.params for flag in option.opts}
    assert f"Example: accuracy-kit {name}" in command.help


def test_the_profile_keys():
    assert {*COMMON_KEYS.split(), "model", "data", "optimizer", "parallel", "combine", "components"} <= set(
        Profile.model_fields
    )
    assert {
        *COMMON_KEYS.split(),
        "command",
        "checkpoint",
        "deterministic",
        "record",
        "require_kinds",
        "allow_unseen",
    } <= set(CommandProfile.model_fields)


def test_a_hundred_steps_fit_in_git():
    path = ROOT / "baselines" / "acceptance" / "portable.parquet"
    assert (store.read(path).metadata.steps, path.stat().st_size < 2e6) == (100, True)
