"""Folders in Megatron's formats, whose baselines the first release blessed into format_1/."""

import warnings

import torch
import torch.distributed.checkpoint as dcp


def save(folder, form, scale=1.0):
    folder.mkdir(parents=True)
    weights = torch.arange(12.0).view(1, 3, 4) * scale
    common = {"args": {"save": "saves", "consumed_train_samples": 8}, "checkpoint_version": 3.0}
    if form == "torch_dist":
        state = {"decoder.layers.mlp.weight": weights, "rng_state/shard_0_1": [7]}
        (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
        torch.save(common | {"scale": torch.ones(1)}, folder / "common.pt")
    else:
        state = common | {"model.weight": weights}
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, checkpoint_id=folder, planner=dcp.DefaultSavePlanner(flatten_state_dict=False), no_dist=True)
    return folder
