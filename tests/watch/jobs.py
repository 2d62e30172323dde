"""One small language model's training under each framework, with faults at chosen steps. It knows nothing of the kit.

The last rank has the faults. Each rank prints a hash of its weights and generators when it ends.
"""

import argparse
import hashlib
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("framework")
for flag in ("--corrupt", "--forward-nan", "--backward-nan", "--flip", "--backward-flip"):
    parser.add_argument(flag, type=int, metavar="STEP")
parser.add_argument("--reentrant", action="store_true")
parser.add_argument("--bit", type=int, default=0)
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--device", default="cpu")
options, rest = parser.parse_known_args()
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
VOCABULARY, WIDTH, LENGTH, SAMPLES, MICRO_BATCHES, CORRUPT = 16, 32, 12, 4, 2, 6
EXAMPLES = Path(__file__).parents[2] / "examples"
now = {"step": 0, "is_faulty": RANK == RANKS - 1, "has_flipped": False}


def is_at(step):
    return now["is_faulty"] and now["step"] == step


def flip_once(tensor):
    if not now["has_flipped"]:
        now["has_flipped"] = True
        tensor.view(torch.int32 if tensor.element_size() == 4 else torch.int16).view(-1)[5] ^= 1 << options.bit


@torch.library.custom_op("jobs::halve", mutates_args=())
def halve(x: torch.Tensor, is_backward: bool) -> torch.Tensor:
    result = (x / 2).contiguous()
    if is_at(options.backward_flip if is_backward else options.flip):
        flip_once(result)
    return result


halve.register_fake(lambda x, is_backward: torch.empty_like(x))
halve.register_autograd(lambda _, gradient: (halve(gradient, True), None))


def with_faults(x):
    x = 2 * halve(x, False)
    if is_at(options.forward_nan):
        x = x + torch.log(-1 - x.abs())  # forward NaN
    if is_at(options.backward_nan):
        x = x + torch.sqrt(x * 0)  # backward NaN
    return x


class Block(nn.Module):
    def __init__(self, is_faulty):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)
        self.is_faulty = is_faulty

    def forward(self, x):
        inner = functional.dropout(functional.gelu(self.up(self.norm(x))), 0.1, self.training)
        return x + self.down(with_faults(inner) if self.is_faulty else inner)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.Sequential(Block(False), Block(True))

    def forward(self, input_ids, labels=None):
        x = self.embedding(input_ids)
        logits = self.head(checkpoint(self.blocks, x, use_reentrant=True) if options.reentrant else self.blocks(x))
        return logits if labels is None else {"loss": loss_of(logits, labels)}


def loss_of(logits, labels):
    return functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def micro_batches(step, stream=RANK):
    now["step"] = step
    generator = torch.Generator().manual_seed(1000 * step + stream)
    tokens = torch.randint(VOCABULARY, (SAMPLES * MICRO_BATCHES, LENGTH), generator=generator).to(options.device)
    labels = (tokens + 3) % VOCABULARY
    if is_at(options.corrupt):
        labels[CORRUPT] = (labels[CORRUPT] + 7) % VOCABULARY
    return list(zip(tokens.split(SAMPLES), labels.split(SAMPLES), strict=True))


def steps():
    return range(1, options.steps + 1)


def loop():
    model = Model().to(options.device)
    if RANKS > 1 or options.framework != "plain":
        dist.init_process_group("gloo" if options.device == "cpu" else "nccl")
    if options.framework == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        for part in (*model.blocks, model):
            fully_shard(part)
    elif RANKS > 1:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    run = torch.compile(model, backend=rest[1]) if rest[:1] == ["--compile"] else model
    for step in steps():
        for tokens, labels in micro_batches(step):
            (loss_of(run(tokens), labels) / MICRO_BATCHES).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


def trainer():
    import transformers

    class Samples(torch.utils.data.IterableDataset):
        def __iter__(self):
            for step in steps():
                before, batches = now["step"], micro_batches(step)
                now["step"] = before  # the loader is ahead of the training
                for tokens, labels in batches:
                    yield from ({"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True))

    class Counting(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            now["step"] = state.global_step + 1

    class Own(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(Samples(), SAMPLES)

    settings = {"learning_rate": 0.01, "lr_scheduler_type": "constant", "gradient_accumulation_steps": MICRO_BATCHES}
    settings |= {"save_strategy": "no", "use_cpu": options.device == "cpu", "disable_tqdm": True, "report_to": []}
    arguments = transformers.TrainingArguments("output", max_steps=options.steps, **settings)
    Own(model := Model(), arguments, train_dataset=Samples(), callbacks=[Counting()]).train()
    return model


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch, index):
            now["step"] = self.global_step + 1
            self.log("loss", loss := self.model(*batch)["loss"], on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    batches = [batch for step in steps() for batch in micro_batches(step)]
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "use_distributed_sampler"), False)
    settings = {"accumulate_grad_batches": MICRO_BATCHES, "gradient_clip_val": 1.0, "max_epochs": 1}
    fitter = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=RANKS, **quiet, **settings)
    fitter.fit(module := Module(), torch.utils.data.DataLoader(batches, None))
    module.mean_loss = nn.Parameter(fitter.callback_metrics["loss_epoch"])
    return module


def deepspeed():
    sys.path.insert(0, str(EXAMPLES))
    import deepspeed_zero as example

    example.connect()
    settings = example.settings_for(int(rest[0]), *rest[1:]) | {"gradient_accumulation_steps": MICRO_BATCHES}
    model = Model()
    engine, *_ = example.deepspeed.initialize(model=model, model_parameters=model.parameters(), config=settings)
    for step in steps():
        for tokens, labels in micro_batches(step):
            engine.backward(loss_of(engine(tokens), labels))
            engine.step()
    return model


def megatron():
    sys.path.insert(0, str(EXAMPLES / "megatron"))
    import train as example

    dist.init_process_group("nccl" if example.ON_GPUS else "gloo")
    layout = example.parse(rest)
    chunks = example.build_chunks(layout)
    if chunks[-1].post_process:
        chunks[-1].decoder.layers[-1].mlp.register_forward_hook(lambda _, __, out: (with_faults(out[0]), *out[1:]))
    models, optimizer = example.build_optimizer(chunks, layout)
    positions = torch.arange(LENGTH, device=options.device).expand(SAMPLES, -1)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=options.device).triu(1)

    def forward(batches, model):
        tokens, labels = next(batches)
        return model(tokens, positions, future, labels=labels), example.mean_loss

    for step in steps():
        models[0].zero_grad_buffer()
        optimizer.zero_grad()
        batches = micro_batches(step, example.parallel_state.get_data_parallel_rank())
        sizes = {"num_microbatches": MICRO_BATCHES, "seq_length": LENGTH, "micro_batch_size": SAMPLES}
        example.get_forward_backward_func()(
            forward_step_func=forward, data_iterator=[iter(batches)], model=models, **sizes
        )
        optimizer.step()
    return chunks[0]


torch.manual_seed(0)
if options.device == "cuda":  # or two runs would differ by themselves
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    sys.modules["torch._inductor.config"].triton.autotune_pointwise = False
trained = {run.__name__: run for run in (trainer, lightning, deepspeed, megatron)}.get(options.framework, loop)()
held = [getattr(item, "ds_tensor", getattr(item, "_local_tensor", item)) for item in trained.parameters()]
bits = b"".join(item.detach().float().cpu().numpy().tobytes() for item in [*held, torch.get_rng_state()])
os.write(1, f"rank {RANK} ends with {hashlib.sha256(bits).hexdigest()}\n".encode())
if dist.is_initialized():
    dist.destroy_process_group()
