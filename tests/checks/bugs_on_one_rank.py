"""Silent bugs of one process. Each training is correct, unless `options.bug` is set.

Where a docstring ends in an address, the training imitates the bug reported there.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tiny_parts import (
    CLASSES,
    FEATURES,
    STEPS,
    VOCABULARY,
    WIDTH,
    LanguageModel,
    adamw,
    batches,
    classifier,
    fit,
    loss_of,
    token_batches,
    update,
    windows,
)


class _Recomputed(nn.Module):
    """Runs a block `times` times under activation checkpointing."""

    def __init__(self, block, times=1, **checkpoint_options):
        super().__init__()
        self.block = block
        self.times = times
        self.checkpoint_options = checkpoint_options

    def forward(self, hidden):
        for _ in range(self.times):
            hidden = checkpoint(self.block, hidden, **self.checkpoint_options).tanh()
        return hidden


def left_in_eval_mode(options):
    """A validation in the middle of an epoch never switches back, so all later steps train without dropout.

    https://github.com/fartashf/vsepp/issues/4
    """
    model = classifier(dropout=0.2)
    optimizer = adamw(model)
    (held_out,) = batches(1, seed=2)
    for step, batch in enumerate(batches()):
        loss_of(model, batch).backward()
        update(optimizer)
        if step == 2:
            model.eval()
            with torch.no_grad():
                loss_of(model, held_out)
            if not options.bug:
                model.train()
    return model


def checkpointing_cuts_the_graph(options):
    """Behind a frozen embedding, a block under reentrant checkpointing gets no gradient. Only the head learns.

    https://github.com/huggingface/transformers/issues/21381
    """
    model = LanguageModel(_Recomputed(nn.Linear(WIDTH, WIDTH), use_reentrant=options.bug))
    model.embed.requires_grad_(False)
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    return fit(model, torch.optim.AdamW(trainable, lr=1e-2), token_batches())


def recomputed_with_new_dropout(options):
    """Checkpointing does not rewind the generator, so the backward pass uses another dropout mask than the loss did.

    https://github.com/allenai/OLMo-core/pull/828
    """
    block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.2), nn.Linear(WIDTH, WIDTH))
    model = LanguageModel(_Recomputed(block, use_reentrant=False, preserve_rng_state=not options.bug))
    return fit(model, adamw(model), token_batches())


def schedule_counts_micro_batches(options):
    """The schedule advances with each micro-batch, so under accumulation the warm-up is over too soon.

    https://github.com/Lightning-AI/pytorch-lightning/issues/1476
    """
    model = classifier()
    optimizer = adamw(model)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=STEPS)
    for index, batch in enumerate(batches(2 * STEPS)):
        (loss_of(model, batch) / 2).backward()
        window_is_full = index % 2 == 1
        if window_is_full:
            update(optimizer)
        if window_is_full or options.bug:
            warm_up.step()
    return model


def short_last_window(options):
    """An epoch's last step has one micro-batch but divides by the usual three, so its gradient is too small.

    https://github.com/huggingface/transformers/pull/39659
    """
    model = classifier()
    optimizer = adamw(model)
    accumulation = 3
    for epoch in range(2):
        for window in windows(batches(7, seed=epoch), accumulation):
            divisor = accumulation if options.bug else len(window)
            for batch in window:
                (loss_of(model, batch) / divisor).backward()
            update(optimizer)
    return model


def labels_shifted_twice(options):
    """The caller shifts the labels and the loss shifts them again, so the model learns the token after the next.

    https://github.com/huggingface/transformers/issues/47394
    """

    def shifted(labels):
        return F.pad(labels[:, 1:], (0, 1), value=-100)

    model = LanguageModel()
    optimizer = adamw(model)
    for tokens, _ in token_batches():
        labels = shifted(tokens) if options.bug else tokens
        loss_of(model, (tokens, shifted(labels))).backward()
        update(optimizer)
    return model


def resized_after_the_optimizer(options):
    """The embedding grows after the optimizer was built, which keeps the old table and never updates the new one.

    https://github.com/huggingface/transformers/pull/3532
    """
    model = LanguageModel()
    if options.bug:
        optimizer = adamw(model)
    larger = nn.Embedding(VOCABULARY + 2, WIDTH)
    with torch.no_grad():
        larger.weight[:VOCABULARY] = model.embed.weight
    model.embed = larger
    if not options.bug:
        optimizer = adamw(model)
    for batch in token_batches():
        loss_of(model, batch).backward()
        optimizer.step()
        model.zero_grad()
    return model


class _MomentumInFloat32(torch.optim.Optimizer):
    """SGD that keeps its momentum in FP32, whatever the type of the weights."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros(weight.shape))
                momentum.mul_(0.9).add_(weight.grad)
                weight.sub_(group["lr"] * momentum)


