"""Correct trainings that clip, scale or accumulate gradients, or apply them, in other ways than the plainest."""

import copy

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

from tiny_parts import (
    BATCH,
    STEPS,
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

IGNORED = -100


def _train_with_clipping(clip):
    model = classifier()
    optimizer = adamw(model)
    for batch in batches():
        loss_of(model, batch).backward()
        clip(model)
        update(optimizer)
    return model


def clipping_by_value(options):
    """Each element of the gradients is clamped."""
    return _train_with_clipping(lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.05))


def clipping_by_one_norm(options):
    """The norm is the sum of the absolute values."""
    return _train_with_clipping(lambda model: clip_grad_norm_(model.parameters(), 1.0, norm_type=1))


def clipping_by_infinity_norm(options):
    """The norm is the largest absolute value."""
    return _train_with_clipping(lambda model: clip_grad_norm_(model.parameters(), 0.05, norm_type="inf"))


def clipping_of_a_subset(options):
    """Only the head's gradients are measured and clipped."""
    return _train_with_clipping(lambda model: clip_grad_norm_(model[-1].parameters(), 0.1))


def clipping_per_group(options):
    """Each layer is clipped apart, to a threshold of its own."""

    def clip(model):
        clip_grad_norm_(model[0].parameters(), 0.1)
        clip_grad_norm_(model[-1].parameters(), 0.3)

    return _train_with_clipping(clip)


def clipping_by_norm_then_value(options):
    """The gradients are changed again after their norm was clipped."""

    def clip(model):
        clip_grad_norm_(model.parameters(), 0.5)
        nn.utils.clip_grad_value_(model.parameters(), 0.05)

    return _train_with_clipping(clip)


def norm_only_measured(options):
    """An infinite threshold reads the norm for a log, and clips nothing."""
    return _train_with_clipping(lambda model: clip_grad_norm_(model.parameters(), torch.inf))


def adaptive_clipping(options):
    """Each gradient is limited by hand to a share of its weight's norm, as in NFNets."""

    def clip(model):
        for weight in model.parameters():
            weight.grad.mul_((0.1 * weight.detach().norm() / weight.grad.norm()).clamp(max=1))

    return _train_with_clipping(clip)


def differential_privacy(options):
    """DP-SGD clips each example's gradient apart, and the optimizer gets their mean plus noise."""
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for features, classes in batches():
        sums = {weight: torch.zeros_like(weight) for weight in model.parameters()}
        for example in zip(features.split(1), classes.split(1), strict=True):
            optimizer.zero_grad()
            loss_of(model, example).backward()
            clip_grad_norm_(model.parameters(), 1.0)
            for weight, total in sums.items():
                total += weight.grad
        for weight, total in sums.items():
            weight.grad = (total + 0.1 * torch.randn_like(total)) / BATCH
        optimizer.step()
    return model


def _unscale_and_clip(model, optimizer, scaler):
    scaler.unscale_(optimizer)
    clip_grad_norm_(model.parameters(), 0.5)


def _train_with_loss_scaling(before_step=None, init_scale=1024.0, fused=None):
    model = classifier()
    optimizer = adamw(model, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=init_scale, growth_interval=3)
    for batch in batches():
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        if before_step:
            before_step(model, optimizer, scaler)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model


def loss_scaling(options):
    """`GradScaler` unscales inside its step, and doubles the scale every third step."""
    return _train_with_loss_scaling()


def loss_scaling_with_overflow(options):
    """The scale starts too high, so the first gradients overflow and their steps are skipped."""
    return _train_with_loss_scaling(_unscale_and_clip, init_scale=2.0**19)


def loss_scaling_with_fused_adamw(options):
    """A fused optimizer is handed scaled gradients, and itself unscales them or skips an overflow."""
    return _train_with_loss_scaling(init_scale=2.0**19, fused=True)


def loss_scaling_with_scaled_threshold(options):
    """Scaled gradients are clipped, which is right because the threshold is scaled too."""

    def clip(model, optimizer, scaler):
        clip_grad_norm_(model.parameters(), 0.5 * scaler.get_scale())

    return _train_with_loss_scaling(clip)


def _in_bf16(data):
    return ((features.bfloat16(), classes) for features, classes in data)


def bf16_with_main_copies(options):
    """The BF16 model's gradients are summed and clipped in FP32, for main weights that are then copied back."""
    model = classifier().bfloat16()
    main_of = {weight: weight.detach().float().requires_grad_() for weight in model.parameters()}
    optimizer = torch.optim.AdamW(main_of.values(), lr=1e-2)
    for window in windows(_in_bf16(batches(2 * STEPS)), 2):
        for main in main_of.values():
            main.grad = torch.zeros_like(main)
        for batch in window:
            (loss_of(model, batch) / len(window)).backward()
            for weight, main in main_of.items():
                main.grad += weight.grad
            model.zero_grad()
        clip_grad_norm_(main_of.values(), 0.5)
        optimizer.step()
        for weight, main in main_of.items():
            weight.data.copy_(main)
    return model


