"""The folder of which format_2/settings.parquet and texts.parquet are baselines, from releases that read less of it."""

import argparse
import json

import torch
from safetensors.torch import save_file


def save(folder, weight=1.0, alpha=8, act="relu"):
    folder.mkdir()
    save_file({"w": torch.full([2], weight)}, folder / "model.safetensors")
    config = {"lora_alpha": alpha, "scan_dir": "forward", "base_model_name_or_path": str(folder)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": 1, "log_history": [{"step": 1, "loss": 2}]}))
    torch.save(argparse.Namespace(output_dir=str(folder), seed=1), folder / "training_args.bin")
    parameters = {"act": act, "api_key": "not-a-real-key", "model": argparse.Namespace(norm="rms", width=2)}
    saver = {"dirpath": "saves", "best_k_models": {"saves/epoch=0.ckpt": torch.tensor(0.5)}}
    torch.save({"hyper_parameters": parameters, "callbacks": {"ModelCheckpoint": saver}}, folder / "last.ckpt")
    return folder