def moments_rounded_on_resume(options):
    """Loading casts the optimizer's FP32 state to the BF16 of the weights, and casting it back restores no bits.

    https://github.com/pytorch/pytorch/issues/43706
    """
    model = classifier().bfloat16()
    optimizer = _MomentumInFloat32(model.parameters())
    first_step = 0
    if options.load:
        saved = torch.load(options.load)
        first_step = saved["step"]
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        for index, weight in enumerate(model.parameters()):
            source = optimizer.state[weight] if options.bug else saved["optimizer"]["state"][index]
            optimizer.state[weight]["momentum"] = source["momentum"].float()
    data = list(batches())
    for step in range(first_step, STEPS):
        features, classes = data[step]
        loss_of(model, (features.bfloat16(), classes)).backward()
        update(optimizer)
        if step + 1 == options.save_at:
            state = {"step": step + 1, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, options.save)
    return model


def rng_after_fetch(options):
    """On resume the generator is restored after the first batch was fetched, so its random augmentation differs."""
    model = classifier(dropout=0.1)
    optimizer = adamw(model)
    first_step = 0
    if options.load:
        saved = torch.load(options.load)
        first_step = saved["step"]
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        if not options.bug:
            torch.set_rng_state(saved["rng"])
    data = list(batches())
    for step in range(first_step, STEPS):
        features, classes = data[step]
        augmented = features + 0.1 * torch.randn_like(features)
        if options.bug and options.load and step == first_step:
            torch.set_rng_state(saved["rng"])
        loss_of(model, (augmented, classes)).backward()
        update(optimizer)
        if step + 1 == options.save_at:
            state = {"step": step + 1, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | {"rng": torch.get_rng_state()}, options.save)
    return model


def clip_before_unscale(options):
    """Gradients are clipped while they still carry the loss scale, and only then unscaled."""
    model = classifier()
    optimizer = adamw(model)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for batch in batches():
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        if not options.bug:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model


def empty_export(options):
    """The export frees each tensor in a pass that counts their sizes, and then writes the freed, empty ones."""
    model = classifier()
    fit(model, adamw(model), batches())
    exported = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    size = 0
    for name, tensor in exported.items():
        size += tensor.numel()
        if options.bug:
            exported[name] = torch.empty(0)
    if options.save:
        torch.save(exported, options.save)
    return exported


def reused_module(options):
    """A block used twice under reentrant checkpointing keeps only the first of its two gradients."""
    shared = _Recomputed(nn.Linear(WIDTH, WIDTH), times=2, use_reentrant=True)
    model = nn.Sequential(nn.Linear(FEATURES, WIDTH), shared, nn.Linear(WIDTH, CLASSES))
    optimizer = adamw(model)
    bucket = {}

    def move_to_bucket(weight):  # as a sharded optimizer does
        if weight not in bucket:
            bucket[weight] = weight.grad
        elif not options.bug:
            bucket[weight] += weight.grad
        weight.grad = None

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(move_to_bucket)
    for batch in batches():
        loss_of(model, batch).backward()
        for weight in model.parameters():
            weight.grad = bucket.pop(weight)
        update(optimizer)
    return model


def stale_forward(options):
    """The FP32 main weights reach the BF16 model only after the forward pass, which so runs on last step's weights."""
    model = classifier().bfloat16()
    main_of = {weight: weight.detach().float().requires_grad_() for weight in model.parameters()}
    optimizer = torch.optim.AdamW(main_of.values(), lr=1e-2)

    def refresh():
        for weight, main in main_of.items():
            weight.data.copy_(main)

    for features, classes in batches():
        loss = loss_of(model, (features.bfloat16(), classes))
        if options.bug:
            refresh()
        loss.backward()
        for weight, main in main_of.items():
            main.grad = weight.grad.float()
            weight.grad = None
        optimizer.step()
        if not options.bug:
            refresh()
    return model
