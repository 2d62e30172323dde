"""Every tiny training by name, and how to run one. Each public function of the modules below is a training."""

import hashlib
import inspect

import torch
from torch import nn

import bugs_for_each_check
import bugs_in_batches
import bugs_in_updates
import bugs_on_one_rank
import bugs_on_two_ranks
import correct_models
import correct_objectives
import correct_on_two_ranks
import correct_updates


def trainings_in(*modules):
    return {
        name: function
        for module in modules
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__ and not name.startswith("_")
    }


BUGS = trainings_in(bugs_on_one_rank, bugs_on_two_ranks, bugs_for_each_check, bugs_in_batches, bugs_in_updates)
CORRECT = trainings_in(correct_models, correct_objectives, correct_updates, correct_on_two_ranks)
ON_TWO_RANKS = trainings_in(bugs_on_two_ranks, correct_on_two_ranks)
TRAININGS = BUGS | CORRECT
if not hasattr(torch.optim, "Muon"):  # torch 2.8
    del TRAININGS["two_optimizers"]
CASES = [(name, False) for name in TRAININGS] + [(name, True) for name in BUGS]


def ranks_of(name):
    return 2 if name in ON_TWO_RANKS else 1


def run_training(name, options):
    """Train from a fixed seed, and return a checksum of the weights that this rank ends with."""
    torch.manual_seed(0)
    result = TRAININGS[name](options)
    weights = result.state_dict() if isinstance(result, nn.Module) else result
    checksum = hashlib.sha256()
    for tensor in weights.values():
        shard = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        checksum.update(shard.detach().flatten().view(torch.uint8).numpy().tobytes())
    return checksum.hexdigest()[:16]
