"""What recording every step costs on a GPU, for Megatron-Core's GPT of 350M parameters in BF16."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from accuracy_kit import Recorder

VOCABULARY, SEQUENCE, MICRO_BATCH = 50304, 1024, 8
ROUNDS, WARM_UP, STEPS = 2, 4, 7


class Training:
    def __init__(self) -> None:
        precision: dict[str, Any] = {"bf16": True, "params_dtype": torch.bfloat16}
        config = TransformerConfig(
            num_layers=24,
            hidden_size=1024,
            num_attention_heads=16,
            finalize_model_grads_func=finalize_model_grads,
            **precision,
        )
        gpt = GPTModel(
            config, get_gpt_layer_local_spec(), VOCABULARY, SEQUENCE, share_embeddings_and_output_weights=True
        ).cuda()
        wrapping = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        self.model = DistributedDataParallel(config, wrapping, Float16Module(config, gpt))
        settings = OptimizerConfig(lr=1e-4, clip_grad=1.0, use_distributed_optimizer=True, **precision)
        self.optimizer = get_megatron_optimizer(settings, [self.model])
        self._tokens = torch.randint(VOCABULARY, (MICRO_BATCH, SEQUENCE), device="cuda")
        self._positions = torch.arange(SEQUENCE, device="cuda").expand(MICRO_BATCH, -1)
        self._future = torch.ones(1, 1, SEQUENCE, SEQUENCE, dtype=torch.bool, device="cuda").triu(1)

    def _forward(self, _: Iterator[Any], model: torch.nn.Module) -> tuple[torch.Tensor, Any]:
        losses = model(self._tokens, self._positions, self._future, labels=self._tokens)
        return losses, lambda losses: (losses.mean(), {"lm loss": losses.detach().mean()})

    def seconds(self, micro_batches: int) -> float:
        start = time.perf_counter()
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=None,
            model=self.model,
            num_microbatches=micro_batches,
            seq_length=SEQUENCE,
            micro_batch_size=MICRO_BATCH,
        )
        self.optimizer.step()
        torch.cuda.synchronize()
        return time.perf_counter() - start


def main(folder: str) -> None:
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    model_parallel_cuda_manual_seed(0)
    training = Training()
    print(f"{sum(parameter.numel() for parameter in training.model.parameters()):,} parameters")
    for micro_batches in (1, 4):
        times: dict[bool, list[float]] = {False: [], True: []}
        for _ in range(ROUNDS):
            for is_recorded, taken in times.items():
                recorder = Recorder(training.model, training.optimizer, tempfile.mkdtemp(dir=folder))
                with recorder if is_recorded else contextlib.nullcontext():
                    taken += [training.seconds(micro_batches) for _ in range(WARM_UP + STEPS)][WARM_UP:]
        plain, recorded = (statistics.median(taken) * 1e3 for taken in times.values())
        print(
            f"{micro_batches * MICRO_BATCH} sequences a step: plain {plain:.1f} ms, "
            f"recorded {recorded:.1f} ms ({recorded / plain - 1:+.1%})"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
