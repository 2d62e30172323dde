"""`audit` is silent on correct trainings of Hugging Face's architectures, and can run each experiment."""

import contextlib
import io
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import architectures
import warm
from accuracy_kit.cli.app import dispatch

pytestmark = pytest.mark.sweep
WITHOUT_CACHE = {"bert", "roberta", "deberta", "modernbert", "electra", "clip", "wav2vec2"}
WITHOUT_CACHE |= {"vit", "swin", "resnet", "convnext"}
IN_CI = ("llama", "mixtral", "t5", "bert", "clip", "whisper")
SERVER = f"""\
import gc, runpy
gc.disable()
import transformers.models.llama.modeling_llama
gc.freeze()
gc.enable()
runpy.run_path({str(Path(warm.__file__).with_name("server.py"))!r}, run_name="__main__")
"""


@pytest.fixture(scope="module")
def variables():
    """Those under which a training is forked from a server that has loaded transformers too."""
    with tempfile.TemporaryDirectory(prefix="warm-") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/torch-0")
        listener.listen()
        with subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", SERVER, "torch", str(listener.fileno())],
            env=os.environ | {"PYTHONHASHSEED": "0"},
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
        ):
            listener.close()
            yield {name: warm.environment({warm.VARIABLE: folder})[name] for name in (warm.VARIABLE, "PYTHONPATH")}


def cases():
    for name in architectures.ARCHITECTURES:
        yield pytest.param(name, "float32", "cpu", id=name, marks=() if name in IN_CI else pytest.mark.long)
        yield pytest.param(name, "bfloat16", "cuda", id=f"{name}-cuda", marks=pytest.mark.gpu)
        yield pytest.param(name, "bfloat16", "cpu", id=f"{name}-bf16", marks=pytest.mark.long)


@pytest.mark.parametrize(("name", "dtype", "device"), list(cases()))
def test_a_correct_training_has_no_finding(name, dtype, device, variables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable, value in variables.items() if device == "cpu" else ():
        monkeypatch.setenv(variable, value)
    command = [sys.executable, architectures.__file__, name, "--dtype", dtype, "--device", device]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = dispatch(["audit", "--format", "json"], command)
    document = json.loads(printed.getvalue())
    experiments = {own["name"]: own for own in document["experiments"]}
    unable = {key: own["reason"] for key, own in experiments.items() if own["result"] == "unable"}
    if name == "mamba":
        # Given several tokens after a cache, transformers starts its scan again from a state of zeros.
        assert any("decoding in chunks differs" in note for note in document["notes"])
    assert (document["findings"], unable, status) == ([], {}, 0)
    assert experiments["decoding"]["result"] == ("inapplicable" if name in WITHOUT_CACHE else "passed")
    assert ("with left padding" in experiments["decoding"]["reason"]) == (name not in {*WITHOUT_CACHE, "bart"})
