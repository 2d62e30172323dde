"""Sample the weights that a model computed on beside their main copies, to see how they round."""

from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from accuracy_kit.capture.adapters.base import parameters_of
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.tensors import dtype_name
from accuracy_kit.checks.base import SAMPLES
from accuracy_kit_kernels.dispatch import unintercepted


class Copies(Listener):
    @unintercepted
    def before_update(self, optimizer: Optimizer) -> None:
        recording = self.recording
        if recording.wants_compute_weights and (pairs := recording.adapter.rounded_by_script(parameters_of(optimizer))):
            forms = tuple((name, dtype_name(weight.dtype), min(weight.numel(), SAMPLES)) for name, _, weight in pairs)
            _, mains, weights = zip(*pairs, strict=True)
            recording.add_evidence("roundings", [forms, _sampled(mains), _sampled(weights)])


def _sampled(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    samples = [tensor.detach().reshape(-1)[:: max(tensor.numel() // SAMPLES, 1)][:SAMPLES] for tensor in tensors]
    return torch.cat([sample.to(samples[0].device) for sample in samples]).float()
