"""Work out everything whose bits are committed under expected/: `python everywhere.py DEVICE FOLDER [RUN...]`.

After an intended change of arithmetic, copy FOLDER/rules.json there and bless the runs with `--baselines`.
"""

import functools
import json
import runpy
import sys
from pathlib import Path

import torch

from accuracy_kit import Recorder, digest, portable
from cases import CASES, RANDOM, inputs, run_on_each
from program import ROOT
from unchanged_cases import UNCHANGED

RUNS = ["gpt2", "llama", "mixtral", "gpt2-autocast", "llama-autocast", "mixtral-bfloat16"]
VISION = runpy.run_path(str(ROOT / "examples" / "portable_vision.py"))
VISION_RUNS = ["resnet", "vit", "unet", "resnet-autocast", "unet-autocast"]


@functools.cache
def language_models():
    """Only these need transformers."""
    return runpy.run_path(str(ROOT / "examples" / "portable_models.py"))


def rule_digests(device):
    digests = {}
    samples = [inputs(0, dtype, special) for dtype in (torch.float32, torch.bfloat16) for special in (False, True)]
    for name, case in (CASES | RANDOM | {f"unchanged {name}": case for name, case in UNCHANGED.items()}).items():
        results = torch.cat([result.double().flatten() for result in run_on_each(case, samples, device)])
        digests[name] = digest(results.nan_to_num(7))[:16]
    return digests


def record(name, device, out):
    model_name, _, precision = name.partition("-")
    example = VISION if name in VISION_RUNS else language_models()
    options = {"dtype": torch.bfloat16} if precision == "bfloat16" else {}
    with portable():
        model, optimizer = example["build"](model_name, device, **options)
        with Recorder(model, optimizer, out=out):
            example["train"](model, optimizer, device, precision == "autocast")


def main(device, folder, runs):
    folder.mkdir(exist_ok=True)
    (folder / "rules.json").write_text(json.dumps(rule_digests(device), indent=1) + "\n")
    for name in runs:
        record(name, device, folder / name)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:] or RUNS + VISION_RUNS)
