"""A tiny GPT on Megatron-Core, in any layout, on GPUs or on the CPU. It knows nothing of accuracy-kit.

accuracy-kit run --steps 5 -- torchrun --standalone --nproc-per-node 2 examples/megatron/train.py --tp 2
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

ON_GPUS = torch.cuda.is_available()
if not ON_GPUS:
    import cuda_on_cpu  # noqa: F401

from megatron.core import dist_checkpointing, parallel_state  # noqa: E402
from megatron.core.distributed import (  # noqa: E402
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec  # noqa: E402
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402
from megatron.core.transformer.module import Float16Module  # noqa: E402

VOCABULARY, SEQUENCE, MICRO_BATCH, GLOBAL_BATCH = 64, 16, 2, 8
DEVICE = "cuda" if ON_GPUS else "cpu"


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    for size in ("tp", "pp", "ep"):
        parser.add_argument(f"--{size}", type=int, default=1)
    parser.add_argument("--virtual-pp", type=int)
    parser.add_argument("--experts", type=int)
    parser.add_argument("--clip-grad", type=float, default=0.5)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    for switch in ("distributed-optimizer", "overlap-param-gather", "fsdp"):
        parser.add_argument(f"--{switch}", action="store_true")
    parser.add_argument("--load", type=Path, help="a checkpoint of the weights to start from, saved in any layout")
    parser.add_argument("--save", type=Path, help="where to save the weights at the end")
    return parser.parse_args(arguments)


def build_chunks(options: argparse.Namespace) -> list[GPTModel]:
    """With virtual pipelining, a rank holds several chunks of the model."""
    parallel_state.initialize_model_parallel(
        options.tp, options.pp, options.virtual_pp, expert_model_parallel_size=options.ep
    )
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    dtype = getattr(torch, options.dtype)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=32,
        num_attention_heads=4,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        num_moe_experts=options.experts,
        moe_layer_freq=1,
        moe_token_dispatcher_type="alltoall",
        hidden_dropout=0.0,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        tensor_model_parallel_size=options.tp,
        pipeline_model_parallel_size=options.pp,
        virtual_pipeline_model_parallel_size=options.virtual_pp,
        expert_model_parallel_size=options.ep,
        use_cpu_initialization=True,
        batch_p2p_comm=False,
        batch_p2p_sync=False,
        finalize_model_grads_func=finalize_model_grads,
    )
    chunks = [
        GPTModel(
            config,
            get_gpt_layer_local_spec(num_experts=options.experts),
            VOCABULARY,
            SEQUENCE,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            share_embeddings_and_output_weights=True,
            vp_stage=stage,
        ).to(DEVICE)
        for stage in (range(options.virtual_pp) if options.virtual_pp else [None])
    ]
    if options.load:
        for chunk, state in zip(
            chunks, dist_checkpointing.load(weights_of(chunks), options.load)["model"], strict=True
        ):
            chunk.load_state_dict(state, strict=False)
    return chunks


def weights_of(chunks: list[GPTModel]) -> dict[str, Any]:
    states = [chunk.sharded_state_dict(metadata={"non_homogeneous_layers": True}) for chunk in chunks]
    return {"model": [{key: state[key] for key in state if not key.endswith("_extra_state")} for state in states]}


def build_optimizer(chunks: list[GPTModel], options: argparse.Namespace) -> tuple[list[Any], Any]:
    config = chunks[0].config
    sharding = {
        "use_distributed_optimizer": options.distributed_optimizer or options.fsdp,
        "overlap_param_gather": options.overlap_param_gather,
    }
    wrapping = DistributedDataParallelConfig(
        grad_reduce_in_fp32=not options.fsdp, overlap_grad_reduce=options.overlap_param_gather, **sharding
    )
    wrapper = DistributedDataParallel
    if options.fsdp:
        from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel as wrapper

        wrapping.use_megatron_fsdp, wrapping.data_parallel_sharding_strategy = True, "optim_grads_params"
    models = [wrapper(config, wrapping, Float16Module(config, chunk) if config.bf16 else chunk) for chunk in chunks]
    if options.overlap_param_gather:
        config.no_sync_func = [model.no_sync for model in models] if options.virtual_pp else models[0].no_sync
    settings = OptimizerConfig(
        lr=1e-2, clip_grad=options.clip_grad, bf16=config.bf16, params_dtype=config.params_dtype, **sharding
    )
    return models, get_megatron_optimizer(settings, models)


def micro_batches(step: int) -> list[torch.Tensor]:
    """This rank's share of a global batch that is the same in every layout."""
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(VOCABULARY, (GLOBAL_BATCH, SEQUENCE + 1), generator=generator).to(DEVICE)
    rank, ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    return list(tokens.split(MICRO_BATCH)[rank::ranks])


def forward(batches: Iterator[torch.Tensor], model: torch.nn.Module) -> tuple[torch.Tensor, Any]:
    tokens = next(batches)
    positions = torch.arange(SEQUENCE, device=DEVICE).expand(MICRO_BATCH, -1)
    future = torch.ones(1, 1, SEQUENCE, SEQUENCE, dtype=torch.bool, device=DEVICE).triu(1)
    return model(tokens[:, :-1], positions, future, labels=tokens[:, 1:].contiguous()), mean_loss


def mean_loss(per_token: torch.Tensor) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    loss = per_token.float().mean()
    return loss, {"lm loss": loss.detach().clone()}


def train_step(models: list[Any], optimizer: Any, step: int) -> tuple[list[float], float]:
    """Return this rank's losses, and the norm of the gradients."""
    for model in models:
        model.zero_grad_buffer()
    optimizer.zero_grad()
    batches = micro_batches(step)
    reports = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[iter(batches) for _ in models],
        model=models,
        num_microbatches=len(batches),
        seq_length=SEQUENCE,
        micro_batch_size=MICRO_BATCH,
    )
    _, norm, _ = optimizer.step()
    return [report["lm loss"].item() for report in reports], float(norm or 0)


def save(chunks: list[GPTModel], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save(weights_of(chunks), folder)


def main() -> None:
    options = parse()
    if ON_GPUS:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if ON_GPUS else "gloo")
    chunks = build_chunks(options)
    models, optimizer = build_optimizer(chunks, options)
    for step in range(1, options.steps + 1):
        losses, norm = train_step(models, optimizer, step)
        if dist.get_rank() == dist.get_world_size() - 1:
            print(f"step {step}  loss {sum(losses) / len(losses):.6f}  gradient norm {norm:.6f}")
    if options.save:
        save(chunks, options.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