def pure_bf16(options):
    """Weights, accumulated gradients, their norm and the optimizer's state are all rounded to BF16."""
    model = classifier().bfloat16()
    optimizer = adamw(model)
    for window in windows(_in_bf16(batches(3 * STEPS)), 3):
        for batch in window:
            (loss_of(model, batch) / len(window)).backward()
        clip_grad_norm_(model.parameters(), 0.3)
        update(optimizer)
    return model


def _padded_batches(count):
    for tokens, targets in token_batches(count):
        is_padding = torch.rand(targets.shape) < 0.7 * torch.rand(())
        yield tokens, targets.masked_fill(is_padding, IGNORED)


def _token_count(*micro_batches):
    return sum((targets != IGNORED).sum() for _, targets in micro_batches)


def accumulation_of_token_sums(options):
    """Each micro-batch's summed loss is divided by the number of tokens in the whole step."""
    model = LanguageModel()
    optimizer = adamw(model)
    for window in windows(_padded_batches(16), 3):
        for batch in window:
            (loss_of(model, batch, reduction="sum") / _token_count(*window)).backward()
        update(optimizer)
    return model


def accumulation_of_token_means(options):
    """Each micro-batch's mean loss is weighted by its share of the step's tokens."""
    model = LanguageModel()
    optimizer = adamw(model)
    for window in windows(_padded_batches(16), 3):
        for batch in window:
            (loss_of(model, batch) * _token_count(batch) / _token_count(*window)).backward()
        update(optimizer)
    return model


def growing_batch(options):
    """The number of micro-batches grows as training goes on, and each step divides by its own."""
    model = classifier()
    optimizer = adamw(model)
    for step, accumulation in enumerate([1, 1, 2, 2, 4, 4]):
        for batch in batches(accumulation, seed=step):
            (loss_of(model, batch) / accumulation).backward()
        update(optimizer)
    return model


def division_after_accumulation(options):
    """The losses are not divided. The gradients are, by the length of the window, which is short at the end."""
    model = classifier()
    optimizer = adamw(model)
    for window in windows(batches(16), 3):
        for batch in window:
            loss_of(model, batch).backward()
        for weight in model.parameters():
            weight.grad /= len(window)
        clip_grad_norm_(model.parameters(), 0.5)
        update(optimizer)
    return model


def skipped_batch(options):
    """One batch is judged an outlier after its backward pass, and its gradients are thrown away."""
    model = classifier()
    optimizer = adamw(model)
    for index, batch in enumerate(batches(STEPS + 1)):
        loss_of(model, batch).backward()
        clip_grad_norm_(model.parameters(), 0.5)
        if index != 3:
            optimizer.step()
        optimizer.zero_grad()
    return model


def warm_up_from_zero(options):
    """The first step has a learning rate of zero, and so moves nothing."""
    model = classifier()
    optimizer = adamw(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / STEPS)
    for batch in batches():
        loss_of(model, batch).backward()
        update(optimizer)
        schedule.step()
    return model


def lbfgs(options):
    """The optimizer runs several forward and backward passes inside each step, and moves the weights between them."""
    model = classifier()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
    for batch in batches():

        def evaluate(batch=batch):
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            loss.backward()
            return loss

        optimizer.step(evaluate)
    return model


def two_optimizers(options):
    """Muon updates the matrices and AdamW the biases, after one clipping of them all."""
    model = classifier()
    for_matrices = torch.optim.Muon([weight for weight in model.parameters() if weight.ndim == 2], lr=1e-2)
    for_biases = torch.optim.AdamW([weight for weight in model.parameters() if weight.ndim == 1], lr=1e-2)
    for batch in batches():
        loss_of(model, batch).backward()
        clip_grad_norm_(model.parameters(), 0.5)
        update(for_matrices)
        update(for_biases)
    return model


def optimizer_in_backward(options):
    """Each weight has an optimizer of its own, which steps as soon as the weight's gradient is there."""
    model = classifier()
    optimizer_of = {weight: torch.optim.AdamW([weight], lr=1e-2) for weight in model.parameters()}
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda weight: update(optimizer_of[weight]))
    for batch in batches():
        loss_of(model, batch).backward()
    return model


def lookahead(options):
    """Every second step, slow weights move towards the model's, and then replace them."""
    model = classifier()
    optimizer = adamw(model)
    slow_of = {weight: weight.detach().clone() for weight in model.parameters()}
    for window in windows(batches(), 2):
        fit(model, optimizer, window)
        for weight, slow in slow_of.items():
            weight.data.copy_(slow.lerp_(weight.data, 0.5))
    return model


def validation_on_averaged_weights(options):
    """A moving average of the weights is swapped into the model for each validation, and out again."""
    model = classifier(dropout=0.1)
    optimizer = adamw(model)
    average = copy.deepcopy(model.state_dict())
    (held_out,) = batches(1, seed=2)
    for window in windows(batches(), 2):
        fit(model.train(), optimizer, window)
        trained = copy.deepcopy(model.state_dict())
        for name, weight in trained.items():
            average[name].lerp_(weight, 0.5)
        model.load_state_dict(average)
        with torch.no_grad():
            loss_of(model.eval(), held_out)
        model.load_state_dict(trained)
    return model
