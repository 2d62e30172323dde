"""All that accuracy-kit needs to know about flatland."""

import torch

from accuracy_kit import Adapter, flat_shards


class FlatlandAdapter(Adapter):
    name = "flatland"

    def __init__(self, engine):
        super().__init__({"": engine.model})
        self.engine = engine

    @classmethod
    def claim(cls, training):
        engines = [optimizer for optimizer in training.optimizers if type(optimizer).__name__ == "Engine"]
        return cls(engines[0]) if engines else None

    def split(self, parameter, tensor):
        """`tensor` is this rank's slice of a flat buffer. It starts `skipped` elements into the next weight."""
        skipped = self.engine.rank * len(tensor)
        for name, weight in self.engine.model.named_parameters():
            held = tensor[max(-skipped, 0) : max(weight.numel() - skipped, 0)]
            yield from ((name, shard) for shard in flat_shards(held, weight.shape, max(skipped, 0)))
            skipped -= weight.numel()

    def compute_dtype(self, parameter):
        return torch.bfloat16

    def compute_weights(self, module):
        return self.engine.model.named_parameters()

    def watch(self, events):
        def gradient_norm(original):
            events.gradients_ready()
            norm = original()
            events.norm(norm, self.engine.clip, is_reproducible=False)
            return norm

        events.wrap(self.engine, "gradient_norm", gradient_norm)
